"""Finds a table's input files. Sensors call this every few seconds, so it opens none of them."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.errors import DataError, DefinitionError
from etlcraft_dagster.sources.discovery import filesystem
from etlcraft_dagster.sources.discovery.filesystem import DirectoryCache, DirectoryEntry, LocalCopies
from etlcraft_dagster.sources.discovery.patterns import PartitionValue, PatternSegment

INFO_FILE = "_INFO"
JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")

_RECURSIVE_WILDCARD = "**"
_COMPRESSION_EXTENSION = re.compile(r"\.(gz|bz2|zst)$", re.IGNORECASE)
_DATA_EXTENSION = re.compile(r"\.(csv|tsv|parquet|json|jsonl|ndjson|xlsx|zip)(\.(gz|bz2|zst))?$", re.IGNORECASE)
_TEMPORARY_FILE = re.compile(r"(\.(tmp|part|partial|filepart|crdownload|crc)|~|^thumbs\.db|^desktop\.ini)$", re.I)
_TABLE_FORMAT_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata": "Iceberg"}
_ICEBERG_METADATA = re.compile(r"\.metadata\.json(\.gz)?$")


@dataclass(frozen=True)
class SourceFile:
    """An input file, as it was when it was listed."""

    name: str
    """Its path in the project, with symbolic links resolved, or its URL."""
    location: str
    size: int
    version_token: str
    """Changes whenever the content may have."""
    extension: str
    """In lowercase, without `.gz`, `.bz2` or `.zst`. For a symbolic link, that of the link."""
    captures: dict[str, str] = field(default_factory=dict, hash=False)
    """The undecoded values of the pattern's `{name}`s."""
    partitions: dict[str, PartitionValue] = field(default_factory=dict, hash=False)
    control: "SourceFile | None" = None
    local_copies: LocalCopies = field(default_factory=LocalCopies, compare=False, repr=False)

    @classmethod
    def from_path(cls, path: Path, display_name: str) -> "SourceFile":
        return cls.from_entry(DirectoryEntry(path.name, str(path), is_directory=False), display_name)

    @classmethod
    def from_entry(cls, entry: DirectoryEntry, display_name: str) -> "SourceFile":
        with filesystem.translate_storage_errors(entry.location, display_name):
            return cls(display_name, entry.location, *entry.get_version(), split_extension(entry.name)[1].lower())

    @property
    def fields(self) -> dict[str, str | None]:
        """The decoded values of the columns that the path provides."""
        return {**self.captures, **{name: partition.value for name, partition in self.partitions.items()}}

    def download(self) -> str:
        """Return a local path with the file's bytes. An S3 object is downloaded once, and `open` uses that copy."""
        if not filesystem.is_remote(self.location):
            return self.location
        with filesystem.translate_storage_errors(self.location, self.name):
            return self.local_copies.get_path("download", partial(filesystem.download_object, self.location))

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file's bytes. A read failure inside the block is raised as a `DataError`."""
        location = self.local_copies.paths.get("download", self.location)
        with filesystem.translate_storage_errors(location, self.name), filesystem.open_binary(location) as stream:
            yield stream


def split_extension(name: str) -> tuple[str, str]:
    """Return `orders` and `.csv`, for `orders.csv` and `orders.csv.gz` alike."""
    path = PurePosixPath(_COMPRESSION_EXTENSION.sub("", name))
    return path.stem, path.suffix


def is_hidden_file(name: str, glob: str = "*") -> bool:
    """Return whether `name` is a hidden, marker or temporary file that `glob` does not explicitly select."""
    return name != glob and bool(
        (name.startswith((".", "~$")) and name[0] != glob[0])
        or (name.startswith("_") and not _DATA_EXTENSION.search(name))
        or (_TEMPORARY_FILE.search(name) and not _TEMPORARY_FILE.search(glob))
    )


def find_files(project: Project, table: Table) -> list[SourceFile]:
    """Return the data files of `table` in natural order, except those whose control file is still missing."""
    return _FileFinder(project, table).find_files()


@dataclass(frozen=True)
class _DirectoryMatch:
    location: str
    captures: dict[str, str] = field(default_factory=dict)
    partitions: dict[str, PartitionValue] = field(default_factory=dict)
    ancestors: tuple[str, ...] = ()


