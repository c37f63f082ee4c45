"""`load: append`."""

from collections.abc import Sequence
from dataclasses import replace

from etlcraft_dagster.audit.load_log import LoadLog, LoadRecord
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.loading.file_tracking.change_detection import find_new_or_changed_files, has_grown
from etlcraft_dagster.loading.file_tracking.skipped_files import (
    build_duplicate_hint,
    convert_to_skip,
    describe_skip,
    restore_skipped_rows,
)
from etlcraft_dagster.loading.models import FileScan, LoadPlan
from etlcraft_dagster.loading.strategies.base import LoadStrategy
from etlcraft_dagster.sources.discovery.finder import SourceFile


class Append(LoadStrategy):
    """Adds the rows of each file once."""

    def select_files(self, scan: FileScan, log: LoadLog) -> LoadPlan:
        latest_records = log.select("load", "skip").get_latest_by_file()
        files = [
            replace(pending, replaces=self._find_replaced_load(pending.file, latest_records.get(pending.file.name)))
            for pending in find_new_or_changed_files(scan.candidates, log)
        ]
        replaced_loads = [pending.replaces for pending in files if pending.replaces]
        plan = LoadPlan(log.exclude(replaced_loads), scan, files)
        if self.table.source.repeated_files != "load":
            plan = self._skip_identical_files(plan)
        return restore_skipped_rows(plan, replaced_loads)

    def find_correctable_loads(self, loads: Sequence[LoadRecord]) -> Sequence[LoadRecord]:
        latest_loads = LoadLog(list(loads)).get_latest_by_file()
        return list(latest_loads.values()) if self.table.source.changed_files == "replace" else ()

    def _find_replaced_load(self, file: SourceFile, previous: LoadRecord | None) -> LoadRecord | None:
        """Apply `changed_files` to `file`, whose name was last seen in the record `previous`."""
        if previous is None:
            return None
        policy, was_loaded = self.table.source.changed_files, previous.action == "load"
        if was_loaded and (policy == "replace" or has_grown(file, previous)):
            return previous
        if policy == "refuse":
            raise DataError(
                f"{file.name} has changed since it was {'loaded' if was_loaded else 'skipped'}.",
                hint=f"In {self.table.get_location('source')}, set 'changed_files' to 'replace' if it is a correction, "
                "or to 'append' if it contains new rows.",
            )
        return None

    def _skip_identical_files(self, plan: LoadPlan) -> LoadPlan:
        """Apply `repeated_files` to each file of `plan` that has the hash of an earlier file."""
        name_by_hash = {load.file_sha256: load.file_name for load in plan.retained_log.loads if load.rows_read}
        files, skips = [], []
        for pending in plan.files:
            original_name = name_by_hash.get(pending.record.file_sha256)
            if original_name is None or pending.replaces or not self._has_rows(pending.file):
                name_by_hash[pending.record.file_sha256] = pending.file.name
                files.append(pending)
            elif self.table.source.repeated_files == "skip":
                skips.append(convert_to_skip(pending.record, f"it repeats {original_name}"))
            else:
                raise DataError(
                    f"{pending.file.name} has the same content as {original_name}, so its rows would be duplicated.",
                    hint=build_duplicate_hint(self.table),
                )
        return replace(plan, files=files, log_only_records=skips, warnings=list(map(describe_skip, skips)))

    def _has_rows(self, file: SourceFile) -> bool:
        from etlcraft_dagster.sources import read_file

        return any(len(batch) for batch in read_file(self.table, file))
