"""Manages the Parquet files of a Spark table, and the warehouse view that reads them."""

import glob
import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from duckdb.sqltypes import DuckDBPyType

from etlcraft_dagster.audit.load_log import list_parquet_files
from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.errors import DataError, DefinitionError, EtlcraftError
from etlcraft_dagster.sql.execution import Connection, fetch_scalar
from etlcraft_dagster.sql.identifiers import find_column_name, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal

VIEW_COMMENT = "etlcraft: the Parquet files that Spark wrote"


def get_output_directory(project: Project) -> Path:
    """Return the directory that the setting `spark.path` names."""
    if "://" in project.settings.spark.path:
        message = "'spark.path' must be a directory that this machine and the workers mount."
        raise DefinitionError(message, location="etlcraft.yaml")
    return project.root / Path(project.settings.spark.path).expanduser()


def list_stored_files(table: Table, connection: Connection) -> list[str]:
    """Return the files that hold the rows of `table`, relative to the output directory. No other file is read."""
    return list_parquet_files(connection, table.id)


def resolve_files(project: Project, table: Table, relative_paths: Iterable[str]) -> list[Path]:
    """Return the absolute paths of `relative_paths`, or raise a `DataError` if a file is missing."""
    paths = [get_output_directory(project) / relative_path for relative_path in relative_paths]
    if missing_path := next((path for path in paths if not path.exists()), None):
        raise DataError(
            f"{missing_path} is missing, and it holds rows of {table.name}.",
            hint=f"Check 'spark.path' in etlcraft.yaml, or rebuild it with `etlcraft run --reload {table.name}`.",
        )
    return paths


def get_table_directory_name(table: Table, connection: Connection) -> str:
    """Return the directory name of `table`. Its random suffix lets two warehouses share the output directory."""
    if files := list_parquet_files(connection, table.id, include_replaced=True):
        return files[0].partition("/")[0]
    return f"{re.sub(r'[^a-z0-9_.]', '_', table.id).lstrip('_.')}-{uuid4().hex[:8]}"


def remove_unused_files(project: Project, table: Table, connection: Connection) -> None:
    """Delete the files of the replaced and the interrupted loads of `table`."""
    root = get_output_directory(project)
    used_paths = {root / file for file in list_stored_files(table, connection)}
    used_directories = {path.parent for path in used_paths}
    for directory in (root / get_table_directory_name(table, connection)).glob("*/"):
        if directory not in used_directories:
            shutil.rmtree(directory, ignore_errors=True)
        for path in set(directory.glob("*.parquet")) - used_paths:
            path.unlink()


def get_view_columns(connection: Connection, table: Table) -> dict[str, DuckDBPyType]:
    """Return the view's columns from the catalog, because the view cannot be bound after its files have moved."""
    query = f"SELECT column_name, data_type FROM duckdb_columns() WHERE {_build_name_condition(table, 'table_name')}"
    columns = connection.execute(f"{query} ORDER BY column_index").fetchall()
    return {name: connection.sqltype(type_name) for name, type_name in columns}


def refresh_views(project: Project, connection: Connection) -> None:
    """Update the absolute paths in the view of each Spark table, in case `project` has moved."""
    for table in project.tables:
        if table.engine == "spark" and _get_view_comment(table, connection).startswith(VIEW_COMMENT):
            with suppress(EtlcraftError):  # missing files should fail only the steps that read them
                create_view(project, table, connection, get_view_columns(connection, table))


def create_view(project: Project, table: Table, connection: Connection, columns: Mapping[str, DuckDBPyType]) -> None:
    """Create or replace the view of the stored files of `table`, unless its files and `columns` are unchanged."""
    paths = resolve_files(project, table, list_stored_files(table, connection))
    definition = json.dumps([list(map(str, paths)), [f"{name} {dtype}" for name, dtype in columns.items()]])
    comment = f"{VIEW_COMMENT} ({hashlib.sha256(definition.encode()).hexdigest()[:8]})"
    if _get_view_comment(table, connection) != comment:
        connection.execute(f"""
            CREATE SCHEMA IF NOT EXISTS {quote_identifier(table.name.schema)};
            CREATE OR REPLACE VIEW {table.name.sql} AS {build_files_query(connection, paths, columns)};
            COMMENT ON VIEW {table.name.sql} IS {quote_literal(comment)}
        """)


def build_files_query(connection: Connection, paths: list[Path], columns: Mapping[str, DuckDBPyType]) -> str:
    """Return a query that reads `paths` as `columns`, which may be wider or more numerous than an older file's."""
    relation = build_read_parquet_call(paths) if paths else "(SELECT 1 WHERE false)"
    file_columns = connection.sql(f"FROM {relation}").columns
    expressions = (
        f"CAST({quote_identifier(name) if find_column_name(name, file_columns) else 'NULL'} AS {column_type}) "
        f"AS {quote_identifier(name)}"
        for name, column_type in columns.items()
    )
    return f"SELECT {', '.join(expressions)} FROM {relation}"


def build_read_parquet_call(paths: list[Path]) -> str:
    """Return the DuckDB table function call that reads `paths`."""
    literals = ", ".join(quote_literal(glob.escape(str(path))) for path in paths)
    return f"read_parquet([{literals}], union_by_name = true, hive_partitioning = false)"


def _get_view_comment(table: Table, connection: Connection) -> str:
    query = f"SELECT comment FROM duckdb_views() WHERE {_build_name_condition(table, 'view_name')}"
    return fetch_scalar(connection, query) or ""


def _build_name_condition(table: Table, name_column: str) -> str:
    return f"""database_name = current_database() AND lower(schema_name) = lower({quote_literal(table.name.schema)})
        AND lower({name_column}) = lower({quote_literal(table.name.table)})"""
