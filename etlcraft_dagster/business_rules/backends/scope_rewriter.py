"""Rewrites a rule for a small part of a large table, so that DuckDB reads little of the tables that it looks up.

DuckDB pushes a join's values into the scan of the other table only if it knows that they are few, and only for a
join on one column. So the rows in scope are stored first, and each lookup table is filtered column by column.
"""

from collections.abc import Iterable, Sequence

from sqlglot import exp

from etlcraft_dagster.business_rules.backends.base import FILTER_BARRIER
from etlcraft_dagster.business_rules.backends.conditions import RuleCondition
from etlcraft_dagster.business_rules.backends.correlations import build_semi_joins, find_correlations
from etlcraft_dagster.business_rules.backends.table_schema import TableSchema
from etlcraft_dagster.sql.identifiers import quote_identifier
from etlcraft_dagster.sql.parser import Query


def build_select_list(schema: TableSchema, queries: Iterable[Query], sql: str) -> str:
    """Return a select list with at least the columns of `schema` that `sql`, which contains `queries`, reads."""
    trees = [query.tree for query in queries]
    has_wildcard = any(tree.find(exp.Columns, exp.PositionalColumn) for tree in trees)
    if has_wildcard or any(item.name in ("*", "t", "T") for tree in trees for item in tree.find_all(exp.Column)):
        return "*"
    sql = sql.lower()
    return ", ".join(column for column in map(quote_identifier, schema.columns) if column[1:-1].lower() in sql)


def filter_lookups(rule: RuleCondition, lookups: Sequence[TableSchema], rows_table: str) -> str:
    """Return the condition of `rule`, with `lookups` limited to the rows that may match a row of `rows_table`."""
    tree, sql, replacements = rule.query.tree, rule.query.sql, []
    # A subquery has no schema, and a parameter would shift the offsets.
    names_schema = any(column.db for column in tree.find_all(exp.Column))
    for lookup in () if names_schema or rule.substitute_parameters() != sql else lookups:
        for table, equalities in find_correlations(tree, rule.schema, lookup):
            columns = [equality for equality in equalities if equality.is_between_columns]
            if columns and table.db:  # an unqualified name may be a CTE
                rows = f"(FROM {lookup.sql} lookup {build_semi_joins(f'{rows_table} t', columns)} {FILTER_BARRIER})"
                alias = "" if table.alias else f" {quote_identifier(table.name)}"
                replacements.append((table.parts[0].meta["start"], table.parts[-1].meta["end"] + 1, rows + alias))
    for start, end, replacement in sorted(replacements, reverse=True):
        sql = sql[:start] + replacement + sql[end:]
    return f"EXISTS ({sql})" if replacements else rule.build_sql(inline=True)
