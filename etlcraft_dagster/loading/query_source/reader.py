"""Writes the rows of a `sql` source, from the warehouse or from another database. Polars is imported only if needed."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import duckdb

from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.config.audit_columns import ERR_COL, RUN_ID
from etlcraft_dagster.errors import DefinitionError, add_error_location, summarize_error
from etlcraft_dagster.loading.models import LoadContext, WriteResult
from etlcraft_dagster.loading.query_source.cursor_column import CursorColumn
from etlcraft_dagster.loading.query_source.incremental_cursor import CursorFetch, IncrementalCursor
from etlcraft_dagster.loading.storage.audit_columns import ERR_COL_SQL_TYPE, add_audit_columns
from etlcraft_dagster.loading.storage.table_writer import Columns, TableWriter
from etlcraft_dagster.sql.execution import Connection, get_query_columns
from etlcraft_dagster.sql.identifiers import find_column_name
from etlcraft_dagster.warehouse import Catalog, open_cursor, require_table

if TYPE_CHECKING:
    import polars as pl

# Polars preserves these types and their values. It normalizes the others, and stored cursor digests depend on that.
_PRESERVED_TYPES = {"BOOLEAN", "SMALLINT", "INTEGER", "BIGINT", "DOUBLE", "DECIMAL", "VARCHAR", "DATE", "TIMESTAMP"}


def validate_source_query(context: LoadContext, catalog: Catalog) -> str | None:
    """Return the source's SQL after checking that it reads only `catalog`, or None if it runs in another database."""
    if context.table.source.connection:
        return None
    from etlcraft_dagster.sql.parser import parse_query

    with add_error_location(context.table.get_location("source", "sql")):
        query = parse_query(context.table.source.sql or "")
        for name in query.tables:
            require_table(catalog, name)
        try:
            get_query_columns(context.connection, f"FROM ({query.sql})")
        except duckdb.ProgrammingError as error:
            raise DefinitionError(summarize_error(error)) from None
    return f"FROM ({query.sql})"


@dataclass(frozen=True)
class QuerySource:
    """The `RowSource` for `warehouse_query`, or for the source's own database if that is None."""

    context: LoadContext
    warehouse_query: str | None
    previous_load: LoadRecord | None

    @property
    def _location(self) -> str:
        return self.context.table.get_location("source", "sql")

    def write_to(self, writer: TableWriter) -> WriteResult:
        query, connection = self.warehouse_query, self.context.connection
        columns = get_query_columns(connection, query) if query else {}
        if self.context.table.source.cursor:
            return self._write_new_rows(writer, columns)
        if query and not self._needs_conformance(columns):
            return self._insert_query(writer, query)
        with open_cursor(connection) as reader:
            return self._conform_batches(writer, self._read_typed_batches(reader, query, None))

    def _needs_conformance(self, columns: Columns) -> bool:
        table, error_column = self.context.table, find_column_name(ERR_COL, columns)
        has_foreign_err_col = error_column and columns[error_column] != duckdb.sqltype(ERR_COL_SQL_TYPE)
        return bool(table.conformance or table.controls or table.source.columns or has_foreign_err_col)

    def _write_new_rows(self, writer: TableWriter, columns: Columns) -> WriteResult:
        """Stage the fetched rows, remove the already loaded ones in SQL, write the others and advance the cursor."""
        table, connection, query = self.context.table, self.context.connection, self.warehouse_query
        cursor = IncrementalCursor(self.context, self.previous_load)
        if query and not find_column_name(table.source.cursor or "", table.source.columns):
            query = f"{query} WHERE {CursorColumn(table, columns).build_fetch_condition(cursor.fetch_start)}"
        type_names = {
            re.sub(r"\(.*?\)", "", str(dtype)) for name, dtype in columns.items() if name.lower() != ERR_COL.lower()
        }
        stages_in_sql = query and not table.source.columns and type_names <= _PRESERVED_TYPES
        stays_in_sql = stages_in_sql and not self._needs_conformance(columns)
        # A connection cannot stream rows to Polars while it writes them.
        with nullcontext(connection) if stays_in_sql else open_cursor(connection) as staging_connection:
            staging = TableWriter(staging_connection, table, "etlcraft_fetched")
            if query and stages_in_sql:
                staging.insert(query, self._location)
            else:
                self._stage_typed_batches(staging, query, cursor.fetch_start)
            fetch = CursorFetch(cursor, staging)
            new_rows, warnings = fetch.new_rows_query, list(fetch.list_warnings())
            if stays_in_sql:
                result = self._insert_query(writer, new_rows)
            else:
                from etlcraft_dagster.warehouse.arrow_stream import read_batches

                result = self._conform_batches(writer, read_batches(staging_connection, new_rows, self._location))
            fetch.save_boundary()
            staging.drop()
        records = [replace(record, cursor_value=fetch.value) for record in result.records]
        return replace(result, records=records, warnings=[*result.warnings, *warnings])

    def _insert_query(self, writer: TableWriter, query: str) -> WriteResult:
        run_id = self.context.pipeline_run_id
        has_errors = f"{RUN_ID} = {run_id} AND len({ERR_COL}) > 0"
        previous_error_count = writer.count_rows(has_errors)
        row_count = writer.insert(add_audit_columns(self.context, query), self._location)
        record = LoadRecord("load", run_id, rows_read=row_count, rows_written=row_count, rows_added=row_count)
        return WriteResult([replace(record, rows_with_errors=writer.count_rows(has_errors) - previous_error_count)])

    def _stage_typed_batches(self, staging: TableWriter, query: str | None, cursor_value: str | None) -> None:
        from etlcraft_dagster.warehouse.arrow_stream import write_batches

        with open_cursor(self.context.connection) as reader:
            batches = self._read_typed_batches(reader, query, cursor_value)
            write_batches(staging.connection, batches, lambda stream: staging.insert(stream, self._location))

    def _read_typed_batches(
        self, reader: Connection, query: str | None, cursor_value: str | None
    ) -> "Iterator[pl.DataFrame]":
        from etlcraft_dagster.sources import apply_declared_types, read_database
        from etlcraft_dagster.warehouse.arrow_stream import read_batches

        if query is None:
            return read_database(self.context.project, self.context.table, cursor_value)
        return apply_declared_types(self.context.table, read_batches(reader, query, self._location), self._location)

    def _conform_batches(self, writer: TableWriter, batches: "Iterator[pl.DataFrame]") -> WriteResult:
        from etlcraft_dagster.loading.batch_pipeline import BatchPipeline, SourceBatch
        from etlcraft_dagster.warehouse.arrow_stream import write_batches

        context, pipeline = self.context, BatchPipeline(self.context)
        measurements = pipeline.get_measurements(None)
        conformed = (pipeline.conform_batches([SourceBatch(rows, None, measurements)]) for rows in batches)
        write_batches(
            context.connection,
            conformed,
            lambda stream: writer.insert(add_audit_columns(context, stream), self._location),
        )
        return pipeline.build_result([LoadRecord("load", context.pipeline_run_id)])
