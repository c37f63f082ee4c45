"""Makes Ctrl-C and the UI's Terminate button stop a step that is executing a DuckDB query."""

import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from etlcraft_dagster.sql.execution import Connection


@contextmanager
def watch_interrupts(connection: Connection) -> Iterator[None]:
    """Interrupt `connection` on SIGINT or SIGTERM, and raise `DagsterExecutionInterruptedError` from the block.

    A Python signal handler may not run until the query ends, and DuckDB converts its exception into a DuckDB error.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupted = threading.Event()
    receiver, sender = socket.socketpair()
    sender.setblocking(False)

    def read_signals() -> None:
        while signal_byte := receiver.recv(1):
            if signal_byte[0] in (signal.SIGINT, signal.SIGTERM):
                interrupted.set()
                connection.interrupt()

    listener = threading.Thread(target=read_signals, daemon=True)
    listener.start()
    previous_fd = signal.set_wakeup_fd(sender.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_fd)
        sender.close()
        listener.join()
        receiver.close()
        if interrupted.is_set():
            raise dg.DagsterExecutionInterruptedError from None
