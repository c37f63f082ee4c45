"""Converts etl-craft's rules, which belong to tasks, to table definitions."""

from collections.abc import Iterable, Mapping
from statistics import mode
from typing import Any

from etlcraft_dagster.config import RuleConfig
from etlcraft_dagster.config.yaml.reader import SourceMap
from etlcraft_dagster.config.yaml.validation_errors import parse_model
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.importers.etl_craft.reader import SourceRule
from etlcraft_dagster.importers.etl_craft.rule_builder import build_rule
from etlcraft_dagster.importers.table_files import reserve_rule_name
from etlcraft_dagster.sql.identifiers import TableName

type RulesByTable = Mapping[TableName, list[SourceRule]]


def group_by_table(rules: Iterable[SourceRule], dialect: str, warnings: list[str]) -> RulesByTable:
    """Return the valid `rules` by table, renamed where needed to be unique within their table."""
    tables: dict[TableName, list[SourceRule]] = {}
    databases: dict[TableName, str] = {}
    check_names: dict[TableName, set[str]] = {}
    for rule in rules:
        try:
            name = TableName.parse(rule.target_table)
            parse_model(RuleConfig, build_rule(rule, None, dialect), SourceMap("its definition"))
            if name.database and databases.setdefault(name, name.database.lower()) != name.database.lower():
                raise ValueError(f"{name} was imported from the database '{databases[name]}'. Use another table name.")
        except (ValueError, DefinitionError) as error:
            warnings.append(f"Skipped rule {rule.id}, '{rule.name}': {error}")
            continue
        unique_name = reserve_rule_name(rule.name, check_names.setdefault(name, set()), rule.task, rule.id)
        if unique_name != rule.name:
            warnings.append(f"Renamed rule {rule.id}, '{rule.name}', to '{unique_name}': {name} already has that name.")
        if rule.level == "TABLE" and ":pipeline_run_id" in rule.sql:
            warnings.append(f"Rule {rule.id}, '{rule.name}', reads :pipeline_run_id. Run it with --pipeline-run-id.")
        tables.setdefault(name, []).append(rule._replace(name=unique_name))
    return tables


def assign_tasks(tables: RulesByTable, warnings: list[str]) -> dict[TableName, str]:
    """Return the one task of each table. Tasks that share a table merge under the name that sorts first."""
    groups: dict[str, set[str]] = {}
    for rules in tables.values():
        group = set().union(*(groups.get(rule.task, {rule.task}) for rule in rules))
        groups |= dict.fromkeys(group, group)
    for task, group in groups.items():
        if len(group) > 1 and task == min(group):
            warnings.append(f"The tasks {', '.join(sorted(group))} share tables, so they were merged into {task}.")
    return {name: min(groups[rules[0].task]) for name, rules in tables.items()}


def build_table(
    name: TableName, rules: list[SourceRule], task: str, connection_name: str | None, dialect: str
) -> dict[str, Any]:
    """Return the definition of the external table `name`, whose key is the most common key of `rules`."""
    key = mode([rule.key for rule in rules if rule.level != "TABLE"] or [None])
    return {
        "table": str(name),
        "key": key,
        "task": task,
        "source": {"external": True, "connection": connection_name},
        "rules": [build_rule(rule, key, dialect) for rule in sorted(rules, key=lambda rule: rule.wave)],
    }
