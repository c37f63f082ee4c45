from datetime import date

import polars as pl
import pytest

from etlcraft_dagster_tests.support.file_formats import build_parquet, build_workbook

CSV = "id,qty\n1,5\n"


@pytest.mark.parametrize(
    ("sample", "later_file", "unrelated_file", "table"),
    [
        ("orders_2026-01-01.csv", "orders_2027-12-31.csv", "orders_2026-01-01_backup.csv", "orders"),
        ("orders20260101.csv", "orders20260102.csv", "orders_items20260101.csv", "orders"),
        ("2026-01-01T08-00-00Z orders.csv", "2026-01-02T09-30-00Z orders.csv", "2026-01-01 items.csv", "orders"),
        ("orders_9.csv", "orders_10.csv", "orders_items.csv", "orders"),
        ("orders1.csv", "orders2.csv", "orders.csv", "orders1"),
        ("orders.20260101", "orders.20260102", "orders.csv", "orders"),
        ("orders_Jan2026.csv", "orders_Feb2026.csv", "orders_items2026.csv", "orders"),
        ("orders-march-2026.csv", "orders-may-2026.csv", "orders-items-2026.csv", "orders"),
        ("b2b_1.csv", "b2b_2.csv", "b3b_1.csv", "b2b"),
        ("orders/2026/03/25/all.csv", "orders/2027/01/02/all.csv", "orders/old/03/25/all.csv", "all"),
        (f"orders/part-0-{'1a' * 16}.csv", f"orders/part-1-{'f0' * 16}.csv", "orders/other.csv", "orders"),
    ],
)
def test_pattern_from_one_sample_matches_later_files(init, sample, later_file, unrelated_file, table):
    init.run_on_file(sample, CSV)
    for path in (later_file, unrelated_file):
        init.project.write_file(path, CSV)
    assert {file.name for file in init.list_files(table)} == {sample, later_file}


def test_other_matching_files_are_reported(init):
    init.project.write_file("t_2.csv", CSV)
    assert "t_[0-9]*.csv also matches t_2.csv" in init.run_on_file("t_1.csv", CSV)


def test_hive_directories_become_columns(init):
    content = build_parquet(pl.DataFrame({"id": [2]}))
    init.run_on_file("orders/year=2026/city=Oslo/data_0.parquet", build_parquet(pl.DataFrame({"id": [1]})))
    init.project.write_file("orders/year=2027/city=New%20York/part-0.snappy.parquet", content)
    assert init.get_table("orders").source.files == "orders/year=*/city=*/*.parquet"
    assert init.read_rows("orders") == [(1, "2026", "Oslo"), (2, "2027", "New York")]


def test_sample_that_a_run_would_ignore_is_rejected(init):
    assert "a run would ignore it" in init.run_on_file("_t_1.txt", CSV, exit_code=2)


def test_numbered_samples_are_merged_and_other_samples_get_their_own_tables(init):
    project = init.project
    project.write_file("orders_2026-03.csv", "order_id,line\n1,1\n1,2\n")
    project.write_file("orders_2026-04.csv", "order_id,line,note\n2,1,x\n")
    project.write_file("events/1.jsonl", '{"id": "007", "day": "2026-03-25", "n": "5"}\n')
    project.write_file("stock.parquet", build_parquet(pl.DataFrame({"sku": [1]})))
    project.write_file("plan.xlsx", build_workbook(Data=[["id", "day"], [1, (date(2026, 3, 25), "d/m/yy")]]))
    output = init.run("orders_2026-03.csv", "orders_2026-04.csv", "events/1.jsonl")
    assert "Merged 2 samples into the one table raw.orders: orders_2026-03.csv, orders_2026-04.csv." in output
    assert "Merged" not in init.run("stock.parquet", "plan.xlsx")
    assert init.get_table("orders").key == ("order_id", "line")
    assert init.read_rows("orders") == [(1, 1, None), (1, 2, None), (2, 1, "x")]
    assert init.read_rows("events") == [("007", date(2026, 3, 25), "5")]
    assert init.read_rows("stock") == [(1,)]
    assert init.read_rows("plan") == [(1, date(2026, 3, 25))]
