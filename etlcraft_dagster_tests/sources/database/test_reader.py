from datetime import date, datetime, time
from decimal import Decimal

import duckdb
import polars as pl
import pytest

from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.sources import read_database
from etlcraft_dagster.sources.database import reader
from etlcraft_dagster_tests.support.postgres import POSTGRES_PASSWORD, execute_sql
from etlcraft_dagster_tests.support.source import get_cast_errors


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(reader, "BATCH_ROWS", 2)


@pytest.fixture
def sqlite_url(project):
    url = f"sqlite:///{project.root}/shop.db"
    execute_sql(url, "CREATE TABLE other (a)")
    return url


@pytest.fixture(params=["sqlite_url", "postgres_url"])
def url(request):
    return request.getfixturevalue(request.param)


def fetch_rows(project, url, sql, since=None, **fields):
    project.write_settings(connections={"shop": url})
    project.define_table("t", {"sql": sql, "connection": "shop", **fields}, load="append" if since else "overwrite")
    config = project.load_config()
    return pl.concat(read_database(config, config.get_table("t"), since))


POSTGRES = {
    "1::int2": (pl.Int16, 1),
    "9007199254740993": (pl.Int64, 9007199254740993),
    "1234567890123456789.25::numeric(22,2)": (pl.Decimal(22, 2), Decimal("1234567890123456789.25")),
    "1 / 3.0": (pl.Decimal(38, 20), Decimal("0.33333333333333333333")),
    "1e40": (pl.String, "1" + "0" * 40),
    "0.1::float8 + 0.2::float8": (pl.Float64, 0.30000000000000004),
    "0.5::real": (pl.Float32, 0.5),
    "true": (pl.Boolean, True),
    "'\\x00ff'::bytea": (pl.Binary, b"\x00\xff"),
    "'2026-03-25'::date": (pl.Date, date(2026, 3, 25)),
    "'14:30:00.5'::time": (pl.Time, time(14, 30, 0, 500_000)),
    "'2026-03-25 14:30:00.000001+02'::timestamptz": (pl.Datetime("us"), datetime(2026, 3, 25, 12, 30, 0, 1)),
    "'1 month'::interval": (pl.String, "1 mon"),
    "'{\"a\": 0.12345678901234567891}'::jsonb": (pl.String, '{"a": 0.12345678901234567891}'),
    "'0f8fad5b-d9cb-469f-a165-70867728950e'::uuid": (pl.String, "0f8fad5b-d9cb-469f-a165-70867728950e"),
    "ARRAY[1, NULL]": (pl.List(pl.Int64), [1, None]),
    "ARRAY['a']": (pl.List(pl.String), ["a"]),
    "NULL::int": (pl.Int32, None),
}


def test_postgres_types_are_exact(project, postgres_url):
    selected = ", ".join(f"{value} AS c{number}" for number, value in enumerate(POSTGRES))
    frame = fetch_rows(project, postgres_url, f"SELECT {selected}").drop("errCol")
    assert list(zip(frame.dtypes, frame.row(0), strict=True)) == list(POSTGRES.values())
    assert fetch_rows(project, postgres_url, f"SELECT {selected} WHERE false").dtypes[:3] == frame.dtypes[:3]


def test_infinity_is_kept_and_nan_is_an_error(project, postgres_url):
    sql = "SELECT 'infinity'::date AS a, '-infinity'::timestamp AS b, 'NaN'::numeric(5,2) AS c"
    frame = fetch_rows(project, postgres_url, sql)
    assert duckdb.from_arrow(frame.to_arrow()).select("a::TEXT, b::TEXT").fetchall() == [("infinity", "-infinity")]
    assert get_cast_errors(frame) == [("c", "NaN")]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("(NULL), (NULL), (1)", [None, None, 1]),
        ("(1), (2), (2.5)", [1.0, 2.0, 2.5]),
        ("(1), (2.5), (3)", [1.0, 2.5, 3.0]),
        ("(2.5), (1), (3)", [2.5, 1.0, 3.0]),
        ("(1), (2), ('007')", ["1", "2", "007"]),
        ("(9007199254740993), (2), (2.5)", ["9007199254740993", "2", "2.5"]),
    ],
)
def test_sqlite_column_type_holds_all_values(project, sqlite_url, values, expected):
    frame = fetch_rows(project, sqlite_url, f"SELECT column1 AS v FROM (VALUES {values})")
    assert repr(frame["v"].to_list()) == repr(expected)


def test_sql_is_sent_unchanged_and_declared_types_apply(project, url):
    frame = fetch_rows(project, url, "SELECT ':a 5%' AS note, '25.03.2026' AS day; -- all", columns={"Day": "date"})
    assert frame.drop("errCol").to_dicts() == [{"note": ":a 5%", "Day": date(2026, 3, 25)}]


@pytest.mark.parametrize(
    ("stored", "declared", "old", "since", "new"),
    [
        ("integer", None, "8", "9", ["9", "10", "NULL"]),
        ("integer", "decimal(8,2)", "8", "9.00", ["9", "10"]),
        ("text", None, "'B'", "a'", ["'a'''", "'b'"]),
        ("text", "long", None, "9", ["'9'", "'10'"]),
        ("timestamp", "timestamp", "'2026-02-28'", "2026-03-01 00:00:00", ["'2026-03-01'", "'2026-03-01T10:00'"]),
        ("text", "timestamp", None, "2026-03-01 01:00:00", ["'2026-02-28T23:00:00-02:00'", "'25.03.2026 10:00'"]),
    ],
)
def test_cursor_fetches_the_boundary_and_later_rows(project, url, stored, declared, old, since, new):
    execute_sql(url, f'CREATE TABLE orders (is_new integer, "Seen At" {stored})')
    rows = [*([f"(0, {old})"] if old else []), *(f"(1, {value})" for value in new)]
    execute_sql(url, f"INSERT INTO orders VALUES {', '.join(rows)}")
    columns = {"seen at": declared} if declared else {}
    frame = fetch_rows(project, url, "SELECT * FROM orders -- 100%", since, cursor="seen at", columns=columns)
    assert frame["is_new"].to_list() == [1] * len(new)


@pytest.mark.parametrize(
    ("sql", "fields", "fragment"),
    [
        ("SELECT * FROM absent", {}, "connection 'shop': .*absent"),
        ("SELECT 1 AS a, 2 AS a", {}, r"tables/t.yaml:\d+: it has two columns of one name"),
        ("SELECT 1 AS seen", {"since": "1", "cursor": "sean"}, "Did you mean 'seen'"),
        ("DELETE FROM orders RETURNING id", {}, r"tables/t.yaml:\d+: the SQL must be a SELECT"),
        ("SELECT 1; DELETE FROM orders", {}, "several statements"),
        ("SELECT set_config('transaction_read_only', 'off', false)", {}, r"calls set_config\(\)"),
    ],
)
def test_invalid_query_is_rejected_and_changes_nothing(project, url, sql, fields, fragment):
    execute_sql(url, "CREATE TABLE orders AS SELECT 1 AS id")
    with pytest.raises(EtlcraftError, match=fragment) as raised:
        fetch_rows(project, url, sql, **fields)
    assert POSTGRES_PASSWORD not in str(raised.value)
    assert execute_sql(url, "SELECT * FROM orders") == [(1,)]
