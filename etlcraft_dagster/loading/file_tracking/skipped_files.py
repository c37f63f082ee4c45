"""Builds the records and messages for files that repeat an earlier file, and restores the rows that they skipped."""

from collections.abc import Sequence
from dataclasses import replace

from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.config import Table
from etlcraft_dagster.loading.models import LoadPlan


def convert_to_skip(load: LoadRecord, reason: str) -> LoadRecord:
    """Return `load` as the record of a file that is skipped for `reason`."""
    skip = replace(load, action="skip", reason=reason, parquet_files=None)
    return replace(skip, rows_read=0, rows_written=0, rows_added=0, rows_with_errors=0)


def describe_skip(record: LoadRecord) -> str:
    """Return the warning for `record`, whose rows were all or partly skipped."""
    return f"{record.source_file}{'' if record.action == 'load' else ' is skipped'}: {record.reason}."


def build_duplicate_hint(table: Table) -> str:
    """Return the hint for a rejected duplicate file of `table`."""
    location = table.get_location("source")
    return f"Remove the file, or in {location} set 'repeated_files' to 'skip' to omit the duplicate rows, or to 'load'."


def restore_skipped_rows(plan: LoadPlan, removed_loads: Sequence[LoadRecord]) -> LoadPlan:
    """Extend `plan` to read the files again whose skipped rows may be stored only with `removed_loads`."""
    if not (removed_ids := [load.load_id for load in removed_loads if load.rows_written]):
        return plan
    candidates = {pending.record.file_identity: pending for pending in plan.scan.candidates}
    unloaded_hashes = {record.file_sha256 for record in plan.retained_log.select("unload").records}
    files, replaced_records, warnings = [], [], []
    for record in plan.retained_log.select("load", "skip").records:
        if not record.reason or record.load_id < min(removed_ids) or record.file_sha256 in unloaded_hashes:
            continue
        if pending := candidates.get(record.file_identity):
            files.append(replace(pending, replaces=record if record.action == "load" else None, is_restored=True))
            replaced_records.append(record)
        else:
            warnings.append(f"{record.source_file} is gone or changed, so the rows that it skipped cannot be restored.")
    return replace(
        plan,
        retained_log=plan.retained_log.exclude(replaced_records),
        files=[*plan.files, *files],
        warnings=[*plan.warnings, *warnings],
    )
