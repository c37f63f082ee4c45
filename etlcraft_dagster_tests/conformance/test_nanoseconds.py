from datetime import date, datetime

import polars as pl

from etlcraft_dagster.conformance import conform
from etlcraft_dagster_tests.conformance.helpers import (
    build_mapping_rule,
    build_rule,
    compile_first_table,
    conform_columns,
    get_outputs,
)

NANOSECOND_COLUMNS = {"v": pl.Series([1_000, 1_001], dtype=pl.Datetime("ns"))}
MICROSECOND = datetime(1970, 1, 1, microsecond=1)


def test_strict_cast_rejects_nanoseconds():
    assert conform_columns(NANOSECOND_COLUMNS, build_rule("casting", to="timestamp")) == [
        (MICROSECOND, []),
        (None, ["E00003"]),
    ]
    assert conform_columns(NANOSECOND_COLUMNS, build_rule("casting", to="date")) == [(date(1970, 1, 1), [])] * 2


def test_spark_cast_truncates_nanoseconds():
    result = conform(pl.DataFrame(NANOSECOND_COLUMNS), [build_rule("casting", to="timestamp")], casts="spark")
    assert get_outputs(result) == [(MICROSECOND, [])] * 2


def apply_mapping(project, mapping_key, **fields):
    pl.DataFrame(mapping_key).write_parquet(project.get_path("mappings/m/v1.parquet"))
    project.define_table("items", conformance=[build_mapping_rule(**fields)])
    return get_outputs(
        compile_first_table(project, pl.DataFrame(NANOSECOND_COLUMNS)).apply(pl.DataFrame(NANOSECOND_COLUMNS))
    )


def test_mapping_keys_compare_nanoseconds(project):
    assert apply_mapping(project, {"k": NANOSECOND_COLUMNS["v"], "label": ["a", "b"]}) == [("a", []), ("b", [])]
    assert apply_mapping(project, {"k": [MICROSECOND], "label": ["a"]}) == [("a", []), (None, ["E00001"])]


def test_as_of_matches_nanosecond_timestamps(project):
    mapping_key = {"since": [date(1970, 1, 1)], "until": [date(9999, 12, 31)], "label": ["a"]}
    as_of = {"column": "v", "from": "since", "to": "until"}
    assert apply_mapping(project, mapping_key, join={}, as_of=as_of) == [("a", [])] * 2
