"""Executes an evaluation step, and converts its result into Dagster events for each rule and each wave.

The events are built directly, because `AssetCheckResult` can report only a step's own checks, for one partition.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

import dagster as dg

from etlcraft_dagster.config import RuleConfig, Table
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.orchestration.definitions import check_results
from etlcraft_dagster.orchestration.private_api import CheckTarget, find_check_target
from etlcraft_dagster.orchestration.run_context import convert_errors_to_failure, execute_step
from etlcraft_dagster.orchestration.run_ownership import get_root_run
from etlcraft_dagster.orchestration.sensors.freshness import record_freshness
from etlcraft_dagster.orchestration.translator import ALL_WAVES, BUSINESS_RULES, DagsterTranslator
from etlcraft_dagster.pipeline.steps import RuleSelection, StepResult, build_evaluation_step

_MAX_LISTED_FLAGS = 100
_BACKFILL_TAG = "dagster/backfill"

type _Event = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation


def evaluate_tasks(
    context: dg.OpExecutionContext,
    translator: DagsterTranslator,
    tasks: Mapping[str, RuleSelection],
    err_col_tables: Sequence[Table] = (),
) -> Iterator[_Event]:
    """Yield the events of `tasks` and of the `errCol` checks of `err_col_tables`, then raise the step's error."""
    instance, run = context.instance, context.run
    # A backfill evaluates a table through its checks in one run and through its flags asset in another.
    root_run = get_root_run(context)
    step = build_evaluation_step(
        tasks,
        [table for table in err_col_tables if not table.source.external],
        run_key=root_run.tags.get(_BACKFILL_TAG) or run.root_run_id or run.run_id,
        skip_succeeded_rules=_BACKFILL_TAG in run.tags and not run.root_run_id,
        max_listed_flags=_MAX_LISTED_FLAGS,
    )
    with convert_errors_to_failure():
        result = execute_step(context, translator, step)
        find_target = cache(partial(find_check_target, instance, partition=None))
        for table in err_col_tables if result.outcomes else ():
            key = translator.get_check_key(table, ERR_COL)
            check_result = check_results.build_err_col_result(result.error_summaries.get(table.id))
            yield check_result.build_evaluation(key, find_target(key.asset_key))
        for table in (table for task in result.outcomes for table in translator.project.tasks[task]):
            target = find_target(translator.get_asset_key(table))
            yield from _build_rule_events(instance, translator, table, result, target)
            if translator.wave_partitions and table.active_rules:
                yield from _build_flags_events(instance, translator, table, result)
        result.raise_for_error()


def group_rules_by_wave(table: Table) -> dict[str, list[RuleConfig]]:
    """Return the active rules of `table` by partition key, in wave order."""
    waves: dict[str, list[RuleConfig]] = {}
    for rule in sorted(table.active_rules, key=lambda rule: rule.wave):
        waves.setdefault(str(rule.wave), []).append(rule)
    return waves


def build_check_outputs(
    specs: Sequence[dg.AssetCheckSpec], context: dg.OpExecutionContext
) -> Iterator[dg.Output[None]]:
    """Yield the output that Dagster requires for each selected check of `specs`."""
    selected_keys = context.selected_asset_check_keys
    return (dg.Output(None, spec.get_python_identifier()) for spec in specs if spec.key in selected_keys)


def _build_rule_events(
    instance: dg.DagsterInstance,
    translator: DagsterTranslator,
    table: Table,
    result: StepResult,
    target: CheckTarget | None,
) -> Iterator[_Event]:
    outcomes = {outcome.rule: outcome for outcome in result.list_outcomes(table)}
    for rule in table.active_rules:
        if outcome := outcomes.get(rule.name):
            if rule.freshness:
                record_freshness(instance, translator.project, outcome)
            flags = result.listed_flags.get(outcome.rule_id, ())
            rule_result = check_results.build_rule_result(translator, table, rule, outcome, flags)
            yield rule_result.build_evaluation(translator.get_check_key(table, rule.check_name), target)


def _build_flags_events(
    instance: dg.DagsterInstance, translator: DagsterTranslator, table: Table, result: StepResult
) -> Iterator[_Event]:
    """Yield the events of the flags asset. Its overview shows the latest event, so each has the table's totals."""
    if not (outcomes := result.list_outcomes(table)):
        return
    key, counts = translator.get_flags_key(table), result.flag_counts[table.id]
    table_result, is_materialized = check_results.build_table_result(outcomes, *counts), False
    for wave, rules in group_rules_by_wave(table).items():
        wave_outcomes = [outcome for outcome in outcomes if str(outcome.wave) == wave]
        wave_result = check_results.build_wave_result(wave, wave_outcomes)
        is_complete = {rule.name for rule in rules} <= {outcome.rule for outcome in wave_outcomes}
        if is_complete and not wave_result.is_error:
            is_materialized = True
            yield dg.AssetMaterialization(key, partition=wave, metadata=table_result.metadata | wave_result.metadata)
        if is_complete or wave_result.is_error:
            target = find_check_target(instance, key, wave)
            yield wave_result.build_evaluation(dg.AssetCheckKey(key, BUSINESS_RULES), target, wave)
    if not is_materialized:
        yield dg.AssetObservation(key, metadata=table_result.metadata)
    yield table_result.build_evaluation(dg.AssetCheckKey(key, ALL_WAVES), find_check_target(instance, key, None))
