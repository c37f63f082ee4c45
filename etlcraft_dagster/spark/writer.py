"""Reads and conforms files on Spark's workers, with the same code as a local load. Spark writes the Parquet files."""

import hashlib
import pickle
import re
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import polars as pl
import pyarrow as pa

from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.config.audit_columns import ERR_COL, RUN_ID, SOURCE_FILE
from etlcraft_dagster.conformance import ConformancePlan, ControlMeasurements
from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.sources import FileReader, ReadOptions, SourceFile, read_file_schema
from etlcraft_dagster.sources.rows import ReadReport
from etlcraft_dagster.spark.parquet_view import get_output_directory
from etlcraft_dagster.spark.session import SparkError, open_spark_session
from etlcraft_dagster.spark.type_mapping import build_storage_schema, convert_to_spark_batches
from etlcraft_dagster.warehouse.precision import require_microsecond_precision

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_MIN_BYTES_PER_SHARD = 64 * 2**20
_SHARD_COUNTS = (1, 2, 4)  # three would leave a core idle on most machines
_TARGET_TASK_COUNT = 16


@dataclass(frozen=True)
class FileTask:
    """One Spark task, which processes every `shard_count`-th batch of `file`, starting at `shard_index`."""

    file: SourceFile
    options: ReadOptions
    measurements: ControlMeasurements
    shard_index: int
    shard_count: int


@dataclass(frozen=True)
class TaskResult:
    measurements: ControlMeasurements
    row_count: int
    error_count: int
    report: ReadReport
    parquet_files: tuple[str, ...] = ()


class SparkWriter:
    """Runs the jobs of one load. Their output is invisible until the load log lists its files."""

    def __init__(self, session: "SparkSession", table: Table, table_directory: Path) -> None:
        self._session, self._table, self._table_directory = session, table, table_directory
        self.created_directories: list[Path] = []

    def read_schemas(self, files: Sequence[SourceFile], options: ReadOptions) -> list[pl.Schema]:
        """Return the schema of each of `files`."""
        return self._run_job(files, partial(read_file_schema, self._table, options=options))

    def measure_rows(self, plan: ConformancePlan, tasks: Sequence[FileTask]) -> list[TaskResult]:
        """Run `plan` on `tasks` for its control measures, and discard the rows."""
        return self._run_job(tasks, partial(_conform_shard, self._table, plan, lambda rows, file_name: []))

    def write_rows(
        self, plan: ConformancePlan, tasks: Sequence[FileTask], replaced_columns: Sequence[str], run_id: int
    ) -> list[TaskResult]:
        """Run `plan` on `tasks` and write the rows. The job's broadcast sends `plan` to each worker once."""
        columns = {name: dtype for name, dtype in plan.schema.items() if name not in replaced_columns}
        schema = build_storage_schema(pl.Schema(columns | {RUN_ID: pl.Int64(), SOURCE_FILE: pl.String()}))

        def convert_rows(rows: pl.DataFrame, file_name: str) -> list[pa.RecordBatch]:
            require_microsecond_precision(rows, file_name)
            audit_values = {RUN_ID: pl.lit(run_id, pl.Int64), SOURCE_FILE: pl.lit(file_name)}
            return convert_to_spark_batches(rows.drop(replaced_columns).with_columns(**audit_values), schema)

        results = self._run_job(tasks, partial(_conform_shard, self._table, plan, convert_rows), schema)
        for path in sorted(self.created_directories[-1].glob("part-*.parquet")):
            index, file = int(re.findall(r"\d+", path.name)[0]), path.relative_to(self._table_directory.parent)
            results[index] = replace(results[index], parquet_files=(*results[index].parquet_files, file.as_posix()))
        return results

    def _run_job[Item](
        self, items: Sequence[Item], function: Callable[[Item], Any], schema: pa.Schema | None = None
    ) -> list[Any]:
        """Call `function` in one task per item. Results return as files, because Spark Connect has no accumulators."""
        from pyspark.sql.pandas.types import from_arrow_schema

        results_directory = self._table_directory / f"_{uuid4().hex}"
        results_directory.mkdir(parents=True)
        try:
            indexes = self._session.range(0, len(items), 1, len(items))
            spark_schema = from_arrow_schema(schema, prefer_timestamp_ntz=True) if schema else "id long"
            writer = indexes.mapInArrow(partial(_run_tasks, items, function, results_directory), spark_schema).write
            if schema:
                schema_hash = hashlib.sha256(str(schema.serialize().to_pybytes()).encode()).hexdigest()[:8]
                self.created_directories.append(self._table_directory / f"{uuid4().hex[:12]}-{schema_hash}")
                writer.parquet(str(self.created_directories[-1]))
            else:
                writer.format("noop").mode("append").save()
            return [_read_result(results_directory / str(index)) for index in range(len(items))]
        except Exception:
            for path in sorted(results_directory.glob("*.error")):
                raise pickle.loads(path.read_bytes()) from None
            raise
        finally:
            shutil.rmtree(results_directory, ignore_errors=True)


@contextmanager
def open_spark_writer(project: Project, table: Table, directory_name: str) -> Iterator[SparkWriter]:
    """Yield a writer for `table`, and delete its output if the block fails."""
    with open_spark_session(project) as session:
        writer = SparkWriter(session, table, get_output_directory(project) / directory_name)
        try:
            yield writer
        except BaseException:
            for directory in writer.created_directories:
                shutil.rmtree(directory, ignore_errors=True)
            raise


def create_file_tasks(
    file: SourceFile, options: ReadOptions, measurements: ControlMeasurements, file_count: int
) -> list[FileTask]:
    """Shard `file`, one of `file_count`. Each task reads all of it, so that it is typed and validated as a whole."""
    max_shard_count = max(1, min(file.size // _MIN_BYTES_PER_SHARD, _TARGET_TASK_COUNT // file_count))
    shard_count = max(count for count in _SHARD_COUNTS if count <= max_shard_count)
    return [FileTask(file, options, measurements, index, shard_count) for index in range(shard_count)]


def _read_result(path: Path) -> Any:
    if not path.exists():
        hint = "Set 'spark.path' to a directory that all of them mount."
        raise SparkError(f"Spark's workers cannot access {path.parents[2]}.", hint=hint)
    return pickle.loads(path.read_bytes())


def _run_tasks[Item](
    items: Sequence[Item], function: Callable[[Item], Any], results_directory: Path, indexes: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """On a worker, call `function` for the `items` at `indexes`. A generator function also yields output rows."""
    for index in (index for batch in indexes for index in batch.column(0).to_pylist()):
        results_directory.mkdir(parents=True, exist_ok=True)
        try:
            result = function(deepcopy(items[index]))  # Spark may retry a task on the same worker
            if isinstance(result, Generator):
                result = yield from result
        except EtlcraftError as error:
            (results_directory / f"{index}.error").write_bytes(pickle.dumps(error))
            raise
        (results_directory / str(index)).write_bytes(pickle.dumps(result))


def _conform_shard(
    table: Table, plan: ConformancePlan, convert: Callable[[pl.DataFrame, str], list[pa.RecordBatch]], task: FileTask
) -> Generator[pa.RecordBatch, None, TaskResult]:
    row_count = error_count = 0
    task.file.download()
    reader = FileReader(table, task.file, task.options)
    for batch in islice(reader.read_batches(), task.shard_index, None, task.shard_count):
        conformed = plan.apply(batch, task.measurements)
        row_count += len(conformed)
        error_count += int((conformed[ERR_COL].list.len() > 0).sum())
        yield from convert(conformed, task.file.name)
    return TaskResult(task.measurements, row_count, error_count, reader.build_report())
