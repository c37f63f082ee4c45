from collections import Counter
from contextlib import ExitStack

import pytest
import sqlalchemy
from hypothesis import given, settings
from hypothesis import strategies as st

from etlcraft_dagster.errors import DefinitionError, EtlcraftError
from etlcraft_dagster_tests.support.postgres import execute_sql
from etlcraft_dagster_tests.support.processes import wait_until

UPPERCASE_RULES = [{"rule": "uppercase", "input": "v", "output": "big"}]
ROWS = st.tuples(st.integers(0, 2), st.none() | st.integers(0, 8), st.sampled_from("ab"))


def define_copy(project, source=None, **fields):
    project.define_table("orders", {"sql": "SELECT * FROM events", "cursor": "seq", **(source or {})}, **fields)


@settings(max_examples=12)
@given(
    batches=st.lists(st.lists(ROWS, max_size=5), min_size=2, max_size=4),
    lookback=st.integers(0, 4),
    key=st.sampled_from([[], ["id"]]),
    conformance=st.sampled_from([[], UPPERCASE_RULES]),
)
def test_append_loads_each_row_within_lookback_once(create_project, batches, lookback, key, conformance):
    project, expected, maximum = create_project(), Counter(), -1
    project.query_rows("CREATE TABLE events (id INTEGER, seq INTEGER, v VARCHAR)")
    define_copy(project, {"lookback": lookback}, load="append", conformance=conformance, **{"key": key} if key else {})
    for batch in batches:
        if batch:
            project.query_rows(f"INSERT INTO events VALUES {str(batch)[1:-1].replace('None', 'NULL')}")
        new_rows = [row for row in batch if row[1] is None or row[1] >= maximum - lookback]
        values = [seq for _, seq, _ in new_rows if seq is not None]
        late_count = sum(seq < maximum for seq in values)
        expected_warning = f"Rows of shop.orders that were added below the cursor (seq < {maximum}): {late_count}."
        assert list(project.load_table().warnings) == [expected_warning] * bool(late_count)
        expected.update(new_rows)
        maximum = max([maximum, *values])
        assert Counter(project.query_rows("SELECT id, seq, v FROM shop.orders")) == expected


@pytest.mark.parametrize(
    ("column_type", "lookback", "values"),
    [
        ("DATE", "2d", ["2026-03-10", "2026-03-08", "2026-03-07"]),
        ("TIMESTAMPTZ", "90s", ["2026-03-10 10:00:00+02", "2026-03-10 07:58:30+00", "2026-03-10 07:58:29+00"]),
        ("TEXT", "1d", ["2026-03-10", "2026-03-09", "2026-03-08"]),
        ("TEXT", "1h", ["2026-03-10T00:30:00Z", "2026-03-09T18:30:00-05:00", "2026-03-09T23:29:00Z"]),
        ("TEXT", "2", ["11", "9", "8"]),
        ("DECIMAL(5, 2)", "0.5", ["2.25", "1.75", "1.74"]),
    ],
)
def test_lookback_includes_its_bound(project, postgres_url, column_type, lookback, values):
    project.write_settings(connections={"other": postgres_url})
    define_copy(project, {"connection": "other", "lookback": lookback}, load="append")
    execute_sql(postgres_url, f"CREATE TABLE events (id INTEGER, seq {column_type})")
    for rows in ([(0, values[0])], [(1, values[1]), (2, values[2])]):
        execute_sql(postgres_url, f"INSERT INTO events VALUES {str(rows)[1:-1]}")
        project.load_table()
        project.load_table()
    assert project.select_sorted() == [0, 1]


def test_lookback_accepts_empty_fetch_and_undeclared_strings_in_sqlite(project):
    url = f"sqlite:///{project.root}/a.db"
    project.write_settings(connections={"other": url})
    define_copy(project, {"connection": "other", "lookback": "5m"}, load="append")
    execute_sql(url, "CREATE TABLE events (id INTEGER, seq TEXT)")
    for statement in (
        "SELECT 1",
        "INSERT INTO events VALUES (1, '2026-03-01 10:30:00')",
        "DELETE FROM events",
        "INSERT INTO events VALUES (1, '2026-03-01 10:30:00'), (2, '2026-03-01T10:25'), (3, '2026-03-01 10:24')",
    ):
        execute_sql(url, statement)
        project.load_table()
    assert project.select_sorted() == [1, 2]


@pytest.mark.parametrize(("value", "lookback"), [("1", "5m"), ("DATE '2026-01-01'", "5"), ("'a'", "5")])
def test_lookback_of_another_type_is_rejected(project, value, lookback):
    define_copy(project, {"sql": f"SELECT {value} AS seq", "lookback": lookback}, load="append")
    project.assert_load_fails("tables/orders.yaml:", "cannot be subtracted", error_type=DefinitionError)


