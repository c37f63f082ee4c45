"""A query that passes `parse_query`, and whose tables all exist, reads no file."""

import duckdb
import pytest

from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.parser import parse_query

FILE_READERS = [
    "FROM {file}",
    "TABLE {file}",
    *(
        f"{keyword} {{file}}"
        for keyword in ("SUMMARIZE", "SUMMARIZE TABLE", "DESCRIBE", "DESC", "SHOW", "SUMMARIZE FROM")
    ),
    *(f"{keyword} {{file}} ON x" for keyword in ("PIVOT", "UNPIVOT", "PIVOT_WIDER", "PIVOT_LONGER")),
    "FROM alias: {file}",
    "FROM (orders JOIN {file} ON true)",
    "FROM orders, LATERAL (FROM {file})",
    "FROM read_csv({file})",
    "FROM system.main.sniff_csv({file})",
    "FROM orders, LATERAL main.glob({file})",
    "WITH {file} AS (FROM {file}) FROM {file}",
    "WITH RECURSIVE {file} AS (FROM {file}) FROM {file}",
    "WITH RECURSIVE {file} AS (FROM {file} UNION ALL SELECT 1 WHERE false) FROM {file}",
    "WITH RECURSIVE {file} AS (SELECT 1 UNION FROM {file} UNION SELECT 2) FROM {file}",
    "WITH RECURSIVE {file} AS (SELECT 1 EXCEPT FROM {file}) FROM {file}",
    "WITH RECURSIVE {file} AS (SELECT 1 UNION FROM {file} EXCEPT SELECT 2) FROM {file}",
    "WITH RECURSIVE {file} AS (WITH a AS (FROM {file}) SELECT 1 UNION FROM a) FROM {file}",
    'WITH "DONNÉES.csv" AS (SELECT 1) FROM {file}',
]
CONTEXTS = ["{}", "FROM ({})", "SELECT EXISTS ({})", "SELECT ({})", "SELECT ARRAY({})", "WITH c AS ({}) FROM c"]


def is_accepted(sql):
    try:
        return all(table.id == "main.orders" for table in parse_query(sql).tables)
    except DefinitionError:
        return False


@pytest.fixture(scope="module")
def tries_to_read_file():
    """Yield the oracle: whether DuckDB, with file access disabled, fails on a query for lack of that access."""
    with duckdb.connect(config={"enable_external_access": False}) as connection:
        connection.execute("CREATE TABLE orders (id INTEGER)")

        def tries_to_read_file(sql):
            try:
                connection.execute(sql)
            except duckdb.Error as error:
                return isinstance(error, duckdb.PermissionException) or "données.csv does not exist" in str(error)
            return False

        yield tries_to_read_file


@pytest.mark.parametrize("template", FILE_READERS)
def test_parse_query_never_accepts_file_reference(tries_to_read_file, template):
    readers = [template.format(file=file) for file in ("'données.csv'", '"données.csv"', "données.csv")]
    queries = [context.format(reader) for context in CONTEXTS for reader in readers]
    file_queries = list(filter(tries_to_read_file, queries))
    assert file_queries
    assert list(filter(is_accepted, file_queries)) == []


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT min FROM (SUMMARIZE orders)",
        "FROM (DESCRIBE SELECT id FROM orders)",
        "FROM (PIVOT orders ON id IN (1))",
        "FROM orders PIVOT (count(*) FOR id IN (1))",
        'SELECT o.desc, "show" FROM orders o ORDER BY (id) DESC',
        "FROM (orders a JOIN orders b USING (id)), (VALUES (1)) v(n), main.range(3), LATERAL unnest([n])",
        "SELECT note.upper() FROM orders JOIN range(3) ON contains(note, 'a')",
        "WITH RECURSIVE up(n) AS ((SELECT 1 UNION ALL (SELECT n + 1 FROM UP WHERE n < 3))) FROM up",
        'WITH "q1.totals" AS (FROM orders), later AS (FROM "q1.totals") FROM later',
    ],
)
def test_parse_query_accepts_table_references(sql):
    assert is_accepted(sql)


def test_parse_query_names_rejected_file_and_fix():
    with pytest.raises(DefinitionError, match=r"reads 'a\.csv', but may only read tables\. Load"):
        parse_query("SELECT min FROM (SUMMARIZE 'a.csv')")


def test_source_query_cannot_summarize_file(project):
    file = project.write_file("private.csv", "x\n1\n")
    project.define_table("orders", {"sql": f"SELECT min FROM (SUMMARIZE '{file}')"})
    project.assert_load_fails("tables/orders.yaml:", "may only read tables", error_type=DefinitionError)


@pytest.mark.parametrize("name", ["information_schema.csv", '"dir/a.csv?".information_schema.tables'])
def test_parse_query_rejects_file_named_like_information_schema(tries_to_read_file, name):
    assert tries_to_read_file(f"FROM {name}")
    with pytest.raises(DefinitionError, match="may only read tables"):
        parse_query(f"FROM {name}")


def test_parse_query_accepts_every_information_schema_view():
    views = (
        duckdb.connect().sql("SELECT view_name FROM duckdb_views() WHERE schema_name = 'information_schema'").fetchall()
    )
    assert views
    for (view,) in views:
        assert [table.table for table in parse_query(f"FROM information_schema.{view}").tables] == [view]
