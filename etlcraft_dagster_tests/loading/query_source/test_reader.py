import sqlite3
from contextlib import closing

import pytest
import sqlalchemy

from etlcraft_dagster.errors import DefinitionError

UPPERCASE_RULES = [{"rule": "uppercase", "input": "v", "output": "big"}]
WITH_AND_WITHOUT_CONFORMANCE = pytest.mark.parametrize("conformance", [[], UPPERCASE_RULES])


@WITH_AND_WITHOUT_CONFORMANCE
def test_query_load_keeps_errors_and_sets_run_id(project, conformance):
    project.define_table("orders", {"columns": {"n": "long"}})
    project.define_table("copy", {"sql": "SELECT * FROM shop.orders; -- all"}, conformance=conformance)
    project.write_csv("1.csv", "v,n / a,1 / b,2 / c,x")
    project.load_table()
    assert project.load_table("copy").rows_with_errors == 1
    assert project.select_sorted("n, len(errCol), PIPELINE_RUN_ID", "copy") == [(1, 0, 2), (2, 0, 2), (None, 1, 2)]


@WITH_AND_WITHOUT_CONFORMANCE
def test_query_load_preserves_types(project, conformance):
    sql = """SELECT 'a' AS v, sum(1) AS total, 1.50 AS price, TIMESTAMPTZ '2026-01-01 10:00+02' AS timestamp_value,
        TIME '10:00' AS time_value, [{'a': 1}] AS nested, INTERVAL 2 DAY AS span, uuid() AS id,
        MAP {'k': 1} AS pairs, NULL AS nil"""
    project.define_table("orders", {"sql": sql}, conformance=conformance)
    project.load_table()
    columns = (
        "total, price::TEXT, timestamp_value::TEXT, time_value::TEXT, nested, epoch(span), len(id::TEXT), pairs, nil"
    )
    assert project.select_sorted(columns) == [
        (1, "1.50", "2026-01-01 08:00:00", "10:00:00", [{"a": 1}], 172800, 36, {"k": 1}, None)
    ]


@pytest.mark.parametrize(
    ("sql", "expected_reason"),
    [
        ("SELECT * FROM shop.odrers", "no table shop.odrers"),
        ("SELECT * FROM 'etlcraft.yaml'", "no table"),
        ("SELECT * FROM read_csv('landing/1.csv')", "read_csv"),
        ("DELETE FROM audit.AUD_LOADS", "SELECT"),
        ("SELECT nothing FROM audit.AUD_LOADS", "nothing"),
    ],
)
def test_query_may_read_only_warehouse_tables(project, sql, expected_reason):
    project.define_table("orders", {"sql": sql})
    project.assert_load_fails("tables/orders.yaml:4", expected_reason, error_type=DefinitionError)


@WITH_AND_WITHOUT_CONFORMANCE
def test_query_runtime_error_keeps_table(project, conformance):
    project.query_rows("CREATE TABLE raw AS SELECT '1' AS v")
    project.define_table("orders", {"sql": "SELECT v, v::INT AS id FROM raw"}, conformance=conformance)
    project.load_table()
    project.query_rows("INSERT INTO raw SELECT if(range = 300000, 'oops', '1') FROM range(300001)")
    project.assert_load_fails("tables/orders.yaml:", "oops")
    assert project.select_sorted() == [1]


def test_reload_of_scd2_query_with_history_is_rejected(project):
    project.define_table("orders", {"sql": "FROM raw"}, key="id", load="scd2")
    for value in "aab":
        project.query_rows(f"CREATE OR REPLACE TABLE raw AS SELECT 1 AS id, '{value}' AS v")
        project.load_table()
    assert project.select_sorted("v, ACTIVE_FLAG") == [("a", "N"), ("b", "Y")]
    project.assert_load_fails("closed versions", reload=True)


def test_mapping_reads_current_rows_of_table(project):
    project.define_table("names", key="id", load="scd2")
    project.write_input_file("names/1.csv", "id,name", "1,old")
    project.write_input_file("names/2.csv", "id,name", "1,new")
    rule = {"rule": "mapping", "table": "shop.names", "join": {"id": "id"}, "outputs": {"name": "name"}}
    project.define_table("orders", conformance=[rule])
    project.write_csv("1.csv", "id / 1")
    project.assert_load_fails("tables/orders.yaml:", "shop.names", error_type=DefinitionError)
    project.load_table("names")
    project.load_table()
    assert project.select_sorted("name") == ["new"]


