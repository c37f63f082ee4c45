"""Lists and opens files on the local disk or in S3."""

import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, BinaryIO

from etlcraft_dagster.errors import DataError, build_missing_extra_error

_S3_SCHEME = "s3://"


@dataclass(frozen=True)
class DirectoryEntry:
    """A file or directory in a listing."""

    name: str
    location: str
    """The path with its symbolic links resolved, or the URL."""
    is_directory: bool
    s3_version: tuple[int, str] | None = None

    def get_version(self) -> tuple[int, str]:
        """Return the file's size, and a token that changes whenever its content may have."""
        if self.s3_version:
            return self.s3_version
        status = os.stat(self.location)  # noqa: PTH116
        return status.st_size, f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def get_modification_time(location: str, version_token: str) -> str | None:
    """Return the time in the `version_token` of a local file. In S3, no time survives a move."""
    return None if is_remote(location) else version_token.split(":")[1]


class DirectoryCache:
    """The listings of one search, so that no directory is listed twice."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, DirectoryEntry]] = {}
        self._prefetched: list[str] = []

    def list_directory(self, directory: str) -> dict[str, DirectoryEntry]:
        """Return the entries of `directory` by name. A directory that does not exist has none."""
        if directory not in self._listings and not self._is_prefetched(directory):
            with translate_storage_errors(directory, directory):
                self._listings.update(_list_s3(directory) if is_remote(directory) else _list_local(directory))
        return self._listings.setdefault(directory, {})

    def has_directory(self, parent: str, name: str) -> bool:
        """Return whether `parent` has the subdirectory `name`. A failure to list `parent` counts as False."""
        if not is_remote(parent):
            return os.path.isdir(f"{parent}/{name}")  # noqa: PTH112
        try:
            return name in self.list_directory(parent)
        except DataError:  # a bucket policy may allow listing only the table's own prefix
            self._listings[parent] = {}
            return False

    def prefetch_tree(self, directory: str) -> None:
        """List everything below an S3 `directory` with one paginated request."""
        if is_remote(directory) and not self._is_prefetched(directory):
            with translate_storage_errors(directory, directory):
                self._listings.update(_list_s3(directory, is_recursive=True))
            self._prefetched.append(f"{directory}/")

    def _is_prefetched(self, directory: str) -> bool:
        return f"{directory}/".startswith(tuple(self._prefetched))


class LocalCopies:
    """Temporary files that are deleted with this object. Pickling it gives an empty one."""

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}

    def __reduce__(self) -> tuple[type["LocalCopies"], tuple[()]]:
        return LocalCopies, ()

    def get_path(self, key: str, write_content: Callable[[IO[bytes]], object]) -> str:
        """Return the path of the copy named `key`, which the first call fills with `write_content`."""
        if key not in self.paths:
            with tempfile.NamedTemporaryFile(prefix="etlcraft-", delete=False) as target:
                weakref.finalize(self, Path(target.name).unlink, missing_ok=True)
                write_content(target)
            self.paths[key] = target.name
        return self.paths[key]


def is_remote(location: str) -> bool:
    return location.startswith(_S3_SCHEME)


def open_binary(location: str) -> BinaryIO:
    """Open the local path or S3 URL `location` for reading."""
    stream: BinaryIO = (_get_s3().open if is_remote(location) else open)(location, "rb")
    return stream


def download_object(location: str, target: IO[bytes]) -> None:
    """Write the S3 object at `location` to the named file `target`."""
    _get_s3().get_file(location, target.name)


@contextmanager
def translate_storage_errors(location: str, display_name: str) -> Iterator[None]:
    """Raise a failure to list or read `location` as a `DataError` at `display_name`."""
    error_types: tuple[type[Exception], ...] = (OSError,)
    hint = "Check that it is complete, and that this user may read it."
    if is_remote(location):
        _get_s3()
        from aiohttp import ClientError as HttpError
        from botocore.exceptions import BotoCoreError, ClientError

        error_types = (OSError, BotoCoreError, ClientError, HttpError)
        hint = "Check 'landing' in etlcraft.yaml, and the AWS_… variables that set the endpoint and credentials."
    try:
        yield
    except error_types as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise DataError(f"cannot be read: {reason}.", location=display_name, hint=hint) from None


def _list_local(directory: str) -> dict[str, dict[str, DirectoryEntry]]:
    try:
        with os.scandir(directory) as items:
            entries = [
                DirectoryEntry(item.name, os.path.realpath(item) if item.is_symlink() else item.path, item.is_dir())
                for item in items
                if item.is_file() or item.is_dir() or item.is_symlink()  # reading a pipe or a device would never end
            ]
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return {directory: {entry.name: entry for entry in entries}}


def _list_s3(directory: str, *, is_recursive: bool = False) -> dict[str, dict[str, DirectoryEntry]]:
    """Return the entries of `directory`, and if `is_recursive` of all directories below it, by directory."""
    s3, prefix = _get_s3(), f"{directory.removeprefix(_S3_SCHEME)}/"
    try:
        items = list(s3.find(directory, detail=True).values()) if is_recursive else s3.ls(directory, detail=True)
    except FileNotFoundError:
        items = []
    if not items and not s3.exists(bucket := prefix.partition("/")[0]):
        raise DataError(f"there is no bucket '{bucket}'.", location=directory, hint="Check 'landing' in etlcraft.yaml.")
    listings: dict[str, dict[str, DirectoryEntry]] = defaultdict(dict)
    for item in items:
        if not item["name"].startswith(prefix):
            continue
        parent, names = directory, item["name"].removeprefix(prefix).split("/")
        for depth, name in enumerate(names, 1):
            location, is_directory = f"{parent}/{name}", depth < len(names) or item["type"] == "directory"
            if name:
                version = item["size"], item.get("ETag", "")
                listings[parent][name] = DirectoryEntry(name, location, is_directory, version)
            parent = location
    return listings


def _get_s3() -> Any:
    return _create_s3(os.getpid(), *(item for item in os.environ.items() if item[0].startswith("AWS_")))


@cache
def _create_s3(*_cache_key: object) -> Any:
    try:
        import s3fs
    except ImportError:
        raise build_missing_extra_error("s3", "A 'landing' in S3") from None
    # A sensor lists the same directories for days, so s3fs must cache no listing.
    return s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
