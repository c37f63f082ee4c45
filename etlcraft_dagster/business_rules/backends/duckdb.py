"""Evaluates rules in the warehouse."""

from collections.abc import Iterable, Sequence

import duckdb

from etlcraft_dagster.business_rules.backends.base import Conditions, KeyQuery, RuleBackend
from etlcraft_dagster.business_rules.backends.cancellation import CancellationToken
from etlcraft_dagster.business_rules.backends.duckdb_optimizer import QueryOptimizer
from etlcraft_dagster.business_rules.backends.table_schema import RowKey, TableSchema
from etlcraft_dagster.errors import DefinitionError, summarize_error
from etlcraft_dagster.sql.execution import Connection, create_temp_table
from etlcraft_dagster.sql.identifiers import TableName, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal
from etlcraft_dagster.warehouse import Catalog


class DuckDbBackend(RuleBackend):
    dialect = "duckdb"

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._schemas: dict[TableName, TableSchema] = {}
        self._optimizer = QueryOptimizer()

    def get_schema(self, name: TableName) -> TableSchema | None:
        if name not in self._catalog:
            return None
        if name not in self._schemas:
            try:
                self._schemas[name] = TableSchema(name, name.sql, self._catalog.get_columns(name))
            except (duckdb.ProgrammingError, duckdb.IOException) as error:
                raise DefinitionError(f"the view {name} cannot be read: {summarize_error(error)}") from None
        return self._schemas[name]

    def list_tables(self) -> Iterable[TableName]:
        return self._catalog.comments

    def is_readable(self, name: TableName) -> bool:
        # DuckDB would interpret any other name as a file path.
        return name in self._catalog or name.schema.lower() == "information_schema"

    def bind_query(self, sql: str) -> None:
        connection = self._catalog.connection
        try:
            # DuckDB must agree with the guard's parser on where strings and comments end.
            if len(statements := connection.extract_statements(sql)) != 1:
                raise DefinitionError("the SQL has several statements.", hint="Keep one SELECT.")
            connection.sql(statements[0])
        except (duckdb.ProgrammingError, duckdb.DataError, duckdb.NotSupportedError) as error:
            raise DefinitionError(summarize_error(error)) from None

    def find_violations(self, cursor: Connection, query: KeyQuery, rules: Conditions, token: CancellationToken) -> str:
        # DuckDB filters compressed columns once per rule faster than it evaluates all conditions on each row.
        selects, rewritten = [], self._optimizer.rewrite(cursor, query, rules)
        for name, rule in rules.items():
            sql = rewritten.get(name) or build_duckdb_sql(cursor, query.replace_rule(rule))
            if query.scope and rule.query.tables:  # in one statement, rules would share unfiltered scans of a lookup
                sql = f"FROM {create_temp_table(cursor, sql)}"
            selects.append(f"SELECT {quote_literal(name)} AS rule, * FROM {query.serialize_keys(f'({sql})')}")
        return f"({' UNION ALL '.join(selects)})"

    def fetch_rows(self, cursor: Connection, query: KeyQuery, token: CancellationToken) -> str:
        return query.serialize_keys(f"({build_duckdb_sql(cursor, query)})")

    def fetch_query(self, cursor: Connection, sql: str, columns: Sequence[str], token: CancellationToken) -> str:
        names = ", ".join(columns)
        return create_temp_table(cursor, f"SELECT COLUMNS(*)::VARCHAR FROM (SELECT {names} FROM ({sql}) r({names}))")


def build_duckdb_sql(cursor: Connection, query: KeyQuery) -> str:
    """Return the SQL of `query`, after storing the keys of its `key_filter` in a temporary table of `cursor`."""
    if not query.key_filter:
        return query.build_sql()
    key, aliases = query.key, list(map(quote_identifier, query.key.aliases))
    columns = ", ".join(f"{value} AS {alias}" for value, alias in zip(key.deserialize("key"), aliases, strict=True))
    keys_table = create_temp_table(cursor, f"SELECT {columns} FROM ({query.key_filter})")
    return query.build_sql(build_key_condition(cursor, key, keys_table))


def build_key_condition(cursor: Connection, key: RowKey, keys_table: str) -> str:
    """Return the condition that the key of `t` is in `keys_table`, whose columns are the `aliases` of `key`."""
    # Only a plain equality lets DuckDB skip the row groups that have none of the keys.
    [has_nulls] = cursor.execute(f"SELECT bool_or(COLUMNS(*) IS NULL) FROM {keys_table}").fetchall()
    comparisons = (
        f"{column} {'IS NOT DISTINCT FROM' if has_null else '='} k.{alias}"
        for column, alias, has_null in zip(key.expressions, map(quote_identifier, key.aliases), has_nulls, strict=True)
    )
    return f"EXISTS (SELECT 1 FROM {keys_table} k WHERE {' AND '.join(comparisons)})"
