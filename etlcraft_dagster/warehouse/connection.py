"""Opens and configures warehouse connections. DuckDB allows one writing process, so steps wait for its lock."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import RLock

import duckdb
from filelock import FileLock

from etlcraft_dagster.atomic_files import write_atomically
from etlcraft_dagster.audit.migration import get_latest_version, get_stored_version, migrate, migrate_in_memory
from etlcraft_dagster.audit.rule_runs import clear_input_versions
from etlcraft_dagster.config import Project
from etlcraft_dagster.errors import EtlcraftError, summarize_error
from etlcraft_dagster.sql.execution import Connection, fetch_scalar
from etlcraft_dagster.sql.identifiers import quote_identifier
from etlcraft_dagster.sql.literals import quote_literal
from etlcraft_dagster.warehouse.wait_queue import get_queue_lock

_THREAD_LOCKS: dict[Path, RLock] = {}
_UNMANAGED_PATHS: list[Path] = []
_POLL_SECONDS = 0.05
_BASE_MEMORY_BYTES = 640 * 2**20
_MEMORY_BYTES_PER_THREAD = 128 * 2**20
# DuckDB has no exception type for a lock conflict. These are its POSIX and Windows messages.
_LOCK_ERROR = re.compile(r"\AIO Error: Could not set lock on file |^File is already open in ", re.MULTILINE)
_LOCK_OWNER = re.compile(r"held in (.+? \(PID \d+\))")
# Set after connecting, because DuckDB rejects a second connection in a process if its options differ from the first's.
_SETTINGS = """
    SET GLOBAL autoinstall_known_extensions = false;
    SET GLOBAL python_enable_replacements = false;
    SET GLOBAL preserve_insertion_order = false;
    SET GLOBAL TimeZone = 'UTC';
    SET GLOBAL Calendar = 'gregorian';
    SET enable_progress_bar = false;
