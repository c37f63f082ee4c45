"""Applies a table's conformance rules and control measures to batches, and counts their rows."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import polars as pl

from etlcraft_dagster.audit.control_measures import ControlMeasure
from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.config.dependencies import find_mapping_inputs
from etlcraft_dagster.conformance import ConformancePlan, ControlMeasurements, compile_plan, read_control_file
from etlcraft_dagster.loading.models import LoadContext, WriteResult
from etlcraft_dagster.sources import SourceFile, read_file, read_local_file
from etlcraft_dagster.sql.identifiers import TableName
from etlcraft_dagster.warehouse import Catalog, build_current_rows_query, require_table
from etlcraft_dagster.warehouse.arrow_stream import read_batches
from etlcraft_dagster.warehouse.precision import require_microsecond_precision

_PROGRESS_INTERVAL_SECONDS = 2


class SourceBatch(NamedTuple):
    """Rows of one file, or of a query if `file_name` is None."""

    rows: pl.DataFrame
    file_name: str | None
    measurements: ControlMeasurements


class _ControlGroup(NamedTuple):
    """The measurements of all files that share a control file. They are logged with the first file's record."""

    measurements: ControlMeasurements
    first_file_name: str | None
    control_file_text: str | None
    files: dict[str, SourceFile]


class BatchPipeline:
    """Conforms the batches of one load."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        # Read eagerly, because a plan may be compiled while the connection is busy with the stream.
        self._mapping_tables = dict(_read_mapping_tables(context))
        self._plans: dict[tuple[tuple[str, pl.DataType], ...], ConformancePlan] = {}
        self._control_groups: dict[str | None, _ControlGroup] = {}
        self._row_counts: Counter[str | None] = Counter()
        self._error_counts: Counter[str | None] = Counter()
        self._last_progress_time = time.monotonic()

    def get_plan(self, schema: pl.Schema) -> ConformancePlan:
        """Return the conformance plan for `schema`, compiling it on first use."""
        context, columns = self._context, tuple(schema.items())
        if columns not in self._plans:
            self._plans[columns] = compile_plan(
                context.project,
                context.table,
                schema,
                conf=context.conf,
                read_table=self._mapping_tables.__getitem__,
                read_file=read_local_file,
            )
        return self._plans[columns]

    def get_measurements(self, file: SourceFile | None) -> ControlMeasurements:
        """Return the measurements to which `file` contributes, reading its control file on first use."""
        control_file = file.control if file else None
        name = control_file.name if control_file else None
        if name not in self._control_groups:
            expected, text = None, None
            if control_file:
                with control_file.open() as stream:
                    content = stream.read()
                expected = read_control_file(content, control_file.name)
                text = content.decode("utf-8-sig", errors="replace")
            measurements = ControlMeasurements(self._context.table.controls, expected)
            self._control_groups[name] = _ControlGroup(measurements, file.name if file else None, text, {})
        if file and control_file:
            self._control_groups[name].files[file.name] = file
        return self._control_groups[name].measurements

    def conform_batches(self, batches: Sequence[SourceBatch]) -> pl.DataFrame:
        """Return the conformed rows of `batches`, which share their schema and measurements."""
        rows = pl.concat([batch.rows for batch in batches], rechunk=len(batches) > 1)
        conformed = self.get_plan(rows.schema).apply(rows, batches[0].measurements)
        require_microsecond_precision(conformed, batches[0].file_name or self._context.table.get_location("source"))
        has_errors, offset = conformed[ERR_COL].list.len() > 0, 0
        for batch in batches:
            self.add_counts(batch.file_name, len(batch.rows), int(has_errors.slice(offset, len(batch.rows)).sum()))
            offset += len(batch.rows)
        if self._context.on_progress and time.monotonic() - self._last_progress_time > _PROGRESS_INTERVAL_SECONDS:
            self._last_progress_time = time.monotonic()
            self._context.on_progress(f"{self._context.table.name}: {self._row_counts.total():,} rows read")
        return conformed

    def add_counts(self, file_name: str | None, row_count: int, error_count: int) -> None:
        """Count `row_count` conformed rows of `file_name`, of which `error_count` have an `errCol` entry."""
        self._row_counts[file_name] += row_count
        self._error_counts[file_name] += error_count

    def build_result(self, records: Iterable[LoadRecord]) -> WriteResult:
        """Verify the control measures, and return them with `records` and their row counts."""
        measures, control_file_texts, warnings = {}, {}, []
        for control_file_name, (measurements, file_name, text, files) in self._control_groups.items():
            measurements.verify_totals(partial(_read_raw_batches, self._context.table, files.values()))
            warnings += measurements.warnings
            measures[file_name] = [
                ControlMeasure(control_file_name, *measure) for measure in measurements.list_measures()
            ]
            control_file_texts[file_name] = text
        counted_records = [
            replace(
                record,
                rows_read=(row_count := self._row_counts[record.source_file]),
                rows_written=row_count,
                rows_added=row_count,
                rows_with_errors=self._error_counts[record.source_file],
                control_file_text=control_file_texts.get(record.source_file),
            )
            for record in records
        ]
        return WriteResult(counted_records, measures, warnings)


def _read_raw_batches(table: Table, files: Iterable[SourceFile]) -> Iterator[pl.DataFrame]:
    """Yield the batches of `files` with each declared column of `table` as unparsed strings."""
    update = {"type": "string", "format": None}
    columns = {name: column.model_copy(update=update) for name, column in table.source.columns.items()}
    raw_table = table.model_copy(update={"source": table.source.model_copy(update={"columns": columns})})
    for file in files:
        yield from read_file(raw_table, file)


def _read_mapping_tables(context: LoadContext) -> Iterator[tuple[TableName, pl.DataFrame]]:
    columns = f"COLUMNS(lambda name: lower(name) <> '{ERR_COL.lower()}')"
    for name, location in find_mapping_inputs(context.table).items():
        catalog = Catalog.read(context.connection)
        require_table(catalog, name, location)
        query = f"SELECT {columns} FROM ({build_current_rows_query(catalog, name)})"
        yield name, pl.concat(read_batches(context.connection, query, location))
