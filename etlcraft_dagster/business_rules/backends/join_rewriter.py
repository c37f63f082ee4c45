"""Rewrites two common forms of correlated subquery as joins.

DuckDB evaluates a correlation that is more than an equality by first collecting the distinct values of `t` that it
uses. On a whole large table, that takes two to four times as long as the join.
"""

from dataclasses import dataclass

from sqlglot import exp

from etlcraft_dagster.business_rules.backends.conditions import get_clause_names, references_evaluated_row
from etlcraft_dagster.business_rules.backends.table_schema import TableSchema

type _JoinKey = tuple[exp.Column, exp.Column]
"""A column of the lookup table, and the column of `t` that it equals."""

_AGGREGATES = (exp.Count, exp.Sum, exp.Min, exp.Max, exp.Avg)
# The join is generated from the syntax tree, so it may have only nodes that sqlglot writes with the same meaning.
_SAFE_NODES = (
    *(exp.Select, exp.From, exp.Where, exp.Group, exp.Having, exp.Table, exp.TableAlias, exp.Identifier),
    *(exp.Column, exp.Literal, exp.Null, exp.Boolean, exp.Paren, exp.And, exp.Or, exp.Not, exp.Between, exp.In),
    *(exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Is, exp.NullSafeEQ, exp.NullSafeNEQ, exp.Like),
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Neg, exp.Abs, exp.Coalesce, exp.Lower, exp.Upper, exp.Distinct, exp.Star),
    *_AGGREGATES,
)


@dataclass(frozen=True)
class Join:
    """The `clause` that follows `FROM <table> t`, and the `condition` that selects the violating rows."""

    clause: str
    condition: str | None = None
    lookup_columns: tuple[str, ...] = ()
    """For a semi join, the lookup table's join columns. The join is fast only if one of them is selective."""


def rewrite_as_join(tree: exp.Expr, schema: TableSchema, lookup: TableSchema) -> Join | None:
    """Return the join if `tree` is `SELECT 1 FROM <lookup> WHERE <column> = t.<column> AND … [HAVING …]`."""
    clauses = get_clause_names(tree) - {"group", "having"}
    if clauses != {"expressions", "from_", "where"} or not all(type(node) in _SAFE_NODES for node in tree.walk()):
        return None
    source = tree.args["from_"].this
    if not all(isinstance(item, exp.Literal) for item in tree.expressions) or source.alias_column_names:
        return None
    aliases = ("t", source.alias_or_name.lower())
    if any(column.db or column.is_star or column.table.lower() not in aliases for column in tree.find_all(exp.Column)):
        return None
    where = tree.args["where"].this.unnest()
    conjuncts = list(where.flatten()) if isinstance(where, exp.And) else [where]
    join_keys = [join_key for conjunct in conjuncts if (join_key := _parse_join_key(conjunct, schema, lookup))]
    filters = [conjunct for conjunct in conjuncts if not _parse_join_key(conjunct, schema, lookup)]
    if join_keys and tree.args.get("having"):
        return _build_aggregate_join(tree, join_keys, filters)
    if not join_keys or tree.args.get("group") or not any(map(references_evaluated_row, filters)):
        return None
    return Join(f"SEMI JOIN {_render(source)} ON {_render(where)}", None, tuple(column.name for column, _ in join_keys))


def _parse_join_key(condition: exp.Expr, schema: TableSchema, lookup: TableSchema) -> _JoinKey | None:
    """Return the join key if `condition` equates a column of `lookup` with a column of `t` of the same type."""
    operands = [condition.left, condition.right] if isinstance(condition, exp.EQ) else []
    columns = sorted((item for item in operands if isinstance(item, exp.Column)), key=references_evaluated_row)
    if [references_evaluated_row(column) for column in columns] != [False, True]:
        return None
    lookup_type = lookup.get_type(columns[0].name)
    return (columns[0], columns[1]) if lookup_type and lookup_type == schema.get_type(columns[1].name) else None


def _build_aggregate_join(tree: exp.Expr, join_keys: list[_JoinKey], filters: list[exp.Expr]) -> Join | None:
    """Return a join that aggregates the lookup table once for each value of `join_keys`, if that is equivalent."""
    having, group = tree.args["having"].this, tree.args.get("group")
    aggregates = list(having.find_all(*_AGGREGATES))
    lookup_columns = [column for column, _ in join_keys]
    unaggregated = (column for column in having.find_all(exp.Column) if not column.find_ancestor(*_AGGREGATES))
    if (
        not aggregates
        or any(map(references_evaluated_row, [*filters, *aggregates]))
        or not all(map(references_evaluated_row, unaggregated))
        or (group and not (group.expressions and all(item in lookup_columns for item in group.iter_expressions())))
    ):
        return None

    def replace_aggregate(node: exp.Expr) -> exp.Expr:
        if node not in aggregates:
            return node
        total = exp.column(f"total {aggregates.index(node)}", "totals", quoted=True)
        # Without GROUP BY, zero matching rows still form one group: its count is 0 and its other aggregates are null.
        return exp.func("coalesce", total, 0) if isinstance(node, exp.Count) and not group else total

    columns = [f'{_render(column)} AS "match {index}"' for index, column in enumerate(lookup_columns)]
    columns += [f'{_render(aggregate)} AS "total {index}"' for index, aggregate in enumerate(aggregates)]
    where = " AND ".join(f"({_render(condition)})" for condition in filters) or "true"
    source, group_by = _render(tree.args["from_"].this), ", ".join(map(_render, lookup_columns))
    totals = f"SELECT {', '.join(columns)} FROM {source} WHERE {where} GROUP BY {group_by}"
    on = " AND ".join(f'totals."match {index}" = {_render(column)}' for index, (_, column) in enumerate(join_keys))
    clause = f"{'' if group else 'LEFT '}JOIN ({totals}) totals ON {on}"
    return Join(clause, _render(having.transform(replace_aggregate)))


def _render(expression: exp.Expr) -> str:
    return expression.sql("duckdb", comments=False)
