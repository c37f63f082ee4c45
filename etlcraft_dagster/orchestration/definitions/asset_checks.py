"""A table's asset checks: one for each rule, and one for `errCol`."""

import json
from collections.abc import Iterator, Sequence, Set
from typing import Any

import dagster as dg

from etlcraft_dagster.config import DefinitionOrigin, Table
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.orchestration.definitions.check_events import build_check_outputs, evaluate_tasks
from etlcraft_dagster.orchestration.definitions.markdown import escape_text
from etlcraft_dagster.orchestration.names import get_default_key_path, list_check_names
from etlcraft_dagster.orchestration.translator import COMPLETE_TASKS_TAG, DagsterTranslator
from etlcraft_dagster.pipeline.steps import RuleSelection

_STEP_NAME_PREFIX = "judge"  # stored data: re-executing an existing run looks its steps up by name


def build_table_checks(translator: DagsterTranslator, tables: Sequence[Table]) -> dg.AssetChecksDefinition:
    """Return the checks of `tables` as one step."""
    specs = [spec for table in tables for spec in _build_check_specs(translator, table)]

    @dg.multi_asset_check(
        name=translator.add_prefix("__".join((_STEP_NAME_PREFIX, *get_default_key_path(tables[0])))),
        specs=specs,
        can_subset=True,
        required_resource_keys=translator.resource_keys,
        pool=translator.pool,
    )
    def evaluate_checks(context: dg.AssetCheckExecutionContext) -> Iterator[Any]:
        selected_keys = context.selected_asset_check_keys
        asset_keys = {key.asset_key for key in selected_keys}
        tasks = sorted({table.task_name for table in tables if translator.get_asset_key(table) in asset_keys})
        complete_tasks = json.loads(context.run.tags.get(COMPLETE_TASKS_TAG, "[]"))
        yield from evaluate_tasks(
            context.op_execution_context,
            translator,
            {
                task: None if task in complete_tasks else _select_rules(translator, task, selected_keys)
                for task in tasks
            },
            [table for table in tables if translator.get_check_key(table, ERR_COL) in selected_keys],
        )
        yield from build_check_outputs(specs, context.op_execution_context)

    return evaluate_checks


def _build_check_specs(translator: DagsterTranslator, table: Table) -> Iterator[dg.AssetCheckSpec]:
    """Yield the specs of `table`. The first check blocks to order the steps, and a threshold blocks to stop them."""
    key, is_blocking = translator.get_asset_key(table), table.id in translator.graph.blocking_tables
    first_check = list_check_names(table)[0]
    if first_check == ERR_COL:
        description = "Every value could be read, cast and mapped."
        yield dg.AssetCheckSpec(ERR_COL, asset=key, description=description, blocking=is_blocking)
    for rule in table.active_rules:
        fields = {
            "type": rule.type,
            "wave": str(rule.wave),
            "scope": "" if rule.is_table_level else rule.effective_scope,
        }
        yield dg.AssetCheckSpec(
            rule.check_name,
            asset=key,
            description=escape_text(rule.description or rule.name),
            additional_deps=translator.get_asset_keys(translator.graph.find_rule_inputs(table, rule)),
            blocking=is_blocking and (rule.check_name == first_check or bool(rule.fail_above)),
            metadata={name: value for name, value in (fields | {"fail above": rule.fail_above}).items() if value},
        )


def _select_rules(translator: DagsterTranslator, task: str, selected_keys: Set[dg.AssetCheckKey]) -> RuleSelection:
    """Return the rules of `task` in `selected_keys`. Selecting all YAML rules also selects newly inserted rules."""
    rules = {
        translator.get_check_key(table, rule.check_name): (table, rule)
        for table in translator.project.tasks[task]
        for rule in table.active_rules
    }
    if all(key in selected_keys for key, (_, rule) in rules.items() if rule.origin is DefinitionOrigin.YAML):
        return None
    return frozenset((table.id, rule.name) for key, (table, rule) in rules.items() if key in selected_keys)
