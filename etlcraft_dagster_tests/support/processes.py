"""Starts server processes on loopback and polls for conditions."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

LOOPBACK = "127.0.0.1"
TIMEOUT_SECONDS = 240  # Below the per-test timeout, so that a wait fails with its own message.


def wait_until(condition, *, timeout_seconds=TIMEOUT_SECONDS, interval_seconds=0.2):
    """Call `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"{condition!r} was still false after {timeout_seconds} seconds")
        time.sleep(interval_seconds)
    return value


def find_free_port():
    """Return a loopback port that is not in use."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def is_port_open(port):
    """Return whether a server accepts connections on the loopback port `port`."""
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def start_server(command, *, cwd, log_path, is_ready, env=None):
    """Run `command`, yield its process once `is_ready()` is true, and kill its process group on exit.

    The output is appended to `log_path`. `env` is added to the environment.
    """
    with (
        log_path.open("a") as log,
        subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=os.environ | (env or {}),
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or is_ready())
            assert process.poll() is None, log_path.read_text()
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
