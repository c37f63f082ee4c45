from datetime import date, datetime
from decimal import Decimal

import polars as pl
import pytest


def write_columns(project, mode, in_one_load, *columns):
    project.define_table("orders", key="id", load=mode)
    for number, column in enumerate(columns):
        if number and not in_one_load:
            project.load_table()
        pl.DataFrame({"id": [number], "v": column}).write_parquet(project.get_path(f"landing/orders/{number}.parquet"))


@pytest.mark.parametrize(("mode", "in_one_load"), [("append", False), ("scd2", False), ("scd1", True)])
@pytest.mark.parametrize(
    ("old", "new", "expected_type", "values"),
    [
        (pl.Series([1], dtype=pl.Int8), [2**40], "BIGINT", [1, 2**40]),
        ([2**40], pl.Series([1], dtype=pl.Int8), "BIGINT", [2**40, 1]),
        (pl.Series([255], dtype=pl.UInt8), pl.Series([-1], dtype=pl.Int8), "SMALLINT", [255, -1]),
        (
            pl.Series([7], dtype=pl.Int32),
            pl.Series([Decimal("0.125")], dtype=pl.Decimal(4, 3)),
            "DECIMAL(13,3)",
            [7, 0.125],
        ),
        ([1], [1.5], "DOUBLE", [1, 1.5]),
        ([date(2026, 1, 2)], [datetime(2026, 1, 2, 3)], "TIMESTAMP", [datetime(2026, 1, 2), datetime(2026, 1, 2, 3)]),
        ([None], ["a"], "VARCHAR", [None, "a"]),
        (pl.Series([None], dtype=pl.Float64), ["a"], "VARCHAR", [None, "a"]),
        (["a"], pl.Series([None], dtype=pl.Float64), "VARCHAR", ["a", None]),
        ([[]], [[1]], "BIGINT[]", [[], [1]]),
        ([{"a": None}], [{"a": 1}], "STRUCT(a BIGINT)", [{"a": None}, {"a": 1}]),
        (
            [[{"a": 1}]],
            [[{"b": "x"}]],
            "STRUCT(a BIGINT, b VARCHAR)[]",
            [[{"a": 1, "b": None}], [{"a": None, "b": "x"}]],
        ),
    ],
)
def test_column_type_is_promoted_without_loss(project, mode, in_one_load, old, new, expected_type, values):
    write_columns(project, mode, in_one_load, old, new)
    project.load_table()
    assert project.query_rows("SELECT typeof(v), v FROM shop.orders ORDER BY id") == [
        (expected_type, value) for value in values
    ]


@pytest.mark.parametrize(("mode", "in_one_load"), [("append", False), ("append", True), ("scd2", False)])
@pytest.mark.parametrize(
    ("old", "new"),
    [([1], ["1"]), ([2**53 + 1], [0.5]), ([0.5], [2**53 + 1]), ([{"a": 1}], [{"a": "x"}]), ([True], [1])],
)
def test_lossy_or_incompatible_type_is_rejected(project, mode, in_one_load, old, new):
    write_columns(project, mode, in_one_load, old, new)
    project.assert_load_fails("1.parquet", "'v'", "--reload")


def test_declared_type_is_widened_without_new_file(project):
    project.write_csv("1.csv", "id / 1")
    for declared in ("byte", "long", "decimal(21,2)"):
        project.define_table("orders", {"columns": {"id": declared}}, load="append")
        project.load_table()
    assert project.query_rows("SELECT typeof(id) FROM shop.orders") == [("DECIMAL(21,2)",)]


@pytest.mark.parametrize("declared", ["integer", "string", "double"])
def test_incompatible_declared_type_requires_reload(project, declared):
    project.write_csv("1.csv", "id / 1")
    project.define_table("orders", {"columns": {"id": "long"}}, load="append")
    project.load_table()
    project.define_table("orders", {"columns": {"id": declared}}, load="append")
    project.assert_load_fails("tables/orders.yaml:", "--reload")
    assert project.load_table(reload=True).columns["id"] != "BIGINT"


