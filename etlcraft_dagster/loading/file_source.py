"""Reads, conforms and writes input files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from etlcraft_dagster.loading.batch_pipeline import BatchPipeline, SourceBatch
from etlcraft_dagster.loading.column_names import KnownColumns
from etlcraft_dagster.loading.models import LoadContext, PendingFile, WriteResult
from etlcraft_dagster.loading.storage.audit_columns import FILE_NAME_COLUMN, add_audit_columns
from etlcraft_dagster.loading.storage.base import ColumnEvolver
from etlcraft_dagster.loading.storage.table_writer import Columns, TableWriter
from etlcraft_dagster.sources import FileReader, SourceFile, read_file
from etlcraft_dagster.sources.rows import ReadReport
from etlcraft_dagster.warehouse.arrow_stream import BATCH_ROWS, write_batches

_MAX_COMBINED_BATCHES = 500


@dataclass(frozen=True)
class FileSource:
    """The `RowSource` and `SparkSource` for `files`, which are among the table's `source_files`."""

    context: LoadContext
    files: Sequence[PendingFile]
    source_files: Sequence[SourceFile]
    stored_columns: Columns

    def _list_measured_only_files(self) -> list[SourceFile]:
        """Return the files that are not loaded now, but that share a control file with one that is."""
        names = {pending.file.name for pending in self.files}
        control_files = {pending.file.control for pending in self.files} - {None}
        return [file for file in self.source_files if file.name not in names and file.control in control_files]

    def write_on_spark(self, evolve_column: ColumnEvolver) -> WriteResult:
        from etlcraft_dagster.loading.spark_jobs import write_files

        known_columns = KnownColumns(self.context, self.stored_columns, self.source_files)
        return write_files(self.context, self.files, self._list_measured_only_files(), known_columns, evolve_column)

    def write_to(self, writer: TableWriter) -> WriteResult:
        context, pipeline = self.context, BatchPipeline(self.context)
        known_columns = KnownColumns(context, self.stored_columns, self.source_files)
        reports: dict[str, ReadReport] = {}
        current_file_name = ""

        def read_files() -> Iterator[SourceBatch]:
            for file in (pending.file for pending in self.files):
                measurements = pipeline.get_measurements(file)
                file.download()
                reader = FileReader(context.table, file, known_columns.build_read_options())
                known_columns.register(reader.schema)
                yield from (SourceBatch(rows, file.name, measurements) for rows in reader.read_batches())
                reports[file.name] = reader.build_report()

        def conform_files() -> Iterator[pl.DataFrame]:
            nonlocal current_file_name
            for batches in _combine_small_batches(read_files()):
                current_file_name = str(batches[0].file_name)
                names = pl.concat([pl.repeat(batch.file_name, len(batch.rows), eager=True) for batch in batches])
                yield pipeline.conform_batches(batches).hstack([names.rechunk().alias(FILE_NAME_COLUMN)])

        write_batches(
            context.connection,
            conform_files(),
            lambda query: writer.insert(add_audit_columns(context, query), current_file_name),
        )
        for file in self._list_measured_only_files():
            for rows in read_file(context.table, file, known_columns.build_read_options()):
                pipeline.get_plan(rows.schema).apply(rows, pipeline.get_measurements(file))
        return replace(pipeline.build_result(pending.record for pending in self.files), reports=reports)


def _combine_small_batches(batches: Iterable[SourceBatch]) -> Iterator[list[SourceBatch]]:
    """Group consecutive small `batches`, because each conformance rule has a fixed cost per batch."""
    group: list[SourceBatch] = []
    row_count = 0
    for batch in batches:
        if group and (
            batch.file_name == group[-1].file_name  # the reader splits a wide file to bound memory
            or batch.measurements is not group[0].measurements
            or batch.rows.schema != group[0].rows.schema
        ):
            yield group
            group, row_count = [], 0
        group.append(batch)
        row_count += len(batch.rows)
        if row_count > BATCH_ROWS // 8 or len(group) == _MAX_COMBINED_BATCHES:
            yield group
            group, row_count = [], 0
    if group:
        yield group
