"""Dagster's private modules, and its event log and storage internals. Check this module first when upgrading."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.events import StepMaterializationData
from dagster._core.execution.api import create_execution_plan, execute_run_iterator
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteJobOrigin, RemoteRepositoryOrigin
from dagster._core.snap import snapshot_from_execution_plan
from dagster._core.storage.asset_check_execution_record import AssetCheckExecutionRecordStatus
from dagster._core.storage.event_log import ConsolidatedSqliteEventLogStorage
from dagster._core.storage.event_log.polling_event_watcher import SqlPollingEventWatcher
from dagster._core.storage.runs import SqliteRunStorage
from dagster._core.storage.schedules import SqliteScheduleStorage

__all__ = ["ConsolidatedSqliteEventLogStorage", "SqlPollingEventWatcher", "SqliteRunStorage", "SqliteScheduleStorage"]

CheckTarget = AssetCheckEvaluationTargetMaterializationData

_REPOSITORY_NAME = "__repository__"  # Dagster's name for the `Definitions` of a code location


def find_check_target(instance: dg.DagsterInstance, key: dg.AssetKey, partition: str | None) -> CheckTarget | None:
    """Return the latest materialization of `key`. Without this target, the UI shows a partition's check as missing."""
    records_filter = dg.AssetRecordsFilter(key, asset_partitions=None if partition is None else [partition])
    for record in instance.fetch_materializations(records_filter, limit=1).records:
        return CheckTarget(storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp)
    return None


def get_check_keys(job: dg.JobDefinition) -> set[dg.AssetCheckKey]:
    """Return the checks that `job` executes. Its graph also has the unselected blocking checks of its inputs."""
    return {
        key for assets in job.asset_layer.asset_graph.assets_defs if assets.is_executable for key in assets.check_keys
    }


def list_events(instance: dg.DagsterInstance, run_id: str, *event_types: dg.DagsterEventType) -> list[dg.DagsterEvent]:
    """Return the events of the run `run_id` that have one of `event_types`."""
    return [entry.get_dagster_event() for entry in instance.all_logs(run_id, set(event_types))]


def report_materialization(
    instance: dg.DagsterInstance, run: dg.DagsterRun, materialization: dg.AssetMaterialization
) -> None:
    """Add `materialization` to the events of `run`, outside of any step."""
    event = dg.DagsterEvent(
        dg.DagsterEventType.ASSET_MATERIALIZATION.value,
        run.job_name,
        event_specific_data=StepMaterializationData(materialization),
        message=f"Materialized {materialization.asset_key.to_user_string()} at the end of the run.",
    )
    instance.report_dagster_event(event, run.run_id)


def get_planned_key(event: dg.DagsterEvent) -> dg.AssetKey | dg.AssetCheckKey | None:
    """Return the asset or the check that `event` plans, if any."""
    if event.event_type == dg.DagsterEventType.ASSET_CHECK_EVALUATION_PLANNED:
        return event.asset_check_planned_data.asset_check_key
    return event.asset_key if event.is_asset_materialization_planned else None


def find_started_checks(instance: dg.DagsterInstance, run: dg.DagsterRun) -> set[dg.AssetCheckKey]:
    """Return the checks whose step started in `run`."""
    started_steps = {event.step_key for event in list_events(instance, run.run_id, dg.DagsterEventType.STEP_START)}
    events = list_events(instance, run.run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION_PLANNED)
    return {event.asset_check_planned_data.asset_check_key for event in events if event.step_key in started_steps}


def find_unfinished_checks(instance: dg.DagsterInstance, keys: Sequence[dg.AssetCheckKey]) -> set[dg.AssetCheckKey]:
    """Return the `keys` whose latest run has not evaluated them."""
    records = instance.event_log_storage.get_latest_asset_check_execution_by_key(keys)
    return {key for key, record in records.items() if record.status == AssetCheckExecutionRecordStatus.PLANNED}


def find_unfinished_load(instance: dg.DagsterInstance, key: dg.AssetKey) -> dg.DagsterRun | None:
    """Return the latest run that selected the asset `key`, unless it has materialized it."""
    planned, target = instance.get_latest_planned_materialization_info(key), find_check_target(instance, key, None)
    if not planned or (target and target.run_id == planned.run_id):
        return None
    return instance.get_run_by_id(planned.run_id)


def read_stored_value(instance: dg.DagsterInstance, key: str) -> str:
    """Return the value of `key` in the key-value table of `instance`, or an empty string."""
    return instance.daemon_cursor_storage.get_cursor_values({key}).get(key, "")


def write_stored_value(instance: dg.DagsterInstance, key: str, value: str) -> None:
    """Set `key` to `value` in the key-value table of `instance`."""
    instance.daemon_cursor_storage.set_cursor_values({key: value})


def get_resource_usage(job: dg.JobDefinition, resource_key: str) -> dict[str, bool]:
    """Return, by name of each step of `job`, whether it requires `resource_key`."""
    return {node.name: resource_key in getattr(node.definition, "required_resource_keys", ()) for node in job.nodes}


def free_pool_slots(instance: dg.DagsterInstance, run_id: str) -> None:
    """Free the pool slots of the dead run `run_id`. Dagster does not, so later steps would wait indefinitely."""
    if instance.event_log_storage.supports_global_concurrency_limits:
        instance.event_log_storage.free_concurrency_slots_for_run(run_id)


def execute_job(
    job: dg.JobDefinition,
    instance: dg.DagsterInstance,
    *,
    run_id: str,
    run_config: Mapping[str, Any],
    selection: tuple[list[dg.AssetKey], list[dg.AssetCheckKey]] | None,
    parent: dg.DagsterRun | None,
    location_name: str,
) -> Iterator[dg.DagsterEvent]:
    """Execute `job` in this process. Unlike `execute_in_process`, record what the UI needs to re-execute the run."""
    assets, checks = (set(selection[0]), set(selection[1])) if selection else (None, None)
    subset = job.get_subset(asset_selection=assets, asset_check_selection=checks)
    plan = create_execution_plan(subset, run_config)
    repository = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin(location_name), _REPOSITORY_NAME)
    run = instance.create_run(
        job_name=job.name,
        run_id=run_id,
        run_config=run_config,
        status=None,
        tags={**job.run_tags, "dagster/max_retries": "0"},  # a daemon would retry it in its own code location
        root_run_id=(parent.root_run_id or parent.run_id) if parent else None,
        parent_run_id=parent.run_id if parent else None,
        step_keys_to_execute=None,
        execution_plan_snapshot=snapshot_from_execution_plan(plan, subset.get_job_snapshot_id()),
        job_snapshot=subset.get_job_snapshot(),
        parent_job_snapshot=subset.get_parent_job_snapshot(),
        asset_selection=assets,
        asset_check_selection=checks,
        resolved_op_selection=None,
        op_selection=None,
        remote_job_origin=RemoteJobOrigin(repository, job.name),
        job_code_origin=None,
        asset_graph=subset.asset_layer.asset_graph,
    )
    return execute_run_iterator(InMemoryJob(job), run, instance)
