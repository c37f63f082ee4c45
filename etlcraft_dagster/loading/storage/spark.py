"""Stores a table's rows in Parquet files that Spark writes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from duckdb.sqltypes import DuckDBPyType

from etlcraft_dagster.audit.load_log import LoadRecord, count_logged_rows
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.loading.models import LoadContext, WriteResult
from etlcraft_dagster.loading.storage.base import RowSource, SparkSource
from etlcraft_dagster.loading.storage.table_writer import Columns, build_type_conflict_error
from etlcraft_dagster.loading.storage.type_promotion import promote_type
from etlcraft_dagster.spark import parquet_view
from etlcraft_dagster.sql.execution import get_query_columns
from etlcraft_dagster.sql.identifiers import find_column_name, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal


class SparkStorage:
    """The `TableStorage` for a view of the files that the active load records list.

    Replacing a record is what removes its rows: `publish` omits its files, and `remove_unused_files` deletes them.
    """

    engine = "spark"

    def __init__(self, context: LoadContext, exists: bool) -> None:
        self._project, self._table, self._connection = context.project, context.table, context.connection
        self.columns = parquet_view.get_view_columns(self._connection, self._table) if exists else {}

    def count_rows(self) -> int:
        return count_logged_rows(self._connection, self._table.id) if self.columns else 0

    def alter_columns(self, renames: Mapping[str, str], declared_types: Columns) -> None:
        table = self._table
        for old_name, new_name in renames.items():
            raise DataError(
                f"the column '{new_name}' is named '{old_name}' in the earlier rows of {table.name}.",
                location=table.get_location("source", "columns", new_name),
                hint=f"Use that name, or rebuild the table with `etlcraft run --reload {table.name}`.",
            )
        for name, declared_type in declared_types.items():
            if stored_name := find_column_name(name, self.columns):
                location = table.get_location("source", "columns", name)
                self._evolve_column(stored_name, declared_type, location)
                if self.columns[stored_name] != declared_type:
                    raise build_type_conflict_error(table, self.columns, stored_name, declared_type, location)

    def append_rows(self, source: RowSource) -> WriteResult:
        assert isinstance(source, SparkSource), "the configuration allows only files on Spark"
        return source.write_on_spark(self._evolve_column)

    def build_table_query(self, loads: Sequence[LoadRecord]) -> str:
        return parquet_view.build_files_query(self._connection, self._list_paths(loads), self.columns)

    def build_load_query(self, load: LoadRecord, loads: Sequence[LoadRecord], select_list: str) -> str:
        return f"SELECT {select_list} FROM ({self.build_table_query([load])})"

    def delete_load(self, load: LoadRecord, loads: Sequence[LoadRecord]) -> int:
        return load.rows_written

    def replace_load(self, load: LoadRecord, loads: Sequence[LoadRecord], query: str) -> LoadRecord:
        """Write one file with the schema of those that it replaces, which their directory's name stands for."""
        first_path = self._list_paths([load])[0]
        columns = get_query_columns(self._connection, f"FROM {parquet_view.build_read_parquet_call([first_path])}")
        casts = (f"{quote_identifier(name)}::{dtype} AS {quote_identifier(name)}" for name, dtype in columns.items())
        path = first_path.with_name(f"distinct-{first_path.name}")
        self._connection.execute(
            f"COPY (SELECT {', '.join(casts)} FROM ({query})) TO {quote_literal(str(path))} (FORMAT parquet)"
        )
        relative_path = path.relative_to(parquet_view.get_output_directory(self._project))
        return replace(load, parquet_files=json.dumps([relative_path.as_posix()]))

    def truncate(self) -> None:
        """Do nothing, because the load replaces every record."""

    def drop(self) -> None:
        self._connection.execute(f"DROP VIEW {self._table.name.sql}")

    def publish(self) -> None:
        parquet_view.create_view(self._project, self._table, self._connection, self.columns)

    def remove_unused_files(self) -> None:
        parquet_view.remove_unused_files(self._project, self._table, self._connection)

    def _list_paths(self, loads: Sequence[LoadRecord]) -> list[Path]:
        names = (name for load in loads for name in json.loads(load.parquet_files or "[]"))
        return parquet_view.resolve_files(self._project, self._table, names)

    def _evolve_column(self, name: str, new_type: DuckDBPyType, location: str) -> None:
        """Add or widen the column `name`. The files are not scanned, so a possibly lossy promotion is rejected."""
        name = find_column_name(name, self.columns) or name
        promotion = promote_type(self.columns.get(name, new_type), new_type)
        if not promotion or not promotion.is_lossless:
            raise build_type_conflict_error(self._table, self.columns, name, new_type, location)
        self.columns[name] = promotion.type
