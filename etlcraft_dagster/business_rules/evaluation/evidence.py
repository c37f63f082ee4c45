"""Describes a violating row by the columns that its rule reads: as a sample for a flag, or a digest for a waiver."""

import json
from collections.abc import Iterable, Sequence

from sqlglot import exp

from etlcraft_dagster.business_rules.backends.base import KeyQuery
from etlcraft_dagster.business_rules.backends.table_schema import SAME_KEY, TableSchema
from etlcraft_dagster.business_rules.compiler.rule_compiler import TABLE_LEVEL_MARKER, CompiledRule
from etlcraft_dagster.config.audit_columns import CLEAN_SUFFIX, CURRENT_SUFFIX, RUN_ID, SOURCE_FILE
from etlcraft_dagster.config.models.business_rule import ROWS_IN_SCOPE
from etlcraft_dagster.sql.identifiers import quote_identifier
from etlcraft_dagster.sql.literals import quote_literal

_MAX_SAMPLES = 5


def list_read_columns(rule: CompiledRule) -> tuple[str, ...]:
    """Return the columns of its table that `rule` reads, in `t` or in other rows, in the table's order."""
    tree, table_name = rule.query.tree, rule.table.name.table.lower()
    own_names = {ROWS_IN_SCOPE, *(table_name + suffix for suffix in ("", CURRENT_SUFFIX, CLEAN_SUFFIX))}
    own_tables = [table for table in tree.find_all(exp.Table) if table.name.lower() in own_names]
    relations = [*own_tables, *(_list_derived_relations(tree) if own_tables else ())]
    own_aliases = {"t", *(relation.alias_or_name.lower() for relation in relations)}
    other_aliases = {table.alias_or_name.lower() for table in tree.find_all(exp.Table)} - own_aliases
    if rule.reads_table_through_view or tree.find(exp.Columns) or any(map(_reads_unnamed_columns, own_tables)):
        return tuple(rule.schema.columns)
    joins = tree.find_all(exp.Join) if own_tables else ()
    names = {column.name.lower() for join in joins for column in join.args.get("using") or ()}
    for column in tree.find_all(exp.Column):
        first, *rest = (part.name.lower() for part in column.parts)
        if first in own_aliases and (rest or not rule.schema.find_column(first)):
            names.add(rest[0] if rest else "*")
        elif not rest or first not in other_aliases:
            names.update([first, *rest[1:]])  # a column, a struct's field, or schema.table.column
    return tuple(name for name in rule.schema.columns if "*" in names or name.lower() in names)


def _list_derived_relations(tree: exp.Expr) -> list[exp.Expr]:
    """Return the subqueries and CTE references of `tree`, which can pass on a table's columns under their own alias."""
    cte_names = {cte.alias.lower() for cte in tree.find_all(exp.CTE)}
    references = (table for table in tree.find_all(exp.Table) if not table.db and table.name.lower() in cte_names)
    return [*references, *tree.find_all(exp.Subquery, exp.Lateral)]


def _reads_unnamed_columns(node: exp.Expr) -> bool:
    """Return whether the relation `node`, or a `SELECT *` of it, is renamed or compared by position."""
    select = node.parent_select
    if node.alias_column_names or (select and any(join.method == "NATURAL" for join in select.args.get("joins") or ())):
        return True
    if not (select and select.is_star and select.parent) or isinstance(select.parent, exp.Exists):
        return False
    is_compared = select.args.get("distinct") or isinstance(select.parent, exp.Except | exp.Intersect)
    return bool(is_compared) or _reads_unnamed_columns(select.parent)


def list_digest_columns(rule: CompiledRule) -> list[str]:
    """Return the columns whose values a waiver of `rule` covers. The list is never empty, since it has the key."""
    if rule.config.is_table_level:
        return [TABLE_LEVEL_MARKER]
    audit_columns = {name.lower() for name in rule.table.audit_columns}
    return sorted({name.lower() for name in list_read_columns(rule)} - audit_columns | set(rule.key_columns))


def build_row_query(rules: Sequence[CompiledRule], columns: Iterable[str] = ()) -> KeyQuery:
    """Return a query for the key, `run_id` and `source_file` of a row, with the evidence of `rules` and `columns`."""
    schema = rules[0].schema
    names = [*columns, *(name for rule in rules if rule.table.evidence for name in list_read_columns(rule))]
    values = {_get_alias(schema, name): schema.qualify_column(name) for name in names if schema.find_column(name)}
    for alias, name in (("raw_run_id", RUN_ID), ("source_file", SOURCE_FILE)):
        values[alias] = schema.qualify_column(name) if schema.find_column(name) else schema.cast_to_string("NULL")
    return KeyQuery(rules[0].key, values=values)


def build_run_id(raw_run_id: str) -> str:
    """Return SQL for the run id in the expression `raw_run_id`, or for -1 if it has none."""
    return f"coalesce(TRY_CAST({raw_run_id} AS BIGINT), -1)"


def build_sample(rule: CompiledRule) -> str:
    """Return SQL for the JSON object that describes a row of `build_row_query`."""
    if not rule.table.evidence:
        return "NULL::VARCHAR"
    aliases = {name: quote_identifier(_get_alias(rule.schema, name)) for name in list_read_columns(rule)}
    fields = ", ".join(f"{quote_literal(name)}: {alias}" for name, alias in aliases.items())
    return f"to_json({{{fields}}})::VARCHAR" if fields else "'{}'"


def build_evidence_query(rule: CompiledRule, rows_query: str, repeated_keys_query: str | None) -> str:
    """Return a query for the `row_count`, `samples` and `source_files` of each `key` of `rows_query`.

    Aggregating strings is slow, so that is done only for the keys of `repeated_keys_query`, which have several rows.
    """
    rows = f"SELECT key, 1 AS row_count, {build_sample(rule)} AS samples, source_file::VARCHAR AS source_files"
    rows = f"{rows} FROM ({rows_query})"
    if not repeated_keys_query:
        return rows
    return f"""FROM ({rows}) a ANTI JOIN ({repeated_keys_query}) b ON {SAME_KEY}
        UNION ALL SELECT key, count(*), array_to_string(min(samples, {_MAX_SAMPLES}), ','),
            string_agg(DISTINCT source_files, chr(10))
        FROM ({rows}) a SEMI JOIN ({repeated_keys_query}) b ON {SAME_KEY} GROUP BY key"""


def build_digest(rule: CompiledRule, columns: Sequence[str], *, of_table_row: bool = False) -> str:
    """Return SQL for the digest of `columns` in a row of `build_row_query`, or with `of_table_row` in the row `t`."""
    schema, strings = rule.schema, [quote_literal(json.dumps(rule.key_columns))]
    for name in columns:
        value = "NULL"
        if schema.find_column(name):
            value = schema.qualify_column(name) if of_table_row else quote_identifier(_get_alias(schema, name))
        strings.append(normalize_value(f"{value}::VARCHAR", schema.get_type(name)))
    return f"md5(to_json([{', '.join(strings)}]))"


def normalize_value(string: str, dtype: str | None) -> str:
    """Return SQL that removes from `string`, a value of `dtype`, what widening an integer or a date has added."""
    if dtype and dtype.startswith(("DECIMAL", "DOUBLE", "FLOAT", "TIMESTAMP")):
        return rf"regexp_replace({string}, '\.0+$|(\.\d*[1-9])0+$| 00:00:00$', '\1')"
    return string


def _get_alias(schema: TableSchema, column: str) -> str:
    return f"column {list(schema.columns).index(schema.find_column(column) or column)}"
