from etlcraft_dagster_tests.support.definitions import FAILING_RULE, NEGATIVE_RULE
from etlcraft_dagster_tests.support.postgres import execute_sql

ROWS = "FROM (VALUES (71, -1, 'abc'), (82, 500, '0')) v(id, amount, note)"


def test_preview_reports_edits_renames_and_removals_without_writing(project):
    project.define_external_orders(
        NEGATIVE_RULE, {**NEGATIVE_RULE, "name": "old_name"}, {**NEGATIVE_RULE, "name": "removed"}, query=ROWS
    )
    project.evaluate_rules()
    edited = {"name": "negative", "broken_when": "t.amount > 99"}
    project.define_table(
        "orders",
        {"external": True},
        key="id",
        rules=[edited, {**NEGATIVE_RULE, "name": "new_name", "renamed_from": "old_name"}],
    )
    before = project.get_path("warehouse.duckdb").read_bytes()
    assert [" ".join(line.split()[1:]) for line in project.invoke_cli("preview").splitlines()[2:]] == [
        "negative 1 1 1 flag 82; clear 71",
        "new_name 0 0 1",
        "removed 0 1 0 clear 71",
    ]
    assert project.get_path("warehouse.duckdb").read_bytes() == before


def test_preview_reports_failing_rule(project):
    project.define_external_orders(query=ROWS)
    project.evaluate_rules()
    project.define_external_orders(FAILING_RULE, query=ROWS)
    assert "'failing' on shop.orders would fail" in project.invoke_cli("preview", "orders", exit_code=1)


def test_preview_skips_table_that_was_never_loaded(project):
    project.define_external_orders(NEGATIVE_RULE, query=ROWS)
    project.evaluate_rules()
    project.define_table("refunds", key="id", rules=[NEGATIVE_RULE])
    output = project.invoke_cli("preview")
    assert "shop.refunds has not been loaded yet" in output
    assert "negative" in output


def test_preview_reports_invalid_inserted_rule(project):
    project.define_external_orders(query=ROWS)
    project.evaluate_rules()
    project.prepare_engine_db()
    columns = "BUSINESS_RULE_NAME, BUSINESS_RULE_SQL, TARGET_TABLE"
    execute_sql(
        f"sqlite:///{project.root}/engine.db", f"INSERT INTO CFG_BUSINESS_RULES ({columns}) VALUES ('a', 'b', 'c')"
    )
    assert "TARGET_TABLE 'c' must be schema.table" in project.invoke_cli("preview", exit_code=2)
