"""The immutable values that the stages of a load pass forward."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from etlcraft_dagster.audit.control_measures import ControlMeasure
from etlcraft_dagster.audit.load_log import LoadLog, LoadRecord
from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.sources.discovery.finder import SourceFile
from etlcraft_dagster.sql.execution import Connection

if TYPE_CHECKING:
    from etlcraft_dagster.sources.rows import ReadReport


@dataclass(frozen=True)
class LoadContext:
    """The arguments of one load."""

    project: Project
    table: Table
    connection: Connection
    pipeline_run_id: int
    conf: Mapping[str, str]
    on_progress: Callable[[str], None] | None = None


@dataclass(frozen=True)
class PendingFile:
    """An input file, with a record of its name and hash."""

    file: SourceFile
    record: LoadRecord
    replaces: LoadRecord | None = None
    is_reloaded: bool = False
    """Whether a rebuild reads a content that an earlier load accepted."""
    is_restored: bool = False
    """Whether it is read again for the duplicate rows that it skipped."""


@dataclass(frozen=True)
class FileScan:
    """The files that match a table's source."""

    source_files: Sequence[SourceFile] = ()
    candidates: Sequence[PendingFile] = ()
    """The `source_files` whose content was never unloaded."""
    unloaded_files: Sequence[PendingFile] = ()
    new_version_tokens: Mapping[int, str] = field(default_factory=dict)
    """By load id, for files whose content is unchanged."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class LoadPlan:
    """The changes that a load will make."""

    retained_log: LoadLog
    """The records that stay active. The load replaces all others."""
    scan: FileScan = field(default_factory=FileScan)
    files: Sequence[PendingFile] = ()
    loads_to_rebuild: Sequence[LoadRecord] | None = None
    """If not None, the table is cleared first, and the data of these loads must be restored."""
    load_to_delete: LoadRecord | None = None
    log_only_records: Sequence[LoadRecord] = ()
    """The records of skipped and unloaded files, and of an overwrite with unchanged inputs."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class WriteResult:
    """The outcome of writing a source's rows."""

    records: Sequence[LoadRecord] = ()
    measures: Mapping[str | None, Sequence[ControlMeasure]] = field(default_factory=dict)
    """By the `source_file` of the record to which they belong."""
    warnings: Sequence[str] = ()
    reports: Mapping[str, "ReadReport"] = field(default_factory=dict)
    """By file name."""


@dataclass(frozen=True)
class LoadResult:
    """The effect of one load on a table."""

    files: tuple[str, ...]
    """The names of the loaded files."""
    rows_read: int
    rows_loaded: int
    """The count of written rows. A merge does not write unchanged rows."""
    rows_with_errors: int
    """The count of read rows that have an `errCol` entry."""
    rows_skipped: int
    """The count of rows below a header that were not loaded, such as blank rows, totals and duplicates."""
    late_rows: int
    keys_inserted: int
    keys_updated: int
    keys_removed: int
    total_rows: int
    columns: dict[str, str]
    """The DuckDB type of each column. Empty until the first file is loaded."""
    warnings: tuple[str, ...]
