import json
from contextlib import contextmanager

import pytest
import sqlalchemy

from etlcraft_dagster.business_rules import KEY_CHUNK, SqlGuardError
from etlcraft_dagster.sql.connections import open_engine
from etlcraft_dagster_tests.business_rules.helpers import capture_task_failure
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.postgres import POSTGRES_PASSWORD, execute_sql
from etlcraft_dagster_tests.support.processes import find_free_port


def define_remote_orders(project, url, *rules, table="shop.orders", key="id", **settings):
    project.write_settings(connections={"remote": url}, **settings)
    definition = {"table": table, "source": {"external": True, "connection": "remote"}, "key": key, "rules": rules}
    project.write_file("tables/orders.yaml", json.dumps(definition))


def create_orders(url, rows):
    execute_sql(url, f"CREATE SCHEMA shop; CREATE TABLE shop.orders AS SELECT 1 AS pipeline_run_id, {rows}")


@pytest.fixture
def orders_url(postgres_url):
    create_orders(postgres_url, """n AS id, -n AS amount, '50%' AS "Note" FROM generate_series(1, 1200) n""")
    return postgres_url


@contextmanager
def record_statements():
    statements = []

    def on_execute(connection, cursor, statement, *_):
        statements.append(statement)

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", on_execute)
    yield statements
    sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", on_execute)


