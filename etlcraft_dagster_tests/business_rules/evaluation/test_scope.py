import pytest

from etlcraft_dagster_tests.business_rules.helpers import capture_task_failure
from etlcraft_dagster_tests.support.definitions import FAILING_RULE, NEGATIVE_RULE

RUNS = "FROM (VALUES (1, -1, '0', 7), (2, -2, '0', 8)) v(id, amount, note, PIPELINE_RUN_ID)"
BLOCKED = {"name": "blocked", "sql": "SELECT 1 FROM shop.blocked b WHERE b.id = t.id"}


def append_files(project, *contents):
    for index, lines in enumerate(contents):
        project.write_input_file(f"orders/{index}.csv", "id,amount", *lines.split())
        project.load_and_evaluate()


@pytest.mark.parametrize(("scope", "expected_keys"), [("run", ["1"]), ("flagged", []), ("table", ["2"])])
def test_scope_determines_effect_of_lookup_table_change(project, scope, expected_keys):
    project.query_rows("CREATE SCHEMA shop; CREATE TABLE shop.blocked AS SELECT 1 AS id")
    project.define_orders({**BLOCKED, "scope": scope}, load="append")
    append_files(project, "1,1 2,2")
    project.query_rows("UPDATE shop.blocked SET id = 2")
    project.load_and_evaluate()
    assert project.get_flagged_keys() == expected_keys


def test_overwrite_table_is_evaluated_in_full_with_unchanged_files(project):
    project.query_rows("CREATE SCHEMA shop; CREATE TABLE shop.blocked AS SELECT 1 AS id")
    project.define_orders(BLOCKED)
    append_files(project, "1,1 2,2")
    project.query_rows("UPDATE shop.blocked SET id = 2")
    project.load_and_evaluate()
    assert project.get_flagged_keys() == ["2"]


def test_row_outside_scope_cannot_fail_rule(project):
    project.define_external_orders(FAILING_RULE, NEGATIVE_RULE, query=RUNS)
    project.evaluate_rules()
    project.query_rows("UPDATE shop.orders SET note = if(id = 1, 'abc', '5')")
    assert project.evaluate_rules(pipeline_run_id=8).flagged == 1


def test_missed_external_run_is_evaluated_with_the_next(project):
    project.define_external_orders(FAILING_RULE, {**NEGATIVE_RULE, "wave": 2}, query=RUNS)
    project.evaluate_rules()
    project.query_rows("INSERT INTO shop.orders VALUES (3, -3, 'abc', 9), (4, -4, '0', 10), (5, -5, '0', 11)")
    capture_task_failure(project.evaluate_rules, pipeline_run_id=9)
    project.query_rows("UPDATE shop.orders SET note = '0'")
    project.evaluate_rules(pipeline_run_id=10)
    assert project.get_flagged_keys() == ["1", "2", "3", "4"]


def test_external_run_ids_may_be_strings(project):
    project.define_external_orders(NEGATIVE_RULE, query="SELECT 1 AS id, 1 AS amount, 'manual' AS pipeline_run_id")
    project.evaluate_rules()
    project.query_rows("INSERT INTO shop.orders VALUES (2, -2, '9'), (3, -3, 'manual')")
    project.evaluate_rules(pipeline_run_id=9)
    assert project.get_flagged_keys() == ["2"]


def test_manually_deleted_row_clears_flag_as_gone(project):
    project.define_orders(NEGATIVE_RULE, load="append")
    append_files(project, "1,-1 2,-2")
    project.query_rows("DELETE FROM shop.orders WHERE id = 1")
    append_files(project, "1,-1 2,-2", "3,3")
    assert project.get_flag_history() == [("1", "gone"), ("2", None)]


def test_manually_inserted_row_is_evaluated(project):
    project.define_orders(NEGATIVE_RULE, load="append")
    append_files(project, "1,1")
    project.query_rows("INSERT INTO shop.orders (id, amount) VALUES (2, -2)")
    project.load_and_evaluate()
    assert (project.get_flagged_keys(), project.get_clean_values()) == (["2"], [1])


def test_unload_reevaluates_each_key_on_its_latest_remaining_load(project):
    project.define_orders(NEGATIVE_RULE, load="append")
    append_files(project, "1,-1 2,2 3,-3", "3,3", "1,1 2,-2 4,-4")
    project.unload_file("2.csv")
    project.load_and_evaluate()
    assert project.get_flag_history() == [("1", "mended"), ("1", None), ("2", "mended"), ("3", "mended"), ("4", "gone")]
    assert project.get_clean_values("amount") == [2, 3]


def test_rules_succeed_before_first_input_file(project):
    project.define_orders(NEGATIVE_RULE, load="append")
    assert [outcome.status for outcome in project.load_and_evaluate().outcomes] == ["SUCCESS"]
