import json
import re
import subprocess
from datetime import date, datetime, time
from decimal import Decimal

import polars as pl
import pytest

from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.spark import writer
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.file_formats import build_info_file

pytestmark = pytest.mark.slow


def list_parquet_files(project):
    return sorted((project.root / "spark").rglob("*.parquet"))


def test_spark_load_gives_same_types_and_values_as_duckdb(project):
    frame = pl.DataFrame(
        {
            "a b": [1, None],
            "unsigned": pl.Series([2**64 - 1, 0], dtype=pl.UInt64),
            "price": [Decimal("1.50"), None],
            "day": [date(1500, 1, 2), None],
            "timestamp_value": [datetime(2026, 3, 29, 2, 30), None],
            "nanos": pl.Series([1, None], dtype=pl.Datetime("ns")),
            "clock": [time(1, 2, 3, 4), None],
            "bytes": [b"\x00", None],
            "never": [None, None],
            "nested": [[{"n": 1.5, "never": None}], None],
        }
    )
    frame.write_parquet(project.get_path("landing/orders/1.parquet"))
    project.define_table("orders", engine="spark")
    project.define_table("local", {"files": "landing/orders/*"})
    assert project.load_table(run_id=1).columns == project.load_table("local", run_id=1).columns
    assert project.select_sorted("COLUMNS(*)::VARCHAR") == project.select_sorted("COLUMNS(*)::VARCHAR", "local")
    assert b"org.apache.spark.version" in list_parquet_files(project)[0].read_bytes()


def test_spark_append_supports_growth_promotion_move_and_unload(project, tmp_path):
    project.define_table(
        "orders", {"columns": {"amount": "integer"}}, key="id", load="append", engine="spark", rules=[NEGATIVE_RULE]
    )
    project.write_csv("1.csv", "id,amount / 1,-1")
    project.write_csv("2.csv", "id,amount / 2,-2")
    project.load_table()
    project.root = project.root.rename(tmp_path / "Ünï [2026] o'clock {a,b} 100%")
    assert project.evaluate_rules().flagged == 2
    project.define_table(
        "orders", {"columns": {"amount": "long"}}, key="id", load="append", engine="spark", rules=[NEGATIVE_RULE]
    )
    project.write_csv("2.csv", "id,amount / 2,-2 / 3,3")
    project.write_csv("3.csv", f"id,note,amount / 4,new,{-(2**40)}")
    assert (project.load_table().total_rows, project.evaluate_rules().flagged) == (4, 1)
    assert project.unload_file("1.csv").total_rows == 3
    assert project.select_sorted("id, amount, note") == [("2", -2, None), ("3", 3, None), ("4", -(2**40), "new")]
    project.evaluate_rules(force=True)
    assert (project.get_open_flags(), len(list_parquet_files(project))) == ([("negative", "2"), ("negative", "4")], 2)
    project.define_table("orders", {"columns": {"amount": "long"}}, load="append")
    project.assert_load_fails("'engine'", "--reload")
    assert (project.load_table(reload=True).total_rows, list_parquet_files(project)) == (3, [])


def test_spark_append_rejects_or_skips_duplicate_rows(project):
    fields = {"key": "id", "load": "append", "engine": "spark", "rules": [NEGATIVE_RULE]}
    source = {"columns": {"amount": "decimal(9,2)", "seen": "timestamp"}}
    project.define_table("orders", source, **fields)
    project.write_csv("1.csv", "id,amount,seen / 1,-1,2026-03-29 02:30 / id,amount,seen / 2,2,")
    assert project.load_table().rows_skipped == 1
    project.write_csv("2.csv", "id,amount,seen / 3,-3,2026-03-29 02:30 / 2,2,")
    project.assert_load_fails("2.csv repeats landing/orders/1.csv: 1 of its 2 rows")
    project.define_table("orders", source | {"repeated_files": "skip"}, **fields)
    assert (project.load_table().total_rows, project.evaluate_rules().flagged) == (3, 2)
    assert (project.unload_file("1.csv").total_rows, project.select_sorted()) == (2, ["2", "3"])
    assert len(list_parquet_files(project)) == 1


def test_rejected_file_or_wrong_total_publishes_nothing(project):
    project.define_table("orders", {"columns": {"amount": "long"}}, load="append", engine="spark")
    project.write_csv("1.csv", "amount / 5")
    project.write_csv("_INFO", build_info_file(5))
    project.load_table()
    before = list_parquet_files(project)
    project.write_csv("2.csv", "amount / x / y / 7")
    project.assert_load_fails("landing/orders/2.csv", "'amount'")
    project.write_csv("2.csv", "amount / 7")
    project.assert_load_fails("total", "12")
    assert (project.select_sorted("amount"), list_parquet_files(project)) == ([5], before)
    before[0].unlink()
    project.write_csv("_INFO", build_info_file(12))
    project.assert_load_fails("is missing", "--reload", error_type=EtlcraftError)
    assert project.load_table(reload=True).total_rows == 2


def test_sharded_tasks_write_each_row_once(project, monkeypatch):
    monkeypatch.setattr(writer, "_MIN_BYTES_PER_SHARD", 1)
    project.define_table(
        "orders", engine="spark", controls=[{"name": "ids", "type": "aggregatedTotal", "column": "id"}]
    )
    pl.select(id=pl.int_range(300_000)).write_parquet(project.get_path("landing/orders/1.parquet"))
    assert project.load_table().rows_loaded == 300_000
    assert project.select_sorted("count(*), count(DISTINCT id)") == [(300_000, 300_000)]
    assert project.query_column("SELECT DISTINCT MEASURED_VALUE FROM audit.AUD_CONTROL_MEASURES") == [
        str(sum(range(300_000)))
    ]
    assert len(json.loads(project.query_column("SELECT STORED_IN FROM audit.AUD_LOADS")[0])) == 2


def test_killed_run_publishes_nothing_and_next_run_prints_no_spark_logs(project):
    project.define_table("orders", {"columns": {"amount": "long"}}, key="id", engine="spark", rules=[NEGATIVE_RULE])
    project.write_csv("1.csv", "id,amount / 1,1")
    project.load_table()
    [first] = list_parquet_files(project)
    project.write_csv("1.csv", "id,amount / 2,-1")
    with project.start_program("etlcraft", "run") as run:
        while len(list(first.parent.parent.glob("[!_]*"))) == 1:
            with pytest.raises(subprocess.TimeoutExpired):
                run.wait(0.01)
        run.kill()
    assert project.select_sorted() == ["1"]
    output = project.run_cli("run")
    assert not re.search("WARN|Warning|log4j|Stage", output), output
    assert (project.select_sorted(), project.get_open_flags(), len(list_parquet_files(project))) == (
        ["2"],
        [("negative", "2")],
        1,
    )


def test_spark_load_rejects_sub_microsecond_times(project):
    project.define_table("orders", engine="spark")
    pl.DataFrame({"v": pl.Series([1001]).cast(pl.Time)}).write_parquet(project.get_path("landing/orders/1.parquet"))
    project.assert_load_fails("1.parquet", "below a microsecond")
    assert list_parquet_files(project) == []
