"""Runs one task: compiles its rules, applies renames and retirements, and evaluates the rules wave by wave."""

from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from etlcraft_dagster import warehouse
from etlcraft_dagster.audit import rule_runs, waivers
from etlcraft_dagster.audit.flags import RuleId
from etlcraft_dagster.audit.rule_runs import RuleState
from etlcraft_dagster.business_rules.compiler import shorthands
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule, RuleCompiler
from etlcraft_dagster.business_rules.evaluation import rule_changes, thresholds
from etlcraft_dagster.business_rules.evaluation.flag_diff import FlagDiffer
from etlcraft_dagster.business_rules.evaluation.incremental.planner import IncrementalPlanner
from etlcraft_dagster.business_rules.evaluation.preparation import prepare_ledger
from etlcraft_dagster.business_rules.evaluation.recorder import OutcomeRecorder
from etlcraft_dagster.business_rules.evaluation.scope import RuleEvaluation, ScopeResolver
from etlcraft_dagster.business_rules.evaluation.wave_executor import WaveExecutor
from etlcraft_dagster.business_rules.flags.clean_view import describe_withheld_input, refresh_clean_view
from etlcraft_dagster.business_rules.results import HandlerResult, RuleOutcome, TaskContext, TaskFailedError
from etlcraft_dagster.config import Project, RuleConfig, Table
from etlcraft_dagster.spark import refresh_views

if TYPE_CHECKING:
    from etlcraft_dagster.engine_db import EngineDb


def run(context: TaskContext, engine_db: "EngineDb") -> HandlerResult:
    """Evaluate the active rules of `context.task`, from the YAML files and from `engine_db`.

    Raise `SqlGuardError` before any rule runs if one is invalid, and `TaskFailedError` after a wave in which a rule
    failed or exceeded its `fail_above`.
    """
    project, name = engine_db.load_effective_project(context.project), context.task
    task = name.lower() if name.lower() in project.tasks else project.get_table(name).task_name
    return _run_task(replace(context, project=project, task=task), engine_db)


def retire(project: Project, engine_db: "EngineDb") -> HandlerResult:
    """Retire the rules of tables that were removed from `project`. `run` also does this, but needs a task."""
    if not project.warehouse_path.exists():
        return HandlerResult(())
    return _run_task(TaskContext(engine_db.load_effective_project(project), task=""), engine_db)


def _run_task(context: TaskContext, engine_db: "EngineDb") -> HandlerResult:
    project, engine_db_ids, deactivated = context.project, engine_db.get_rule_ids(), engine_db.get_deactivated_rules()
    with (
        warehouse.connect(project, managed=True, on_wait=context.on_progress) as connection,
        RuleCompiler(project, connection) as compiler,
    ):
        refresh_views(project, connection)
        return _TaskRunner(context, compiler, OutcomeRecorder(context, connection, engine_db_ids)).run(deactivated)