@pytest.fixture(params=["warehouse", "sqlite", "postgres"])
def execute_in_source(request, project):
    """Return a function that executes SQL in the database of `events`, the cursor source of shop.orders."""
    fields, execute = {"sql": "SELECT * FROM events", "cursor": "seq"}, project.query_rows
    if request.param != "warehouse":
        url = (
            request.getfixturevalue("postgres_url") if request.param == "postgres" else f"sqlite:///{project.root}/a.db"
        )
        project.write_settings(connections={"other": url})
        fields["connection"] = "other"
        engine = sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool)
        connection = engine.connect()
        request.addfinalizer(connection.close)
        execute = connection.exec_driver_sql
    project.define_table("orders", fields, load="append")
    execute("CREATE TABLE events (seq INTEGER, v VARCHAR)")
    return execute


def test_cursor_load_inserts_rows_once_with_equal_values_duplicates_and_nulls(project, execute_in_source):
    assert project.load_table().total_rows == 0
    expected_count = 0
    for rows in (
        "(1, 'a'), (2, 'a'), (NULL, 'n')",
        "(2, 'b'), (2, 'a')",
        "(2, 'a'), (10, 'c'), (NULL, 'n')",
        "(10, NULL)",
    ):
        execute_in_source(f"INSERT INTO events VALUES {rows}")
        expected_count += rows.count("(")
        assert project.load_table().rows_loaded == rows.count("(")
        assert project.load_table().total_rows == expected_count
    execute_in_source("ALTER TABLE events ADD COLUMN more VARCHAR DEFAULT 'x'")
    assert project.load_table().rows_loaded == 0
    assert project.load_table(reload=True).total_rows == project.load_table().total_rows == expected_count
    execute_in_source("DELETE FROM events WHERE seq = 1")
    project.assert_load_fails("1 of its 9 rows", reload=True)


def test_cursor_commits_with_its_load(project):
    project.query_rows("CREATE TABLE events AS SELECT 1 AS seq, 1 AS id")
    project.define_table("orders", {"sql": "FROM events", "cursor": "seq"}, key="id", load="scd1")
    project.load_table()
    project.query_rows("INSERT INTO events VALUES (2, 2), (3, NULL)")
    project.assert_load_fails("null key")
    project.query_rows("UPDATE events SET id = seq")
    assert project.load_table().rows_loaded == 2


def test_cursor_accepts_sqlite_timestamp_strings(project):
    project.write_settings(connections={"other": "sqlite:///a.db"})
    source = {"sql": "SELECT * FROM e", "connection": "other", "cursor": "at", "columns": {"at": "timestamp"}}
    project.define_table("orders", source, load="append")
    with closing(sqlite3.connect(project.root / "a.db", isolation_level=None)) as database:
        database.execute("CREATE TABLE e (id INTEGER, at TEXT)")
        for number, timestamp_value in enumerate(
            ("2026-03-01", "2026-03-01", "2026-03-01T10:00", "2026-03-01 11:00:00")
        ):
            database.execute("INSERT INTO e VALUES (?, ?)", (number, timestamp_value))
            project.load_table()
    assert project.select_sorted() == [0, 1, 2, 3]


def test_cursor_accepts_string_column_and_run_id(project):
    project.define_table("orders", load="append")
    for name, cursor in (("by_text", "id"), ("by_run", "PIPELINE_RUN_ID")):
        project.define_table(name, {"sql": "FROM shop.orders", "cursor": cursor}, load="append")
    for number in (9, 10):
        project.write_csv(f"{number}.csv", f"id / {number}")
        assert [project.load_table(name).rows_loaded for name in ("orders", "by_text", "by_run")] == [1, 1, 1]


@pytest.mark.parametrize("value", ["1", "INTERVAL 1 MONTH", "1::HUGEINT", "TIMESTAMPTZ '2026-01-01 10:00+02'"])
def test_cursor_load_counts_only_errors_of_new_rows(project, value):
    project.define_table("events", {"columns": {"seq": "long", "n": "long"}}, load="append")
    project.define_table("orders", {"sql": f"SELECT *, {value} AS v FROM shop.events", "cursor": "seq"}, load="append")
    for seq in (1, 2):
        project.write_csv(f"{seq}.csv", f"seq,n / {seq},x / {seq},1 / {seq},2", table="events")
        project.load_table("events")
        result = project.load_table(run_id=7)
        assert (result.rows_loaded, result.rows_with_errors, result.total_rows) == (3, 1, 3 * seq)
