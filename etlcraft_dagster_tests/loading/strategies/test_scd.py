from datetime import datetime

import pytest

from etlcraft_dagster.errors import DefinitionError

BOTH_MODES = pytest.mark.parametrize(("mode", "current_table"), [("scd1", "orders"), ("scd2", "orders_current")])
DATE_SOURCE = {"columns": {"at": "date"}}
VERSION_COLUMNS = 'id, day(VALID_FROM), day(VALID_TO), v, day("at")'


def load_files(project, *contents):
    for content in contents:
        project.write_csv(f"{len(list(project.root.glob('landing/orders/*')))}.csv", content)
        result = project.load_table()
    return result


@BOTH_MODES
def test_merge_writes_only_new_and_changed_rows(project, mode, current_table):
    project.define_table("orders", key="ID", load=mode)
    result = load_files(project, "id,v / 1,a / 2,b / 3,c", "id,v / 1,a / 2,B / 4,d / 4,d")
    assert (result.rows_read, result.rows_loaded) == (4, 2)
    assert project.select_sorted("id, v, PIPELINE_RUN_ID", current_table) == [
        ("1", "a", 1),
        ("2", "B", 2),
        ("3", "c", 1),
        ("4", "d", 2),
    ]


def test_merge_distinguishes_null_from_empty_string(project):
    project.define_table("orders", key="id", load="scd2")
    for number, value in enumerate(['""', "null", "null", '""']):
        project.write_file(
            f"landing/orders/{number}.jsonl", f'{{"id": 1, "v": {value}, "nested": {{"list": [{value}]}}}}'
        )
    project.load_table()
    assert project.query_column("SELECT v FROM shop.orders ORDER BY VALID_FROM") == ["", None, ""]


@BOTH_MODES
@pytest.mark.parametrize(
    ("content", "expected_keys"),
    [("a,b,v / 1,x,5 / 1,x,6 / 1,y,7", "a=1, b=x."), ("a,b,v / 1,,5 / 2,x,5", "a=1, b=null.")],
)
def test_merge_error_lists_conflicting_and_null_keys(project, mode, current_table, content, expected_keys):
    project.define_table("orders", key=["a", "b"], load=mode)
    project.write_csv("1.csv", content)
    project.assert_load_fails("1.csv", expected_keys)


def test_unknown_key_column_raises_definition_error(project):
    project.define_table("orders", key="idd", load="scd1")
    project.write_csv("1.csv", "id / 1")
    project.assert_load_fails("tables/orders.yaml:", "Did you mean 'id'?", error_type=DefinitionError)


def test_merge_accepts_changes_only_to_latest_file(project):
    project.define_table("orders", key="id", load="scd1")
    project.write_csv("9.csv", "id,v / 1,a")
    project.write_csv("10.csv", "id,v / 1,b")
    project.load_table()
    project.write_csv("10.csv", "id,v / 1,c")
    project.load_table()
    project.write_csv("9.csv", "id,v / 1,d")
    project.assert_load_fails("9.csv", "10.csv", "--reload")
    assert project.select_sorted("v") == ["c"]


def test_out_of_order_file_is_merged_with_warning(project):
    project.define_table("orders", key="id", load="scd1")
    project.write_csv("2.csv", "id,v / 1,b")
    project.load_table()
    project.write_csv("1.csv", "id,v / 1,a")
    assert "order_by" in project.load_table().warnings[0]


@BOTH_MODES
def test_merge_counts_older_rows_as_late(project, mode, current_table):
    project.define_table("orders", DATE_SOURCE, key="id", load=mode, order_by="at")
    result = load_files(project, "id,v,at / 1,b,2026-03-09", "id,v,at / 1,a,2026-03-02 / 2,a,2026-03-02 / 3,a,")
    assert (result.late_rows, project.select_sorted("id, v", current_table)) == (
        1,
        [("1", "b"), ("2", "a"), ("3", "a")],
    )


def test_rows_of_one_key_in_one_file_become_versions(project):
    project.define_table("orders", DATE_SOURCE, key="id", load="scd2", order_by="at")
    days = " / ".join(f"1,{v},2026-03-0{day}" for v, day in ("a1", "a3", "c7", "b4", "b5", "a6"))
    assert load_files(project, "id,v,at / 1,a,2026-03-02", f"id,v,at / {days}").late_rows == 1
    assert project.select_sorted(VERSION_COLUMNS) == [
        ("1", 2, 4, "a", 3),
        ("1", 4, 6, "b", 5),
        ("1", 6, 7, "a", 6),
        ("1", 7, None, "c", 7),
    ]


