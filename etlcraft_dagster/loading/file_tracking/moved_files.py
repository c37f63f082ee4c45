"""Recognizes a merged file under a new path, since merging it again would revert its keys."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from hashlib import file_digest
from pathlib import Path, PurePosixPath

from etlcraft_dagster.audit.load_log import LoadLog, LoadRecord
from etlcraft_dagster.config import Table
from etlcraft_dagster.errors import DataError, add_error_location
from etlcraft_dagster.loading.file_tracking.skipped_files import convert_to_skip
from etlcraft_dagster.loading.models import FileScan, PendingFile
from etlcraft_dagster.sources.discovery.filesystem import get_modification_time
from etlcraft_dagster.sources.discovery.finder import SourceFile
from etlcraft_dagster.sources.discovery.patterns import match_captures
from etlcraft_dagster.sources.formats.streams import get_decompressed_path


def find_moved_files(table: Table, files: Sequence[PendingFile], scan: FileScan, log: LoadLog) -> list[LoadRecord]:
    """Return a skip record for each of the new `files` that `log` has under another path."""
    present = {pending.record.file_identity for pending in (*scan.candidates, *scan.unloaded_files)}
    records_by_hash = defaultdict(list)
    for record in log.records:
        records_by_hash[record.file_sha256].append(record)
    last_hash = next((load.file_sha256 for load in reversed(log.loads)), None)
    known_names, skips = {PurePosixPath(load.file_name).name for load in log.loads}, []
    for pending in files:
        path, sha256 = PurePosixPath(pending.file.name), pending.record.file_sha256
        base_name = path.name
        if base_name not in known_names and path.stem in known_names:  # as after `gzip day1.csv`
            base_name, sha256 = path.stem, _hash_decompressed(pending.file)
        if reason := _find_skip_reason(table, pending.file, base_name, records_by_hash[sha256], present, last_hash):
            skips.append(convert_to_skip(pending.record, reason))
    return skips


def _hash_decompressed(file: SourceFile) -> str:
    with add_error_location(file.name), Path(get_decompressed_path(file)).open("rb") as stream:
        return file_digest(stream, "sha256").hexdigest()


def _find_skip_reason(
    table: Table,
    file: SourceFile,
    base_name: str,
    records: Sequence[LoadRecord],
    present: Collection[object],
    last_hash: str | None,
) -> str | None:
    """Return why `file` is the same file as one of `records`, which have its content, or None if it is new input."""
    name, pattern, uncertain_reason = file.name, table.source.files or "", None
    time = get_modification_time(file.location, file.version_token)
    for record in reversed(records):
        if record.source_file == name:
            continue
        is_gone = record.file_identity not in present
        has_same_name = PurePosixPath(record.file_name).name == base_name
        has_same_time = time and time == get_modification_time(record.file_name, record.version_token or "")
        has_same_captures = match_captures(pattern, record.file_name) in (None, match_captures(pattern, name))
        if is_gone and has_same_time and (has_same_name or has_same_captures):
            return f"it was moved from {record.source_file}"
        if is_gone and has_same_name and has_same_captures:
            uncertain_reason = f"it has the name and content of {record.source_file}, which is gone"
        # A copy of the last merged file reverts nothing.
        elif has_same_name and has_same_captures and has_same_time and record.file_sha256 != last_hash:
            uncertain_reason = f"it has the name, content and timestamp of {record.source_file}"
    if uncertain_reason and table.source.repeated_files == "refuse":
        raise DataError(
            f"{uncertain_reason}, so merging it could revert keys.",
            location=name,
            hint=f"In {table.get_location('source')}, set 'repeated_files' to 'skip' if it was moved or copied, "
            "or to 'load' if it is new input.",
        )
    return uncertain_reason if table.source.repeated_files == "skip" else None
