"""Identifies input files by their content, and detects changes to them."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from etlcraft_dagster.audit.load_log import LoadLog, LoadRecord
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.loading.models import FileScan, LoadContext, PendingFile
from etlcraft_dagster.sources.discovery.finder import SourceFile, find_files

_CHUNK_BYTES = 2**20


class FileChangedError(DataError):
    """A file changed between hashing and reading."""


def scan_files(context: LoadContext, log: LoadLog) -> FileScan:
    """List and hash the table's files. A file whose version token is in `log` is not opened."""
    source_files, latest_records = find_files(context.project, context.table), log.get_latest_by_file()
    unloads = log.select("unload").records
    unloaded_name_by_hash = {record.file_sha256: record.source_file for record in unloads}
    unloaded, loaded = ({record.file_identity for record in records} for records in (unloads, log.loads))
    candidates: list[PendingFile] = []
    unloaded_files: list[PendingFile] = []
    new_version_tokens, warnings = {}, []
    for file in source_files:
        latest = latest_records.get(file.name)
        has_same_token = latest and latest.version_token == file.version_token
        sha256 = latest.file_sha256 if latest and has_same_token else _hash_prefix(file, file.size)
        if latest and not has_same_token and latest.file_sha256 == sha256:
            new_version_tokens[latest.load_id] = file.version_token
        record = LoadRecord(
            "load",
            context.pipeline_run_id,
            source_file=file.name,
            file_size=file.size,
            file_sha256=sha256,
            version_token=file.version_token,
        )
        # If the path supplies columns, the same bytes under another name are different rows.
        is_copy = sha256 in unloaded_name_by_hash and not file.fields and record.file_identity not in loaded
        is_unloaded = record.file_identity in unloaded
        (unloaded_files if is_unloaded or is_copy else candidates).append(PendingFile(file, record))
        if is_copy and not is_unloaded:
            original = unloaded_name_by_hash[sha256]
            warnings.append(f"{file.name} is skipped: it has the content of {original}, which was unloaded.")
    return FileScan(source_files, candidates, unloaded_files, new_version_tokens, warnings)


def find_new_or_changed_files(candidates: Iterable[PendingFile], log: LoadLog) -> list[PendingFile]:
    """Return the `candidates` whose content differs from the latest load or skip of their name in `log`."""
    known = {record.file_identity for record in log.select("load", "skip").get_latest_by_file().values()}
    return [pending for pending in candidates if pending.record.file_identity not in known]


def has_grown(file: SourceFile, load: LoadRecord) -> bool:
    """Return whether `file` is the content of `load` followed by more bytes."""
    return file.size > load.file_size and _hash_prefix(file, load.file_size) == load.file_sha256


@contextmanager
def require_stable_files(context: LoadContext, files: Sequence[PendingFile]) -> Iterator[None]:
    """Raise `FileChangedError` if one of `files` changes before the block ends."""
    try:
        yield
    except (DataError, OSError):
        _require_same_tokens(context, files)  # a partly written file explains any read error
        raise
    _require_same_tokens(context, files)


def _require_same_tokens(context: LoadContext, files: Sequence[PendingFile]) -> None:
    tokens = {file.location: file.version_token for file in find_files(context.project, context.table)}
    for file in (pending.file for pending in files):
        if tokens.get(file.location) != file.version_token:
            message = f"{file.name} kept changing while it was read, so nothing was loaded."
            raise FileChangedError(message, hint="Run again when the file is complete.")


def _hash_prefix(file: SourceFile, byte_count: int) -> str:
    digest = hashlib.sha256()
    file.download()  # so that reading the rows does not fetch an S3 object again
    with file.open() as stream:
        while byte_count and (chunk := stream.read(min(byte_count, _CHUNK_BYTES))):
            digest.update(chunk)
            byte_count -= len(chunk)
    return digest.hexdigest()
