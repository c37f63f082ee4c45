"""Determines from the ledger whether a table, as it is stored now, has passed all of its rules."""

from etlcraft_dagster.audit import load_log, rule_runs
from etlcraft_dagster.business_rules.compiler.rule_compiler import RuleCompiler
from etlcraft_dagster.business_rules.evaluation.thresholds import is_above_threshold, record_baselines
from etlcraft_dagster.business_rules.flags.clean_view import (
    describe_withheld_input,
    has_managed_view,
    refresh_clean_view,
)
from etlcraft_dagster.business_rules.results import SqlGuardError
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.audit_columns import CLEAN_SUFFIX


def describe_unchecked_table(compiler: RuleCompiler, table: Table) -> str | None:
    """Return why `table` has not passed its rules, or None if it has. Its clean view is then up to date."""
    connection = compiler.connection
    if table.name not in compiler.catalog:
        return "it has not been loaded yet."
    try:
        rules, errors = compiler.compile_rules([table], [(table, config) for config in table.active_rules])
    except SqlGuardError:
        return "one of its rules is invalid. `etlcraft validate` shows why."
    record_baselines(connection, table)  # a percentage may have been set since the last run
    results = rule_runs.read_latest_results(connection, table.id)
    load_ids = (totals.last_load_id for totals in load_log.list_run_totals(connection, table.id))
    last_load_id = None if table.source.external else max(load_ids, default=0)
    for config in sorted(table.active_rules, key=lambda config: config.wave):
        status, *progress = results.get(config.name, (None,))
        if status == "FAILED" or (table.id, config.name) in errors:
            return f"the rule '{config.name}' failed."
        rule = rules[table.id, config.name]
        if progress != [rule.fingerprint, last_load_id]:
            return f"the rule '{config.name}' has not evaluated its current rows."
        if config.fail_above and is_above_threshold(connection, rule):  # a waiver may have begun or ended since its run
            return f"the rule '{config.name}' is above its fail_above."
    refresh_clean_view(compiler, table)
    view = table.name.with_suffix(CLEAN_SUFFIX)
    if not has_managed_view(compiler.catalog, table):
        return f"another table or view has the name of its clean view, {view}. Rename it."
    problem = describe_withheld_input(compiler, view) if table.source.external else None
    return f"its rows come from {problem.message}" if problem else None
