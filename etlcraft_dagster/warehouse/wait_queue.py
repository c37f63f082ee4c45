"""A lock file through which a process that waits for the warehouse asks the current owner to release it."""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock

_HANDOVER_TIMEOUT_SECONDS = 5  # bounds the delay that a suspended waiting process can cause


def get_queue_lock(warehouse_path: Path) -> FileLock:
    """Return the lock that a process holds while it waits for `warehouse_path`."""
    return FileLock(f"{warehouse_path}.queue")


def has_waiting_process(warehouse_path: Path, *, timeout: float = 0) -> bool:
    """Return whether a process is still waiting for `warehouse_path` after `timeout` seconds."""
    lock = get_queue_lock(warehouse_path)
    if not Path(lock.lock_file).exists():
        return False
    with suppress(OSError), lock.acquire(timeout):
        return False
    return True


def wait_for_handover(warehouse_path: Path) -> None:
    """Block until the waiting process, if there is one, has opened `warehouse_path`."""
    has_waiting_process(warehouse_path, timeout=_HANDOVER_TIMEOUT_SECONDS)
