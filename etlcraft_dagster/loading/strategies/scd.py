"""`load: scd1` and `load: scd2`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime, timedelta
from operator import attrgetter

from etlcraft_dagster.audit.load_log import LoadLog, LoadRecord
from etlcraft_dagster.config.audit_columns import ACTIVE_FLAG, HISTORY_COLUMNS, SOURCE_FILE
from etlcraft_dagster.errors import DataError, DefinitionError, suggest_name
from etlcraft_dagster.loading.file_tracking.change_detection import find_new_or_changed_files, require_stable_files
from etlcraft_dagster.loading.file_tracking.file_order import sort_loaded_names, sort_names, sort_new_names
from etlcraft_dagster.loading.file_tracking.moved_files import find_moved_files
from etlcraft_dagster.loading.file_tracking.skipped_files import convert_to_skip, describe_skip
from etlcraft_dagster.loading.file_tracking.unloaded_rows import require_no_unloaded_rows
from etlcraft_dagster.loading.models import FileScan, LoadPlan, PendingFile, WriteResult
from etlcraft_dagster.loading.storage.base import RowSource, TableStorage
from etlcraft_dagster.loading.storage.duckdb import DuckDbStorage
from etlcraft_dagster.loading.storage.table_writer import TableWriter
from etlcraft_dagster.loading.strategies import reload_checks, replay
from etlcraft_dagster.loading.strategies.base import LoadStrategy
from etlcraft_dagster.loading.strategies.file_checks import build_missing_column_error, find_missing_columns
from etlcraft_dagster.loading.strategies.merge import Merge, check_missing_keys
from etlcraft_dagster.sql.execution import fetch_scalar
from etlcraft_dagster.sql.identifiers import TableName, find_column_name, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal
from etlcraft_dagster.warehouse import Catalog


class _ScdStrategy(LoadStrategy):
    """Stages the source's rows, then merges them by key, one file at a time."""

    merges_by_key = True

    def select_files(self, scan: FileScan, log: LoadLog) -> LoadPlan:
        files = find_new_or_changed_files(scan.candidates, log)
        skips = find_moved_files(self.table, files, scan, log)
        moved_names = {skip.source_file for skip in skips}
        files = self._sort_new_files([pending for pending in files if pending.file.name not in moved_names], log)
        warnings = [*map(describe_skip, skips), *self._check_file_order(files, log)]
        return LoadPlan(log, scan, files, log_only_records=skips, warnings=warnings)

    def plan_rebuild(self, scan: FileScan, log: LoadLog) -> LoadPlan:
        """Keep the loaded files' order and `first_loaded_at`, even if they moved, and merge new files after them."""
        unloads = log.select("unload")
        skips = find_moved_files(self.table, scan.candidates, scan, unloads)
        moved_names = {skip.source_file for skip in skips}
        unmatched = {pending.file.name: pending for pending in scan.candidates if pending.file.name not in moved_names}
        matched: dict[LoadRecord, PendingFile] = {}
        for get_identity in map(attrgetter, ("file_identity", "file_sha256", "source_file")):
            names = {get_identity(pending.record): name for name, pending in unmatched.items()}
            for load in reversed(log.loads):
                if load not in matched and (name := names.pop(get_identity(load), None)):
                    record = replace((pending := unmatched.pop(name)).record, first_loaded_at=load.first_loaded_at)
                    is_reloaded = record.file_sha256 == load.file_sha256
                    matched[load] = replace(pending, record=record, is_reloaded=is_reloaded)
        indexes = {name: index for index, name in enumerate(self._list_loaded_names(log))}
        files = [matched[load] for load in sorted(matched, key=lambda load: (indexes[load.file_name], load.load_id))]
        # The remaining files include copies of the matched ones, which would revert their keys.
        skipped = {skip.file_identity: skip.reason or "" for skip in log.select("skip").records}
        skips += [
            convert_to_skip(pending.record, skipped[pending.record.file_identity])
            for pending in unmatched.values()
            if pending.record.file_identity in skipped
        ]
        skips += find_moved_files(self.table, find_new_or_changed_files(unmatched.values(), log), scan, log)
        moved_names = {skip.source_file for skip in skips}
        files += self._sort_new_files([unmatched[name] for name in unmatched if name not in moved_names], log)
        return LoadPlan(unloads, scan, files, loads_to_rebuild=log.loads, log_only_records=skips)

    def plan_unload(self, scan: FileScan, log: LoadLog, load: LoadRecord) -> LoadPlan:
        return LoadPlan(log.exclude([load]), scan, load_to_delete=load)

    def remove_load(
        self, storage: TableStorage, scan: FileScan, load: LoadRecord, loads: Sequence[LoadRecord]
    ) -> tuple[int, int]:
        """Merge the other loads into a temporary table, because a merge cannot be reversed."""
        from etlcraft_dagster.loading.file_source import FileSource

        assert isinstance(storage, DuckDbStorage), "the configuration allows merges only in DuckDB"
        files = replay.select_replayed_files(self.table, scan, [other for other in loads if other != load], load)
        replayed = DuckDbStorage(self.context, exists=False, temp_name="etlcraft_replay")
        replayed.insert(f"FROM {storage.sql} LIMIT 0", load.file_name)
        if files:
            renamed = {pending.file.location: pending.file for pending in files}
            source_files = [renamed.get(file.location, file) for file in scan.source_files]
            source = FileSource(self.context, files, source_files, dict(storage.columns))
            with require_stable_files(self.context, files):
                self.write_rows(replayed, source, LoadPlan(LoadLog([]), scan, files))
        row_counts = replay.copy_changed_keys(storage, replayed, load)
        replayed.drop()
        return row_counts

    def find_correctable_loads(self, loads: Sequence[LoadRecord]) -> Sequence[LoadRecord]:
        """Exclude the last file, whose changed content counts as a further load."""
        latest_loads = (log := LoadLog(list(loads))).get_latest_by_file()
        return [latest_loads[name] for name in self._list_loaded_names(log)[:-1]]

    def write_rows(self, storage: TableStorage, source: RowSource, plan: LoadPlan) -> WriteResult:
        assert isinstance(storage, TableWriter), "the configuration allows merges only in DuckDB"
        staging = TableWriter(self.context.connection, self.table, "etlcraft_staging")
        result = source.write_to(staging)

        def select_rows(record: LoadRecord, select_list: str = "*") -> str:
            file_filter = f"WHERE {SOURCE_FILE} = {quote_literal(record.source_file)}" if len(plan.files) > 1 else ""
            return f"(SELECT {select_list} FROM {staging.sql} {file_filter})"

        require_no_unloaded_rows(self.context, plan, result.records, select_rows)
        missing_columns = list(find_missing_columns(self.table, storage.columns, plan, result))
        location = plan.files[0].file.name if plan.files else self.table.get_location("source")
        select_list = self._align_columns(storage, staging, location)
        partition_columns = {name for report in result.reports.values() for name in report.partition_columns}
        merge = Merge(storage, self.context.pipeline_run_id, self.keeps_history, partition_columns)
        is_snapshot = bool(plan.files and find_column_name(self.table.order_by or "", plan.files[0].file.fields))
        reloaded_names = {pending.file.name for pending in plan.files if pending.is_reloaded}
        timestamp = max((load.first_loaded_at for load in plan.retained_log.loads), default=datetime.min)
        records = []
        for record in result.records:
            # Versions must be strictly ordered, even if the clock stands still or is set back.
            timestamp = max(record.first_loaded_at, timestamp + timedelta(microseconds=1))
            relation, is_reloaded = select_rows(record, select_list), record.source_file in reloaded_names
            for file_name, name in missing_columns:
                if file_name == record.source_file and merge.has_values(relation, name):
                    raise build_missing_column_error(self.table, file_name, name, "the merge would set to null")
            records.append(merge.apply(relation, replace(record, first_loaded_at=timestamp), is_snapshot, is_reloaded))
        staging.drop()
        return replace(result, records=records)

    def _align_columns(self, target: TableWriter, staging: TableWriter, location: str) -> str:
        """Create or evolve `target`, and return the select list that converts `staging` to its columns."""
        for setting, name in [*(("key", name) for name in self.table.key), ("order_by", self.table.order_by)]:
            if name and not find_column_name(name, staging.columns):
                hint = suggest_name(name, staging.columns)
                raise DefinitionError(
                    f"there is no column '{name}'.", location=self.table.get_location(setting), hint=hint
                )
        if not target.columns:
            history_columns = [
                f"NULL::{dtype} AS {name}" for name, dtype in HISTORY_COLUMNS.items() if self.keeps_history
            ]
            target.insert(f"SELECT {', '.join(['*', *history_columns])} FROM {staging.sql} LIMIT 0", location)
        select_list = target.evolve_schema(staging.sql, staging.columns, location)
        return select_list + "".join(
            f", NULL::{column_type} AS {quote_identifier(name)}"
            for name, column_type in target.columns.items()
            if not find_column_name(name, staging.columns)
        )

    def _list_loaded_names(self, log: LoadLog) -> list[str]:
        latest_first = dict.fromkeys(load.source_file for load in reversed(log.loads))
        return sort_loaded_names(self.table, [name for name in reversed(latest_first) if name])

    def _sort_new_files(self, files: Sequence[PendingFile], log: LoadLog) -> list[PendingFile]:
        by_name = {pending.file.name: pending for pending in files}
        return [by_name[name] for name in sort_new_names(self.table, list(by_name), log.get_latest_by_file())]

    def _check_file_order(self, files: Sequence[PendingFile], log: LoadLog) -> Iterator[str]:
        """Reject a change to an earlier file, and yield a warning for each new file that is out of order."""
        if not (files and log.loads):
            return
        known_names, last_name = log.select("load", "skip").get_latest_by_file(), self._list_loaded_names(log)[-1]
        names = [pending.file.name for pending in files]
        sorted_names = sort_names(self.table, list({*known_names, *names}))
        earlier_names = set(sorted_names[: sorted_names.index(last_name)])
        for name in names:
            if name in known_names and name != last_name:
                raise DataError(
                    f"{name} has changed since it was loaded, and the later file {last_name} was merged after it.",
                    hint="Send the change as a new file, "
                    f"or rebuild the table with `etlcraft run --reload {self.table.name}`.",
                )
            if name in earlier_names and not self.table.order_by:
                yield f"{name} was merged after {last_name}, whose name sorts later. Set 'order_by' to order the rows."


