"""Rewrites rules on large tables so that DuckDB chooses a better plan. A rewrite never changes the result."""

from collections.abc import Mapping
from dataclasses import replace

from etlcraft_dagster.business_rules.backends.base import Conditions, KeyQuery
from etlcraft_dagster.business_rules.backends.join_rewriter import rewrite_as_join
from etlcraft_dagster.business_rules.backends.scope_rewriter import build_select_list, filter_lookups
from etlcraft_dagster.business_rules.backends.table_schema import TableSchema
from etlcraft_dagster.sql.execution import Connection, create_temp_table, fetch_scalar
from etlcraft_dagster.sql.identifiers import TableName, quote_identifier
from etlcraft_dagster.sql.literals import join_conditions
from etlcraft_dagster.sql.parser import Query
from etlcraft_dagster.warehouse import get_column_types

LARGE_TABLE_ROWS = 100_000
_MAX_MATCHES_PER_ROW = 20
_MAX_SIZE_RATIO = 10


class QueryOptimizer:
    """Caches table statistics for one task run. It queries the caller's cursor, since a connection has one thread."""

    def __init__(self) -> None:
        self._table_sizes: dict[TableName, int] = {}
        self._schemas: dict[TableName, TableSchema] = {}
        self._scope_sizes: dict[tuple[TableSchema, str], int] = {}

    def rewrite(self, cursor: Connection, query: KeyQuery, rules: Conditions) -> Mapping[str, str | None]:
        """Return faster SQL for `query` with each of `rules`, by name, where a rewrite applies."""
        if not query.optimize or query.key_filter or not any(rule.query.tables for rule in rules.values()):
            return {}
        schema, sizes = query.key.schema, self._table_sizes or _read_table_sizes(cursor)
        self._table_sizes = sizes
        if sizes.get(schema.name, -1) < LARGE_TABLE_ROWS:
            return {}
        if query.scope and self._count_rows(cursor, schema, query.scope) * _MAX_SIZE_RATIO < sizes[schema.name]:
            return self._rewrite_for_small_scope(cursor, query, rules)
        return {name: self._rewrite_as_join(cursor, query, rule.query) for name, rule in rules.items()}

    def _count_rows(self, cursor: Connection, schema: TableSchema, scope: str) -> int:
        if (schema, scope) not in self._scope_sizes:
            self._scope_sizes[schema, scope] = fetch_scalar(
                cursor, f"SELECT count(*) FROM {schema.sql} t WHERE {scope}"
            )
        return self._scope_sizes[schema, scope]

    def _get_schema(self, cursor: Connection, name: TableName) -> TableSchema:
        if name not in self._schemas:
            self._schemas[name] = TableSchema(name, name.sql, get_column_types(cursor, name))
        return self._schemas[name]

    def _rewrite_for_small_scope(self, cursor: Connection, query: KeyQuery, rules: Conditions) -> dict[str, str]:
        schema, select = query.key.schema, query.build_select_clause()
        sql = " ".join([select, *map(query.build_rule_condition, rules.values())])
        if "rowid" in sql.lower():  # a copy of the rows has other row ids
            return {}
        columns = build_select_list(schema, (rule.query for rule in rules.values()), sql)
        rows = create_temp_table(cursor, f"SELECT {columns} FROM {schema.sql} t WHERE {query.build_row_filter()}")
        queries = {}
        for name, rule in rules.items():
            inputs = [self._get_schema(cursor, table) for table in rule.query.tables]
            is_shadowed = any(item.find_column("t") for item in inputs)  # a struct would hide the evaluated row
            lookups = [item for item in inputs if self._table_sizes.get(item.name, -1) >= LARGE_TABLE_ROWS]
            condition = filter_lookups(
                replace(rule, scope=rule.scope or query.scope), [] if is_shadowed else lookups, rows
            )
            queries[name] = f"{select} FROM {rows} t WHERE {condition}"
        return queries

    def _rewrite_as_join(self, cursor: Connection, query: KeyQuery, rule_query: Query) -> str | None:
        inputs, schema, sizes = rule_query.tables, query.key.schema, self._table_sizes
        if len(inputs) != 1 or inputs[0] not in sizes:
            return None
        select, row_filter, lookup = (
            query.build_select_clause(),
            query.build_row_filter(),
            self._get_schema(cursor, inputs[0]),
        )
        join, lookup_size = rewrite_as_join(rule_query.tree, schema, lookup), sizes[lookup.name]
        if not join or lookup_size > _MAX_SIZE_RATIO * sizes[schema.name]:
            return None
        distinct_counts = (_estimate_distinct_count(cursor, lookup, column) for column in join.lookup_columns)
        if join.lookup_columns and not any(lookup_size <= _MAX_MATCHES_PER_ROW * count for count in distinct_counts):
            return None
        return f"{select} FROM {schema.sql} t {join.clause} WHERE {join_conditions(row_filter, join.condition)}"


def _read_table_sizes(cursor: Connection) -> dict[TableName, int]:
    """Return estimated row counts. Omit views, and tables with a collation, where grouping and equality can differ."""
    rows = cursor.execute("""
        SELECT schema_name, table_name, estimated_size FROM duckdb_tables()
        WHERE database_name = current_database() AND sql NOT ILIKE '%collate%'
    """).fetchall()
    return {TableName(schema, name): size for schema, name, size in rows}


def _estimate_distinct_count(cursor: Connection, schema: TableSchema, column: str) -> int:
    """Return DuckDB's stored estimate for `column`, which needs no scan."""
    statistics = fetch_scalar(cursor, f"SELECT stats({quote_identifier(column)}) FROM {schema.sql} LIMIT 1") or {}
    return int(statistics.get("approx_unique") or 0)
