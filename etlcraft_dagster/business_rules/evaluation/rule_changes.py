"""Finds the ledger's rules that were renamed, edited or retired since their last evaluation."""

import json
from collections.abc import Iterable
from contextlib import suppress

from etlcraft_dagster.audit.flags import RuleId
from etlcraft_dagster.audit.rule_runs import RuleState, read_rule_states, replace_keys
from etlcraft_dagster.business_rules.backends.base import KeyQuery
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule, RuleCompiler
from etlcraft_dagster.business_rules.compiler.validation import resolve_key
from etlcraft_dagster.business_rules.evaluation.evidence import normalize_value
from etlcraft_dagster.config import Project, RuleConfig, Table
from etlcraft_dagster.config.models.business_rule import matches_rule_name
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.sql.parser import parse_query


def read_states(connection: Connection, project: Project, tables: Iterable[Table]) -> dict[RuleId, RuleState]:
    """Return the states of the rules of `tables`, and of the tables that were removed from `project`."""
    return read_rule_states(connection, {table.id for table in project.tables} - {table.id for table in tables})


def find_renamed_rules(tables: Iterable[Table], states: dict[RuleId, RuleState]) -> dict[RuleId, str]:
    """Return new names by old rule id. A rule that has already run under its new name keeps its own flags."""
    new_names = {}
    for table in tables:
        current_names = {rule.name for rule in table.rules}
        old_names = [name for table_id, name in states if table_id == table.id and name not in current_names]
        for rule in table.rules:
            matches = [name for name in old_names if rule.renamed_from and matches_rule_name(name, rule.renamed_from)]
            if matches and (table.id, rule.name) not in states:
                new_names[table.id, matches[0]] = rule.name
    return new_names


def find_retired_rules(project: Project, states: dict[RuleId, RuleState], deactivated: set[RuleId]) -> list[RuleId]:
    """Return the rules of `states` that are inactive or were removed from the YAML files.

    A rule from the Engine DB is retired only if it is in `deactivated`, so that losing the Engine DB clears no flag.
    """
    is_active = {(table.id, rule.name): rule.active for table in project.tables for rule in table.rules}
    return [
        rule_id
        for rule_id, state in sorted(states.items())
        if not is_active.get(rule_id, state.progress.is_inserted and rule_id not in deactivated)
    ]


def compile_logged_rule(compiler: RuleCompiler, table: Table, name: str, state: RuleState) -> CompiledRule | None:
    """Return the rule `name` as it was last evaluated, or None if it never was or no longer compiles."""
    with suppress(DefinitionError):
        backend = compiler.get_backend(table)
        if state.sql and state.progress.key_columns and (schema := backend.get_schema(table.name)):
            query = parse_query(state.sql, backend.dialect)
            key = resolve_key(schema, json.loads(state.progress.key_columns))
            rule = compiler.create_rule(table, RuleConfig(name=name, sql=state.sql), state.sql, query, key)
            backend.bind_query(KeyQuery(key, "1 = 0").replace_rule(rule.build_condition()).build_sql())
            return rule
    return None


def convert_keys(connection: Connection, rule: CompiledRule) -> None:
    """Rewrite the ledger keys of `rule` in the key's current types, so that `1` keeps its flag as `1.0`."""
    key = rule.key
    values = [f"{value}::VARCHAR" for value in key.deserialize("key")]
    is_same_value = " AND ".join(
        f"{normalize_value(old, dtype)} IS NOT DISTINCT FROM {normalize_value(new, dtype)}"
        for old, new, dtype in zip(key.split("key"), values, key.types, strict=True)
    )
    replace_keys(connection, rule.id, key.serialize(values), is_same_value)
