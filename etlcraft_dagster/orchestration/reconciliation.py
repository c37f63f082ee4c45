"""Finds and corrects the statuses that a run could not record, because it was killed or never started a step."""

from collections.abc import Callable
from functools import partial

import dagster as dg

from etlcraft_dagster.engine_db import EngineDb, FinalStatus
from etlcraft_dagster.engine_db.run_log import PendingRun
from etlcraft_dagster.orchestration.file_state import compute_digest
from etlcraft_dagster.orchestration.instance import fail_dead_run, find_dead_runs
from etlcraft_dagster.orchestration.private_api import list_events
from etlcraft_dagster.orchestration.run_ownership import get_project_id
from etlcraft_dagster.orchestration.translator import DagsterTranslator
from etlcraft_dagster.pipeline.run_lifecycle import fail_killed_runs

RUN_KEY_TAG = "dagster/run_key"

_FINAL_STATUSES: dict[dg.DagsterRunStatus, FinalStatus] = {
    dg.DagsterRunStatus.SUCCESS: "SUCCESS",
    dg.DagsterRunStatus.FAILURE: "FAILED",
    dg.DagsterRunStatus.CANCELED: "CANCELLED",
}


def plan_corrections(
    instance: dg.DagsterInstance, translator: DagsterTranslator, engine_db: EngineDb
) -> dict[str, Callable[[], object]]:
    """Return the function that makes each correction, by its description. This function itself changes nothing."""
    run_log = engine_db.runs
    corrections: dict[str, Callable[[], object]] = {
        f"Dagster run {run_id} has no process.": partial(fail_dead_run, instance, run_id)
        for run_id in find_dead_runs(instance)
    }
    for row_id in run_log.find_abandoned_runs():
        corrections[f"Pipeline run {row_id} has no process."] = partial(fail_killed_runs, translator.project, engine_db)
    for run_key, run_id in run_log.list_suspended_runs():
        if (run := instance.get_run_by_id(run_id)) and (status := _FINAL_STATUSES.get(run.status)):
            corrections[f"Dagster run {run_id} ended between steps."] = partial(run_log.finish_run, run_key, status)
    for row in (row for row in run_log.list_pending_runs() if row.is_queued):
        if (run := find_run(instance, build_run_key(translator, row))) and (status := _FINAL_STATUSES.get(run.status)):
            description = f"Dagster run {run.run_id} ended before it started pipeline run {row.id}."
            corrections[description] = partial(run_log.end_queued_run, row.id, status)
    return corrections


def reconcile_runs(instance: dg.DagsterInstance, translator: DagsterTranslator) -> list[str]:
    """Make the corrections of `plan_corrections`, and return their descriptions."""
    with EngineDb(translator.project) as engine_db:
        corrections = plan_corrections(instance, translator, engine_db)
        for apply_correction in corrections.values():
            apply_correction()
    return list(corrections)


def build_run_key(translator: DagsterTranslator, row: PendingRun) -> str:
    """Return the run key of the Dagster run that `row` requests. Other projects have rows with the same id."""
    return f"{row.request_key}@{compute_digest(get_project_id(translator.project))}"


def has_crashed(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    """Return whether `run` failed although none of its steps did, so that the same request may succeed."""
    return run.is_failure and not list_events(instance, run.run_id, dg.DagsterEventType.STEP_FAILURE)


def find_run(instance: dg.DagsterInstance, run_key: str) -> dg.DagsterRun | None:
    """Return the latest run that a sensor launched with `run_key`."""
    return next(iter(instance.get_runs(dg.RunsFilter(tags={RUN_KEY_TAG: run_key}), limit=1)), None)
