"""Executes a job in this process for the CLI, and collects the results from its events."""

import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.orchestration.definitions.jobs import build_asset_job, build_table_definitions
from etlcraft_dagster.orchestration.instance import DEFINITIONS_MODULE, hold_run_lock, is_default_instance
from etlcraft_dagster.orchestration.private_api import execute_job, get_planned_key, list_events
from etlcraft_dagster.orchestration.run_context import INVALID_DEFINITION
from etlcraft_dagster.orchestration.run_ownership import PROJECT_TAG
from etlcraft_dagster.orchestration.translator import BUSINESS_RULES, PIPELINE, DagsterTranslator

_SILENT_LOGGER_CONFIG = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
_EventType = dg.DagsterEventType


@dataclass(frozen=True)
class LaunchRequest:
    """A run to execute. Without tables and `parent_run`, the whole job runs."""

    job_name: str
    options: Mapping[str, Any]
    tables_to_load: Sequence[Table] = ()
    tables_to_evaluate: Sequence[Table] = ()
    parent_run: dg.DagsterRun | None = None


@dataclass
class RunReport:
    """The metadata and the errors that a run recorded."""

    succeeded: bool = False
    loads: dict[dg.AssetKey, dict[str, Any]] = field(default_factory=dict)
    checks: dict[dg.AssetCheckKey, dict[str, Any]] = field(default_factory=dict)
    planned_keys: set[dg.AssetKey | dg.AssetCheckKey] = field(default_factory=set)
    errors: dict[str, bool] = field(default_factory=dict)
    """By message, whether the error is a `DefinitionError`."""

    def handle_event(self, event: dg.DagsterEvent) -> None:
        data: Any = event.event_specific_data
        if event.is_job_success:
            self.succeeded = True
        elif event.is_step_materialization:
            self.loads[data.materialization.asset_key] = _unwrap_metadata(data.materialization.metadata)
        elif event.event_type == _EventType.ASSET_CHECK_EVALUATION:
            self.checks[data.asset_check_key] = _unwrap_metadata(data.metadata)
        elif planned_key := get_planned_key(event):
            self.planned_keys.add(planned_key)
        elif event.is_step_failure and (failure := data.user_failure_data):
            self.errors[failure.description] = _unwrap_metadata(failure.metadata)[INVALID_DEFINITION]
        elif (event.is_step_failure or (event.is_job_failure and not self.errors)) and data.error:
            self.errors[_format_unexpected_error(event.step_key, data.error)] = False


def launch_run(
    translator: DagsterTranslator,
    instance: dg.DagsterInstance,
    request: LaunchRequest,
    *,
    on_progress: Callable[[str], None],
    on_warning: Callable[[str], None],
) -> RunReport:
    """Execute `request`, passing its log messages to `on_progress` and `on_warning`."""
    run_id, report = str(uuid.uuid4()), RunReport()

    def handle_log_entry(entry: dg.EventLogEntry) -> None:
        if entry.dagster_event:
            report.handle_event(entry.dagster_event)
        elif callback := {logging.INFO: on_progress, logging.WARNING: on_warning}.get(int(entry.level)):
            callback(entry.user_message)

    instance.add_event_listener(run_id, handle_log_entry)
    definitions = build_table_definitions(translator, build_asset_job(translator, request.job_name))
    resources = {translator.run_resource_key: {"config": dict(request.options)}}
    tables = (request.tables_to_load, request.tables_to_evaluate)
    with hold_run_lock(instance, run_id):
        for _ in execute_job(
            definitions.resolve_job_def(request.job_name),
            instance,
            run_id=run_id,
            run_config={"resources": resources, **_SILENT_LOGGER_CONFIG},
            selection=translator.build_selection(*tables) if any(tables) or request.parent_run else None,
            parent=request.parent_run,
            location_name=DEFINITIONS_MODULE,
        ):
            pass
    return report


def build_resume_request(translator: DagsterTranslator, instance: dg.DagsterInstance) -> LaunchRequest | None:
    """Return a request for the steps that failed or never started in the last run, or None if there are none."""
    run, tables = _find_last_run(translator.project, instance), translator.project.tables
    succeeded_steps = {event.step_key for event in list_events(instance, run.run_id, _EventType.STEP_SUCCESS)}
    plan_types = _EventType.ASSET_MATERIALIZATION_PLANNED, _EventType.ASSET_CHECK_EVALUATION_PLANNED
    events = list_events(instance, run.run_id, *plan_types)
    remaining_keys = {get_planned_key(event) for event in events if event.step_key not in succeeded_steps}
    unchecked_keys = {key.asset_key for key in remaining_keys if isinstance(key, dg.AssetCheckKey)}
    to_load = [table for table in tables if translator.get_asset_key(table) in remaining_keys]
    to_evaluate = [table for table in tables if translator.get_asset_key(table) in unchecked_keys]
    config: Any = run.run_config
    options = config.get("resources", {}).get(translator.run_resource_key, {}).get("config", {})
    has_remaining_steps = to_load or to_evaluate or remaining_keys.intersection(translator.target_keys)
    return LaunchRequest(run.job_name, options, to_load, to_evaluate, run) if has_remaining_steps else None


def _find_last_run(project: Project, instance: dg.DagsterInstance) -> dg.DagsterRun:
    # The default instance moves with the project, so its tags may be outdated, and it has no other project's runs.
    tags = {} if is_default_instance(instance, project) else {PROJECT_TAG: str(project.root)}
    filters = [dg.RunsFilter(job_name=job_name, tags=tags) for job_name in (PIPELINE, BUSINESS_RULES)]
    records = [record for runs_filter in filters for record in instance.get_run_records(runs_filter, limit=1)]
    if not records:
        raise DefinitionError("There is no run to resume.", hint="Start one with `etlcraft run`.")
    run = max(records, key=lambda record: record.storage_id).dagster_run
    if not run.is_finished:
        raise DefinitionError(f"The last run, {run.run_id}, has not ended.", hint="Resume it once it has failed.")
    return run


def _unwrap_metadata(metadata: Mapping[str, dg.MetadataValue[Any]]) -> dict[str, Any]:
    return {name: entry.value for name, entry in metadata.items()}


def _format_unexpected_error(step_key: str | None, error: Any) -> str:
    error = error.cause or error
    if error.cls_name == dg.DagsterExecutionInterruptedError.__name__:
        return "The run was interrupted. Committed changes are kept."
    return f"{step_key or 'The run'} failed unexpectedly: {error.message.strip()}\n`etlcraft ui` shows the details."
