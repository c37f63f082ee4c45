"""Reads the result of a source query from another database."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import sqlalchemy

from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.config.connections import open_database
from etlcraft_dagster.errors import DefinitionError, suggest_name
from etlcraft_dagster.sources.database.type_mapping import ResultColumn, cast_frame, describe_result, load_as_strings
from etlcraft_dagster.sources.parsing.column_matching import check_column_names, find_declared_column
from etlcraft_dagster.sources.reader import apply_declared_types, locate_read_errors
from etlcraft_dagster.sources.rows import BATCH_ROWS, OBJECTS_PER_BATCH
from etlcraft_dagster.sql.connections import open_read_only_session
from etlcraft_dagster.sql.identifiers import find_column_name, normalize_column_name
from etlcraft_dagster.sql.literals import quote_literal
from etlcraft_dagster.sql.parser import get_sqlglot_dialect, parse_query

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def read_database(project: Project, table: Table, since: str | None) -> Iterator[pl.DataFrame]:
    """Yield at least one batch. They hold all rows whose cursor is null or at least `since`, and possibly more.

    The rows are spooled to temporary files, since a column's type may depend on the last of them.
    """
    location, name = table.get_location("source", "sql"), table.source.connection or ""
    with tempfile.TemporaryDirectory(prefix="etlcraft-") as directory:
        with (
            locate_read_errors(location, table.source),
            open_database(project, name) as engine,
            open_read_only_session(engine, f"connection '{name}'") as connection,
        ):
            if engine.name == "postgresql":  # the load holds the warehouse while it waits
                seconds = min(project.settings.lock_timeout, project.settings.rule_timeout)
                connection.exec_driver_sql(f"SET LOCAL lock_timeout = {max(1, round(seconds * 1000))}")
            columns, paths = _spool_result(connection, _build_query(connection, table, since), Path(directory))
        batches = (cast_frame(pl.read_ipc(path.read_bytes()), columns) for path in paths)
        yield from apply_declared_types(table, batches, location)


def _spool_result(
    connection: sqlalchemy.Connection, query: str, directory: Path
) -> tuple[list[ResultColumn], list[Path]]:
    if connection.dialect.driver == "psycopg":
        load_as_strings(connection.connection.driver_connection)
    result = connection.exec_driver_sql(query, execution_options={"stream_results": True})
    check_column_names(result.keys())
    columns = describe_result(result)
    paths: list[Path] = []
    while (rows := result.fetchmany(min(BATCH_ROWS, OBJECTS_PER_BATCH // len(columns)))) or not paths:
        values_by_column = zip(*rows, strict=True) if rows else [()] * len(columns)
        paths.append(directory / f"{len(paths)}.arrow")
        frame = pl.DataFrame(list(map(ResultColumn.convert_values, columns, values_by_column)))
        frame.write_ipc(paths[-1], compression="lz4")
    return columns, paths


def _build_query(connection: sqlalchemy.Connection, table: Table, since: str | None) -> str:
    """Return the source query, filtered by `since` where the database orders the cursor's values as the load does."""
    source, dialect = table.source, connection.dialect
    query = parse_query(source.sql or "", get_sqlglot_dialect(dialect.name)).sql
    if not source.cursor or since is None or "\\" in since:  # databases disagree on the meaning of a backslash
        return query
    select = f"SELECT * FROM (\n{query}\n) fetched WHERE"
    with connection.exec_driver_sql(f"{select} 1 = 0") as result:
        type_codes = {name: item[1] for name, item in zip(result.keys(), result.cursor.description, strict=True)}
    declared = find_declared_column(source.cursor, source)
    cursor_names = set(map(normalize_column_name, (source.cursor, *(declared.aliases if declared else ()))))
    similar_names = (name for name in type_codes if normalize_column_name(name) in cursor_names)
    if not (name := find_column_name(source.cursor, type_codes) or next(similar_names, None)):
        location, hint = table.get_location("source", "cursor"), suggest_name(source.cursor, type_codes)
        raise DefinitionError(f"the query has no column '{source.cursor}'.", location=location, hint=hint)
    column = dialect.identifier_preparer.quote(name)
    type_name = ("formatted" if declared.format else declared.type) if declared else None
    # The load orders strings that hold numbers by value, and subtracts `lookback` from their values.
    is_plain_string = type_name in (None, "string") and not (source.lookback or _NUMBER.fullmatch(since))
    if dialect.name == "sqlite":
        condition = _build_sqlite_condition(column, since, type_name, is_plain_string)
    elif type_codes[name] != dialect.loaded_dbapi.STRING:
        literal = since if _NUMBER.fullmatch(since) else quote_literal(since)
        condition = "" if type_name in ("string", "formatted") else f"{column} >= {literal}"
    else:
        # A database's collation differs from the load's order, above all for strings that hold numbers or dates.
        is_comparable = dialect.name == "postgresql" and is_plain_string
        condition = f'{column} >= {quote_literal(since)} COLLATE "C"' if is_comparable else ""
    return f"{select} {condition} OR {column} IS NULL" if condition else query


def _build_sqlite_condition(column: str, since: str, type_name: str | None, is_plain_string: bool) -> str:
    """SQLite has no date type, and one column may hold both strings and numbers."""
    string_condition = number_condition = "1"
    if is_plain_string:
        string_condition = f"CAST({column} AS TEXT) >= {quote_literal(since)} COLLATE BINARY"
    elif type_name in (None, "date", "timestamp"):
        string_condition = f"coalesce(julianday({column}) >= julianday({quote_literal(since)}) - 0.0001, 1)"
    if type_name not in ("string", "formatted") and _NUMBER.fullmatch(since):
        number_condition = f"{column} >= {since}"
    return f"CASE typeof({column}) WHEN 'text' THEN {string_condition} ELSE {number_condition} END"
