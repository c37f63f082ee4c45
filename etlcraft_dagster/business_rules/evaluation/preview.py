"""Computes what a forced run of the current rules would flag and clear, without writing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from etlcraft_dagster.audit.flags import RuleId, build_open_keys_query
from etlcraft_dagster.audit.rule_runs import RuleState
from etlcraft_dagster.business_rules.backends.table_schema import KEY_ORDER
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule, RuleCompiler
from etlcraft_dagster.business_rules.evaluation import rule_changes
from etlcraft_dagster.business_rules.evaluation.flag_diff import FlagChanges, FlagDiffer
from etlcraft_dagster.business_rules.evaluation.scope import RuleEvaluation, Scope
from etlcraft_dagster.business_rules.evaluation.wave_executor import WaveExecutor
from etlcraft_dagster.config import Table
from etlcraft_dagster.sql.execution import Connection

_MAX_SAMPLE_KEYS = 5


@dataclass(frozen=True)
class PreviewResult:
    """The changes of one rule, with samples of the keys. `open_count` is the count after the run."""

    table: str
    rule: str
    flagged_count: int = 0
    cleared_count: int = 0
    open_count: int = 0
    flagged_keys: Sequence[str | None] = ()
    cleared_keys: Sequence[str | None] = ()
    error: str | None = None


def preview_rules(compiler: RuleCompiler, tables: Sequence[Table], deactivated: set[RuleId]) -> list[PreviewResult]:
    """Return a result for each active rule of the loaded `tables`, and for each retired rule with open flags."""
    project, connection = compiler.project, compiler.connection
    configs = ((table, config) for table in tables if compiler.is_loaded(table) for config in table.active_rules)
    rules, connection_errors = compiler.compile_rules(tables, configs)
    states = rule_changes.read_states(connection, project, tables)
    new_names = rule_changes.find_renamed_rules(tables, states)
    for (table_id, old_name), new_name in new_names.items():  # the ledger still has the old name
        if rule := rules.get((table_id, new_name)):
            rules[rule.id] = replace(rule, config=rule.config.model_copy(update={"name": old_name}))
    evaluations = [RuleEvaluation(rule, states.get(rule.id, RuleState()), Scope()) for rule in rules.values()]
    with FlagDiffer(connection, evaluations, {}) as differ:
        results = WaveExecutor(project.settings, connection, differ, _report_changes, _report_failure).run(evaluations)
    results = [replace(result, rule=new_names.get((result.table, result.rule), result.rule)) for result in results]
    results += [PreviewResult(*rule_id, error=error) for rule_id, error in connection_errors.items()]
    for rule_id in rule_changes.find_retired_rules(project, states, deactivated):
        if rule_id not in new_names and (open_count := states[rule_id].open_count):
            keys = _fetch_sample_keys(connection, build_open_keys_query(*rule_id))
            results.append(PreviewResult(*rule_id, cleared_count=open_count, cleared_keys=keys))
    return sorted(results, key=lambda result: (result.table, result.rule))


def _report_changes(cursor: Connection, evaluation: RuleEvaluation, changes: FlagChanges, _: datetime) -> PreviewResult:
    return PreviewResult(
        *evaluation.rule.id,
        changes.flagged_count,
        changes.cleared_count,
        evaluation.state.open_count + changes.flagged_count - changes.cleared_count,
        _fetch_sample_keys(cursor, changes.flagged_query) if changes.flagged_count else (),
        _fetch_sample_keys(cursor, changes.cleared_query) if changes.cleared_count else (),
    )


def _report_failure(cursor: Connection, rule: CompiledRule, error: str, _: datetime) -> PreviewResult:
    return PreviewResult(*rule.id, error=error)


def _fetch_sample_keys(cursor: Connection, query: str) -> list[str | None]:
    rows = cursor.execute(f"SELECT key FROM ({query}) ORDER BY {KEY_ORDER} LIMIT {_MAX_SAMPLE_KEYS}").fetchall()
    return [key for (key,) in rows]
