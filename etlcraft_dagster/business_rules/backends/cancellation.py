"""Cancels a rule's queries from another thread."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Lock

from etlcraft_dagster.errors import EtlcraftError


class CancellationToken:
    """Holds the deadline of one evaluation, and the callbacks that cancel its queries."""

    def __init__(self, timeout_seconds: float = math.inf) -> None:
        self.is_cancelled = False
        self._deadline = time.monotonic() + timeout_seconds
        self._callbacks: list[Callable[[], object]] = []
        self._lock = Lock()

    @property
    def is_timed_out(self) -> bool:
        return time.monotonic() > self._deadline

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise EtlcraftError("the query was cancelled.")

    def register_cancel_callback(self, callback: Callable[[], object]) -> None:
        """Register the `callback` that cancels a query that is about to start."""
        self.raise_if_cancelled()
        self._callbacks.append(callback)

    def cancel(self) -> None:
        """Cancel the queries that are running now. A query that starts later needs another call."""
        with self._lock:
            self.is_cancelled = True
            for callback in self._callbacks:
                with suppress(Exception):  # the query may have ended, and closed its connection
                    callback()

    def clear_callbacks(self) -> None:
        """Unregister all callbacks, so that the statements that record the outcome cannot be interrupted."""
        with self._lock:
            self._callbacks.clear()