class _FileFinder:
    def __init__(self, project: Project, table: Table) -> None:
        self._project, self._table = project, table
        self._directories = DirectoryCache()
        self._list_by_lowercase_name = cache(
            lambda path: {name.lower(): entry for name, entry in self._directories.list_directory(path).items()}
        )
        self._base_directory, globs = self._split_pattern()
        self._directory_segments = [PatternSegment.parse(glob, is_file=False) for glob in globs[:-1]]
        self._file_segment = PatternSegment.parse(globs[-1], is_file=True)
        self._control_segment = self._parse_control_pattern()
        managed_paths = "|".join(re.escape(str(path)) for path in project.managed_paths)
        self._project_files = re.compile(
            rf"(?:{managed_paths})(?:$|/)|{re.escape(str(project.root))}/tables/.*\.ya?ml$"
        )

    def find_files(self) -> list[SourceFile]:
        files_by_name: dict[str, SourceFile] = {}
        for directory in self._match_directories(_DirectoryMatch(self._base_directory), self._directory_segments):
            if files := list(self._match_files(directory)):
                self._reject_table_format(directory)
            for file in files:
                files_by_name.setdefault(file.name, file)
        names = sorted(files_by_name)
        if len(names) > 1:  # the import takes 25 ms
            from natsort import natsorted

            names = natsorted(names)
        return [files_by_name[name] for name in names]

    def _split_pattern(self) -> tuple[str, list[str]]:
        """Return the base directory, which is never read as a pattern, and the globs below it."""
        landing, pattern = self._project.settings.landing, self._table.source.files or ""
        if "://" in pattern or ("://" in landing and not filesystem.is_remote(landing)):
            raise DefinitionError(
                "'files' is a path under 'landing', which etlcraft.yaml sets to a directory or to s3://bucket/prefix.",
                location=self._table.get_location("source", "files"),
            )
        globs = [glob for glob in pattern.split("/") if glob not in ("", ".")]
        if not globs or globs[-1] == _RECURSIVE_WILDCARD or pattern.endswith("/"):
            globs.append("*")
        if filesystem.is_remote(landing):
            return landing.rstrip("/"), globs
        base_directory = "/" if pattern.startswith("/") else self._project.root / Path(landing).expanduser()
        return os.path.realpath(base_directory), globs

    def _parse_control_pattern(self) -> PatternSegment | None:
        if not (glob := self._table.source.control_file):
            return None
        segment = PatternSegment.parse(glob, is_file=True)
        known_names = {name for part in (*self._directory_segments, self._file_segment) for name in part.capture_names}
        if "/" in glob or not segment.capture_names or not set(segment.capture_names) <= {"stem", *known_names}:
            raise DefinitionError(
                "'control_file' must name a file beside each data file.",
                location=self._table.get_location("source", "control_file"),
                hint="""Use {stem} or a {name} of 'files' in it, as in "{stem}.ctl".""",
            )
        return segment

    def _match_directories(
        self, parent: _DirectoryMatch, segments: Sequence[PatternSegment], visited: frozenset[str] = frozenset()
    ) -> Iterator[_DirectoryMatch]:
        """Yield the directories that `segments` match. `visited` stops a `**` at a symbolic link cycle."""
        if not segments:
            yield parent
            return
        segment, ancestors = segments[0], (*parent.ancestors, parent.location)
        if segment.is_literal:
            location = f"{parent.location}/{segment.glob}"
            location = location if filesystem.is_remote(location) else os.path.realpath(location)
            yield from self._match_directories(replace(parent, location=location, ancestors=ancestors), segments[1:])
            return
        if is_recursive := segment.glob == _RECURSIVE_WILDCARD:
            self._directories.prefetch_tree(parent.location)
            yield from self._match_directories(parent, segments[1:])
        visited = visited | {parent.location} if is_recursive else frozenset()
        for name, entry in sorted(self._directories.list_directory(parent.location).items()):
            is_hidden = name[0] in "._" and name[0] != segment.glob[0] and "=" not in name
            if not entry.is_directory or is_hidden or entry.location in visited:
                continue
            if (captures := segment.match(name, parent.captures)) is not None:
                partitions = parent.partitions | segment.parse_partition(name)
                child = _DirectoryMatch(entry.location, captures, partitions, ancestors)
                yield from self._match_directories(child, segments if is_recursive else segments[1:], visited)

    def _match_files(self, directory: _DirectoryMatch) -> Iterator[SourceFile]:
        for name, entry in sorted(self._directories.list_directory(directory.location).items()):
            captures = self._file_segment.match(name, directory.captures)
            if captures is None or not self._is_data_file(entry):
                continue
            control = self._find_control_file(directory.location, name, captures)
            if control or not self._table.source.control_file:
                partitions = {k: v for k, v in directory.partitions.items() if v.is_captured or k not in captures}
                yield replace(self._build_file(entry), captures=captures, partitions=partitions, control=control)

    def _is_data_file(self, entry: DirectoryEntry) -> bool:
        glob = self._file_segment.glob
        if entry.is_directory or self._project_files.match(entry.location) or is_hidden_file(entry.name, glob):
            return False
        return entry.name == glob or not (self._control_segment and self._control_segment.regex.fullmatch(entry.name))

    def _reject_table_format(self, directory: _DirectoryMatch) -> None:
        """Raise `DataError` if `directory` is inside a table whose log decides which of its files are current."""
        for location, log_name in product((*directory.ancestors, directory.location), _TABLE_FORMAT_LOGS):
            if self._directories.has_directory(location, log_name) and (
                log_name != "metadata"  # a common name
                or any(map(_ICEBERG_METADATA.search, self._directories.list_directory(f"{location}/{log_name}")))
            ):
                raise DataError(
                    f"it has a log of {_TABLE_FORMAT_LOGS[log_name]} ({log_name}/), so its files may hold old rows.",
                    location=self._get_display_name(location),
                    hint="Export the table's current rows to another directory, and load those files.",
                )

    def _find_control_file(self, directory: str, data_file_name: str, captures: dict[str, str]) -> SourceFile | None:
        name = INFO_FILE
        if self._control_segment:
            values = {"stem": split_extension(data_file_name)[0], **captures}
            name = re.sub(r"\{(\w+)\}", lambda capture: values[capture[1]], self._control_segment.glob)
        entry = self._directories.list_directory(directory).get(name)
        entry = entry or self._list_by_lowercase_name(directory).get(name.lower())
        return self._build_file(entry) if entry else None

    def _build_file(self, entry: DirectoryEntry) -> SourceFile:
        return SourceFile.from_entry(entry, self._get_display_name(entry.location))

    def _get_display_name(self, location: str) -> str:
        root = f"{self._project.root}/"
        if location.startswith(root):
            location = location.removeprefix(root)
        elif os.path.normpath(Path(self._project.settings.landing, self._table.source.files or "")).startswith(".."):
            location = os.path.relpath(location, root)  # such a directory moves with the project
        return os.fsencode(location).decode(errors="backslashreplace")
