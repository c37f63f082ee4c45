"""Executes the steps of one pipeline run: starts the run, provides the warehouse, and sends notifications."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from etlcraft_dagster import warehouse
from etlcraft_dagster.config import Project
from etlcraft_dagster.engine_db import EngineDb, FinalStatus
from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.pipeline.notifications.dispatcher import (
    alert_killed_runs,
    has_notification_targets,
    send_notifications,
)
from etlcraft_dagster.pipeline.notifications.incidents import RUN_INCIDENT
from etlcraft_dagster.pipeline.run_lifecycle import finish_run, start_run, suspend_run
from etlcraft_dagster.pipeline.steps import RunOptions, Step, StepContext, StepResult
from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.warehouse.wait_queue import has_waiting_process, wait_for_handover


@dataclass
class StepRunner:
    """The part of a pipeline run that this process executes. Call `close`, then `finish` or `suspend`."""

    project: Project
    engine_db: EngineDb
    run_key: str
    """The same for a run, its retries and its re-executions."""
    options: RunOptions
    reuse_connection: bool = True
    """Whether the warehouse may stay open between steps, because reopening it costs more than a short step."""
    watch_interrupts: Callable[[Connection], AbstractContextManager[Any]] = nullcontext
    _run_id: int | None = field(default=None, init=False)
    _connection: Connection | None = field(default=None, init=False)
    _connection_stack: ExitStack = field(default_factory=ExitStack, init=False)
    _start_error: EtlcraftError | None = field(default=None, init=False)

    def execute(self, step: Step, on_progress: Callable[[str], Any], *, is_retry: bool = False) -> StepResult:
        """Execute `step`, send its notifications and return its result, which holds any `EtlcraftError`.

        After a failure to start, only a step with `is_retry` tries again. Otherwise each would wait for `lock_timeout`.
        """
        if self._start_error and not is_retry:
            return self._notify(StepResult(status={RUN_INCIDENT: True}, error=self._start_error))
        try:
            context, self._start_error = self._open_context(on_progress), None
        except EtlcraftError as error:
            self._start_error = error
            return self.execute(step, on_progress)
        incidents = [step.incident] if step.incident else []
        try:
            result = self._execute_in_warehouse(step, context)
        except Exception as error:
            failure = self._notify(StepResult(status=dict.fromkeys(incidents, True)))
            if not isinstance(error, EtlcraftError):
                raise
            return replace(failure, error=error)
        status = {**result.status, **dict.fromkeys(incidents, False)}
        return self._notify(replace(result, run_id=context.run_id, status=status))

    def close(self) -> None:
        """Release the warehouse."""
        self._connection_stack.close()

    def finish(self, status: FinalStatus) -> None:
        """Record the final `status` of the run in the Engine DB, and send an alert if it was interrupted."""
        finish_run(self.engine_db, self.run_key, status)
        if status == "CANCELLED" and self._run_id is not None:
            alert_killed_runs(self.project, [self._run_id])

    def suspend(self, orchestrator_run_id: str) -> None:
        """Record that other processes of the run `orchestrator_run_id` will execute the remaining steps."""
        suspend_run(self.engine_db, self.run_key, orchestrator_run_id)

    def _open_context(self, on_progress: Callable[[str], Any]) -> StepContext:
        project, engine_db, options = self.project, self.engine_db, self.options
        connect = partial(self._use_connection, on_progress)
        with ExitStack() as release:
            release.push(self._connection_stack)  # the Engine DB can fail after the warehouse was opened
            if self._run_id is None:
                self._run_id = start_run(
                    project, engine_db, run_key=self.run_key, pipeline_run_id=options.pipeline_run_id, connect=connect
                )
            with connect() as connection:
                release.pop_all()
        return StepContext(project, engine_db, connection, options, self._run_id, self.run_key, on_progress)

    def _use_connection(self, on_wait: Callable[[str], Any]) -> AbstractContextManager[Connection]:
        """Return a context manager for the warehouse connection, which stays open after its block."""
        if self._connection is None:
            wait_for_handover(self.project.warehouse_path)
            self._connection = self._connection_stack.enter_context(
                warehouse.connect(self.project, managed=True, on_wait=on_wait)
            )
            self._connection_stack.callback(setattr, self, "_connection", None)
        return nullcontext(self._connection)

    def _execute_in_warehouse(self, step: Step, context: StepContext) -> StepResult:
        with ExitStack() as release:
            release.push(self._connection_stack)  # an exception passes through `warehouse.connect`, which translates it
            with self.watch_interrupts(context.connection):
                result = step.execute(context)
            if not result.error and self._can_keep_connection():
                release.pop_all()
        return result

    def _can_keep_connection(self) -> bool:
        """Return whether no slow notification target comes before the next step, and no other process is waiting."""
        project = self.project
        must_release = has_notification_targets(project) or has_waiting_process(project.warehouse_path)
        return self.reuse_connection and not must_release

    def _notify(self, result: StepResult) -> StepResult:
        warnings = send_notifications(self.project, list(result.outcomes), result.status)
        return replace(result, warnings=[*result.warnings, *warnings])
