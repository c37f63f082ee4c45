"""Distributes the input files of a load over Spark tasks, and collects their results."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from etlcraft_dagster.loading.batch_pipeline import BatchPipeline
from etlcraft_dagster.loading.column_names import KnownColumns
from etlcraft_dagster.loading.models import LoadContext, PendingFile, WriteResult
from etlcraft_dagster.loading.storage.audit_columns import FILE_NAME_COLUMN, add_audit_columns, find_replaced_columns
from etlcraft_dagster.loading.storage.base import ColumnEvolver
from etlcraft_dagster.sources import SourceFile
from etlcraft_dagster.sources.parsing.column_matching import find_column_renames
from etlcraft_dagster.spark.parquet_view import get_table_directory_name
from etlcraft_dagster.spark.writer import FileTask, create_file_tasks, open_spark_writer
from etlcraft_dagster.sql.execution import get_query_columns
from etlcraft_dagster.warehouse.arrow_stream import write_batches


def write_files(
    context: LoadContext,
    pending_files: Sequence[PendingFile],
    measured_only_files: Sequence[SourceFile],
    known_columns: KnownColumns,
    evolve_column: ColumnEvolver,
) -> WriteResult:
    """Write `pending_files` as Parquet, and add `measured_only_files` to their control measures."""
    table, pipeline = context.table, BatchPipeline(context)
    parquet_files: dict[str, list[str]] = {pending.file.name: [] for pending in pending_files}
    files = [*(pending.file for pending in pending_files), *measured_only_files]

    def evolve_schema(location: str, query: str) -> None:
        for name, column_type in get_query_columns(context.connection, add_audit_columns(context, query)).items():
            evolve_column(name, column_type, location)

    if context.on_progress:
        context.on_progress(f"{table.name}: reading on Spark")
    with open_spark_writer(context.project, table, get_table_directory_name(table, context.connection)) as writer:
        jobs: dict[tuple[bool, tuple[tuple[str, pl.DataType], ...]], list[FileTask]] = defaultdict(list)
        schemas = writer.read_schemas(files, known_columns.build_read_options())
        for file, schema in zip(files, schemas, strict=True):
            options = known_columns.build_read_options()
            renames = find_column_renames(schema, known_columns.names)
            columns = tuple((renames.get(name, name), dtype) for name, dtype in schema.items())
            known_columns.register(name for name, _ in columns)
            tasks = create_file_tasks(file, options, pipeline.get_measurements(file), len(files))
            jobs[file.name in parquet_files, columns] += tasks
        measured, reports = [], {}
        for (is_written, columns), tasks in jobs.items():
            plan = pipeline.get_plan(pl.Schema(columns))
            if is_written:
                empty_batch = pl.DataFrame(schema={**plan.schema, FILE_NAME_COLUMN: pl.String()})
                write_batches(context.connection, [empty_batch], partial(evolve_schema, tasks[0].file.name))
                results = writer.write_rows(
                    plan, tasks, find_replaced_columns(table, plan.schema), context.pipeline_run_id
                )
            else:
                results = writer.measure_rows(plan, tasks)
            for task, result in zip(tasks, results, strict=True):
                pipeline.add_counts(task.file.name, result.row_count, result.error_count)
                parquet_files.get(task.file.name, []).extend(result.parquet_files)
                if is_written:
                    reports[task.file.name] = result.report
                measured.append((task.measurements, result.measurements))
        # Merged last, because every job must start from empty measurements.
        for measurements, task_measurements in measured:
            measurements.merge(task_measurements)
        records = (
            replace(pending.record, parquet_files=json.dumps(parquet_files[pending.file.name]))
            for pending in pending_files
        )
        return replace(pipeline.build_result(records), reports=reports)
