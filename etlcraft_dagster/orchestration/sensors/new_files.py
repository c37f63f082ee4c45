"""The sensor `new_files`."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self
from uuid import uuid4

import dagster as dg

from etlcraft_dagster.config import Table
from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.orchestration.file_state import FileDigests, find_new_files
from etlcraft_dagster.orchestration.private_api import find_unfinished_load
from etlcraft_dagster.orchestration.reconciliation import find_run, has_crashed
from etlcraft_dagster.orchestration.sensors.selection import build_run_request, find_unfinished_tables
from etlcraft_dagster.orchestration.translator import DagsterTranslator

TICK_SECONDS = 10
MAX_RETRIES = 2  # for a run that crashes or is killed

_MAX_WAIT_TICKS = 6  # for a table whose files arrive continuously


@dataclass(frozen=True)
class FileWatchState:
    """A table's new files at one tick. The field names are keys of the stored sensor cursor."""

    files: FileDigests = field(default_factory=dict)
    waited: int = 0
    """The number of ticks for which some of the files have been waiting for a run."""
    run_key: str | None = None
    """The table's latest run, until it has ended without a crash."""
    retry_count: int = 0

    def advance_tick(self, files: FileDigests) -> tuple[Self, bool]:
        """Return the state for the current `files`, and whether to launch a run. A failed run needs a new change."""
        if files == self.files or not files:
            return replace(self, files=files, waited=0), bool(files and self.waited)
        is_changing = any(self.files.get(name, version) != version for name, version in files.items())
        is_timed_out = self.waited >= _MAX_WAIT_TICKS and not is_changing
        waited = 1 if is_timed_out else self.waited + 1
        return replace(self, files=files, waited=waited, retry_count=0), is_timed_out


def build_file_sensor(translator: DagsterTranslator, pipeline_job: Any) -> dg.SensorDefinition:
    """Return the sensor that launches `pipeline_job` for tables with new files."""

    @dg.sensor(
        name=translator.add_prefix("new_files"),
        description="Loads a table and its downstream tables once its new or changed files are stable.",
        job=pipeline_job,
        minimum_interval_seconds=TICK_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def evaluate_tick(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        stored_states, run_key = json.loads(context.cursor or "{}"), uuid4().hex
        states, errors = {}, []
        for table in (table for table in translator.project.tables if table.source.files):
            states[table.id] = FileWatchState(**stored_states.get(table.id, {}))
            try:
                states[table.id] = _poll_table(context.instance, translator, table, states[table.id], run_key)
            except EtlcraftError as error:
                errors.append(str(error))
        cursor = json.dumps({name: asdict(state) for name, state in states.items() if state.files or state.run_key})
        if not (ready_ids := {name for name, state in states.items() if state.run_key == run_key}):
            return dg.SensorResult(skip_reason=" ".join(errors) or "No new or changed file is stable.", cursor=cursor)
        try:
            return dg.SensorResult([_request_run(context.instance, translator, ready_ids, run_key)], cursor=cursor)
        except EtlcraftError as error:  # the cursor does not advance, so the files stay pending
            return dg.SensorResult(skip_reason=str(error))

    return evaluate_tick


def _poll_table(
    instance: dg.DagsterInstance, translator: DagsterTranslator, table: Table, previous: FileWatchState, run_key: str
) -> FileWatchState:
    """Return the next state of `table`. It has `run_key` if the table needs a run."""
    from etlcraft_dagster.sources import find_files

    project = translator.project
    state, is_ready = previous.advance_tick(find_new_files(instance, project, table, find_files(project, table)))
    # Removing a rejected file leaves nothing new, but the steps that waited for its load must still run.
    load_run = previous.files and not state.files and find_unfinished_load(instance, translator.get_asset_key(table))
    if is_ready or (load_run and load_run.is_failure):
        return replace(state, run_key=run_key)
    if state.waited or not (state.run_key and (run := find_run(instance, state.run_key)) and run.is_finished):
        return state
    if has_crashed(instance, run) and state.retry_count < MAX_RETRIES:
        return replace(state, run_key=run_key, retry_count=state.retry_count + 1)
    return replace(state, run_key=None)


def _request_run(
    instance: dg.DagsterInstance, translator: DagsterTranslator, ready_ids: Collection[str], run_key: str
) -> dg.RunRequest:
    loads, evaluations = find_unfinished_tables(instance, translator, ready_ids)
    loads = translator.graph.find_downstream_tables({*ready_ids, *loads})
    # A load can make the old rows of another table invalid, as when it deletes a parent.
    evaluations.update(
        table.id
        for table in translator.graph.find_whole_table_readers(loads)
        if table.source.external or instance.get_latest_materialization_event(translator.get_asset_key(table))
    )
    return build_run_request(translator, loads, loads | evaluations, run_key=run_key)
