"""The behaviour that both types of target share."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from etlcraft_dagster.business_rules import TaskFailedError
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.pipeline import Incident, IncidentLog, send_notifications
from etlcraft_dagster_tests.pipeline.publishing.helpers import TargetFixture
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.postgres import execute_sql


def test_target_follows_waivers_expiry_rule_edits_and_unloads(project, target):
    project.define_orders(NEGATIVE_RULE, load="append")
    target.load_and_publish("1.csv", "id,amount / 1,-1 / 2,2")
    assert "shop.orders (rows written: 2)" in target.load_and_publish("2.csv", "id,amount / 3,3 / 4,400")
    assert target.select_ids() == [2, 3, 4]

    project.invoke_cli("waive", "orders", "negative", "1", "--reason", "refund")
    target.publish()
    assert target.select_ids() == [1, 2, 3, 4]
    assert target.execute_sql("SELECT key, waived FROM audit.flags") == [("1", True)]

    project.query_rows("UPDATE audit.AUD_WAIVERS SET VALID_UNTIL = '2020-01-01'")
    target.publish()
    assert target.select_ids() == [2, 3, 4]
    assert target.execute_sql("SELECT key, waived FROM audit.flags") == [("1", False)]

    project.define_orders({"name": "negative", "broken_when": "t.amount > 99"}, load="append")
    assert "'negative' has not evaluated" in target.publish()
    project.evaluate_rules()
    target.publish()
    assert target.select_ids() == [1, 2, 3]

    project.unload_file("2.csv")
    project.evaluate_rules()
    target.publish()
    assert target.select_ids() == [1, 2]


@pytest.mark.parametrize("threshold", [0, "10%"])
def test_table_above_its_threshold_keeps_last_version_until_waived(project, target, threshold):
    project.define_orders(NEGATIVE_RULE | {"fail_above": threshold, "type": "REPORT"})
    target.load_and_publish("all.csv", "id,amount / 1,1")
    project.write_csv("all.csv", "id,amount / 2,2 / 3,-3")
    with pytest.raises(TaskFailedError):
        project.load_and_evaluate()
    assert "'negative' is above its fail_above" in target.publish()
    assert target.select_ids() == [1]
    assert target.execute_sql("SELECT key FROM audit.flags") == [("3",)]

    project.invoke_cli("waive", "orders", "negative", "3", "--reason", "refund")
    target.publish()
    assert target.select_ids() == [2, 3]


def test_table_is_withheld_until_its_load_and_all_rules_succeed(project):
    target = TargetFixture(project)
    project.define_orders(NEGATIVE_RULE | {"type": "REPORT"}, load="append")
    target.load_and_publish("1.csv", "id,amount / 1,1")
    project.write_csv("2.csv", "id,amount / 2,2")
    project.load_tables()
    assert "'negative' has not evaluated" in target.publish()

    project.define_orders({"name": "failing", "broken_when": "t.SOURCE_FILE::INT < 0", "type": "REPORT"}, load="append")
    with pytest.raises(TaskFailedError):
        project.evaluate_rules()
    assert "'failing' failed" in target.publish()

    project.define_orders({"name": "misspelled", "broken_when": "t.amuont < 0"}, load="append")
    assert "rules is invalid" in target.publish()

    project.define_orders(load="append")
    send_notifications(project.load_config(), (), {Incident("load", "shop.orders"): True})
    assert "last load failed" in target.publish()
    assert target.select_ids() == [1]


def test_table_level_rules_withhold_a_file_or_the_table(project, target):
    rules = [
        {"name": "file_size", "row_count": {"min": 2, "per": "file"}},
        {"name": "total", "metric": {"value": "sum(t.id)", "max": 10}, "fail_above": 0},
        {"name": "fresh", "freshness": {"max_age": "1h"}},
    ]
    project.define_table("orders", {"columns": {"id": "long"}}, load="append", rules=rules)
    target.load_and_publish("1.csv", "id / 1 / 2")
    target.load_and_publish("2.csv", "id / 3")
    assert target.select_ids() == [1, 2]
    project.write_csv("3.csv", "id / 40 / 50")
    with pytest.raises(TaskFailedError):
        project.load_and_evaluate()
    assert "'total' is above its fail_above" in target.publish()
    assert target.select_ids() == [1, 2]


def test_added_retyped_and_removed_columns_are_published(project, target):
    project.define_external_orders()
    target.configure(tables=["orders"])
    for query in ("SELECT 1 AS id", "SELECT 1 AS id, 'a' AS note", "SELECT 'x' AS id, 2 AS note", "SELECT 3 AS id"):
        project.replace_table(query)
        target.publish()
        assert target.execute_sql("SELECT * FROM shop.orders") == project.query_rows(query)


@pytest.mark.parametrize(
    "values", [("NULL::INT[]", "[]::INT[]", "[NULL]::INT[]"), ("0::HUGEINT", "-1::HUGEINT"), ("[[1], [2]]", "[[1, 2]]")]
)
def test_values_with_equal_duckdb_hashes_are_detected_as_changes(project, values):
    target = TargetFixture(project)
    project.define_external_orders()
    target.configure(tables=["orders"])
    for value in values:
        project.replace_table(f"SELECT 1 AS id, {value} AS value")
        target.publish()
        assert target.execute_sql("FROM shop.orders") == project.query_rows("FROM shop.orders")


def test_rows_changed_or_dropped_by_another_program_are_restored(project, target):
    project.define_orders()
    target.load_and_publish("1.csv", "id,amount / 1,1 / 2,2")
    for statement in (
        "UPDATE shop.orders SET id = 7",
        "DELETE FROM shop.orders WHERE id = 1",
        "DROP TABLE shop.orders",
    ):
        target.execute_sql(statement, read_only=False)
        target.publish()
        assert target.select_ids() == [1, 2]


def test_table_of_another_program_fails_publication_and_begins_incident(project, target):
    project.define_orders(load="append")
    target.load_and_publish("1.csv", "id,amount / 1,1")
    target.execute_sql("CREATE TABLE shop.stores AS SELECT 7 AS id", read_only=False)
    project.define_table("stores", {"sql": "SELECT 8 AS id"})
    project.write_csv("2.csv", "id,amount / 2,2")
    project.load_tables()
    assert "shop.stores that etlcraft did not create" in target.publish(exit_code=1)
    assert (target.select_ids(), target.select_ids("stores")) == ([1], [7])
    assert [incident.kind for incident in IncidentLog.read(project.load_config()).active] == ["publish"]

    target.execute_sql("DROP TABLE shop.stores", read_only=False)
    target.publish()
    assert (target.select_ids(), target.select_ids("stores")) == ([1, 2], [8])
    assert not IncidentLog.read(project.load_config()).active


def test_target_has_no_evidence(project, target):
    project.define_orders(NEGATIVE_RULE)
    target.load_and_publish("1.csv", "id,amount / 1,-987654321 / 2,2")
    assert "987654321" in str(project.query_rows("FROM audit.flag_evidence"))
    query = "SELECT table_schema, table_name FROM information_schema.tables WHERE table_schema IN ('audit', 'shop')"
    rows = [target.execute_sql(f"SELECT * FROM {schema}.{table}") for schema, table in target.execute_sql(query)]
    assert "negative" in str(rows)
    assert "987654321" not in str(rows)


ROWS = st.lists(st.tuples(st.sampled_from(["NULL", "''", "'a'", r"'\.'"]), st.integers(0, 2), st.integers(1, 3)))


@settings(max_examples=4)
@given(st.lists(ROWS, min_size=3, max_size=4))
@example([[("NULL", 0, 1), ("''", 0, 1), ("NULL", 0, 1)], [("NULL", 0, 1), ("''", 0, 1)], [("NULL", 0, 1)], []])
@example([[("NULL", 0, 1)], [("NULL", 0, 2)]])
def test_postgres_table_equals_source_after_any_changes(create_project, postgres_server, versions):
    project = create_project()
    target = TargetFixture(project, f"{postgres_server}/postgres")
    target.configure(tables=["orders"])
    project.define_external_orders()
    for rows in versions:
        values = "".join(f", ({key}, {amount}, {run_id})" for key, amount, run_id in rows)
        project.replace_table(f"FROM (VALUES ('', 0, 0){values}) v(id, amount, PIPELINE_RUN_ID) OFFSET 1")
        target.publish()
        expected_rows = project.query_rows("FROM shop.orders")
        assert sorted(target.execute_sql("TABLE shop.orders"), key=str) == sorted(expected_rows, key=str)
    execute_sql(target.url, "DROP SCHEMA shop, audit CASCADE")


@pytest.mark.parametrize(
    ("targets", "expected_message"),
    [
        ([{}], "either 'path' or 'connection'"),
        ([{"connection": "missing"}], "has no 'missing'"),
        ([{"connection": "lite"}], "is not PostgreSQL"),
        ([{"path": "./warehouse.duckdb"}], "already writes to"),
        ([{"path": "a.duckdb"}, {"path": "b/../a.duckdb"}], "already writes to"),
        ([{"path": "a.duckdb"}, {"path": "a.duckdb"}], "listed twice"),
        ([{"path": "shop.duckdb"}], "name of the schema 'shop'"),
        ([{"path": "s3://bucket/a.duckdb"}], "local file"),
        ([{"path": "a.duckdb", "tables": ["shop.order"]}], "Did you mean 'shop.orders'"),
        ([{"path": "a.duckdb", "tables": ["remote"]}], "in another database"),
        ([{"path": "${UNSET_TARGET_PATH}"}], "UNSET_TARGET_PATH is not set"),
    ],
)
def test_invalid_target_is_rejected(project, targets, expected_message):
    project.define_orders()
    project.define_table("remote", {"external": True, "connection": "lite"})
    project.write_settings(connections={"lite": "sqlite:///a.db"}, publish=targets)
    with pytest.raises(DefinitionError, match=f"etlcraft.yaml:1.*{expected_message}"):
        project.load_config()


def test_table_is_withheld_if_it_exceeds_a_percentage_set_after_its_run(project):
    target = TargetFixture(project)
    project.define_orders(NEGATIVE_RULE)
    project.write_csv("all.csv", "id,amount / 1,-1 / 2,2")
    project.load_and_evaluate()
    project.define_orders(NEGATIVE_RULE | {"fail_above": "10%"})
    assert "'negative' is above its fail_above" in target.publish()


def test_users_table_with_the_name_of_the_clean_view_is_not_published_in_its_place(project):
    project.define_orders(NEGATIVE_RULE)
    project.replace_table("SELECT 1 AS id, -1 AS amount", "orders_clean")
    output = TargetFixture(project).load_and_publish("all.csv", "id,amount / 1,-1 / 2,2")
    assert "shop.orders is not updated: another table or view has the name of its clean view" in output
