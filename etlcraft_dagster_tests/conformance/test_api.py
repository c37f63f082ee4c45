import subprocess
import sys

import polars as pl

from etlcraft_dagster import conform
from etlcraft_dagster_tests.conformance.helpers import build_mapping_rule, build_rule

RULES = [
    build_rule("casting", to="long", output="n"),
    build_mapping_rule(join={"n": "k"}),
    {"rule": "drop", "column": "v"},
]
MAPPINGS = {"m": pl.LazyFrame({"k": [1], "label": ["one"]})}


def test_conform_keeps_lazy_frame_lazy_and_matches_eager_result(tmp_path):
    frame = pl.DataFrame({"v": ["1", "2", "x"] * 1000})
    frame.write_parquet(tmp_path / "in.parquet", row_group_size=100)
    lazy = conform(pl.scan_parquet(tmp_path / "in.parquet"), RULES, mappings=MAPPINGS)
    eager = conform(frame, RULES, mappings=MAPPINGS)
    assert lazy.collect_schema() == eager.schema
    assert lazy.collect(engine="streaming").equals(eager)
    assert lazy.filter(pl.col("n") == 1).select("out").head(2).collect().rows() == [("one",)] * 2


def test_conform_appends_to_existing_error_column():
    first_result = conform(pl.DataFrame({"v": ["x"]}), [build_rule("casting", to="long")])
    second_result = conform(first_result, [build_rule("casting", to="date", output="day")])
    assert [entry["errCol"] for entry in second_result["errCol"][0]] == ["out", "day"]


def test_conform_and_lineage_avoid_unneeded_imports():
    script = """
import sys
import etlcraft_dagster.conformance.lineage, etlcraft_dagster.conformance.mapping.versions
print("polars" in sys.modules)
import polars
etlcraft_dagster.conform(polars.DataFrame({"v": ["a"]}), [{"rule": "uppercase", "input": "v", "output": "out"}])
print(sorted({"dagster", "duckdb", "sqlalchemy", "sqlglot"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "[]"]
