"""Stores a table's rows in the warehouse."""

from collections.abc import Mapping, Sequence
from math import inf

from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.config.audit_columns import RUN_ID, SOURCE_FILE
from etlcraft_dagster.loading.models import LoadContext, WriteResult
from etlcraft_dagster.loading.storage.base import RowSource
from etlcraft_dagster.loading.storage.table_writer import Columns, TableWriter
from etlcraft_dagster.sql.execution import create_temp_table, fetch_scalar, get_query_columns
from etlcraft_dagster.sql.identifiers import quote_identifier
from etlcraft_dagster.sql.literals import quote_literal


class DuckDbStorage(TableWriter):
    """The `TableStorage` for a DuckDB table."""

    engine = "duckdb"

    def __init__(self, context: LoadContext, exists: bool, temp_name: str | None = None) -> None:
        super().__init__(context.connection, context.table, temp_name)
        self._is_new = not exists
        if exists:
            self.columns = get_query_columns(self.connection, f"FROM {self.sql}")

    def alter_columns(self, renames: Mapping[str, str], declared_types: Columns) -> None:
        for old_name, new_name in renames.items():
            rename = f"RENAME {quote_identifier(old_name)} TO {quote_identifier(new_name)}"
            self.connection.execute(f"ALTER TABLE {self.sql} {rename}")
        self.columns = {renames.get(name, name): column_type for name, column_type in self.columns.items()}
        for name, declared_type in declared_types.items():
            self.apply_declared_type(name, declared_type)

    def append_rows(self, source: RowSource) -> WriteResult:
        return source.write_to(self)

    def build_table_query(self, loads: Sequence[LoadRecord]) -> str:
        return f"FROM {self.sql}"

    def build_load_query(self, load: LoadRecord, loads: Sequence[LoadRecord], select_list: str) -> str:
        return f"SELECT {select_list} FROM {self.sql} WHERE {self._build_load_condition(load, loads)}"

    def delete_load(self, load: LoadRecord, loads: Sequence[LoadRecord]) -> int:
        condition = self._build_load_condition(load, loads)
        return int(fetch_scalar(self.connection, f"DELETE FROM {self.sql} WHERE {condition}"))

    def replace_load(self, load: LoadRecord, loads: Sequence[LoadRecord], query: str) -> LoadRecord:
        rows = create_temp_table(self.connection, query)
        self.delete_load(load, loads)
        self.connection.execute(f"INSERT INTO {self.sql} BY NAME FROM {rows}; DROP TABLE {rows}")
        return load

    def truncate(self) -> None:
        self.connection.execute(f"DELETE FROM {self.sql}")

    def publish(self) -> None:
        if self._is_new:
            self.connection.execute(f"COMMENT ON TABLE {self.sql} IS 'etlcraft: loaded by {self.table.load}'")

    def remove_unused_files(self) -> None:
        """Do nothing, because DuckDB reuses its own free blocks."""

    def _build_load_condition(self, load: LoadRecord, loads: Sequence[LoadRecord]) -> str:
        run_id, file_name = load.pipeline_run_id, load.source_file
        condition = f"{RUN_ID} = {run_id} AND {SOURCE_FILE} = {quote_literal(file_name)}"
        same_name_loads = [
            other for other in loads if other.source_file == file_name and other.pipeline_run_id == run_id
        ]
        if len(same_name_loads) == 1:
            return condition
        # One run loaded this name several times, so only the order of the rows separates those loads.
        offset = sum(other.rows_written for other in same_name_loads if 0 < other.load_id < (load.load_id or inf))
        row_ids = f"SELECT rowid FROM {self.sql} WHERE {condition} ORDER BY rowid"
        return f"{condition} AND rowid IN ({row_ids} LIMIT {load.rows_written} OFFSET {offset})"
