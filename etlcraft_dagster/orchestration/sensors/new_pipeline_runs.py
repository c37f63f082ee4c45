"""The sensor `new_pipeline_runs`. Dagster launches each run key once, even across restarts of its daemon."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import dagster as dg

from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.orchestration.file_state import compute_digest
from etlcraft_dagster.orchestration.private_api import find_started_checks
from etlcraft_dagster.orchestration.reconciliation import build_run_key, find_run, has_crashed, plan_corrections
from etlcraft_dagster.orchestration.run_ownership import is_own_run
from etlcraft_dagster.orchestration.sensors.new_files import MAX_RETRIES, TICK_SECONDS
from etlcraft_dagster.orchestration.sensors.selection import build_run_request
from etlcraft_dagster.orchestration.translator import BUSINESS_RULES, PIPELINE, RECONCILE_RUNS, DagsterTranslator


def build_run_sensor(translator: DagsterTranslator, *jobs: Any) -> dg.SensorDefinition:
    """Return the sensor that launches the `jobs` named `pipeline`, `business_rules` and `reconcile_runs`."""

    @dg.sensor(
        name=translator.add_prefix("new_pipeline_runs"),
        description="Starts queued runs, and evaluates external tables after their loader or their asset has run.",
        jobs=jobs,
        minimum_interval_seconds=TICK_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def evaluate_tick(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        instance, cursor = context.instance, json.loads(context.cursor or "{}")
        with EngineDb(translator.project) as engine_db:
            requests = [
                *_request_reconciliation(instance, translator, engine_db, cursor),
                *_request_pending_runs(instance, translator, engine_db),
                *_request_asset_evaluations(instance, translator, cursor),
            ]
        return dg.SensorResult(requests, None if requests else "No run is pending.", json.dumps(cursor))

    return evaluate_tick


def _request_reconciliation(
    instance: dg.DagsterInstance, translator: DagsterTranslator, engine_db: EngineDb, cursor: dict[str, Any]
) -> Iterator[dg.RunRequest]:
    """Request one run for each change in the pending corrections, whose digest is updated in `cursor`."""
    corrections, is_missing = sorted(plan_corrections(instance, translator, engine_db)), not engine_db.exists()
    previous_digest, cursor[RECONCILE_RUNS] = cursor.get(RECONCILE_RUNS), compute_digest(corrections, is_missing)
    if (corrections or is_missing) and cursor[RECONCILE_RUNS] != previous_digest:
        yield dg.RunRequest(job_name=translator.add_prefix(RECONCILE_RUNS))


def _request_pending_runs(
    instance: dg.DagsterInstance, translator: DagsterTranslator, engine_db: EngineDb
) -> Iterator[dg.RunRequest]:
    external_ids = {table.id for table in translator.project.tables if table.source.external}
    for row in engine_db.runs.list_pending_runs():
        run_key = build_run_key(translator, row)
        config = {"resources": {translator.run_resource_key: {"config": {"pipeline_run_id": row.id}}}}
        if row.is_queued and not find_run(instance, run_key):
            yield dg.RunRequest(run_key, config, job_name=translator.add_prefix(PIPELINE))
        elif not row.is_queued and external_ids and (attempt_key := _find_next_attempt(instance, run_key)):
            yield _build_evaluation_request(translator, external_ids, attempt_key, config)


def _find_next_attempt(instance: dg.DagsterInstance, run_key: str) -> str | None:
    """Return an unused run key for the request `run_key`, if all of its earlier attempts crashed."""
    for attempt_key in (f"{run_key}#{attempt}" for attempt in range(1 + MAX_RETRIES)):
        if not (run := find_run(instance, attempt_key)):
            return attempt_key
        if not has_crashed(instance, run):
            break
    return None


def _request_asset_evaluations(
    instance: dg.DagsterInstance, translator: DagsterTranslator, cursor: dict[str, Any]
) -> Iterator[dg.RunRequest]:
    """Request a run for the external tables that a finished run materialized without their checks.

    `cursor` has the storage id of the last processed materialization by table id, and is updated in place.
    """
    unchecked_ids: dict[int, str] = {}
    for table in (table for table in translator.project.tables if table.source.external):
        for record in instance.fetch_materializations(translator.get_asset_key(table), limit=1).records:
            if record.storage_id == cursor.get(table.id):
                continue
            run = instance.get_run_by_id(record.run_id) if record.run_id else None
            if run and not run.is_finished:
                continue
            cursor[table.id] = record.storage_id
            # Evaluating a check that has already started would only repeat its rule's failure.
            started_checks = (
                find_started_checks(instance, run) if run and is_own_run(instance, translator, run) else set()
            )
            if not started_checks.issuperset(translator.get_check_keys([table])):
                unchecked_ids[record.storage_id] = table.id
    if unchecked_ids:
        yield _build_evaluation_request(translator, unchecked_ids.values(), f"materializations {sorted(unchecked_ids)}")


def _build_evaluation_request(
    translator: DagsterTranslator, table_ids: Collection[str], run_key: str, config: Any = None
) -> dg.RunRequest:
    job_name = translator.add_prefix(BUSINESS_RULES)
    return build_run_request(translator, (), table_ids, run_key=run_key, run_config=config, job_name=job_name)
