import pytest

from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster_tests.business_rules.helpers import capture_task_failure, load_files, waive_keys
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.postgres import execute_sql


def test_clean_view_excludes_violating_miscast_and_unevaluated_rows(project):
    project.define_orders(
        NEGATIVE_RULE, {"name": "large", "broken_when": "t.amount > 99", "type": "REPORT"}, load="append"
    )
    project.write_input_file("orders/1.csv", "id,amount", "1,1", "2,-2", "3,500", "4,four", ",-5")
    project.load_and_evaluate()
    project.write_input_file("orders/2.csv", "id,amount", "6,6")
    project.load_tables()
    assert project.get_clean_values() == [1, 3]
    project.evaluate_rules()
    assert project.get_clean_values() == [1, 3, 6]


def test_clean_view_excludes_only_the_superseded_row_of_a_resolved_key(project):
    project.define_orders(NEGATIVE_RULE, load="append")
    for index, amount in enumerate([1, -2, 3]):
        project.write_input_file(f"orders/{index}.csv", "id,amount", f"1,{amount}")
        project.load_and_evaluate()
    assert (project.get_flagged_keys(), project.get_clean_values("amount")) == ([], [1, 3])
    project.evaluate_rules(force=True)
    assert (project.get_flagged_keys(), project.get_clean_values("amount")) == (["1"], [1, 3])


def test_clean_view_excludes_all_rows_until_a_new_rule_has_evaluated_them(project):
    project.define_orders(NEGATIVE_RULE, load="append")
    project.write_input_file("orders/1.csv", "id,amount", "1,1")
    project.load_and_evaluate()
    project.define_orders(NEGATIVE_RULE, {"name": "large", "broken_when": "t.amount > 99", "wave": 2}, load="append")
    project.define_table("totals", {"sql": "SELECT sum(amount)::INT AS total FROM shop.orders_clean"})
    project.evaluate_rules(waves=frozenset([1]))
    assert project.get_clean_values() == []
    with pytest.raises(EtlcraftError, match="have not evaluated yet"):
        project.load_tables("totals")
    project.evaluate_rules()
    project.load_tables("totals")
    assert project.query_column("SELECT total FROM shop.totals") == [1]


def test_clean_view_includes_a_new_column(project):
    project.define_orders(NEGATIVE_RULE, load="append")
    project.write_input_file("orders/1.csv", "id,amount", "1,1")
    project.load_and_evaluate()
    project.write_input_file("orders/2.csv", "id,amount,note", "2,2,new")
    project.load_and_evaluate()
    assert project.get_clean_values("note") == ["new", None]


def test_clean_view_of_external_table_excludes_rows_changed_since_evaluation(project):
    project.define_external_orders(
        NEGATIVE_RULE, query="FROM (VALUES (1, 1, 7), (2, 2, 7), (3, -3, 7)) v(id, amount, PIPELINE_RUN_ID)"
    )
    project.evaluate_rules()
    project.invoke_cli("waive", "orders", "negative", "3", "--reason", "a refund")
    project.query_rows("UPDATE shop.orders SET amount = -2 WHERE id = 2; INSERT INTO shop.orders VALUES (4, 4, 8)")
    assert project.get_clean_values() == [1, 3]
    project.evaluate_rules(pipeline_run_id=8)
    assert project.get_clean_values() == [1, 3, 4]


def test_refresh_clean_view_keeps_an_unmanaged_view_of_the_same_name(project):
    project.define_external_orders(NEGATIVE_RULE, query="SELECT 1 AS id, 1 AS amount")
    project.query_rows("CREATE VIEW shop.orders_clean AS SELECT 99 AS id")
    project.evaluate_rules()
    assert project.get_clean_values() == [99]


@pytest.mark.parametrize("load", ["scd1", "scd2"])
def test_clean_view_excludes_merged_row_when_another_row_resolves_the_rule_key(project, load):
    project.define_orders({**NEGATIVE_RULE, "key": "customer"}, load=load)
    for index, row in enumerate(["1,-1,a", "2,2,a"]):
        project.write_input_file(f"orders/{index}.csv", "id,amount,customer", row)
        project.load_and_evaluate()
    assert (project.get_flagged_keys(), project.get_clean_values()) == ([], [2])
    project.write_input_file("orders/2.csv", "id,amount,customer", "1,1,a")
    project.load_and_evaluate()
    assert project.get_clean_values() == [1, 2]


@pytest.mark.parametrize("load", ["overwrite", "append", "scd1", "scd2"])
def test_clean_view_excludes_violating_row_after_its_correction_is_unloaded(project, load):
    project.define_orders(NEGATIVE_RULE, load=load)
    for index, rows in enumerate([("1,-1", "2,2"), ("1,1", "2,-2")]):
        project.write_input_file(f"orders/{index}.csv", "id,amount", *rows)
        project.load_and_evaluate()
    project.unload_file("1.csv")
    assert -1 not in project.get_clean_values("amount")
    project.evaluate_rules()
    assert (project.get_flagged_keys(), project.get_clean_values("amount")) == (["1"], [2])


