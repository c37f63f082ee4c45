"""Looks up the warehouse's tables, views and columns."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from etlcraft_dagster.config.audit_columns import ACTIVE_FLAG, AUDIT_SCHEMA, build_current_row_condition
from etlcraft_dagster.errors import DefinitionError, suggest_name
from etlcraft_dagster.sql.execution import Connection, fetch_scalar, get_query_columns
from etlcraft_dagster.sql.identifiers import TableName, find_column_name
from etlcraft_dagster.sql.literals import quote_literal

_VIEW_HEADER = re.compile(r'^(?:"[^"]*"|[^"])*? AS ')  # DuckDB stores a view as a normalized CREATE VIEW statement


@dataclass(frozen=True)
class Catalog:
    """A snapshot of a database's tables and views, with the connection on which their columns are looked up."""

    connection: Connection
    database: str
    comments: dict[TableName, str | None]
    """Every table and view, with its comment."""

    @classmethod
    def read(cls, connection: Connection) -> "Catalog":
        """Return the catalog of the current database of `connection`."""
        [(database,)] = connection.execute("SELECT current_database()").fetchall()
        relations = connection.execute("""
            SELECT schema_name, table_name, comment FROM duckdb_tables() WHERE database_name = current_database()
            UNION ALL
            SELECT schema_name, view_name, comment FROM duckdb_views() WHERE database_name = current_database()
        """).fetchall()
        return cls(connection, database, {TableName(schema, name): comment for schema, name, comment in relations})

    def __contains__(self, name: TableName) -> bool:
        return name in self.comments and (name.database or self.database).lower() == self.database.lower()

    def get_columns(self, name: TableName) -> dict[str, str]:
        return get_column_types(self.connection, name)

    def expand_views(self, names: Iterable[TableName]) -> list[TableName]:
        """Return `names`, followed by the tables and views that the views among them read, directly or not."""
        expanded = list(names)
        for name in expanded:
            if query := self._view_queries.get(name):
                tree = json.loads(fetch_scalar(self.connection, f"SELECT json_serialize_sql({quote_literal(query)})"))
                for schema, table in _find_table_references(tree):
                    # The qualifier may be the database. An unqualified name is first looked up in the view's schema.
                    candidates = (TableName(schema or name.schema, table), TableName("main", table))
                    if (match := next(filter(self.__contains__, candidates), None)) and match not in expanded:
                        expanded.append(match)
        return expanded

    @cached_property
    def _view_queries(self) -> dict[TableName, str]:
        views = self.connection.execute(f"""
            SELECT schema_name, view_name, sql FROM duckdb_views()
            WHERE database_name = current_database() AND NOT internal AND schema_name <> '{AUDIT_SCHEMA}'
        """).fetchall()
        return {TableName(schema, name): _VIEW_HEADER.sub("", sql) for schema, name, sql in views}


def _find_table_references(node: Any) -> Iterator[tuple[str, str]]:
    """Yield the schema, which may be empty, and the name of each table in `node`, a result of `json_serialize_sql`."""
    if isinstance(node, dict) and node.get("type") == "BASE_TABLE":
        yield node["schema_name"], node["table_name"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _find_table_references(child)


def get_column_types(connection: Connection, name: TableName) -> dict[str, str]:
    """Return the DuckDB type name of each column of the table `name`, in column order."""
    return {column: str(dtype) for column, dtype in get_query_columns(connection, f"FROM {name.sql}").items()}


def require_table(catalog: Catalog, name: TableName, location: str = "") -> None:
    """Raise a `DefinitionError` at `location` unless `catalog` has the table or view `name`."""
    if name not in catalog:
        known_names = (str(table) for table in catalog.comments if table.schema != AUDIT_SCHEMA)
        hint = f"If the project defines it, load it first. {suggest_name(str(name), known_names)}"
        raise DefinitionError(f"the warehouse has no table {name}.", location=location, hint=hint)


def build_current_rows_query(catalog: Catalog, name: TableName) -> str:
    """Return a query for the rows of the table `name`, without its closed versions."""
    require_table(catalog, name)
    if not find_column_name(ACTIVE_FLAG, catalog.get_columns(name)):
        return f"FROM {name.sql}"
    return f"FROM {name.sql} WHERE {build_current_row_condition(f'{ACTIVE_FLAG}::VARCHAR')}"
