"""Builds the queries that measure table-level rules, in the dialect of their table."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from etlcraft_dagster.audit.metrics import build_source_loads_query
from etlcraft_dagster.business_rules.backends.conditions import Parameters, RuleCondition
from etlcraft_dagster.business_rules.backends.table_schema import TableSchema
from etlcraft_dagster.config import RuleConfig
from etlcraft_dagster.config.audit_columns import SOURCE_FILE
from etlcraft_dagster.config.models.business_rule import PREDICATE_PREFIX
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.literals import join_conditions
from etlcraft_dagster.sql.parser import parse_query


def build_metric_sql(schema: TableSchema, rule: RuleConfig) -> str:
    """Return the query that measures `rule` alone. It is logged and displayed, and identifies the rule's baseline."""
    if rule.metric and rule.metric.sql:
        return _get_user_sql(schema, rule, "metric")
    if rule.reads_load_log and rule.freshness:
        return f"{build_source_loads_query(schema.name.id, 'max(first_loaded_at)')} AND rows_read > 0"
    if rule.reads_load_log:
        return f"{build_source_loads_query(schema.name.id, 'source_file, rows_read')} AND is_active"
    groups = [schema.qualify_column(name) for name in list_key_columns(rule)]
    return build_scan_sql(schema, rule, groups, [build_aggregate(schema, rule)])


def list_key_columns(rule: RuleConfig) -> tuple[str, ...]:
    """Return the columns whose values are the keys of the flags of `rule`."""
    return (SOURCE_FILE,) if rule.is_per_file else rule.group_columns


def build_aggregate(schema: TableSchema, rule: RuleConfig) -> str:
    if rule.freshness:
        return f"max({schema.qualify_column(rule.freshness.column or '')})"
    return _get_user_sql(schema, rule, "metric").removeprefix("SELECT ") if rule.metric else "count(*)"


def build_scan_sql(
    schema: TableSchema, rule: RuleConfig, groups: Sequence[str], aggregates: Sequence[str], scope: str | None = None
) -> str:
    """Return a query for `groups` and `aggregates`, over the current rows in `scope` that meet `rule.where`."""
    where = _get_user_sql(schema, rule, "where").removeprefix(PREDICATE_PREFIX) if rule.where else None
    conditions = [condition for condition in (schema.build_current_filter(), scope, where) if condition]
    sql = f"SELECT {', '.join([*groups, *aggregates])} FROM {schema.sql} t"
    sql += f" WHERE {join_conditions(*conditions)}" if conditions else ""
    return f"{sql} GROUP BY {', '.join(groups)}" if groups else sql


def substitute_parameters(sql: str, schema: TableSchema, parameters: Parameters, scope: str | None = None) -> str:
    """Return the complete query `sql` with the values of `parameters`, and with `scope` for `$$rows_in_scope`."""
    query = parse_query(sql, schema.dialect)
    return RuleCondition(query, replace(schema, columns={}), parameters, scope).substitute_parameters()


def _get_user_sql(schema: TableSchema, rule: RuleConfig, field: str) -> str:
    """Return the SQL of `field` without a trailing semicolon or comment. Invalid SQL is left for the guard."""
    with suppress(DefinitionError):
        return parse_query(rule.user_queries[field], schema.dialect).sql
    return rule.user_queries[field]
