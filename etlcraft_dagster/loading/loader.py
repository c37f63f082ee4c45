"""Runs a load, reload or unload as one transaction with three stages: plan, write and record."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import duckdb

from etlcraft_dagster.audit import control_measures, load_log
from etlcraft_dagster.audit.load_log import LoadLog, LoadRecord
from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.errors import DataError, DefinitionError, suggest_name, summarize_error
from etlcraft_dagster.loading import fingerprints
from etlcraft_dagster.loading.column_names import apply_declared_columns
from etlcraft_dagster.loading.file_tracking import unloaded_rows
from etlcraft_dagster.loading.file_tracking.change_detection import FileChangedError, require_stable_files, scan_files
from etlcraft_dagster.loading.file_tracking.duplicate_detection import resolve_duplicates
from etlcraft_dagster.loading.file_tracking.skipped_files import describe_skip
from etlcraft_dagster.loading.models import LoadContext, LoadPlan, LoadResult, WriteResult
from etlcraft_dagster.loading.query_source.reader import QuerySource, validate_source_query
from etlcraft_dagster.loading.query_source.unloaded_rows import describe_stale_copies
from etlcraft_dagster.loading.storage.base import TableStorage
from etlcraft_dagster.loading.storage.factory import create_storage, open_storage
from etlcraft_dagster.loading.strategies.factory import create_strategy
from etlcraft_dagster.loading.strategies.file_checks import check_files, require_decoded_partitions
from etlcraft_dagster.spark.parquet_view import refresh_views
from etlcraft_dagster.sql.execution import Connection, transaction
from etlcraft_dagster.warehouse import Catalog, limit_memory

_MAX_ATTEMPTS = 3
_DUCKDB_DATA_ERRORS = (
    duckdb.DataError,
    duckdb.ProgrammingError,
    duckdb.IntegrityError,
    duckdb.NotSupportedError,
    duckdb.DependencyException,
    duckdb.OutOfMemoryException,
)

type _Planner = Callable[["_LoadAttempt"], LoadPlan]


def load_table(
    project: Project,
    table: Table,
    connection: Connection,
    *,
    pipeline_run_id: int,
    conf: Mapping[str, str],
    reload: bool = False,
    on_progress: Callable[[str], None] | None = None,
) -> LoadResult:
    """Load everything new in the source of `table`, or nothing. `reload` rebuilds it with its current definition."""
    context = LoadContext(project, table, connection, pipeline_run_id, conf, on_progress)
    return _run_load(context, lambda attempt: attempt.plan_load(reload))


def unload_file(
    project: Project,
    table: Table,
    file: str,
    reason: str,
    connection: Connection,
    *,
    pipeline_run_id: int,
    conf: Mapping[str, str],
) -> LoadResult:
    """Remove the latest load of `file` from `table`. That content is never loaded again."""
    context = LoadContext(project, table, connection, pipeline_run_id, conf)
    result = _run_load(context, lambda attempt: attempt.plan_unload(file, reason))
    return replace(result, warnings=(*result.warnings, *describe_stale_copies(context)))


def _run_load(context: LoadContext, planner: _Planner) -> LoadResult:
    table = context.table
    try:
        if not create_strategy(context).merges_by_key and (table.source.files or table.source.connection):
            # Streaming needs little memory. Rows that are too wide for the limit are retried without it.
            with suppress(duckdb.OutOfMemoryException), limit_memory(context.connection):
                return _run_with_retries(context, planner)
        return _run_with_retries(context, planner)
    except _DUCKDB_DATA_ERRORS as error:
        message = f"{table.name} is unchanged. {summarize_error(error)}"
        raise DataError(message, location=table.get_location("source")) from None


def _run_with_retries(context: LoadContext, planner: _Planner) -> LoadResult:
    for _ in range(_MAX_ATTEMPTS - 1):
        with suppress(FileChangedError):
            return _run_transaction(context, planner)
    return _run_transaction(context, planner)


def _run_transaction(context: LoadContext, planner: _Planner, new_unloads: Sequence[LoadRecord] = ()) -> LoadResult:
    try:
        with transaction(context.connection):
            refresh_views(context.project, context.connection)
            attempt = _LoadAttempt(context, new_unloads)
            result, storage = attempt.execute_plan(planner(attempt))
    except unloaded_rows.UnloadedRowsError as error:
        return _run_transaction(context, planner, [*new_unloads, *error.records])
    for used_storage in {attempt.initial_storage, storage}:
        used_storage.remove_unused_files()
    return result


class _LoadAttempt:
    """The stages of a load, and the state of the warehouse when its transaction began."""

    def __init__(self, context: LoadContext, new_unloads: Sequence[LoadRecord]) -> None:
        self._context, self._table, self._connection = context, context.table, context.connection
        self._catalog = Catalog.read(context.connection)
        self._strategy = create_strategy(context)
        self._definition = fingerprints.describe_definition(context, self._strategy.merges_by_key)
        self.initial_storage = open_storage(context, self._catalog, self._strategy.view_names)
        self._stored_log = LoadLog.read(context.connection, context.table.id)
        # Dropping a table manually resets it: only its unload records still apply.
        log = self._stored_log if self._table.name in self._catalog else self._stored_log.select("unload")
        self._log, self._new_unloads = LoadLog([*log.records, *new_unloads]), new_unloads

    def plan_load(self, reload: bool) -> LoadPlan:
        """Validate the definition against the earlier loads, and decide what to load."""
        if self._log.loads and not reload:
            self._require_compatible_definition(self._log.loads[-1])
            if self._strategy.is_incremental:
                apply_declared_columns(self._table, self.initial_storage)
        if self._table.source.files:
            plan = self._strategy.plan_file_load(self.initial_storage, self._log, reload)
            require_decoded_partitions(self._context, self.initial_storage, plan)
            return replace(
                plan, retained_log=unloaded_rows.add_missing_digests(self._context, self.initial_storage, plan)
            )
        if reload or not self._strategy.is_incremental:
            return LoadPlan(self._log.select("unload"), loads_to_rebuild=self._log.loads)
        return LoadPlan(self._log)

    def plan_unload(self, user_input: str, reason: str) -> LoadPlan:
        """Plan the removal of the latest load of the file that `user_input` names."""
        load = self._find_latest_load(user_input)
        self._require_compatible_definition(load)
        file_fields = ("source_file", "file_size", "file_sha256", "version_token")
        file_values = {name: getattr(load, name) for name in file_fields}
        record = LoadRecord("unload", self._context.pipeline_run_id, reason=reason, **file_values)
        scan = scan_files(self._context, LoadLog([*self._log.records, record]))
        digest = unloaded_rows.compute_load_digest(self._context, self.initial_storage, scan, load, self._log.loads)
        record = replace(record, rows_digest=digest)
        plan = self._strategy.plan_unload(scan, LoadLog([*self._log.records, record]), load)
        return replace(plan, log_only_records=[record])

    def execute_plan(self, plan: LoadPlan) -> tuple[LoadResult, TableStorage]:
        """Write and record `plan`. Return the result, and the storage that now holds the table."""
        storage, previous_loads = self.initial_storage, plan.loads_to_rebuild
        stored_names, added_row_count = list(storage.columns), 0
        plan = replace(
            plan,
            log_only_records=[*plan.log_only_records, *self._new_unloads],
            warnings=[*plan.warnings, *map(describe_skip, self._new_unloads)],
        )
        removed_row_count = 0 if storage.columns else load_log.count_logged_rows(self._connection, self._table.id)
        reads_query = not self._table.source.files and not plan.log_only_records  # an unload reads no query
        query = validate_source_query(self._context, self._catalog) if reads_query else None
        with (
            create_strategy(self._context, previous_loads[-1].load_mode).check_reload(storage, plan)
            if previous_loads
            else nullcontext()
        ):
            if previous_loads is not None and storage.columns:
                removed_row_count += storage.count_rows()
                storage = self._clear_table(storage, keep_columns=not (plan.files or reads_query))
            if plan.load_to_delete:
                added_row_count, removed_row_count = self._strategy.remove_load(
                    storage, plan.scan, plan.load_to_delete, self._log.loads
                )
            result = (
                self._write_query(storage, plan, query)
                if reads_query
                else self._write_files(storage, plan, stored_names)
            )
            records = self._record_load(plan, result, added_row_count, removed_row_count)
            if storage.columns:
                storage.publish()
                self._strategy.create_views(self._catalog, any(record.action != "renew" for record in records))
        return self._summarize_load(storage, plan, records, result), storage

    def _clear_table(self, storage: TableStorage, keep_columns: bool) -> TableStorage:
        if keep_columns:
            storage.truncate()
            return storage
        storage.drop()
        self._strategy.drop_obsolete_views(self._catalog)
        return create_storage(self._context, self._table.engine)

    def _write_query(self, storage: TableStorage, plan: LoadPlan, query: str | None) -> WriteResult:
        previous_load = next(reversed(plan.retained_log.loads), None)
        result = self._strategy.write_rows(storage, QuerySource(self._context, query, previous_load), plan)
        return WriteResult(warnings=result.warnings) if previous_load and not result.records[0].rows_read else result

    def _write_files(self, storage: TableStorage, plan: LoadPlan, stored_names: Sequence[str]) -> WriteResult:
        if not plan.files:
            return WriteResult()
        from etlcraft_dagster.loading.file_source import FileSource

        files, loads = list(plan.files), self._log.exclude(filter(None, [plan.load_to_delete])).loads
        for index, file in enumerate(files):
            if file.replaces:
                record = replace(file.record, rows_removed=storage.delete_load(file.replaces, loads))
                files[index] = replace(file, record=record)
        source = FileSource(self._context, files, plan.scan.source_files, dict(storage.columns))
        with require_stable_files(self._context, files):
            result = check_files(self._context, stored_names, plan, self._strategy.write_rows(storage, source, plan))
        return result if self._strategy.merges_by_key else resolve_duplicates(self._context, storage, plan, result)

    def _record_load(
        self, plan: LoadPlan, result: WriteResult, added_row_count: int, removed_row_count: int
    ) -> list[LoadRecord]:
        """Insert the records and control measures of `plan` and `result`, and return the records."""
        load_log.update_version_tokens(self._connection, plan.scan.new_version_tokens)
        run_id = self._context.pipeline_run_id
        # An unload precedes the loads that rebuild its table.
        records = sorted([*result.records, *plan.log_only_records], key=lambda record: record.action != "unload")
        if not records and not removed_row_count:
            return []
        records = [replace(record, **self._definition) for record in records or [LoadRecord("renew", run_id)]]
        added_row_count, removed_row_count = (
            added_row_count + records[0].rows_added,
            removed_row_count + records[0].rows_removed,
        )
        records[0] = replace(records[0], rows_added=added_row_count, rows_removed=removed_row_count)
        replaced_records = self._stored_log.exclude(plan.retained_log.records).records
        first_id = load_log.insert_records(self._connection, self._table.id, records, replaced_records)
        load_ids = {record.source_file: load_id for load_id, record in enumerate(records, first_id)}
        measures = {load_ids[file_name]: measures for file_name, measures in result.measures.items()}
        control_measures.insert_measures(self._connection, self._table.id, run_id, measures)
        return records

    def _summarize_load(
        self, storage: TableStorage, plan: LoadPlan, records: list[LoadRecord], result: WriteResult
    ) -> LoadResult:
        loads = LoadLog(records).loads
        stale_warnings = fingerprints.find_stale_loads(self._table, self._definition, plan.retained_log.loads + loads)
        return LoadResult(
            files=tuple(load.source_file for load in loads if load.source_file),
            rows_read=sum(load.rows_read for load in loads),
            rows_loaded=sum(load.rows_written for load in loads),
            rows_with_errors=sum(load.rows_with_errors for load in loads),
            rows_skipped=sum(record.rows_skipped or 0 for record in records),
            late_rows=sum(load.late_rows for load in loads),
            keys_inserted=sum(load.keys_inserted for load in loads),
            keys_updated=sum(load.keys_updated for load in loads),
            keys_removed=sum(load.keys_removed for load in loads),
            total_rows=storage.count_rows(),
            columns={name: str(column_type) for name, column_type in storage.columns.items()},
            warnings=(*plan.scan.warnings, *plan.warnings, *result.warnings, *stale_warnings),
        )

    def _require_compatible_definition(self, load: LoadRecord) -> None:
        fingerprints.require_compatible_definition(self._table, self._definition, load, self._strategy.is_incremental)

    def _find_latest_load(self, user_input: str) -> LoadRecord:
        """Resolve `user_input` against the project root, the working directory and the landing directory."""
        root, latest_loads = self._context.project.root, self._log.select("load").get_latest_by_file()
        if self._strategy.merges_by_key:  # where a skip record holds the new path of a moved file
            by_hash, skips = {load.file_sha256: load for load in self._log.loads}, self._log.select("skip").records
            moved = {skip.file_name: by_hash[skip.file_sha256] for skip in skips if skip.file_sha256 in by_hash}
            latest_loads = moved | latest_loads
        directories = (root, Path.cwd(), root / self._context.project.settings.landing)
        paths = [(directory / user_input).resolve() for directory in directories]
        for name in (user_input, *(Path(os.path.relpath(path, root)).as_posix() for path in paths), *map(str, paths)):
            if name in latest_loads:
                return latest_loads[name]
        message = f"{self._table.name} has no load from {user_input}."
        raise DefinitionError(message, hint=suggest_name(user_input, latest_loads))
