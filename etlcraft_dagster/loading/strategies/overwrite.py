"""`load: overwrite`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from etlcraft_dagster.audit.load_log import LoadLog, LoadRecord, count_logged_rows
from etlcraft_dagster.config.dependencies import find_mapping_inputs
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.loading.fingerprints import compute_inputs_fingerprint
from etlcraft_dagster.loading.models import FileScan, LoadPlan
from etlcraft_dagster.loading.storage.base import TableStorage
from etlcraft_dagster.loading.strategies.base import LoadStrategy


class Overwrite(LoadStrategy):
    """Replaces the table with the current content of its source."""

    is_incremental = False

    def select_files(self, scan: FileScan, log: LoadLog) -> LoadPlan:
        fingerprint = compute_inputs_fingerprint(self.context, scan.source_files)
        files = [replace(file, record=replace(file.record, inputs_fingerprint=fingerprint)) for file in scan.candidates]
        return LoadPlan(log, scan, files)

    def plan_update(self, storage: TableStorage, scan: FileScan, log: LoadLog) -> LoadPlan:
        """Rebuild the table, unless that would write the same rows again."""
        loads, fingerprint = log.loads, compute_inputs_fingerprint(self.context, scan.source_files)
        known = {record.file_identity for record in log.select("load", "skip").records}
        if (
            {pending.record.file_identity for pending in scan.candidates} != known
            or any(load.inputs_fingerprint != fingerprint for load in loads)
            or find_mapping_inputs(self.table)
            or storage.count_rows() != sum(load.rows_written for load in loads)
        ):
            return self.plan_rebuild(scan, log)
        # The record puts every row in the scope of this run's rules, as a rewrite would.
        return LoadPlan(
            log, scan, log_only_records=[LoadRecord("renew", self.context.pipeline_run_id)] if loads else []
        )

    @contextmanager
    def check_reload(self, storage: TableStorage, plan: LoadPlan) -> Iterator[None]:
        """Reject files without rows in place of a table that has some."""
        source, row_count = self.table.source, storage.count_rows()
        yield
        is_checked = row_count and source.files and not source.allow_empty
        if is_checked and not count_logged_rows(self.context.connection, self.table.id):
            raise DataError(
                f"{source.files} has no rows to load, so the {row_count:,} rows of {self.table.name} would be removed.",
                location=self.table.get_location("source"),
                hint="Fix the input, or set 'allow_empty: true' in the source.",
            )
