"""Finds the equalities through which a rule's result for the row `t` depends on the rows of another table."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlglot import exp

from etlcraft_dagster.business_rules.backends.conditions import get_clause_names
from etlcraft_dagster.business_rules.backends.table_schema import TableSchema
from etlcraft_dagster.sql.identifiers import TableName

# An equality is generated from the syntax tree, so it may have only nodes that sqlglot writes with the same meaning.
_OPERAND_NODES = (
    *(exp.Column, exp.Identifier, exp.Literal, exp.Paren, exp.Cast, exp.TryCast, exp.DataType, exp.DataTypeParam),
    *(exp.Lower, exp.Upper, exp.Trim, exp.Coalesce, exp.Add, exp.Sub, exp.Neg, exp.Abs),
)


class Equality(NamedTuple):
    """Compares an expression on the row `lookup` with an expression on `t`."""

    sql: str
    lookup_columns: frozenset[str]
    is_between_columns: bool
    same_column: str | None
    """The column's name, if both operands are just a column of that name."""


type Correlation = tuple[Equality, ...]
"""A lookup row that fails one of these equalities has no effect on the result for `t`."""


def find_correlations(tree: exp.Expr, schema: TableSchema, lookup: TableSchema) -> list[tuple[exp.Table, Correlation]]:
    """Return each use of `lookup` in `tree`, a rule on `schema`, with its correlation, which is empty if unproven."""
    tables = (table for table in tree.find_all(exp.Table) if TableName(table.db or "main", table.name) == lookup.name)
    return [(table, tuple(_find_equalities(table, schema, lookup))) for table in tables]


def build_semi_joins(relation: str, equalities: Sequence[Equality]) -> str:
    """Return a join to the aliased `relation` for each of `equalities`, since DuckDB pushes only those into a scan."""
    return " ".join(f"SEMI JOIN {relation} ON {equality.sql}" for equality in equalities)


def _find_equalities(table: exp.Table, schema: TableSchema, lookup: TableSchema) -> Iterator[Equality]:
    source = _find_source(table)
    clause = source and source.parent
    if not source or not clause or not isinstance(select := clause.parent, exp.Select):
        return
    joins = select.args.get("joins") or []
    # WHERE precedes aggregation, so a row that it rejects has no effect, unless a join pairs rows in another way.
    if _is_row_alias_shadowed(select) or not all(map(_is_inner_or_left_join, joins)) or clause.args.get("side"):
        return
    where = select.args.get("where")
    conditions = [where and where.this, *(join.args.get("on") for join in joins if not join.side)]
    qualifiers = {source.alias_or_name.lower(), *([] if joins else [""])}
    for conjunct in (conjunct for condition in conditions if condition for conjunct in _split_conjuncts(condition)):
        if isinstance(conjunct, exp.EQ | exp.NullSafeEQ):
            for inner, outer in ((conjunct.left, conjunct.right), (conjunct.right, conjunct.left)):
                if _reads_only(inner, lookup, qualifiers) and _reads_only(outer, schema, {"t"}):
                    yield _build_equality(inner, "=" if isinstance(conjunct, exp.EQ) else "IS NOT DISTINCT FROM", outer)


def _find_source(table: exp.Table) -> exp.Expr | None:
    """Return the FROM item that has the rows of `table` unchanged: itself, or `(SELECT * FROM <table> WHERE …)`."""
    if table.alias_column_names or not get_clause_names(table) <= {"this", "db", "catalog", "alias"}:
        return None
    select = table.parent.parent if isinstance(table.parent, exp.From) else None
    if (
        isinstance(select, exp.Select)
        and select.expressions == [exp.Star()]
        and get_clause_names(select) <= {"expressions", "from_", "where"}
        and isinstance(subquery := select.parent, exp.Subquery)
        and isinstance(subquery.parent, exp.From | exp.Join)
        and get_clause_names(subquery) == {"this", "alias"}
        and not subquery.alias_column_names
    ):
        return subquery
    return table if isinstance(table.parent, exp.From | exp.Join) else None


def _is_inner_or_left_join(join: exp.Join) -> bool:
    return not join.method and join.side in ("", "LEFT") and join.kind in ("", "INNER", "CROSS", "OUTER")


def _is_row_alias_shadowed(select: exp.Select) -> bool:
    """Return whether `t` may name something other than the evaluated row in the WHERE clause of `select`."""
    for identifier in select.root().find_all(exp.Identifier):
        parent = identifier.parent
        if identifier.name.lower() != "t" or (isinstance(parent, exp.Column) and identifier.arg_key != "this"):
            continue
        # A table's alias is visible only in its own SELECT. Any other `t` may be a struct column.
        is_table_alias = isinstance(parent, exp.TableAlias) and isinstance(parent.parent, exp.Table)
        owner = identifier.parent_select if is_table_alias and identifier.arg_key == "this" else None
        if owner is None or any(node is select for node in owner.walk()):
            return True
    return False


def _split_conjuncts(condition: exp.Expr) -> Iterator[exp.Expr]:
    pending = [condition]
    while pending:
        if isinstance(node := pending.pop(), exp.And | exp.Paren):
            pending += node.iter_expressions(reverse=True)
        else:
            yield node


def _reads_only(operand: exp.Expr, schema: TableSchema, qualifiers: set[str]) -> bool:
    """Return whether `operand` reads at least one column, and only columns of `schema` under one of `qualifiers`."""
    columns = list(operand.find_all(exp.Column))
    is_own = (not item.db and item.table.lower() in qualifiers and schema.find_column(item.name) for item in columns)
    return bool(columns) and all(is_own) and all(type(node) in _OPERAND_NODES for node in operand.walk())


def _build_equality(inner: exp.Expr, operator: str, outer: exp.Expr) -> Equality:
    names = frozenset(column.name.lower() for column in inner.find_all(exp.Column))
    is_between_columns = isinstance(inner, exp.Column) and isinstance(outer, exp.Column)
    same_column = outer.name.lower() if is_between_columns and outer.name.lower() in names else None
    sql = f"({_render_operand(inner, 'lookup')}) {operator} ({_render_operand(outer, 't')})"
    return Equality(sql, names, is_between_columns, same_column)


def _render_operand(operand: exp.Expr, alias: str) -> str:
    """Return `operand` with its columns under `alias`, in one spelling, so that rules can share the query."""
    operand = operand.copy()
    for column in list(operand.find_all(exp.Column)):
        column.set("table", exp.to_identifier(alias))
        column.this.set("quoted", True)
    return operand.sql("duckdb", comments=False)