@pytest.mark.parametrize(("condition", "run_id"), [("t.v = ''", 1), ('t."at" > current_date', 2)])
def test_order_by_update_sets_run_id_only_if_rule_reads_column(project, condition, run_id):
    project.define_table(
        "orders", DATE_SOURCE, key="id", load="scd2", order_by="at", rules=[{"name": "r", "broken_when": condition}]
    )
    load_files(project, "id,v,at / 1,a,2026-03-01", "id,v,at / 1,a,2026-03-05")
    assert project.select_sorted(f"{VERSION_COLUMNS}, PIPELINE_RUN_ID") == [("1", 1, None, "a", 5, run_id)]


def test_numeric_strings_are_ordered_numerically(project):
    project.define_table("orders", key="id", load="scd1", order_by="version")
    load_files(project, "id,v,version / 1,nine,9 / 2,nine,9 / 2,ten,10", "id,v,version / 1,ten,10")
    assert project.select_sorted("v") == ["ten", "ten"]


@pytest.mark.parametrize(
    ("source", "value", "expected_hint"),
    [({}, "31/01/2026", "'format'"), ({}, "Jan 5 2026", "'format'"), (DATE_SOURCE, "soon", "id=3")],
)
def test_unsortable_order_by_is_rejected(project, source, value, expected_hint):
    project.define_table("orders", source, key="id", load="scd1", order_by="at")
    project.write_csv("1.csv", f"id,at / 1,2026-03-01 / 2,2026-03-01 / 3,{value}")
    project.assert_load_fails("'at'", expected_hint)


@BOTH_MODES
def test_missing_keys_are_closed_and_can_return(project, mode, current_table):
    project.define_table("orders", key="id", load=mode, missing_keys="close")
    load_files(project, "id / 1 / 2", "id / 1")
    assert project.select_sorted(table=current_table) == ["1"]
    assert project.query_column("SELECT ROWS_REMOVED FROM audit.AUD_LOADS") == [0, 1]
    load_files(project, "id / 2 / 1")
    assert project.select_sorted(table=current_table) == ["1", "2"]
    project.write_csv("9.csv", "id")
    project.assert_load_fails("9.csv", "missing_keys")


def test_returning_key_with_old_date_does_not_overlap_closed_version(project):
    project.define_table("orders", DATE_SOURCE, key="id", load="scd2", order_by="at", missing_keys="close")
    load_files(project, "id,at / 1,2020-01-01", "id,at / 2,2020-01-01", "id,at / 1,2020-01-01")
    first, second = project.select_sorted("VALID_FROM, VALID_TO", "orders WHERE id = '1'")
    assert first[0] == datetime(2020, 1, 1) < first[1] < second[0]


def test_snapshot_closes_keys_on_its_date_and_late_snapshot_is_ignored(project):
    source = {"files": "landing/orders/{at}.csv", **DATE_SOURCE}
    project.define_table("orders", source, key="id", load="scd2", order_by="at", missing_keys="close")
    for day, rows in ((1, "1,a / 2,a"), (4, "1,a / 3,a"), (2, "2,a")):
        project.write_csv(f"2026-03-0{day}.csv", f"id,v / {rows}")
        result = project.load_table()
    assert result.late_rows == 1
    assert project.select_sorted(VERSION_COLUMNS) == [
        ("1", 1, None, "a", 4),
        ("2", 1, 4, "a", 1),
        ("3", 4, None, "a", 4),
    ]


@BOTH_MODES
def test_err_col_is_updated_without_new_version(project, mode, current_table):
    project.define_table("orders", {"columns": {"n": "long"}}, key="id", load=mode)
    load_files(project, "id,n / 1,x / 2,2 / 3,3", "id,n / 1,")
    assert project.select_sorted("len(errCol), PIPELINE_RUN_ID") == [(0, 1), (0, 1), (0, 2)]


def test_new_column_changes_only_rows_with_values(project):
    project.define_table("orders", key="id", load="scd2")
    load_files(project, "id / 1 / 2", "id,more / 1, / 2,x")
    assert project.select_sorted("id, more, PIPELINE_RUN_ID", "orders_current") == [("1", None, 1), ("2", "x", 2)]


def test_unmanaged_current_view_is_not_replaced(project):
    project.define_table("orders", key="id", load="scd2")
    project.write_csv("1.csv", "id / 1")
    project.query_rows("CREATE SCHEMA shop; CREATE VIEW shop.orders_current AS SELECT 1")
    project.assert_load_fails("shop.orders_current", "did not create")
