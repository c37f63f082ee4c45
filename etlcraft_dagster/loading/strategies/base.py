"""The interface of a load mode, with the behaviour that most modes share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import ClassVar

from etlcraft_dagster.audit.load_log import LoadLog, LoadRecord
from etlcraft_dagster.config.audit_columns import CURRENT_SUFFIX
from etlcraft_dagster.errors import DataError, Problem
from etlcraft_dagster.loading.file_tracking.change_detection import scan_files
from etlcraft_dagster.loading.file_tracking.skipped_files import restore_skipped_rows
from etlcraft_dagster.loading.file_tracking.unloaded_rows import require_no_unloaded_rows
from etlcraft_dagster.loading.models import FileScan, LoadContext, LoadPlan, WriteResult
from etlcraft_dagster.loading.storage.base import RowSource, TableStorage, is_managed
from etlcraft_dagster.loading.strategies import reload_checks
from etlcraft_dagster.sql.identifiers import TableName
from etlcraft_dagster.warehouse import Catalog


class LoadStrategy(ABC):
    """Decides which files a load reads, and how their rows are combined with the stored rows."""

    is_incremental: ClassVar[bool] = True
    """Whether a load keeps the rows of earlier loads."""
    merges_by_key: ClassVar[bool] = False
    keeps_history: ClassVar[bool] = False

    def __init__(self, context: LoadContext) -> None:
        self.context, self.table = context, context.table
        self.current_view = context.table.name.with_suffix(CURRENT_SUFFIX)

    @property
    def view_names(self) -> Sequence[TableName]:
        """The views that `create_views` creates."""
        return ()

    @abstractmethod
    def select_files(self, scan: FileScan, log: LoadLog) -> LoadPlan:
        """Return the plan that adds the files of `scan` to the loads in `log`."""

    def plan_file_load(self, storage: TableStorage, log: LoadLog, reload: bool) -> LoadPlan:
        """Scan the table's files, and plan an incremental load or, with `reload`, a rebuild."""
        scan = scan_files(self.context, log)
        if not scan.source_files and (not self.is_incremental or (reload and log.loads)):
            raise DataError(self._describe_no_match(f"{self.table.name} is unchanged."))
        if not scan.source_files and not storage.columns:
            return LoadPlan(
                log, warnings=[str(self._describe_no_match(f"The first file will create {self.table.name}."))]
            )
        if reload or storage.engine != self.table.engine:
            return self.plan_rebuild(scan, log)
        return self.plan_update(storage, scan, log)

    def plan_update(self, storage: TableStorage, scan: FileScan, log: LoadLog) -> LoadPlan:
        """Plan a load that the user did not request as a reload."""
        return self.select_files(scan, log)

    def plan_rebuild(self, scan: FileScan, log: LoadLog) -> LoadPlan:
        """Plan the replacement of all loads in `log` by the files of `scan`."""
        plan, hashes = self.select_files(scan, log.select("unload")), {load.file_sha256 for load in log.loads}
        files = [replace(pending, is_reloaded=pending.record.file_sha256 in hashes) for pending in plan.files]
        return replace(plan, files=files, loads_to_rebuild=log.loads)

    def plan_unload(self, scan: FileScan, log: LoadLog, load: LoadRecord) -> LoadPlan:
        """Plan the removal of the rows of `load`."""
        return restore_skipped_rows(LoadPlan(log.exclude([load]), scan, load_to_delete=load), [load])

    def remove_load(
        self, storage: TableStorage, scan: FileScan, load: LoadRecord, loads: Sequence[LoadRecord]
    ) -> tuple[int, int]:
        """Remove `load`, one of the table's `loads`, from `storage`. Return the counts of added and removed rows."""
        return 0, storage.delete_load(load, loads)

    def write_rows(self, storage: TableStorage, source: RowSource, plan: LoadPlan) -> WriteResult:
        """Write the rows of `source` to `storage`."""
        result = storage.append_rows(source)
        loads = [*plan.retained_log.loads, *result.records]
        require_no_unloaded_rows(
            self.context, plan, result.records, lambda load: storage.build_load_query(load, loads, "*")
        )
        return result

    def check_reload(self, storage: TableStorage, plan: LoadPlan) -> AbstractContextManager[None]:
        """Wrap the rebuild of a table that was loaded in this mode, and raise a `DataError` if it loses data."""
        if not (loads := plan.loads_to_rebuild or ())[-1].source_file:
            return reload_checks.require_row_count(self.context)
        correctable_loads = self.find_correctable_loads(loads)
        if missing_names := reload_checks.find_missing_files(self.context, loads, plan.scan, correctable_loads):
            return self.check_missing_files(storage, plan, missing_names)
        return nullcontext()

    def find_correctable_loads(self, loads: Sequence[LoadRecord]) -> Sequence[LoadRecord]:
        """Return the `loads` for which a rebuild accepts a changed file as a correction."""
        return ()

    def check_missing_files(
        self, storage: TableStorage, plan: LoadPlan, file_names: Sequence[str]
    ) -> AbstractContextManager[None]:
        """Reject a rebuild for which the loaded content of `file_names` no longer exists."""
        raise reload_checks.build_missing_files_error(self.table, file_names)

    def create_views(self, catalog: Catalog, has_changed: bool) -> None:  # noqa: B027
        """Create the mode's views of the table."""

    def drop_obsolete_views(self, catalog: Catalog) -> None:
        """Drop the view that an earlier load mode created, unless this mode has it too."""
        if is_managed(catalog, self.current_view) and not self.context.project.find_owner(self.current_view):
            self.context.connection.execute(f"DROP VIEW IF EXISTS {self.current_view.sql}")

    def _describe_no_match(self, consequence: str) -> Problem:
        source = self.table.source
        condition = f" and has its control file, {source.control_file}" if source.control_file else ""
        message = f"no file matches {source.files}{condition}. {consequence}"
        return Problem(message, self.table.get_location("source", "files"))
