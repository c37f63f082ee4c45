from datetime import datetime

import pytest

from etlcraft_dagster.business_rules import TaskFailedError
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.docs import extract_code_blocks
from etlcraft_dagster_tests.support.postgres import POSTGRES_PASSWORD, execute_sql

SCHEMA = (
    "CREATE TABLE CFG_TASKS (TASK_ID BIGINT, TASK_CODE VARCHAR, ACTIVE_FLAG VARCHAR)",
    "INSERT INTO CFG_TASKS VALUES (1, 'daily', 'Y'), (2, 'weekly', 'Y'), (3, 'other', 'Y'), (4, 'old', 'N')",
    """CREATE TABLE CFG_BUSINESS_RULES (BUSINESS_RULE_ID BIGINT, BUSINESS_RULE_NAME VARCHAR, PIPELINE_ID BIGINT,
        TASK_ID BIGINT, BUSINESS_RULE_SQL VARCHAR, BUSINESS_RULE_TYPE VARCHAR, BUSINESS_RULE_KEY_COLUMN VARCHAR,
        TARGET_TABLE VARCHAR, SEQUENCE_NUMBER BIGINT, ACTIVE_FLAG VARCHAR)""",
    """CREATE TABLE AUD_BUSINESS_RULES_RESULTS (BUSINESS_RULE_ID BIGINT, BUSINESS_RULE_KEY VARCHAR,
        ACTIVE_FLAG VARCHAR, START_DATE TIMESTAMPTZ)""",
)


class EtlCraftDatabase:
    def __init__(self, url):
        self.url = url
        for statement in SCHEMA:
            execute_sql(url, statement)

    def insert_rule(self, rule_id, name="negative", *, task=1, table="shop.orders", sql=None, wave=1, active="Y"):
        sql = (sql or "SELECT 1 WHERE t.amount < 0").replace("'", "''")
        values = f"{rule_id}, '{name}', 5, {task}, '{sql}', 'REPORT', 'id', '{table}', {wave}, '{active}'"
        execute_sql(self.url, f"INSERT INTO CFG_BUSINESS_RULES VALUES ({values})")

    def insert_flag(self, rule_id, key, active="Y", flagged_at="2025-03-01 12:00:00+02:00"):
        execute_sql(
            self.url, f"INSERT INTO AUD_BUSINESS_RULES_RESULTS VALUES ({rule_id}, '{key}', '{active}', '{flagged_at}')"
        )


@pytest.fixture(params=["sqlite", "postgres"])
def source_db(request, project):
    is_postgres = request.param == "postgres"
    return EtlCraftDatabase(
        request.getfixturevalue("postgres_url") if is_postgres else f"sqlite:///{project.root}/source.db"
    )


def migrate_to_current_schema(source_db, table_rule_ids=(0,)):
    for statement in (
        """CREATE TABLE CFG_TABLES AS SELECT 1 AS TABLE_ID, 'dwh' AS CATALOG_NAME, 'shop' AS SCHEMA_NAME,
            'orders' AS TABLE_NAME, 'Y' AS ACTIVE_FLAG UNION ALL SELECT 2, NULL, 'shop', 'lines', 'Y'
            UNION ALL SELECT 3, NULL, 'shop', 'retired', 'N'""",
        "ALTER TABLE CFG_BUSINESS_RULES ADD TARGET_TABLE_ID BIGINT",
        "ALTER TABLE CFG_BUSINESS_RULES ADD BUSINESS_RULE_LEVEL VARCHAR DEFAULT 'ROW'",
        """UPDATE CFG_BUSINESS_RULES SET TARGET_TABLE_ID =
            (SELECT TABLE_ID FROM CFG_TABLES WHERE 'shop.' || TABLE_NAME = TARGET_TABLE)""",
        "ALTER TABLE CFG_BUSINESS_RULES DROP COLUMN TARGET_TABLE",
        f"""UPDATE CFG_BUSINESS_RULES SET BUSINESS_RULE_LEVEL = 'TABLE', BUSINESS_RULE_KEY_COLUMN = NULL
            WHERE BUSINESS_RULE_ID IN ({", ".join(map(str, table_rule_ids))})""",
    ):
        execute_sql(source_db.url, statement)


def run_import(project, source_db, *options):
    output = project.invoke_cli("import", "etl-craft", source_db.url, *options)
    assert POSTGRES_PASSWORD not in output
    return output


def test_import_writes_documented_yaml(project, source_db):
    source_db.insert_rule(1, table="dwh.shop.orders", wave=20)
    project.write_settings(connections={"dwh": "sqlite:///dwh.db"})
    run_import(project, source_db, "--connection", "dwh")
    assert (
        project.get_path("tables/shop/orders.yaml").read_text()
        == extract_code_blocks("from-etl-craft.md", "yaml")[0].content
    )


def test_import_substitutes_only_pipeline_id_in_sql(project, source_db):
    source_db.insert_rule(1, sql="SELECT 1 -- it's odd\r\nWHERE ':pipeline_id%' < :pipeline_id::text")
    run_import(project, source_db)
    assert (
        project.load_config().get_table("orders").rules[0].sql
        == "SELECT 1 -- it's odd\nWHERE ':pipeline_id%' < 5::text"
    )


def test_imported_flags_keep_timestamp_and_clear_normally(project, source_db):
    source_db.insert_rule(1)
    source_db.insert_flag(1, "1")
    source_db.insert_flag(1, "1", flagged_at="2025-04-01 00:00:00+00:00")
    source_db.insert_flag(1, "2")
    source_db.insert_flag(1, "3", active="N")
    assert "open flags: 2" in run_import(project, source_db)
    project.replace_orders("VALUES (1, -1), (2, 2)")
    project.evaluate_all_tasks()
    assert "open flags: 0" in run_import(project, source_db)
    assert project.query_rows("SELECT key, type, flagged_at, cleared_reason FROM audit.flags ORDER BY 1") == [
        ("1", "REPORT", datetime(2025, 3, 1, 10), None),
        ("2", "REPORT", datetime(2025, 3, 1, 10), "mended"),
    ]


