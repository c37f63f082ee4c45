"""Applies `repeated_files` to the new files of an `append` or `overwrite` load that repeat rows of other files."""

from collections.abc import Sequence
from dataclasses import replace

from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.loading.file_tracking.row_comparison import RowComparison
from etlcraft_dagster.loading.file_tracking.skipped_files import build_duplicate_hint, convert_to_skip, describe_skip
from etlcraft_dagster.loading.models import LoadContext, LoadPlan, WriteResult
from etlcraft_dagster.loading.storage.base import TableStorage

_MIN_OVERLAP_ROWS = 10


def resolve_duplicates(context: LoadContext, storage: TableStorage, plan: LoadPlan, result: WriteResult) -> WriteResult:
    """Reject or remove the rows of each file in `result` that repeat an earlier file, and return the new result."""
    loads, first_index = [*plan.retained_log.loads, *result.records], len(plan.retained_log.loads)
    policies = {
        index: "skip" if pending.is_restored else context.table.source.repeated_files
        for index, pending in enumerate(plan.files, first_index)
        if loads[index].rows_written
    }
    if set(policies.values()) <= {"load"} or sum(load.rows_written > 0 for load in loads) < 2:
        return result
    comparison, min_shared_count = RowComparison(context, storage, loads), _MIN_OVERLAP_ROWS
    for index, matching_count in sorted(comparison.count_matching_rows().items()):
        # This spares a query for each file that only has a recurring row, such as an opening balance.
        may_repeat = comparison.key or matching_count >= min(min_shared_count, loads[index].rows_written)
        if may_repeat and policies.get(index, "load") != "load":
            loads[index] = _resolve_load(context, storage, comparison, loads, index, policies[index])
        min_shared_count = min(min_shared_count, loads[index].rows_written or min_shared_count)
    comparison.drop_temp_tables()
    records = loads[first_index:]
    warnings = [describe_skip(record) for record in records if record.reason]
    return replace(result, records=records, warnings=[*result.warnings, *warnings])


def _resolve_load(
    context: LoadContext,
    storage: TableStorage,
    comparison: RowComparison,
    loads: Sequence[LoadRecord],
    index: int,
    policy: str,
) -> LoadRecord:
    load, shared_counts = loads[index], comparison.count_shared_by_load(index)
    originals = [
        other
        for other, count in shared_counts.items()
        if comparison.key or _is_overlap(count, min(load.rows_written, loads[other].rows_written))
    ]
    if not originals:
        return load
    # The rows that an original skipped are stored with the files before it.
    last_partial = max((other for other in originals if loads[other].reason), default=0)
    earlier_indexes = [other for other in shared_counts if other in originals or other < last_partial]
    shared_count, other_rows = comparison.subtract_shared(index, earlier_indexes)
    original = loads[max(originals, key=shared_counts.__getitem__)]
    original_name = "its earlier content" if original.source_file == load.source_file else original.file_name
    shared_rows = f"{shared_count:,} of its {load.rows_read:,} rows"
    if policy != "skip":
        message = f"{load.source_file} repeats {original_name}: {shared_rows} would be duplicated."
        raise DataError(message, hint=build_duplicate_hint(context.table))
    load, row_count = (
        replace(load, rows_skipped=(load.rows_skipped or 0) + shared_count),
        load.rows_written - shared_count,
    )
    if not row_count:
        storage.delete_load(loads[index], loads)
        return convert_to_skip(load, f"it repeats {original_name}")
    load = storage.replace_load(load, loads, other_rows)
    reason = f"{shared_rows} are skipped, as it repeats {original_name}"
    return replace(load, rows_added=row_count, rows_written=row_count, reason=reason)


def _is_overlap(shared_count: int, smaller_count: int) -> bool:
    """Return whether two files without a key share too many rows for a coincidence."""
    return shared_count == smaller_count or shared_count >= max(smaller_count / 3, _MIN_OVERLAP_ROWS)
