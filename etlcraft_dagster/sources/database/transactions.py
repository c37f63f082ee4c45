"""Tracks the open transactions of a PostgreSQL source, which may still commit rows below a fetched cursor value."""

import json
from dataclasses import asdict, dataclass

from etlcraft_dagster.config import Project
from etlcraft_dagster.config.connections import open_database

# Every transaction locks its virtual id from its start, when now() is fixed, even before it writes. Every role can
# read these columns. Autovacuum has no user.
_OPEN_TRANSACTIONS = """
    SELECT l.virtualxid FROM pg_catalog.pg_locks l JOIN pg_catalog.pg_stat_activity a USING (pid)
    WHERE l.locktype = 'virtualxid' AND l.mode = 'ExclusiveLock' AND l.pid <> pg_backend_pid()
        AND a.datname = current_database() AND a.usesysid IS NOT NULL
"""
_SNAPSHOT = """
    SELECT s::text, txid_snapshot_xmin(s), txid_snapshot_xmax(s),
        EXISTS (SELECT FROM pg_catalog.pg_prepared_xacts WHERE database = current_database())
    FROM txid_current_snapshot() s
"""


@dataclass(frozen=True)
class Activity:
    """The transactions of a database at one point in time."""

    open_ids: list[str]
    snapshot: str
    xmin: int
    xmax: int
    has_prepared_transactions: bool


@dataclass(frozen=True)
class _Checkpoint:
    """The greatest cursor `value` of a fetch, and the transactions that were open after it."""

    value: str | None
    open_ids: list[str]
    xmax: int

    def is_complete(self, activity: Activity) -> bool:
        # A standby does not show the primary's sessions, but its snapshots have their transaction ids.
        has_open_writers = activity.xmin < self.xmax or activity.has_prepared_transactions
        return not has_open_writers and set(self.open_ids).isdisjoint(activity.open_ids)


def read_activity(project: Project, connection_name: str) -> Activity | None:
    """Return the current activity in the database `connection_name`, or None if that is not PostgreSQL."""
    with open_database(project, connection_name) as engine:
        if engine.name != "postgresql":
            return None
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            # In this order, a writer is either listed as open or has changed the snapshot.
            open_ids = list(connection.exec_driver_sql(_OPEN_TRANSACTIONS).scalars())
            return Activity(open_ids, *connection.exec_driver_sql(_SNAPSHOT).one())


def advance_checkpoint(
    committed_value: str | None, pending_json: str | None, value: str | None, before: Activity, after: Activity
) -> tuple[str | None, str | None]:
    """Return the new `committed_value` and `pending_json` after a fetch whose greatest cursor value is `value`.

    A row that a fetch misses below its `value` was written by a transaction that began before that fetch. So a
    later fetch has all such rows, provided that the transactions of the checkpoint had ended `before` it.
    """
    checkpoint = _Checkpoint(value, after.open_ids, after.xmax)
    if before.snapshot == after.snapshot and checkpoint.is_complete(after):
        return value, None
    if pending_json:
        pending = _Checkpoint(**json.loads(pending_json))
        if pending.is_complete(before):
            committed_value = pending.value
        elif pending.xmax <= before.xmax:  # otherwise the database was restored, and its transaction ids restarted
            checkpoint = pending
    return committed_value, json.dumps(asdict(checkpoint))
