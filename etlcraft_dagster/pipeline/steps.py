"""The steps of a pipeline run. Each is a function of a `StepContext` and returns a `StepResult`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from etlcraft_dagster import business_rules
from etlcraft_dagster.audit.conformance_errors import ErrorSummary, summarize_conformance_errors
from etlcraft_dagster.audit.flags import RuleId, count_open_flags
from etlcraft_dagster.audit.history import list_newest_flags
from etlcraft_dagster.audit.load_log import has_conformance_errors
from etlcraft_dagster.business_rules import RuleOutcome, TaskContext, TaskFailedError
from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.errors import DefinitionError, EtlcraftError
from etlcraft_dagster.pipeline.notifications.incidents import Incident, StepStatus
from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.sql.identifiers import find_column_name
from etlcraft_dagster.warehouse import Catalog, build_current_rows_query

if TYPE_CHECKING:
    from etlcraft_dagster.loading import LoadResult
    from etlcraft_dagster.sources import SourceFile

type RuleSelection = frozenset[tuple[str, str]] | None
"""Rules as (table id, rule name), or None for every rule of a task."""


@dataclass(frozen=True)
class RunOptions:
    """The options of `etlcraft run`, which are also the config of the Dagster resource `etlcraft`."""

    force: bool = False
    pipeline_run_id: int | None = None
    conf: Mapping[str, str] = field(default_factory=dict)
    reload: bool = False


@dataclass(frozen=True)
class StepContext:
    project: Project
    engine_db: EngineDb
    connection: Connection
    options: RunOptions
    run_id: int
    run_key: str
    on_progress: Callable[[str], Any]


@dataclass(frozen=True)
class StepResult:
    """What a step did. A failed evaluation has an `error` as well as the outcomes of the rules that ran."""

    run_id: int | None = None
    load: "LoadResult | None" = None
    source_files: "Sequence[SourceFile]" = ()
    """The table's files, listed before the load, so that a file that changes during the load counts as new."""
    outcomes: Mapping[str, Sequence[RuleOutcome]] = field(default_factory=dict)
    """By name of each task that the step attempted."""
    error_summaries: Mapping[str, ErrorSummary] = field(default_factory=dict)
    """By table id."""
    flag_counts: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """By table id, the open and the waived flags of all its rules, evaluated or not."""
    listed_flags: Mapping[RuleId, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    status: StepStatus = field(default_factory=dict)
    warnings: Sequence[str] = ()
    error: EtlcraftError | None = None

    def list_outcomes(self, table: Table) -> list[RuleOutcome]:
        """Return the outcomes of the active rules of `table`."""
        outcomes = self.outcomes.get(table.task_name, ())
        return [outcome for outcome in outcomes if outcome.table == table.id and outcome.status != "RETIRED"]

    def raise_for_error(self) -> None:
        """Raise `error`, if there is one."""
        if self.error:
            raise self.error


@dataclass(frozen=True)
class Step:
    execute: Callable[[StepContext], StepResult]
    incident: Incident | None = None
    """Begins if `execute` raises or its commit fails, and ends otherwise."""


def build_load_step(table: Table) -> Step:
    """Return the step that loads `table`."""

    def load(context: StepContext) -> StepResult:
        from etlcraft_dagster.loading import load_table
        from etlcraft_dagster.sources import find_files

        # Inserted rules also decide which columns a file needs, and which rows a clean view has.
        project, options = context.engine_db.load_effective_project(context.project), context.options
        context.on_progress(f"Loading {table.name}")
        source_files = find_files(project, table) if table.source.files else ()
        business_rules.prepare_ledger(project, context.connection, [table])
        business_rules.require_evaluated_inputs(project, table, context.connection)
        result = load_table(
            project,
            project.get_table(table.id),
            context.connection,
            pipeline_run_id=context.run_id,
            conf={**project.settings.conf, **options.conf},
            reload=options.reload,
            on_progress=context.on_progress,
        )
        return StepResult(load=result, source_files=source_files, warnings=result.warnings)

    return Step(load, Incident("load", table.id))


def build_unload_step(table: Table, file_name: str, reason: str) -> Step:
    """Return the step that removes the latest load of `file_name` from `table`, and records `reason`."""

    def unload(context: StepContext) -> StepResult:
        from etlcraft_dagster.loading import unload_file

        project, conf = context.project, {**context.project.settings.conf, **context.options.conf}
        business_rules.prepare_ledger(project, context.connection, [table])
        result = unload_file(
            project, table, file_name, reason, context.connection, pipeline_run_id=context.run_id, conf=conf
        )
        return StepResult(load=result, warnings=result.warnings)

    return Step(unload)


def build_evaluation_step(
    tasks: Mapping[str, RuleSelection],
    summarized_tables: Iterable[Table] = (),
    max_listed_flags: int = 0,
    **task_options: Any,
) -> Step:
    """Return the step that summarizes the `errCol` of `summarized_tables` and evaluates `tasks`, even if some fail.

    It lists up to `max_listed_flags` unwaived and as many waived flags of each rule.
    `task_options` override fields of each `TaskContext`.
    """

    def evaluate(context: StepContext) -> StepResult:
        summaries = {table.id: _summarize_errors(context.connection, table) for table in summarized_tables}
        options = {"step_tasks": frozenset(tasks), **task_options}
        results = [_evaluate_task(context, task, selection, options) for task, selection in tasks.items()]
        errors = [result.error for result in results if result.error]
        error_type = DefinitionError if all(isinstance(error, DefinitionError) for error in errors) else EtlcraftError
        outcomes = {task: outcomes for result in results for task, outcomes in result.outcomes.items()}
        table_ids = {outcome.table for task_outcomes in outcomes.values() for outcome in task_outcomes}
        flag_counts = _count_table_flags(context.connection, table_ids)
        listed_ids = [table_id for table_id, (open_count, _) in flag_counts.items() if open_count and max_listed_flags]
        return StepResult(
            outcomes=outcomes,
            flag_counts=flag_counts,
            listed_flags=list_newest_flags(context.connection, listed_ids, max_listed_flags) if listed_ids else {},
            error_summaries=summaries,
            status={incident: is_active for result in results for incident, is_active in result.status.items()},
            warnings=[warning for result in results for warning in result.warnings],
            error=error_type(*(problem for error in errors for problem in error.problems)) if errors else None,
        )

    return Step(evaluate)


def _count_table_flags(connection: Connection, table_ids: set[str]) -> dict[str, tuple[int, int]]:
    totals = dict.fromkeys(table_ids, (0, 0))
    for (table_id, _), (open_count, waived_count) in count_open_flags(connection, table_ids).items() if totals else ():
        totals[table_id] = totals[table_id][0] + open_count, totals[table_id][1] + waived_count
    return totals


def _summarize_errors(connection: Connection, table: Table) -> ErrorSummary:
    if has_conformance_errors(connection, table.id):
        catalog = Catalog.read(connection)
        if table.name in catalog and find_column_name(ERR_COL, catalog.get_columns(table.name)):
            return summarize_conformance_errors(connection, build_current_rows_query(catalog, table.name))
    return ErrorSummary()


def _evaluate_task(context: StepContext, task: str, selection: RuleSelection, options: Mapping[str, Any]) -> StepResult:
    task_context = TaskContext(
        context.project,
        task,
        pipeline_run_id=context.run_id,
        is_run_id_specified=context.options.pipeline_run_id is not None,
        force=context.options.force,
        selected_rules=selection,
        on_progress=context.on_progress,
        **{"run_key": context.run_key, **options},
    )
    try:
        outcomes, task_error = business_rules.run(task_context, context.engine_db).outcomes, None
    except TaskFailedError as error:
        outcomes, task_error = error.result.outcomes, error
    except EtlcraftError as error:
        return StepResult(outcomes={task: ()}, status={Incident("task", task): True}, error=error)
    # A subset of the rules can run while another rule is still invalid, so only the whole task ends the incident.
    status = {Incident("task", task): False} if selection is None else {}
    for outcome in outcomes:
        if not outcome.error:
            status[Incident("threshold", outcome.table, outcome.rule)] = bool(outcome.threshold_error)
    warnings = [
        f"{outcome.table}: rule '{outcome.rule}' is retired. Flags cleared: {outcome.cleared:,}."
        for outcome in outcomes
        if outcome.status == "RETIRED"
    ]
    return StepResult(outcomes={task: outcomes}, status=status, warnings=warnings, error=task_error)
