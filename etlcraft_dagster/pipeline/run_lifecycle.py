"""Assigns a pipeline run its id, and maintains its row in the Engine DB until it ends."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from threading import Event, Thread
from typing import Any

from etlcraft_dagster import business_rules, warehouse
from etlcraft_dagster.audit import load_log, rule_runs
from etlcraft_dagster.config import Project
from etlcraft_dagster.engine_db import EngineDb, FinalStatus
from etlcraft_dagster.engine_db.run_log import LEASE_DURATION
from etlcraft_dagster.errors import DefinitionError, EtlcraftError
from etlcraft_dagster.pipeline.notifications.dispatcher import alert_killed_runs
from etlcraft_dagster.sql.execution import Connection

_MAX_RUN_ID = 2**62

type _Connector = Callable[[], AbstractContextManager[Connection]]

_stop_events: dict[str, Event] = {}
"""By run key, the event that stops the thread that renews the run's lease."""


def start_run(
    project: Project,
    engine_db: EngineDb,
    *,
    run_key: str,
    pipeline_run_id: int | None = None,
    connect: _Connector | None = None,
) -> int:
    """Record a run as IN-PROGRESS, mirror the rules, and return the run's id, which is fixed for a `run_key`.

    `connect` replaces `warehouse.connect`, so that the caller can keep the connection for the first step.
    """
    if pipeline_run_id is not None and not 0 <= pipeline_run_id <= _MAX_RUN_ID:
        raise DefinitionError(f"pipeline_run_id must be from 0 to {_MAX_RUN_ID}, not {pipeline_run_id}.")
    fail_killed_runs(project, engine_db)
    last_used_id = _read_max_run_id(project, connect or partial(warehouse.connect, project, managed=True))
    run_id = engine_db.runs.start_run(run_key, pipeline_run_id, last_used_id=last_used_id)
    # External runs request an evaluation of the external tables. Without such tables, they request nothing.
    has_external_tables = any(table.source.external for table in project.tables)
    external_ids = [row.id for row in engine_db.runs.list_pending_runs() if not row.is_queued]
    engine_db.runs.acknowledge_runs([row_id for row_id in external_ids if row_id == run_id or not has_external_tables])
    if run_key not in _stop_events:
        _stop_events[run_key] = Event()
        Thread(target=_renew_lease, args=(project, run_key, _stop_events[run_key]), daemon=True).start()
    engine_db.sync_rules(project, partial(business_rules.build_rule_sql, project))
    return run_id


def fail_killed_runs(project: Project, engine_db: EngineDb) -> None:
    """Send an alert for each run whose process has exited before failing it, so that a second kill loses no alert."""
    if run_ids := engine_db.runs.find_abandoned_runs():
        alert_killed_runs(project, run_ids)
        engine_db.runs.fail_abandoned_runs()


def finish_run(engine_db: EngineDb, run_key: str, status: FinalStatus) -> None:
    """Record the final `status` of the run. A row that another program owns is not changed."""
    _stop_renewal(run_key)
    engine_db.runs.finish_run(run_key, status)


def suspend_run(engine_db: EngineDb, run_key: str, orchestrator_run_id: str) -> None:
    """Keep the run in progress after this process exits, until the run `orchestrator_run_id` continues or ends it."""
    _stop_renewal(run_key)
    engine_db.runs.suspend_run(run_key, orchestrator_run_id)


def prepare_engine_db(project: Project, engine_db: EngineDb, on_wait: Callable[[str], Any] | None = None) -> None:
    """Create the Engine DB and mirror the rules without starting a run, so that other programs can write to it."""
    connect = partial(warehouse.connect, project, managed=True, on_wait=on_wait)
    engine_db.runs.skip_ids(_read_max_run_id(project, connect))
    engine_db.sync_rules(project, partial(business_rules.build_rule_sql, project))


def _read_max_run_id(project: Project, connect: _Connector) -> int:
    """Return the greatest run id in the warehouse, which a deleted or restored Engine DB may not have."""
    if not project.warehouse_path.exists():
        return 0
    with connect() as connection:
        return max(load_log.get_max_run_id(connection), rule_runs.get_max_run_id(connection))


def _stop_renewal(run_key: str) -> None:
    if stop_event := _stop_events.pop(run_key, None):
        stop_event.set()


def _renew_lease(project: Project, run_key: str, stop_event: Event) -> None:
    while not stop_event.wait(LEASE_DURATION.total_seconds() / 5):
        with suppress(EtlcraftError), EngineDb(project) as engine_db:  # an outage must not stop later renewals
            engine_db.runs.renew_lease(run_key)
