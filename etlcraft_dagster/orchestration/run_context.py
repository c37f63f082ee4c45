"""Executes pipeline steps inside a Dagster run, and records that run's final status in the Engine DB."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import dagster as dg

from etlcraft_dagster.config.models.settings import PublishTarget
from etlcraft_dagster.engine_db import EngineDb, FinalStatus
from etlcraft_dagster.errors import DefinitionError, EtlcraftError
from etlcraft_dagster.orchestration.instance import hold_run_lock
from etlcraft_dagster.orchestration.interrupts import watch_interrupts
from etlcraft_dagster.orchestration.private_api import get_resource_usage, list_events, report_materialization
from etlcraft_dagster.orchestration.publishing import materialize_target
from etlcraft_dagster.orchestration.run_ownership import claim_run
from etlcraft_dagster.orchestration.translator import DagsterTranslator
from etlcraft_dagster.pipeline.runner import StepRunner
from etlcraft_dagster.pipeline.steps import RunOptions, Step, StepResult

INVALID_DEFINITION = "invalid definition"
"""The metadata key that states whether a step failed with a `DefinitionError`."""


class RunContext:
    """The part of a Dagster run that one process executes: all of it, or a single step under other executors."""

    def __init__(self, translator: DagsterTranslator, options: RunOptions, cleanup: ExitStack) -> None:
        self._translator = translator
        self._options = options
        self._cleanup = cleanup
        self._runner: StepRunner | None = None
        self._was_interrupted = False
        self._published_targets: set[PublishTarget] = set()
        """The targets whose step came after all other steps so far."""

    def execute(self, context: dg.OpExecutionContext, step: Step) -> StepResult:
        """Execute `step` and log its warnings. The first call starts the pipeline run."""
        self._runner = self._runner or self._create_runner(context)
        self._published_targets.clear()
        try:
            result = self._runner.execute(step, context.log.info, is_retry=context.retry_number > 0)
        except dg.DagsterExecutionInterruptedError:
            self._was_interrupted = True
            raise
        for warning in result.warnings:
            context.log.warning(warning)
        return result

    def publish(self, context: dg.OpExecutionContext, target: PublishTarget) -> dg.AssetMaterialization:
        """Release the warehouse, and publish to `target`."""
        self._runner = self._runner or self._create_runner(context)
        self._runner.close()
        if _is_in_process(context):  # otherwise a check may finish in another process meanwhile
            self._published_targets.add(target)
        try:
            return materialize_target(context, self._translator, target)
        except dg.DagsterExecutionInterruptedError:
            self._was_interrupted = True
            raise

    def _create_runner(self, context: dg.OpExecutionContext) -> StepRunner:
        translator, cleanup = self._translator, self._cleanup
        claim_run(context, translator)
        usage = get_resource_usage(context.job_def, translator.run_resource_key)
        runner = StepRunner(
            translator.project,
            cleanup.enter_context(EngineDb(translator.project)),
            context.run.root_run_id or context.run_id,
            self._options,
            # Only if the next step starts immediately, in this process, and needs the warehouse too.
            reuse_connection=_is_in_process(context) and all(usage.values()) and not translator.pool,
            watch_interrupts=watch_interrupts,
        )
        if _is_in_process(context):
            cleanup.enter_context(hold_run_lock(context.instance, context.run_id))
        cleanup.callback(self._finish_run, context, runner, usage)
        cleanup.callback(runner.close)
        return runner

    def _finish_run(self, context: dg.OpExecutionContext, runner: StepRunner, usage: dict[str, bool]) -> None:
        try:
            if status := "CANCELLED" if self._was_interrupted else _read_final_status(context, usage):
                if status != "CANCELLED":
                    self._publish_remaining_targets(context)
                runner.finish(status)
            else:
                runner.suspend(context.run_id)
        except EtlcraftError as error:
            context.log.warning(str(error))

    def _publish_remaining_targets(self, context: dg.OpExecutionContext) -> None:
        """Publish to each target whose step was not selected, was skipped after a failure, or ran too early."""
        for target in self._translator.project.settings.publish:
            if target not in self._published_targets:
                try:
                    materialization = materialize_target(context, self._translator, target)
                    report_materialization(context.instance, context.run, materialization)
                except EtlcraftError as error:
                    context.log.warning(str(error))


def execute_step(context: dg.OpExecutionContext, translator: DagsterTranslator, step: Step) -> StepResult:
    """Execute `step` in the pipeline run that belongs to the Dagster run of `context`."""
    run_context: RunContext = getattr(context.resources, translator.run_resource_key)
    return run_context.execute(context, step)


@contextmanager
def convert_errors_to_failure() -> Iterator[None]:
    """Raise an `EtlcraftError` of the block as a Dagster `Failure` that has only its message."""
    try:
        yield
    except EtlcraftError as error:
        raise dg.Failure(str(error), metadata={INVALID_DEFINITION: isinstance(error, DefinitionError)}) from None


def _read_final_status(context: dg.OpExecutionContext, usage: dict[str, bool]) -> FinalStatus | None:
    """Return the run's status, or None while other processes have yet to execute a step that is true in `usage`."""
    instance, run, event_types = context.instance, context.run, dg.DagsterEventType
    if list_events(instance, run.run_id, event_types.STEP_FAILURE):
        return "FAILED"
    end_events = list_events(instance, run.run_id, event_types.STEP_SUCCESS, event_types.STEP_SKIPPED)
    remaining_steps = set(run.step_keys_to_execute or usage) - {event.step_key for event in end_events}
    if not any(map(usage.get, remaining_steps)):
        return "SUCCESS"
    return "CANCELLED" if _is_in_process(context) else None


def _is_in_process(context: dg.OpExecutionContext) -> bool:
    return context.job_def.executor_def.name in ("in_process", "execute_in_process_executor")