def test_flagged_keys_are_checked_in_batches_once_for_all_rules(project, orders_url):
    dialect_rule = {
        "name": "dialect",
        "sql": """SELECT 1 FROM pg_class c WHERE t."Note" ~ '%$' AND t.amount < 0 AND ':x' <> ''""",
    }
    define_remote_orders(project, orders_url, NEGATIVE_RULE, dialect_rule)
    assert project.evaluate_rules().flagged == 2400
    execute_sql(
        orders_url,
        "UPDATE shop.orders SET amount = 1, pipeline_run_id = 2 WHERE id <= 600;"
        "DELETE FROM shop.orders WHERE id > 1100",
    )
    with record_statements() as statements:
        project.evaluate_rules(pipeline_run_id=2)
    batches_with_deleted_keys = 1
    assert (
        sum('t."id" = ANY(' in statement for statement in statements)
        == -(-1200 // KEY_CHUNK) + batches_with_deleted_keys
    )
    assert project.query_rows("SELECT cleared_reason, count(*) FROM audit.flags GROUP BY 1 ORDER BY 1") == [
        ("gone", 200),
        ("mended", 1200),
        (None, 1000),
    ]


@pytest.mark.parametrize(
    "value",
    [
        "NULL::int",
        r"'o''clock\ % :x'::text",
        "'a'::char(5)",
        "1.50",
        "'2026-03-01 12:00+02'::timestamptz",
        "gen_random_uuid()",
        "true",
    ],
)
def test_flag_with_key_of_any_type_stays_open_until_resolved(project, postgres_url, value):
    create_orders(postgres_url, f"{value} AS id, 'x' AS part, -1 AS amount")
    define_remote_orders(
        project,
        postgres_url,
        NEGATIVE_RULE,
        {**NEGATIVE_RULE, "name": "composite", "key": ["id", "part"], "scope": "flagged"},
    )
    assert (project.evaluate_rules().flagged, project.evaluate_rules(pipeline_run_id=2).cleared) == (2, 0)
    execute_sql(postgres_url, "UPDATE shop.orders SET amount = 1, pipeline_run_id = 3")
    project.evaluate_rules(pipeline_run_id=3)
    assert project.query_column("SELECT cleared_reason FROM audit.flags") == ["mended", "mended"]


def test_rule_runs_in_read_only_transaction(project, orders_url):
    execute_sql(
        orders_url, "CREATE FUNCTION shop.wipe() RETURNS bool AS 'DELETE FROM shop.orders RETURNING true' LANGUAGE sql"
    )
    define_remote_orders(project, orders_url, {"name": "wipes", "broken_when": "shop.wipe()"})
    assert "read-only" in str(capture_task_failure(project.evaluate_rules))
    assert execute_sql(orders_url, "SELECT count(*) FROM shop.orders") == [(1200,)]


def test_timed_out_rule_is_cancelled_on_the_server(project, orders_url):
    define_remote_orders(project, orders_url, {"name": "slow", "broken_when": "pg_sleep(t.id) IS NULL"}, rule_timeout=1)
    assert "rule_timeout" in str(capture_task_failure(project.evaluate_rules))
    assert execute_sql(
        orders_url,
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()",
    ) == [(0,)]


def test_dropped_connection_clears_no_flag(project, orders_url):
    function = "CREATE OR REPLACE FUNCTION shop.is_bad(int) RETURNS bool AS '{}' LANGUAGE sql"
    execute_sql(orders_url, function.format("SELECT true"))
    define_remote_orders(project, orders_url, {"name": "bad", "broken_when": "shop.is_bad(t.id)"})
    project.evaluate_rules()
    execute_sql(
        orders_url,
        function.format("SELECT CASE WHEN $1 < 900 THEN true ELSE pg_terminate_backend(pg_backend_pid()) END"),
    )
    capture_task_failure(project.evaluate_rules)
    assert len(project.get_flagged_keys()) == 1200


def test_outage_fails_rules_without_revealing_password(project):
    define_remote_orders(
        project, f"postgresql://tester:{POSTGRES_PASSWORD}@127.0.0.1:{find_free_port()}/shop", NEGATIVE_RULE
    )
    pytest.importorskip("psycopg")
    message = str(capture_task_failure(project.evaluate_rules))
    assert "connection 'remote'" in message
    assert POSTGRES_PASSWORD not in message + str(project.query_rows("FROM audit.rule_runs"))


def test_unknown_column_is_rejected_before_any_rule_runs(project, orders_url):
    define_remote_orders(project, orders_url, NEGATIVE_RULE, {"name": "typo", "broken_when": "t.amuont < 0", "wave": 2})
    with pytest.raises(SqlGuardError, match="amuont"):
        project.evaluate_rules()
    assert project.get_flagged_keys() == []


def test_sqlite_supports_shorthands_examples_and_flag_export(project):
    url = f"sqlite:///{project.root}/shop.db"
    execute_sql(url, "CREATE TABLE orders AS SELECT 1 AS id, 'a' AS Code, 1 AS pipeline_run_id UNION SELECT 2, 'a', 1")
    unique_code = {
        "name": "unique_code",
        "unique": "code",
        "scope": "run",
        "examples": {"breaks": [{"code": "x"}, {"code": "x"}]},
    }
    define_remote_orders(project, "sqlite:///shop.db", unique_code, table="main.orders")
    assert (project.evaluate_rules("orders").flagged, project.evaluate_rules("orders", pipeline_run_id=2).cleared) == (
        2,
        0,
    )
    assert [flag["rows"][0]["Code"] for flag in json.loads(project.invoke_cli("flags", "--format", "json"))] == [
        "a",
        "a",
    ]
    assert "passed" in project.invoke_cli("test")


def test_postgres_supports_set_returning_functions_and_string_references(project, postgres_url):
    create_orders(postgres_url, """* FROM (VALUES (1, '{"a": 1}'::jsonb), (2, '{}')) v(id, extras)""")
    execute_sql(postgres_url, "CREATE TABLE shop.codes AS SELECT unnest(ARRAY['1', 'x']) AS code")
    keyed = {"name": "keyed", "sql": "SELECT 1 FROM jsonb_object_keys(t.extras)"}
    known = {"name": "known", "references": {"column": "id", "table": "shop.codes", "to": "code"}}
    define_remote_orders(project, postgres_url, keyed, known)
    project.evaluate_rules()
    assert project.get_open_flags() == [("keyed", "1"), ("known", "2")]


@pytest.mark.parametrize("locked_table", ["shop.orders", "pg_catalog.pg_attrdef"])
def test_rule_timeout_ends_wait_for_lock(project, orders_url, locked_table):
    define_remote_orders(project, orders_url, NEGATIVE_RULE, rule_timeout=0.5)
    with open_engine(orders_url, project.root, "shop") as engine, engine.begin() as connection:
        connection.exec_driver_sql(f"LOCK TABLE {locked_table} IN ACCESS EXCLUSIVE MODE")
        assert "rule_timeout" in str(capture_task_failure(project.evaluate_rules))
    assert [(outcome.flagged, outcome.engine) for outcome in project.evaluate_rules().outcomes] == [(1200, "postgres")]


def test_foreign_table_is_evaluated(project, postgres_url):
    execute_sql(
        postgres_url,
        """CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw; CREATE SCHEMA shop;
        CREATE FOREIGN TABLE shop.orders (id int) SERVER files OPTIONS (filename 'PG_VERSION')""",
    )
    define_remote_orders(project, postgres_url, {"name": "positive", "broken_when": "t.id > 0"})
    assert project.evaluate_rules().flagged == 1


@pytest.mark.parametrize("database", ["postgres", "sqlite"])
def test_row_level_forms_flag_same_keys_in_other_databases(project, request, database):
    url = request.getfixturevalue("postgres_url") if database == "postgres" else f"sqlite:///{project.root}/shop.db"
    table = "public.orders" if database == "postgres" else "main.orders"
    execute_sql(url, "CREATE TABLE orders (id int, amount int, code text, day date, pipeline_run_id int)")
    execute_sql(
        url,
        """INSERT INTO orders VALUES (1, 1, '10', '2026-01-01', 1), (2, 2, '9', '2026-01-02', 1),
        (3, 2, '10\n', NULL, 2), (NULL, NULL, NULL, NULL, 2)""",
    )
    forms = {
        "accepted": ({"accepted_values": {"column": "amount", "values": ["1", "1.5"]}}, ["2", "3"]),
        "dates": ({"range": {"column": "day", "min": "2026-01-01 12:00"}}, ["1"]),
        "in_scope": ({"query": "SELECT min(id) AS id FROM $$rows_in_scope"}, ["1", "3"]),
        "null_key": ({"query": f"SELECT id FROM {table} WHERE amount IS NULL"}, [None]),
        "numbers": ({"range": {"column": "amount", "min": "1.4"}}, ["1"]),
        "pair": ({"references": {"column": ["id", "amount"], "table": table, "to": ["amount", "id"]}}, ["3"]),
        "pattern": ({"pattern": {"column": "code", "regex": r"(?i)\b\d{2}|x%"}}, ["2", "3"]),
        "strings": ({"range": {"column": "code", "max": "9.5"}, "where": "t.id < 3"}, ["1"]),
        "unique": ({"unique": "amount", "where": "t.id < 3"}, []),
    }
    rules = {name: {"name": name, **form} for name, (form, _) in forms.items()}
    rules["strings"]["examples"] = {"breaks": [{"id": 1, "code": "10"}], "passes": [{"id": 3, "code": "10"}]}
    rules["in_scope"]["examples"] = {"breaks": [{"id": 1}]}
    define_remote_orders(project, url, *rules.values(), table=table)
    project.evaluate_rules("orders")
    project.evaluate_rules("orders", pipeline_run_id=2)
    assert set(project.get_open_flags()) == {(name, key) for name, (_, keys) in forms.items() for key in keys}
    project.invoke_cli("test")


def test_query_rule_is_planned_as_hash_join_in_postgres(project, orders_url):
    define_remote_orders(
        project, orders_url, {"name": "listed", "query": "SELECT id FROM $$rows_in_scope WHERE id > 9"}
    )
    execute_sql(orders_url, "ANALYZE shop.orders")
    with record_statements() as statements:
        assert project.evaluate_rules().flagged == 1191
    [statement] = [statement for statement in statements if "returned" in statement and "1 = 0" not in statement]
    assert "Hash Cond" in str(execute_sql(orders_url, f"EXPLAIN {statement}"))
