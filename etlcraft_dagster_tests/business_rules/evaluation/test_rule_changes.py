import pytest

from etlcraft_dagster.business_rules import retire
from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.postgres import execute_sql

ROWS = "FROM (VALUES (1, -1, 2), (2, 5, 1)) v(id, amount, ref)"


@pytest.fixture
def flagged_project(project):
    project.define_external_orders(NEGATIVE_RULE, query=ROWS)
    project.evaluate_rules()
    return project


def test_fingerprint_ignores_whitespace_case_and_comments(project):
    project.define_orders(NEGATIVE_RULE, load="append")
    project.write_input_file("orders/1.csv", "id,amount", "1,1")
    project.load_and_evaluate()
    project.query_rows("UPDATE shop.orders SET amount = -1")
    project.define_orders({"name": "negative", "sql": "select 1\n where T.Amount<0 -- refunds"}, load="append")
    assert project.load_and_evaluate().flagged == 0


def test_changed_rule_type_updates_open_flags(flagged_project):
    flagged_project.define_external_orders({**NEGATIVE_RULE, "type": "report"}, query=ROWS)
    flagged_project.evaluate_rules()
    assert flagged_project.query_rows("SELECT type, cleared_at FROM audit.flags") == [("REPORT", None)]


def test_changed_key_columns_clear_flags_as_gone(flagged_project):
    flagged_project.define_external_orders(
        NEGATIVE_RULE, query="FROM (VALUES (1, 5, 2), (2, -1, 1)) v(id, amount, ref)", key="ref"
    )
    flagged_project.evaluate_rules()
    assert flagged_project.get_flag_history() == [("1", "gone"), ("1", None)]


@pytest.mark.parametrize("old_name", ["negative", "Negative"])
def test_renamed_rule_keeps_flags_and_waivers(flagged_project, old_name):
    flagged_project.invoke_cli("waive", "orders", "negative", "1", "--reason", "a refund")
    flagged_project.define_external_orders(
        {**NEGATIVE_RULE, "name": "below zero", "renamed_from": old_name}, query=ROWS
    )
    assert [flagged_project.evaluate_rules().flagged, flagged_project.evaluate_rules().flagged] == [0, 0]
    assert flagged_project.query_rows("SELECT rule, key, waived FROM audit.flags") == [("below zero", "1", True)]


def test_run_retires_flags_of_removed_table(flagged_project):
    flagged_project.get_path("tables/orders.yaml").unlink()
    flagged_project.define_table("other", {"external": True})
    assert [(outcome.status, outcome.cleared) for outcome in flagged_project.evaluate_rules("other").outcomes] == [
        ("RETIRED", 1)
    ]
    assert flagged_project.get_flag_history() == [("1", "retired")]


def test_inserted_rule_is_retired_only_by_its_active_flag(flagged_project):
    engine_db = f"sqlite:///{flagged_project.root}/engine.db"
    insert = """INSERT INTO CFG_BUSINESS_RULES (BUSINESS_RULE_NAME, BUSINESS_RULE_SQL, BUSINESS_RULE_TYPE,
        BUSINESS_RULE_KEY_COLUMN, TARGET_TABLE, SEQUENCE_NUMBER, ACTIVE_FLAG)
        VALUES ('large', 'SELECT 1 WHERE t.amount > 1', 'REPORT', 'id', 'shop.orders', 1, '{}')"""
    flagged_project.prepare_engine_db()
    execute_sql(engine_db, insert.format("Y"))
    flagged_project.evaluate_rules()
    for file in flagged_project.root.glob("engine.db*"):
        file.unlink()
    flagged_project.evaluate_rules()
    assert flagged_project.get_open_flags() == [("large", "2"), ("negative", "1")]
    flagged_project.prepare_engine_db()
    execute_sql(engine_db, insert.format("N"))
    flagged_project.evaluate_rules()
    assert flagged_project.get_open_flags() == [("negative", "1")]


def test_retire_clears_flags_when_no_table_remains(flagged_project):
    flagged_project.get_path("tables/orders.yaml").unlink()
    with EngineDb(flagged_project.load_config()) as engine_db:
        assert retire(flagged_project.load_config(), engine_db).cleared == 1
    assert flagged_project.get_flag_history() == [("1", "retired")]


def test_fingerprint_distinguishes_string_from_identifier(project):
    project.write_input_file("orders/1.csv", "id,amount,note,state", "1,1,state,open")
    for operand, keys in [('"state"', []), ("'state'", ["1"])]:
        project.define_orders({"name": "same", "broken_when": f"t.note = {operand}"}, load="append")
        project.load_and_evaluate()
        assert project.get_flagged_keys() == keys