def test_clean_view_applies_flags_of_inserted_rule_after_engine_db_is_deleted(project):
    project.define_orders(load="append")
    project.write_input_file("orders/1.csv", "id,amount", "1,-1", "2,2")
    project.prepare_engine_db()
    execute_sql(
        f"sqlite:///{project.root}/engine.db",
        """INSERT INTO CFG_BUSINESS_RULES (BUSINESS_RULE_NAME, BUSINESS_RULE_SQL, TARGET_TABLE)
        VALUES ('negative', 'SELECT 1 WHERE t.amount < 0', 'shop.orders')""",
    )
    project.load_and_evaluate()
    project.get_path("engine.db").unlink()
    project.load_and_evaluate()
    assert (project.get_flagged_keys(), project.get_clean_values()) == (["1"], [2])


@pytest.mark.parametrize(("is_evaluated", "reason"), [(False, "not evaluated yet"), (True, "'fail_above'")])
def test_load_rule_and_export_fail_while_the_clean_view_withholds_rows(project, is_evaluated, reason):
    project.define_orders({**NEGATIVE_RULE, "fail_above": "10%"}, load="append")
    project.define_table("copy", {"sql": "FROM shop.orders_clean"})
    project.replace_table("SELECT 2 AS id", "refunds")
    rule = {"name": "ordered", "sql": "SELECT 1 FROM shop.orders_clean o WHERE o.id = t.id"}
    project.define_table("refunds", {"external": True}, key="id", rules=[rule])
    project.write_csv("0.csv", "id,amount / 1,-1 / 2,2")
    project.load_tables("orders")
    if is_evaluated:
        capture_task_failure(project.evaluate_rules)

    project.assert_load_fails(reason, table="copy", error_type=EtlcraftError)
    assert reason in str(capture_task_failure(project.evaluate_rules, task="shop.refunds"))
    assert reason in project.invoke_cli("export", "shop.orders_clean", project.root / "export", exit_code=1)
    assert project.evaluate_rules("shop.refunds", step_tasks=frozenset(["shop.orders"])).flagged == 0


def define_view_over_clean_view(project):
    """Create shop.recent, a user's view that reads shop.orders_clean through another view, after a first load."""
    project.define_orders(NEGATIVE_RULE, load="append")
    load_files(project, "1,-1 / 2,2")
    project.query_rows("""
        CREATE VIEW shop."valid AS of now"(id) AS FROM orders_clean;
        CREATE VIEW shop.recent AS WITH valid AS (FROM shop."valid AS of now") FROM valid
    """)


def test_load_rule_and_export_fail_through_a_users_view_of_unevaluated_rows(project):
    define_view_over_clean_view(project)
    project.define_table("copy", {"sql": "FROM shop.recent"})
    project.define_table("recent", {"external": True}, key="id", rules=[{"name": "id", "not_null": ["id"]}])
    project.replace_table("SELECT 3 AS id", "refunds")
    rule = {"name": "ordered", "references": {"column": "id", "table": "shop.recent", "to": "id"}}
    project.define_table("refunds", {"external": True}, key="id", rules=[rule])
    project.write_csv("1.csv", "id,amount / 3,3")
    project.load_tables("orders")

    expected = "shop.recent, and through it shop.orders_clean, which hides 1 rows"
    project.assert_load_fails(expected, table="copy", error_type=EtlcraftError)
    for task in ("shop.refunds", "shop.recent"):
        assert expected in str(capture_task_failure(project.evaluate_rules, task=task))
    assert expected in project.invoke_cli("export", "shop.recent", project.root / "export", exit_code=1)
    project.evaluate_rules()
    project.load_tables("copy")
    assert (project.select_sorted(table="copy"), project.evaluate_rules("shop.refunds").flagged) == ([2, 3], 0)


def test_cursor_on_a_users_view_fetches_a_waived_row_and_is_named_by_unload(project):
    define_view_over_clean_view(project)
    project.define_table("copy", {"sql": "SELECT id FROM shop.recent", "cursor": "id"}, load="append")
    project.load_tables("copy")
    waive_keys(project, 1)
    project.load_tables("copy")
    assert project.select_sorted(table="copy") == [1, 2]
    assert "--reload shop.copy" in str(project.unload_file("0.csv").warnings)


def test_clean_view_quarantines_a_merged_file_next_to_a_row_rule_keyed_by_file(project):
    project.define_orders(
        {**NEGATIVE_RULE, "key": "SOURCE_FILE"}, {"name": "short", "row_count": {"per": "file", "min": 2}}, load="scd1"
    )
    load_files(project, "1,1 / 2,2", "3,3")
    assert project.get_clean_values() == [1, 2]