class Scd1(_ScdStrategy):
    """Keeps the latest row of each key."""

    def check_reload(self, storage: TableStorage, plan: LoadPlan) -> AbstractContextManager[None]:
        if not (plan.loads_to_rebuild and self.table.load == "scd1" and self.table.missing_keys == "close"):
            return super().check_reload(storage, plan)
        # The table equals its last load, so that load or any later new file restores it.
        last_load = plan.loads_to_rebuild[-1]
        names = {pending.file.name for pending in plan.files if not pending.is_reloaded}
        if not last_load.source_file:
            return nullcontext()
        if (last_name := sort_names(self.table, [*names, last_load.source_file])[-1]) in names:
            return self._check_new_snapshot(storage, last_name)
        return super().check_reload(storage, replace(plan, loads_to_rebuild=[last_load]))

    @contextmanager
    def _check_new_snapshot(self, storage: TableStorage, file_name: str) -> Iterator[None]:
        """Apply `max_missing_keys` to the rows that the table loses when it is rebuilt from `file_name`."""
        row_count = storage.count_rows()
        yield
        check_missing_keys(self.table, file_name, row_count - storage.count_rows(), row_count)

    def check_missing_files(
        self, storage: TableStorage, plan: LoadPlan, file_names: Sequence[str]
    ) -> AbstractContextManager[None]:
        """Accept files that were resent with other content, provided that no key is lost."""
        error = reload_checks.build_missing_files_error(self.table, file_names)
        has_key = self.table.key and all(find_column_name(name, storage.columns) for name in self.table.key)
        if not (has_key and {pending.file.name for pending in plan.scan.candidates}.issuperset(file_names)):
            raise error
        return reload_checks.require_all_keys(self.context, error)


class Scd2(_ScdStrategy):
    """Keeps every version of each key."""

    keeps_history = True

    @property
    def view_names(self) -> Sequence[TableName]:
        return (self.current_view,)

    def check_reload(self, storage: TableStorage, plan: LoadPlan) -> AbstractContextManager[None]:
        closed_count = f"SELECT count(*) FROM {self.table.name.sql} WHERE {ACTIVE_FLAG} = 'N'"
        was_query = plan.loads_to_rebuild and not plan.loads_to_rebuild[-1].source_file
        if was_query and fetch_scalar(self.context.connection, closed_count):
            raise reload_checks.build_data_loss_error(self.table, "its closed versions, which a query cannot restore")
        return super().check_reload(storage, plan)

    def create_views(self, catalog: Catalog, has_changed: bool) -> None:
        if has_changed or self.current_view not in catalog:
            view = self.current_view.sql
            self.context.connection.execute(f"""
                CREATE OR REPLACE VIEW {view} AS SELECT * FROM {self.table.name.sql} WHERE {ACTIVE_FLAG} = 'Y';
                COMMENT ON VIEW {view} IS 'etlcraft: the active versions'
            """)
