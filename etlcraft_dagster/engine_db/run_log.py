"""`AUD_PIPELINES_RUN_LOG`. A row with an `ETLCRAFT_RUN_KEY` is managed by etlcraft; other rows are external runs."""

import os
import socket
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, Text, cast, func, select

from etlcraft_dagster.engine_db.connection import EngineDbConnection
from etlcraft_dagster.engine_db.schema import RUNS

FinalStatus = Literal["SUCCESS", "FAILED", "CANCELLED"]

LEASE_DURATION = timedelta(minutes=5)

_SUSPENSION_TIMEOUT = timedelta(days=1)  # in case the orchestrator loses its run
_ORCHESTRATOR_PREFIX = "dagster/"
_IS_MANAGED = RUNS.c.run_key.is_not(None)
_IS_RUNNING = RUNS.c.status == "IN-PROGRESS"
_IS_QUEUED = RUNS.c.status == "QUEUED"


@dataclass(frozen=True)
class PendingRun:
    """A row that requests a run: a queued row, or a successful external run."""

    id: int
    is_queued: bool
    request_key: str
    """A key that is unique to this request, even if the Engine DB is replaced or the row is queued again."""


class RunLog:
    """Reads and writes pipeline runs. It never changes the status of an external run."""

    def __init__(self, database: EngineDbConnection) -> None:
        self._database = database

    def start_run(self, run_key: str, requested_id: int | None = None, *, last_used_id: int = 0) -> int:
        """Open the row of `requested_id`, else of `run_key`, and return its id. New ids exceed `last_used_id`."""
        values = {"status": "IN-PROGRESS", "ended_at": None, "run_key": run_key, **_build_lease()}
        with self._database.begin_write() as connection:
            _advance_id_sequence(connection, last_used_id)
            condition = RUNS.c.run_key == run_key if requested_id is None else RUNS.c.id == requested_id
            row = connection.execute(select(RUNS.c.id, RUNS.c.status, RUNS.c.run_key).where(condition)).first()
            if row is None:
                values |= {"trigger_kind": "ORCHESTRATOR"} | ({} if requested_id is None else {"id": requested_id})
                return int(connection.execute(RUNS.insert().returning(RUNS.c.id), values).scalar_one())
            run_id, status, stored_run_key = row
            if status == "QUEUED":
                connection.execute(RUNS.update().where(condition), values | {"started_at": datetime.now(UTC)})
            elif stored_run_key == run_key:
                connection.execute(RUNS.update().where(RUNS.c.id == run_id), values)
            return int(run_id)

    def skip_ids(self, last_id: int) -> None:
        """Create the Engine DB if it is missing, and make each new id greater than `last_id`."""
        with self._database.begin_write() as connection:
            _advance_id_sequence(connection, last_id)

    def find_run_id(self, run_key: str) -> int | None:
        """Return the id of the run `run_key`, or None if it has not started or uses the id of an external run."""
        rows = self._database.fetch_rows(select(RUNS.c.id).where(RUNS.c.run_key == run_key))
        return rows[0][0] if rows else None

    def renew_lease(self, run_key: str) -> None:
        """Extend the lease of the run `run_key`, if it is in progress."""
        self._update_rows((RUNS.c.run_key == run_key) & _IS_RUNNING, **_build_lease())

    def finish_run(self, run_key: str, status: FinalStatus) -> None:
        """End the run `run_key` with `status`, unless its row has been queued again."""
        self._end_runs((RUNS.c.run_key == run_key) & ~_IS_QUEUED, status)

    def end_queued_run(self, run_id: int, status: FinalStatus = "FAILED") -> None:
        """End the row `run_id` if it is still queued, because its Dagster run ended before any step started it."""
        self._end_runs((RUNS.c.id == run_id) & _IS_QUEUED, status)

    def suspend_run(self, run_key: str, orchestrator_run_id: str) -> None:
        """Make the run `orchestrator_run_id` the owner of the run `run_key`, which has no process between two steps."""
        owner, expiry = _ORCHESTRATOR_PREFIX + orchestrator_run_id, datetime.now(UTC) + _SUSPENSION_TIMEOUT
        self._update_rows((RUNS.c.run_key == run_key) & _IS_RUNNING, process=owner, lease_ends_at=expiry)

    def list_suspended_runs(self) -> list[tuple[str, str]]:
        """Return the `run_key` and the `orchestrator_run_id` of each suspended run."""
        is_suspended = _IS_MANAGED & _IS_RUNNING & RUNS.c.process.startswith(_ORCHESTRATOR_PREFIX)
        rows = self._database.fetch_rows(select(RUNS.c.run_key, RUNS.c.process).where(is_suspended))
        return [(run_key, owner.removeprefix(_ORCHESTRATOR_PREFIX)) for run_key, owner in rows]

    def find_abandoned_runs(self) -> dict[int, str | None]:
        """Return, by id, the owner of each managed run whose process has exited or whose lease has expired."""
        query = select(RUNS.c.id, RUNS.c.process, RUNS.c.lease_ends_at < datetime.now(UTC))
        rows = self._database.fetch_rows(query.where(_IS_MANAGED & _IS_RUNNING))
        return {run_id: owner for run_id, owner, is_expired in rows if is_expired or _has_process_exited(owner or "")}

    def fail_abandoned_runs(self) -> None:
        """Fail the runs of `find_abandoned_runs`."""
        for run_id, owner in self.find_abandoned_runs().items():
            self._end_runs((RUNS.c.id == run_id) & (RUNS.c.process == owner) & _IS_RUNNING, "FAILED")

    def list_pending_runs(self) -> list[PendingRun]:
        """Return the queued rows, and the successful external runs that have not been acknowledged."""
        is_new_external = ~_IS_MANAGED & RUNS.c.acknowledged_at.is_(None) & (RUNS.c.status == "SUCCESS")
        query = select(RUNS.c.id, RUNS.c.status, RUNS.c.external_key, RUNS.c.run_key, cast(RUNS.c.lease_ends_at, Text))
        rows = self._database.fetch_rows(query.where(_IS_QUEUED | is_new_external).order_by(RUNS.c.id))
        return [
            PendingRun(run_id, status == "QUEUED", ":".join(map(str, filter(None, (status, run_id, *key_parts)))))
            for run_id, status, *key_parts in rows
        ]

    def acknowledge_runs(self, run_ids: Collection[int]) -> None:
        """Mark the external runs `run_ids` as no longer pending."""
        if run_ids:
            self._update_rows(RUNS.c.id.in_(run_ids), acknowledged_at=datetime.now(UTC))

    def _end_runs(self, condition: ColumnElement[bool], status: FinalStatus) -> None:
        self._update_rows(condition, status=status, ended_at=datetime.now(UTC))

    def _update_rows(self, condition: ColumnElement[bool], **values: object) -> None:
        with self._database.begin_write() as connection:
            connection.execute(RUNS.update().where(condition), values)


def _advance_id_sequence(connection: Connection, last_id: int) -> None:
    """Insert and delete `last_id`. Both databases continue from the greatest id that was ever inserted."""
    if last_id > (connection.scalar(select(func.max(RUNS.c.id))) or 0):
        connection.execute(RUNS.insert(), {"id": last_id, "status": "SKIPPED"})
        connection.execute(RUNS.delete().where(RUNS.c.id == last_id))


def _build_lease() -> dict[str, Any]:
    return {"process": f"{socket.gethostname()}:{os.getpid()}", "lease_ends_at": datetime.now(UTC) + LEASE_DURATION}


def _has_process_exited(process: str) -> bool:
    host, _, pid = process.rpartition(":")
    # On Windows, os.kill terminates a process for any signal. There, and for other hosts, only the lease applies.
    if os.name != "posix" or host != socket.gethostname() or not pid.isdecimal():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
