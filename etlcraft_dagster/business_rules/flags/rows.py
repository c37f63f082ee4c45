"""Fetches the rows of flagged keys."""

from etlcraft_dagster.business_rules.backends.base import KeyQuery
from etlcraft_dagster.business_rules.backends.cancellation import CancellationToken
from etlcraft_dagster.business_rules.backends.table_schema import TableSchema
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.sql.execution import Connection

ROW_PREFIX = "t."
"""Distinguishes the columns of a table's row from those of its flag."""


def build_row_values(schema: TableSchema) -> dict[str, str]:
    """Return each column of `t` except `errCol`, by its name with `ROW_PREFIX`."""
    return {ROW_PREFIX + name: schema.qualify_column(name) for name in schema.columns if name != ERR_COL}


def fetch_flagged_rows(cursor: Connection, rule: CompiledRule, key_filter: str) -> str:
    """Return a subquery with the `key` and the values of each violating row of the keys of `key_filter`."""
    query = KeyQuery(rule.key, key_filter=key_filter, values=build_row_values(rule.schema))
    query = query if rule.depends_on_scope else query.replace_rule(rule.build_condition())
    return rule.backend.fetch_rows(cursor, query, CancellationToken())
