import pytest

from etlcraft_dagster.config import DefinitionOrigin
from etlcraft_dagster.engine_db import remove_inserted_rules
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE

RULE_ROW = {
    "BUSINESS_RULE_NAME": "Very large",
    "BUSINESS_RULE_SQL": "SELECT 1 WHERE t.amount > 99",
    "TARGET_TABLE": "Shop.Orders",
}


@pytest.fixture
def insert_rule(engine_db, external_client):
    def insert_rule(**changes):
        row = RULE_ROW | changes
        external_client(f"INSERT INTO CFG_BUSINESS_RULES ({', '.join(row)}) VALUES {tuple(row.values())}")

    return insert_rule


def test_row_with_name_sql_and_target_becomes_rule(project, engine_db, insert_rule):
    project.define_external_orders(NEGATIVE_RULE)
    insert_rule()
    config = engine_db.load_effective_project(engine_db.load_effective_project(project.load_config()))
    [table] = config.tables
    assert [(rule.name, rule.type, rule.wave, table.get_rule_key(rule), rule.origin) for rule in table.rules] == [
        ("negative", "REJECT", 1, ("id",), DefinitionOrigin.YAML),
        ("Very large", "REJECT", 1, ("id",), DefinitionOrigin.ENGINE_DB),
    ]


def test_undeclared_targets_become_external_tables_in_one_task(project, engine_db, insert_rule):
    insert_rule(BUSINESS_RULE_KEY_COLUMN="a, b", TASK_ID=4)
    insert_rule(BUSINESS_RULE_KEY_COLUMN="a", TASK_ID=4, TARGET_TABLE="warehouse.shop.lines")
    config = engine_db.load_effective_project(project.load_config())
    assert [(table.id, table.source.external, table.rules[0].key) for table in config.tasks["task_4"]] == [
        ("shop.orders", True, ("a", "b")),
        ("shop.lines", True, ("a",)),
    ]
    assert remove_inserted_rules(config).tables == ()


@pytest.mark.parametrize(
    ("changes", "table", "expected_message"),
    [
        ({"TARGET_TABLE": "orders"}, "unknown.rule_1", "must be schema.table"),
        ({"TARGET_TABLE": "other.shop.orders"}, "shop.orders", "not 'other'"),
        ({"TARGET_TABLE": "shop.lines"}, "shop.lines", "has no key"),
        ({"BUSINESS_RULE_NAME": "NEGATIVE"}, "shop.orders", "clashes with rule 'negative'"),
        ({"BUSINESS_RULE_SQL": ""}, "shop.orders", "'sql' must be"),
    ],
)
def test_invalid_row_is_problem_of_its_table_only(project, engine_db, insert_rule, changes, table, expected_message):
    project.define_external_orders(NEGATIVE_RULE)
    insert_rule(**changes)
    config = engine_db.load_effective_project(project.load_config())
    [problem] = config.inserted_rule_problems[table]
    assert problem.location.startswith("CFG_BUSINESS_RULES, row 1")
    assert expected_message in problem.message
    assert [rule.name for table in config.tables for rule in table.rules] == ["negative"]


def test_yaml_rule_overrides_inserted_rule_of_same_name(project, engine_db, insert_rule):
    project.define_external_orders(NEGATIVE_RULE)
    project.replace_orders("VALUES (1, -1), (2, 500)")
    insert_rule(BUSINESS_RULE_NAME="negative")
    project.evaluate_all_tasks()
    assert project.query_rows("SELECT BUSINESS_RULE_ID, BUSINESS_RULE_KEY FROM audit.AUD_BUSINESS_RULES_RESULTS") == [
        (2, "1")
    ]


def test_inserted_rule_is_retired_by_active_flag_but_not_by_deletion(project, insert_rule, external_client):
    project.define_external_orders()
    project.replace_orders("VALUES (2, 500)")
    insert_rule()
    project.evaluate_all_tasks()
    external_client("DELETE FROM CFG_BUSINESS_RULES")
    project.evaluate_all_tasks()
    assert project.get_open_flags() == [("Very large", "2")]
    insert_rule(ACTIVE_FLAG="N")
    project.evaluate_all_tasks()
    assert project.query_rows("SELECT key, cleared_reason FROM audit.flags") == [("2", "retired")]


def test_get_deactivated_rules_omits_rule_with_active_row(engine_db, insert_rule):
    insert_rule()
    insert_rule(ACTIVE_FLAG="N")
    assert engine_db.get_deactivated_rules() == set()
    assert engine_db.get_rule_ids() == {("shop.orders", "Very large"): 1}
