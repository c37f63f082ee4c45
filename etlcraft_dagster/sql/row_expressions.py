"""Parses the SQL of an `expression` rule, and rejects what the rule cannot evaluate exactly."""

from functools import cache

from sqlglot import exp

from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.parser import parse_query

_MAX_DEPTH = 100  # the evaluator recurses for each level
_SUPPORTED_SYNTAX = (
    "+ - * / // % ||, comparisons, AND, OR, NOT, IS, IN, BETWEEN, LIKE, CASE, CAST, TRY_CAST, abs, ceil, coalesce, "
    "concat, concat_ws, contains, date_trunc, day, ends_with, extract, floor, greatest, hour, if, ifnull, least, left, "
    "length, lower, lpad, ltrim, minute, month, nullif, replace, right, round, rpad, rtrim, split_part, starts_with, "
    "substring, trim, upper, year"
)
# The arguments that are evaluated for each node type. Any other argument would change the result, so it is rejected.
_SUPPORTED_ARGUMENTS: dict[type[exp.Expr], tuple[str, ...]] = {
    **dict.fromkeys((exp.Paren, exp.Not, exp.Neg, exp.Abs, exp.Floor, exp.Ceil, exp.Null, exp.Boolean), ("this",)),
    **dict.fromkeys((exp.Lower, exp.Upper, exp.Length, exp.Var, exp.DataTypeParam), ("this",)),
    **dict.fromkeys((exp.Year, exp.Month, exp.Day, exp.Hour, exp.Minute), ("this",)),
    **dict.fromkeys((exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.And, exp.Or), ("this", "expression")),
    **dict.fromkeys((exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE), ("this", "expression")),
    **dict.fromkeys((exp.Is, exp.NullSafeEQ, exp.NullSafeNEQ, exp.Nullif, exp.Extract), ("this", "expression")),
    **dict.fromkeys((exp.StartsWith, exp.EndsWith, exp.Contains, exp.Left, exp.Right), ("this", "expression")),
    **dict.fromkeys((exp.In, exp.Coalesce, exp.DataType), ("this", "expressions")),
    **dict.fromkeys((exp.Greatest, exp.Least), ("this", "expressions", "ignore_nulls")),
    **dict.fromkeys((exp.Concat, exp.ConcatWs), ("expressions", "safe", "coalesce")),
    **dict.fromkeys((exp.Cast, exp.TryCast), ("this", "to", "safe")),
    **dict.fromkeys((exp.TimestampTrunc, exp.DateTrunc), ("this", "unit")),
    exp.Between: ("this", "low", "high"),
    exp.Case: ("this", "ifs", "default"),
    exp.Column: ("this",),
    exp.DPipe: ("this", "expression", "safe"),
    exp.Identifier: ("this", "quoted"),
    exp.If: ("this", "true", "false"),
    exp.Like: ("this", "expression", "negate"),
    exp.Literal: ("this", "is_string"),
    exp.Pad: ("this", "expression", "fill_pattern", "is_left"),
    exp.Replace: ("this", "expression", "replacement"),
    exp.Round: ("this", "decimals"),
    exp.SplitPart: ("this", "delimiter", "part_index"),
    exp.Substring: ("this", "start", "length"),
    exp.Trim: ("this", "expression", "position"),
}


@cache
def parse_row_expression(sql: str) -> exp.Expr:
    """Return the shared, read-only tree of the expression `sql`, in which a column's name is its dotted path."""
    query = parse_query(f"SELECT {sql}").tree
    if [name for name, clause in query.args.items() if clause] != ["expressions"] or len(query.expressions) != 1:
        raise DefinitionError("'sql' must be one expression, without SELECT or FROM.", hint="Example: lower(code).")
    if multi_row_node := query.find(exp.Window, exp.AggFunc):
        category = "a window function" if isinstance(multi_row_node, exp.Window) else "an aggregate"
        hint = "An expression reads one row. Compute this in a table whose source is 'sql'."
        raise DefinitionError(f"{multi_row_node.sql('duckdb')} is {category}.", hint=hint)
    tree: exp.Expr = query.expressions[0].transform(_join_column_path)
    for node in tree.walk():
        if node.depth > _MAX_DEPTH:
            raise DefinitionError(f"the expression is over {_MAX_DEPTH} levels deep.", hint="Split it into two rules.")
        arguments = {name for name, value in node.args.items() if value}
        if type(node) not in _SUPPORTED_ARGUMENTS or arguments.difference(_SUPPORTED_ARGUMENTS[type(node)]):
            hint = f"Supported: {_SUPPORTED_SYNTAX}. For anything else, use a table whose source is 'sql'."
            raise DefinitionError(f"{node.sql('duckdb')} is not supported in an expression.", hint=hint)
    return tree


def list_expression_columns(sql: str) -> tuple[str, ...]:
    """Return the distinct column paths that the expression `sql` reads, from left to right."""
    return tuple(dict.fromkeys(column.name for column in parse_row_expression(sql).find_all(exp.Column, bfs=False)))


def _join_column_path(node: exp.Expr) -> exp.Expr:
    """Return `a.b.c` as one column with that name, and any other `node` unchanged."""
    if not isinstance(node, exp.Column | exp.Dot):
        return node
    if not all(isinstance(part, exp.Column | exp.Dot | exp.Identifier) for part in node.walk()):
        return node
    return exp.column(".".join(part.name for part in node.parts))