@pytest.mark.parametrize(
    "declared", ["binary", "boolean", "short", "float", "decimal(5,1)", "date", "time", "timestamp"]
)
def test_declared_types_are_stable_across_loads(project, declared):
    value = {"boolean": "true", "date": "2026-01-02", "time": "10:00:00", "timestamp": "2026-01-02 10:00:00"}
    project.define_table("orders", {"columns": {"v": declared}}, load="append")
    project.write_csv("1.csv", f"id,v / 1,{value.get(declared, 1)}")
    assert project.load_table().columns == project.load_table().columns


@pytest.mark.parametrize("edit", [{"load": "append"}, {"load": "overwrite"}, {"key": "v"}])
def test_changed_mode_or_key_requires_reload(project, edit):
    project.define_table("orders", key="id", load="scd2")
    project.write_csv("1.csv", "id,v / 1,a")
    project.load_table()
    project.define_table("orders", **{"key": "id", "load": "scd2"} | edit)
    project.assert_load_fails(f"'{next(iter(edit))}'", "--reload")
    assert project.load_table(reload=True).total_rows == 1
    views = project.query_column("SELECT view_name FROM duckdb_views() WHERE schema_name = 'shop'")
    assert views == ([] if "load" in edit else ["orders_current"])


@pytest.mark.parametrize("in_one_load", [False, True])
@pytest.mark.parametrize("load", ["overwrite", "append", "scd1", "scd2"])
def test_reformatted_header_matches_existing_column(project, load, in_one_load):
    rules = [
        {"rule": "uppercase", "input": "Order Note", "output": "order_note_"},
        {"rule": "drop", "column": "Row No"},
    ]
    project.define_table("orders", load=load, key="Item Id", conformance=rules)
    project.write_csv("1.csv", "Item Id,Order Note,Row No / 1,a,1")
    if not in_one_load:
        project.load_table()
    project.write_csv("2.csv", "item_id,order_note,row_no,Source File / 2,b,1,x")
    assert "order_note" not in project.load_table().columns
    assert project.select_sorted('"Item Id", "Order Note", order_note_, "Source File"') == [
        ("1", "a", "A", None),
        ("2", "b", "B", "x"),
    ]


def test_similar_names_in_one_file_stay_separate_columns(project):
    project.define_table("orders", load="append")
    project.write_csv("1.csv", "a b / 1")
    project.write_csv("2.csv", "a_b,a b / 2,3")
    project.write_csv("3.csv", "a_b / 4")
    project.load_table()
    assert project.select_sorted('"a b", a_b') == [("1", None), ("3", "2"), (None, "4")]


@pytest.mark.parametrize("load", ["append", "scd2"])
def test_newly_declared_column_keeps_stored_values(project, load):
    project.define_table("orders", load=load, key="id")
    project.write_csv("1.csv", "id,Order Note / 1,a")
    project.load_table()
    project.evaluate_rules()
    project.define_table("orders", {"columns": {"order_note": "string"}}, load=load, key="id")
    assert "Order Note" not in project.load_table().columns
    project.evaluate_rules()
    for view in ("orders_clean", "orders_current" if load == "scd2" else "orders"):
        assert project.select_sorted("order_note", view) == ["a"]


def write_series(project, name, values, dtype):
    pl.DataFrame({"v": pl.Series(values).cast(dtype)}).write_parquet(project.get_path(f"landing/orders/{name}.parquet"))


@pytest.mark.parametrize("names", ["12", "21"])
def test_timestamp_units_share_column_within_range(project, names):
    project.define_table("orders", load="append")
    write_series(project, names[0], [1], pl.Datetime("us"))
    write_series(project, names[1], [1], pl.Datetime("ns"))
    project.load_table()
    assert project.select_sorted("epoch_ns(v)") == [1, 1000]
    write_series(project, "3", [10**17], pl.Datetime("us"))
    project.assert_load_fails("3.parquet", "'v'")


@pytest.mark.parametrize(
    ("dtype", "expected_string"), [(pl.Time, "00:00:00.000001001"), (pl.Duration("ns"), "PT0.000001001S")]
)
def test_sub_microsecond_values_are_rejected(project, dtype, expected_string):
    project.define_table("orders")
    write_series(project, "1", [1001], dtype)
    project.assert_load_fails("1.parquet", "below a microsecond")
    project.define_table("orders", {"columns": {"v": "string"}})
    project.load_table()
    assert project.select_sorted("v") == [expected_string]