@pytest.mark.parametrize(
    "fields",
    [
        {"load": "append"},
        {"load": "append", "key": "id", "conformance": UPPERCASE_RULES},
        {"load": "scd2", "key": "id"},
    ],
)
def test_added_lookback_loads_only_missing_rows(project, fields):
    project.query_rows("CREATE TABLE events AS FROM (VALUES (1, 5, 'a'), (2, 9, 'b')) t(id, seq, v)")
    define_copy(project, **fields)
    project.load_table()
    project.query_rows("INSERT INTO events VALUES (3, 5, 'c'); ALTER TABLE events ADD more INTEGER DEFAULT 1")
    assert project.load_table().rows_read == 0
    define_copy(project, {"lookback": 4}, **fields)
    assert [project.load_table().rows_read for _ in range(2)] == [1, 0]
    assert project.select_sorted() == [1, 2, 3]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"load": "append", "key": "id"}, ["a", "z"]),
        ({"load": "append"}, ["a", "b", "z"]),
        ({"load": "scd2", "key": "id"}, ["a", "a", "b", "z"]),
    ],
)
def test_changed_row_within_lookback_depends_on_key_and_mode(project, fields, expected):
    project.query_rows("CREATE TABLE events AS FROM (VALUES (1, 1, 'a'), (2, 2, 'z')) t(id, seq, v)")
    define_copy(project, {"lookback": 5}, **fields)
    warnings = []
    for value in "abba":
        project.query_rows(f"UPDATE events SET v = '{value}' WHERE id = 1")
        warnings += project.load_table().warnings
    assert project.select_sorted("v") == expected
    assert sum("have changed in the source: 1" in warning for warning in warnings) == (2 if len(expected) == 2 else 0)


def test_late_row_does_not_revert_merged_key(project):
    project.query_rows("CREATE TABLE events AS SELECT 1 AS id, 5 AS seq, 'new' AS v")
    define_copy(project, {"lookback": 5}, load="scd1", key="id")
    project.load_table()
    project.query_rows("INSERT INTO events VALUES (1, 4, 'old'), (2, 4, 'late')")
    assert "greater cursor values: 1" in project.load_table().warnings[1]
    assert project.select_sorted("id, v") == [(1, "new"), (2, "late")]


@pytest.mark.parametrize("relation", ["shop.orders_clean", "shop.stage", "shop.outer_view"])
def test_row_that_enters_clean_view_arrives_once(project, relation):
    project.define_table("stage", {"sql": "FROM shop.orders_clean"})
    project.define_table("copy", {"sql": f"FROM {relation}", "cursor": "id"}, load="append")
    project.write_csv("1.csv", "id,amount / 1,1 / 2,2 / 3,3")
    for hidden_amount, expected in ((1, [2, 3]), (2, [1, 2, 3]), (0, [1, 2, 3])):
        rule = {"name": "hides", "sql": f"SELECT 1 WHERE t.amount = {hidden_amount}"}
        project.define_table("orders", {"columns": {"amount": "long"}}, key="id", load="append", rules=[rule])
        project.load_table()
        project.evaluate_rules()
        project.query_rows("CREATE OR REPLACE VIEW shop.inner_view AS FROM shop.orders_clean")
        project.query_rows("CREATE OR REPLACE VIEW shop.outer_view AS FROM shop.inner_view")
        project.load_table("stage")
        project.load_table("copy")
        assert project.select_sorted("id::INTEGER", "copy") == expected


@pytest.fixture
def connect(project, postgres_url):
    """Create `events`, which etlcraft reads as an unprivileged role. Return a function that opens a session."""
    url = sqlalchemy.make_url(postgres_url)
    role = f"reader_{url.database}"
    execute_sql(
        postgres_url,
        f"""CREATE TABLE events (id serial, seq timestamptz DEFAULT now(), v text);
        CREATE ROLE {role} LOGIN PASSWORD 'password'; GRANT SELECT ON events TO {role}""",
    )
    reader_url = url.set(username=role, password="password").render_as_string(hide_password=False)
    project.write_settings(connections={"other": reader_url}, lock_timeout=0.2)
    engine = sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool)
    with ExitStack() as stack:
        yield lambda: stack.enter_context(engine.connect()).exec_driver_sql


INSERT = "INSERT INTO events DEFAULT VALUES"


@pytest.mark.parametrize(
    ("cursor", "begin", "commit"),
    [("id", f"BEGIN; {INSERT}", "COMMIT"), ("seq", "BEGIN", f"{INSERT}; COMMIT")],
)
def test_late_commits_in_postgres_arrive_once(project, connect, cursor, begin, commit):
    define_copy(project, {"connection": "other", "cursor": cursor}, load="append")
    first, second, fast = connect(), connect(), connect()
    late_counts = []
    for session, statement in ((first, begin), (second, begin), (first, commit), (fast, "SELECT 1"), (second, commit)):
        session(statement)
        fast(INSERT)
        late_counts.append(sum("below the cursor" in warning for warning in project.load_table().warnings))
    assert project.load_table().rows_read == 0
    assert project.select_sorted() == [1, 2, 3, 4, 5, 6, 7]
    assert late_counts == [0, 0, 1, 0, 1]


def test_row_updated_during_open_transaction_is_not_added_again(project, connect):
    define_copy(project, {"connection": "other", "cursor": "id"}, load="append")
    slow, fast = connect(), connect()
    slow("BEGIN")
    fast(f"{INSERT}; {INSERT}")
    project.load_table()
    fast("UPDATE events SET v = 'changed' WHERE id = 1")
    slow("COMMIT")
    assert project.load_table().total_rows == 2
    # The boundary advances with the next load that autovacuum does not overlap.
    wait_until(
        lambda: project.load_table() and project.query_column("SELECT count(*) FROM audit.AUD_CURSOR_ROWS") == [1]
    )


def test_locked_postgres_table_times_out(project, connect):
    define_copy(project, {"connection": "other"}, load="append")
    connect()("BEGIN; LOCK TABLE events")
    project.assert_load_fails("lock timeout", error_type=EtlcraftError)


def test_validate_rejects_forbidden_query_on_connection(project):
    project.write_settings(connections={"other": "sqlite:///a.db"})
    define_copy(project, {"connection": "other", "sql": "SELECT load_extension('x') AS seq"}, load="append")
    assert "calls load_extension()" in project.invoke_cli("validate", exit_code=2)