class _TaskRunner:
    def __init__(self, context: TaskContext, compiler: RuleCompiler, recorder: OutcomeRecorder) -> None:
        self._context = context
        self._compiler = compiler
        self._recorder = recorder
        self._project, self._connection = compiler.project, compiler.connection
        self._tables = context.project.tasks.get(context.task, ())
        self._configs = [
            (table, config)
            for table in self._tables
            for config in table.active_rules
            if (context.selected_rules is None or (table.id, config.name) in context.selected_rules)
            and (context.waves is None or config.wave in context.waves)
        ]

    def run(self, deactivated: set[RuleId]) -> HandlerResult:
        # Recorded before the guard runs, so that a later run evaluates the rows of a rejected `pipeline_run_id`.
        succeeded = self._recorder.start_task_run() if self._configs else set()
        self._rules, self._errors = self._compile_rules()
        states = self._apply_renames()
        self._apply_key_types(states)
        prepare_ledger(self._project, self._connection, self._tables)
        retirements = [
            self._recorder.record_retirement(rule_id, states[rule_id].open_count)
            for rule_id in rule_changes.find_retired_rules(self._project, states, deactivated)
        ]
        for table in self._tables:
            refresh_clean_view(self._compiler, table)
        planner = IncrementalPlanner(self._compiler)
        self._add_initial_states(states)
        resolvers = {table.id: ScopeResolver(self._context, table, self._connection, planner) for table in self._tables}
        evaluations = [
            self._add_previous_rule(resolvers[rule.table.id].plan_evaluation(rule, states[rule.id]))
            for rule in self._rules.values()
            if rule.id not in self._errors
        ]
        pending = [item for item in evaluations if item.rule.id not in succeeded or item.is_outdated]
        outcomes = thresholds.add_open_counts(self._connection, self._run_waves(pending))
        result = HandlerResult((*retirements, *outcomes))
        if any(outcome.fails_task for outcome in outcomes):
            raise TaskFailedError(result)
        if self._configs:
            self._recorder.finish_task_run()
        return result

    def _compile_rules(self) -> tuple[dict[RuleId, CompiledRule], dict[RuleId, str]]:
        """Return the compiled rules, and the error of each rule that cannot read its database or a clean view."""
        project, compiler, view_errors = self._project, self._compiler, {}
        exempt_tasks = {self._context.task, *self._context.step_tasks}
        describe = cache(partial(describe_withheld_input, compiler, exempt_tasks=exempt_tasks))
        for table, config in self._configs:
            if not shorthands.get_remote_connection_name(table):
                inputs = shorthands.list_rule_inputs(project, table, config)
                for problem in filter(None, map(describe, (*inputs, table.name) if table.source.external else inputs)):
                    view_errors[table.id, config.name] = f"it reads {problem.message} {problem.hint}"
        configs = [(table, rule) for table, rule in self._configs if compiler.can_evaluate(table, rule)]
        rules, connection_errors = compiler.compile_rules(self._tables, configs)
        return rules, connection_errors | {rule_id: view_errors[rule_id] for rule_id in view_errors.keys() & rules}

    def _apply_key_types(self, states: dict[RuleId, RuleState]) -> None:
        for rule in self._rules.values():
            state = states.get(rule.id, RuleState())
            is_edited = state.progress.fingerprint != rule.fingerprint
            if (state.open_count or state.has_waivers) and is_edited and rule.key.columns:
                rule_changes.convert_keys(self._connection, rule)

    def _add_initial_states(self, states: dict[RuleId, RuleState]) -> None:
        """Add a state for each rule that has none. A rule that was retired can still have waivers."""
        if rule_ids := self._rules.keys() - states.keys():
            waived_ids = waivers.list_rules_with_live_waivers(self._connection)
            states |= {rule_id: RuleState(has_waivers=rule_id in waived_ids) for rule_id in rule_ids}

    def _add_previous_rule(self, evaluation: RuleEvaluation) -> RuleEvaluation:
        rule, state = evaluation.rule, evaluation.state
        if not evaluation.is_edited or not state.open_count or rule.config.is_table_level:
            return evaluation
        previous_rule = rule_changes.compile_logged_rule(self._compiler, rule.table, rule.name, state)
        return replace(evaluation, previous_rule=previous_rule)

    def _apply_renames(self) -> dict[RuleId, RuleState]:
        """Rename rules in the ledger, and return the result of `read_states` under the new names."""
        states = rule_changes.read_states(self._connection, self._project, self._tables)
        for old_id, new_name in rule_changes.find_renamed_rules(self._tables, states).items():
            rule_runs.rename_rule(self._connection, old_id, new_name)
            states[old_id[0], new_name] = states.pop(old_id)
        return states

    def _run_waves(self, evaluations: list[RuleEvaluation]) -> list[RuleOutcome]:
        context, connection, recorder = self._context, self._connection, self._recorder
        settings = self._project.settings
        parameters = {"pipeline_run_id": context.pipeline_run_id, "task_run_id": recorder.task_run_id}
        outcomes: list[RuleOutcome] = []
        with FlagDiffer(connection, evaluations, parameters) as differ:
            executor = WaveExecutor(settings, connection, differ, recorder.record_success, recorder.record_failure)
            for wave in sorted({config.wave for _, config in self._configs}):
                if context.on_progress:
                    context.on_progress(f"Evaluating {context.task}, wave {wave}")
                wave_evaluations = [item for item in evaluations if item.rule.config.wave == wave]
                evaluated = {outcome.rule_id: outcome for outcome in executor.run(wave_evaluations)}
                wave_outcomes = [
                    evaluated.get((table.id, config.name)) or self._skip_rule(table, config)
                    for table, config in self._configs
                    if config.wave == wave
                ]
                outcomes += thresholds.add_threshold_errors(context, connection, self._rules, wave_outcomes)
                if any(outcome.fails_task for outcome in outcomes):
                    break
        return outcomes

    def _skip_rule(self, table: Table, config: RuleConfig) -> RuleOutcome:
        """Return the outcome of a rule that was not evaluated. Record a failure if it cannot read its inputs."""
        rule_id = table.id, config.name
        outcome = RuleOutcome(*rule_id, config.wave, sql=shorthands.build_rule_sql(self._project, table, config))
        if error := self._errors.get(rule_id):
            return self._recorder.record_outcome(replace(outcome, status="FAILED", error=error))
        return replace(outcome, already_ran=rule_id in self._rules)