"""


class WarehouseError(EtlcraftError):
    """The warehouse cannot be opened or written."""


@contextmanager
def connect(
    project: Project,
    *,
    read_only: bool = False,
    needs_audit: bool = True,
    managed: bool = False,
    on_wait: Callable[[str], object] | None = None,
) -> Iterator[Connection]:
    """Yield a connection that holds the warehouse's lock. `on_wait` receives a message for each new lock owner.

    `managed` means that the caller changes loaded tables only through loads, so that the load log stays complete.
    Without `needs_audit`, a read-only connection also accepts a warehouse that has no `audit` schema.
    """
    path = project.warehouse_path
    if "?" in str(path):  # DuckDB parses the rest as a URL query, and misplaces its write-ahead log
        hint = "Rename the directory, or set 'warehouse'."
        raise WarehouseError(f"DuckDB cannot write to {path}, which has a '?'.", hint=hint)
    if read_only and not path.exists():
        raise WarehouseError(f"{path.name} does not exist yet.", hint="Load it with `etlcraft run`.")
    waiter = _LockWaiter(project, on_wait)
    try:
        with (
            _hold_thread_lock(path, waiter),
            _open_database_file(path, read_only, waiter) as connection,
            ExitStack() as stack,
        ):
            connection.execute(_SETTINGS)
            if not read_only or (version := get_stored_version(connection)) > get_latest_version():
                migrate(connection, path.name)
            elif 0 < version < get_latest_version():
                stack.enter_context(migrate_in_memory(connection, path.name))
            elif needs_audit and not version:
                raise WarehouseError(f"{path.name} is not set up for this version yet.", hint="Run `etlcraft run`.")
            if not read_only and not managed:
                clear_input_versions(connection)
                _UNMANAGED_PATHS.append(path)
                stack.callback(_UNMANAGED_PATHS.remove, path)
            yield connection
    except (duckdb.IOException, duckdb.FatalException, duckdb.TransactionException) as error:
        raise WarehouseError(
            f"{path.name} cannot be used: {summarize_error(error).rstrip('.')}. Nothing that was committed is lost.",
            hint="Check the path, its permissions and the free space on its disk, then run again.",
        ) from None


def has_unmanaged_connection(project: Project) -> bool:
    """Return whether this process has an open connection whose writes the load log may miss."""
    return project.warehouse_path in _UNMANAGED_PATHS


def connect_in_memory(project: Project) -> Connection:
    """Return a connection to an empty in-memory warehouse with the database name of the real one."""
    connection = duckdb.connect()
    connection.execute(_SETTINGS)
    name = quote_identifier(project.warehouse_path.name.partition(".")[0])
    connection.execute(f"ATTACH IF NOT EXISTS ':memory:' AS {name}; USE {name}")
    migrate(connection, name)
    return connection


def open_cursor(connection: Connection) -> Connection:
    """Return a second connection to the database of `connection`. It sees only committed rows."""
    cursor = connection.cursor()
    search_path = quote_literal(fetch_scalar(connection, "SELECT current_setting('search_path')"))
    cursor.execute(f"SET search_path = {search_path}; SET enable_progress_bar = false")
    return cursor


@contextmanager
def limit_memory(connection: Connection) -> Iterator[None]:
    """Lower DuckDB's memory limit in the block. By default, it caches written blocks in most of the machine's RAM."""
    previous_limit = quote_literal(fetch_scalar(connection, "SELECT current_setting('memory_limit')"))
    budget = f"{_BASE_MEMORY_BYTES} + {_MEMORY_BYTES_PER_THREAD}::BIGINT * current_setting('threads')"
    limit = fetch_scalar(connection, f"SELECT least({budget}, parse_formatted_bytes({previous_limit}))")
    connection.execute(f"SET memory_limit = '{limit} B'")
    try:
        yield
    finally:
        with suppress(duckdb.Error):  # a full disk leaves the database unusable
            connection.execute(f"SET memory_limit = {previous_limit}")


class _LockWaiter:
    """Sleeps between attempts to lock the warehouse, and raises `WarehouseError` after `lock_timeout`."""

    def __init__(self, project: Project, on_wait: Callable[[str], object] | None) -> None:
        self._file_name = project.warehouse_path.name
        self._timeout = project.settings.lock_timeout
        self._deadline = time.monotonic() + self._timeout
        self._on_wait = on_wait
        self._last_owner = ""

    def wait_for_retry(self, lock_owner: str) -> None:
        if time.monotonic() > self._deadline:
            raise WarehouseError(
                f"{self._file_name} is still held by {lock_owner} after {self._timeout:g} s.",
                hint="Close that program, or raise 'lock_timeout' in etlcraft.yaml.",
            )
        if self._on_wait and lock_owner != self._last_owner:
            self._on_wait(f"Waiting for {self._file_name}, which is held by {lock_owner}.")
        self._last_owner = lock_owner
        time.sleep(_POLL_SECONDS)


@contextmanager
def _hold_thread_lock(path: Path, waiter: _LockWaiter) -> Iterator[None]:
    """Exclude the other threads of this process. DuckDB's file lock excludes only other processes."""
    lock = _THREAD_LOCKS.setdefault(path, RLock())
    while not lock.acquire(blocking=False):
        waiter.wait_for_retry("another step in this process")
    try:
        yield
    finally:
        lock.release()


def _open_database_file(path: Path, read_only: bool, waiter: _LockWaiter) -> Connection:
    if not path.exists():
        _create_database_file(path)
    queue_lock = get_queue_lock(path)
    with ExitStack() as queue_locks:
        while True:
            try:
                return duckdb.connect(path, read_only=read_only)
            except duckdb.ConnectionException:
                if not read_only:
                    raise WarehouseError(f"{path.name} is open read-only in this process.", hint="Close it.") from None
                read_only = False  # this process already has it open for writing
            except duckdb.IOException as error:
                if not _LOCK_ERROR.search(str(error)):
                    raise
                with suppress(OSError):  # another waiting process holds the lock, or the directory is read-only
                    queue_locks.enter_context(queue_lock.acquire(blocking=False))
                lock_owner = _LOCK_OWNER.search(str(error))
                waiter.wait_for_retry(lock_owner[1] if lock_owner else "another program")


def _create_database_file(path: Path) -> None:
    """Create `path` atomically, because DuckDB cannot open a file whose creation was interrupted."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with write_atomically(path) as temporary_path:
                    duckdb.connect(temporary_path).close()
    except OSError as error:
        hint = "Check 'warehouse' and its disk."
        raise WarehouseError(f"{path} cannot be created: {error.strerror}.", hint=hint) from None