def test_import_merges_tasks_sharing_a_table_and_renames_duplicate_rules(project, source_db):
    source_db.insert_rule(1)
    source_db.insert_rule(2, task=2, table="SHOP.Orders")
    source_db.insert_rule(3, task=2, table="shop.lines")
    source_db.insert_rule(4, "errCol", task=3, table="shop.stock")
    source_db.insert_flag(1, "a")
    source_db.insert_flag(2, "b")
    assert "The tasks daily, weekly share tables" in run_import(project, source_db)
    assert [(table.id, table.task, [rule.name for rule in table.rules]) for table in project.load_config().tables] == [
        ("shop.lines", "daily", ["negative"]),
        ("shop.orders", "daily", ["negative", "negative_weekly"]),
        ("shop.stock", "other", ["errCol_other"]),
    ]
    assert project.get_open_flags() == [("negative", "a"), ("negative_weekly", "b")]


def test_import_reports_skipped_and_invalid_rules(project, source_db):
    source_db.insert_rule(1, "counts", sql="SELECT count(*) FROM shop.orders")
    source_db.insert_rule(2, "off", active="N")
    source_db.insert_rule(3, "in_an_old_task", task=4)
    source_db.insert_rule(4, "no_schema", table="orders")
    source_db.insert_flag(2, "a")
    output = run_import(project, source_db)
    assert [line.split("'")[1] for line in output.splitlines() if line.startswith(("Skipped", "To fix"))] == [
        *("off", "in_an_old_task", "no_schema", "counts")
    ]
    assert project.get_open_flags() == []


def test_import_converts_row_rules_of_current_schema(project, source_db):
    source_db.insert_rule(1, sql="SELECT id FROM $$rows_in_scope t WHERE t.amount < 0; -- refunds")
    source_db.insert_rule(2, "largest", sql="SELECT t.id FROM shop.orders t ORDER BY t.amount DESC LIMIT 1")
    source_db.insert_rule(3, "other_task", sql="SELECT id FROM $$rows_in_scope WHERE TASK_RUN_ID <> :task_run_id")
    source_db.insert_rule(4, "correlated", sql="SELECT 1 WHERE t.amount = 2")
    source_db.insert_rule(5, "on_retired_table", table="shop.retired")
    source_db.insert_flag(1, "1")
    migrate_to_current_schema(source_db)
    output = run_import(project, source_db)
    assert "'on_retired_table': its table is inactive" in output
    assert "tables: 1, rules: 4, open flags: 1" in output
    project.replace_table("FROM (VALUES (1, -1, 900), (2, 2, NULL), (3, 3, NULL)) v(id, amount, TASK_RUN_ID)")
    project.evaluate_all_tasks()
    assert project.get_open_flags() == [("correlated", "2"), ("largest", "3"), ("negative", "1"), ("other_task", "1")]


def test_import_converts_table_rules_to_metrics(project, source_db):
    row_count_sql = (
        "SELECT CASE WHEN count(*) > {} THEN 'Y' ELSE 'N' END AS PASSED, 1 AS OBSERVED FROM $$rows_in_scope;"
    )
    source_db.insert_rule(1, "passes", sql=row_count_sql.format(1))
    source_db.insert_rule(2, "rejects", sql=row_count_sql.format(2))
    source_db.insert_rule(3, "no_row", sql="SELECT 'Y' AS PASSED WHERE 1 = 0")
    source_db.insert_rule(4, "two_rows", sql="SELECT 'Y' AS PASSED FROM shop.orders -- one for each order")
    execute_sql(source_db.url, "UPDATE CFG_BUSINESS_RULES SET BUSINESS_RULE_TYPE = 'REJECT' WHERE BUSINESS_RULE_ID < 3")
    migrate_to_current_schema(source_db, table_rule_ids=(1, 2, 3, 4))
    assert "To fix" not in run_import(project, source_db)
    project.replace_orders("VALUES (1, -1), (2, 2)")
    with pytest.raises(TaskFailedError) as raised:
        project.evaluate_all_tasks()
    assert [outcome.rule for outcome in raised.value.result.outcomes if outcome.fails_task] == ["rejects"]
    assert project.get_open_flags() == [("no_row", "*"), ("rejects", "*"), ("two_rows", "*")]


def test_import_overwrites_no_file(project, source_db):
    project.define_external_orders(NEGATIVE_RULE)
    project.write_file("tables/shop/lines.yaml", "{table: mine.lines, source: {external: true}}")
    before = {file: file.read_text() for file in project.root.rglob("*.yaml")}
    source_db.insert_rule(1)
    source_db.insert_rule(2, "large")
    source_db.insert_rule(3, table="shop.lines")
    source_db.insert_flag(1, "a")
    source_db.insert_flag(2, "b")
    output = run_import(project, source_db)
    assert "Skipped 'large': tables/orders.yaml:2" in output
    assert "Wrote tables/shop/lines_2.yaml" in output
    assert {file: file.read_text() for file in before} == before
    assert project.get_open_flags() == [("negative", "a")]


def test_import_rejects_database_without_rules_table(project, postgres_url):
    assert "has no CFG_BUSINESS_RULES" in project.invoke_cli("import", "etl-craft", postgres_url, exit_code=2)
    assert "no file" in project.invoke_cli("import", "etl-craft", f"sqlite:///{project.root}/typo.db", exit_code=2)
    assert [file.name for file in project.root.iterdir()] == ["etlcraft.yaml"]
