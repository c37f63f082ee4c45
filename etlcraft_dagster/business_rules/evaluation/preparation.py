"""Records what the ledger must know about the stored rows before a load or an evaluation replaces them."""

import json
from collections.abc import Iterable
from contextlib import suppress

import duckdb

from etlcraft_dagster.audit import metrics, rule_runs, violations, waivers
from etlcraft_dagster.audit.flags import RuleId, build_open_keys_query
from etlcraft_dagster.business_rules.backends.table_schema import SAME_KEY, TableSchema
from etlcraft_dagster.business_rules.compiler.rule_compiler import (
    TABLE_LEVEL_MARKER,
    CompiledRule,
    RuleCompiler,
    can_span_loads,
    is_table_level,
)
from etlcraft_dagster.business_rules.evaluation import thresholds
from etlcraft_dagster.business_rules.evaluation.rule_changes import compile_logged_rule
from etlcraft_dagster.business_rules.evaluation.violations import ViolationFinder
from etlcraft_dagster.business_rules.evaluation.waiver_coverage import bind_waivers
from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.sql.execution import Connection, create_temp_table, transaction


def prepare_ledger(project: Project, connection: Connection, tables: Iterable[Table]) -> None:
    """Record from which load the new thresholds of `tables` apply, and bind every unbound waiver to its rows."""
    for table in tables:
        thresholds.record_baselines(connection, table)
    if rule_ids := waivers.list_rules_with_unbound_waivers(connection):
        states = rule_runs.read_rule_states(connection, ())
        with RuleCompiler(project, connection) as compiler:
            for rule_id in rule_ids:
                if rule_id in states and is_table_level(json.loads(states[rule_id].progress.key_columns or "[]")):
                    unbound = f"{waivers.build_live_waivers_query(*rule_id)} AND digests IS NULL"
                    digests = metrics.mark_waived(connection, rule_id, unbound)
                    waivers.bind_waivers(connection, digests, [TABLE_LEVEL_MARKER])
                    continue
                # If the rule cannot run now, its next evaluation reports why, and this is tried again before it.
                with suppress(EtlcraftError, duckdb.Error):
                    if rule := _compile_waived_rule(compiler, rule_id, states[rule_id]):
                        bind_waivers(connection, rule, states[rule_id].progress.last_load_id)


def _compile_waived_rule(compiler: RuleCompiler, rule_id: RuleId, state: rule_runs.RuleState) -> CompiledRule | None:
    """Return the rule as it was last evaluated, or else as it is defined, as for a flag that was imported."""
    table, name = compiler.project.get_table(rule_id[0]), rule_id[1]
    defined_rules = (compiler.compile_rule(table, config) for config in table.rules if config.name == name)
    return compile_logged_rule(compiler, table, name, state) or next(defined_rules, None)


def backfill_violations(compiler: RuleCompiler, table: Table, schema: TableSchema) -> None:
    """Record the loads of the open flags of `table` that are from format 1, or from before it had its load mode."""
    connection = compiler.connection
    for name, key_columns in rule_runs.list_rules_without_violations(connection, table.id):
        if is_table_level(key_columns) or not can_span_loads(table, schema, key_columns):
            continue
        state = rule_runs.read_rule_states(connection, ())[table.id, name]
        # A rule that no longer compiles must be edited, and then evaluates every row.
        if rule := compile_logged_rule(compiler, table, name, state):
            rows = _find_flagged_loads(connection, rule)
            with transaction(connection):
                violations.delete_violations(connection, rule.id, rows)
                violations.insert_violations(connection, rule.id, rows)
                waivers.cover_violations(connection, waivers.build_live_waivers_query(*rule.id))
                rule_runs.mark_tracks_loads(connection, rule.id)


def _find_flagged_loads(connection: Connection, rule: CompiledRule) -> str:
    """Return a query for the violations of each flagged key, or for all its loads if none can be reproduced."""
    finder, keys = ViolationFinder(connection), build_open_keys_query(*rule.id)
    violating = "(SELECT '' AS key, 0 LIMIT 0)"
    with suppress(EtlcraftError, duckdb.Error):
        query = f"SELECT DISTINCT key, run_id FROM {finder.find_for_keys(rule, keys)}"
        violating = create_temp_table(connection, query)
    rows = finder.fetch_rows(rule, key_filter=keys)
    unreproduced = f"SELECT key, run_id FROM {rows} a ANTI JOIN {violating} b ON {SAME_KEY}"
    return f"FROM {create_temp_table(connection, f'{unreproduced} UNION FROM {violating}')}"
