"""Finds constructs in a rule's syntax tree that would make it flag every row, or none."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

import duckdb
from sqlglot import exp

from etlcraft_dagster.business_rules.backends.conditions import references_evaluated_row
from etlcraft_dagster.errors import Problem

_FILTER_CLAUSES = ("where", "having", "qualify", "offset")
_JOIN_CLAUSES = ("joins", "laterals")
_AGGREGATE_MACROS = {"geomean", "geometric_mean", "wavg", "weighted_avg", "json_group_array", "json_group_object"}
_FLAGS_EVERY_KEY = "always yields a row, so every key would be flagged."
_WHERE_HINT = "Write 'SELECT 1 WHERE <condition>'."


def find_lint_errors(tree: exp.Expr) -> Iterator[Problem]:
    """Yield each reason why the rule `tree` would flag every row."""
    sources = tree.find_all(exp.Table, exp.Subquery, exp.Unnest, exp.Lateral, exp.Values)
    if any((item.alias or (item.name if isinstance(item, exp.Table) else "")).lower() == "t" for item in sources):
        yield Problem("a table has the alias 't', which hides the evaluated row.", hint="Give it another alias.")
    if isinstance(tree, exp.Values) and tree.find(exp.Column):
        yield Problem(f"VALUES {_FLAGS_EVERY_KEY}", hint=_WHERE_HINT)
    for select in _find_output_selects(tree, {}):
        if _is_ungrouped_aggregate(select) and not any(map(select.args.get, ("having", "qualify", "offset"))):
            hint = "Put the condition in HAVING, as in 'HAVING count(*) > 1'."
            yield Problem(f"an aggregate without GROUP BY {_FLAGS_EVERY_KEY}", hint=hint)
        elif _selects_unfiltered_condition(select):
            yield Problem(f"it selects a condition and has no WHERE. That {_FLAGS_EVERY_KEY}", hint=_WHERE_HINT)


def find_lint_warnings(
    tree: exp.Expr, is_nullable: Callable[[exp.Select, exp.Column], bool], *, is_correlated: bool
) -> Iterator[Problem]:
    """Yield the constructs of `tree` that are valid but probably unintended."""
    for node in tree.find_all(exp.In):
        parent = node.parent.parent if isinstance(node.parent, exp.Paren) else node.parent
        select = subquery.unnest() if isinstance(parent, exp.Not) and (subquery := node.args.get("query")) else None
        if not isinstance(select, exp.Select) or not isinstance(column := select.selects[0].unalias(), exp.Column):
            continue
        if is_nullable(select, column) and not _excludes_nulls(select, column):
            yield Problem(f"NOT IN flags nothing if '{column.name}' has a null.", hint="Use NOT EXISTS.")
    if any(isinstance(null.parent, exp.EQ | exp.NEQ | exp.In) for null in tree.find_all(exp.Null)):
        yield Problem("a comparison with NULL is never true.", hint="Write IS NULL or IS NOT NULL.")
    if is_correlated and any(
        _is_condition(item) for select in _find_output_selects(tree, {}) for item in select.selects
    ):
        yield Problem("it selects a condition, but any row is a violation, even a false one.", hint="Move it to WHERE.")


def _excludes_nulls(select: exp.Select, column: exp.Column) -> bool:
    return bool(select.args.get("where")) and any(
        test.this.name.lower() == column.name.lower() and (isinstance(test.parent, exp.Not) or test.args.get("negate"))
        for test in select.args["where"].find_all(exp.Is)
    )


def _find_output_selects(query: exp.Expr, ctes: Mapping[str, exp.Expr]) -> Iterator[exp.Select]:
    """Yield the SELECTs whose rows all reach the result of `query`. `ctes` are those that `query` can read."""
    if isinstance(query, exp.Query):
        ctes = {**ctes, **{cte.alias.lower(): cte.this for cte in query.ctes}}
    if isinstance(query, exp.Subquery):
        yield from _find_output_selects(query.this, ctes)
    elif isinstance(query, exp.Union):
        yield from _find_output_selects(query.left, ctes)
        yield from _find_output_selects(query.right, ctes)
    elif isinstance(query, exp.Select):
        yield query
        if (source := query.args.get("from_")) and not any(map(query.args.get, (*_FILTER_CLAUSES, *_JOIN_CLAUSES))):
            yield from _find_output_selects(source.this, ctes)
    elif isinstance(query, exp.Table) and not query.db and (name := query.name.lower()) in ctes:
        yield from _find_output_selects(ctes[name], {alias: cte for alias, cte in ctes.items() if alias != name})


def _is_ungrouped_aggregate(select: exp.Select) -> bool:
    if not any(map(_contains_aggregate, [*select.selects, select.args.get("order") or exp.Null()])):
        return False
    if not (group := select.args.get("group")):
        return True
    if group.args.get("all"):
        return not any(item.find(exp.Column) for item in select.selects if not _contains_aggregate(item))
    # ROLLUP, CUBE and () each have a grand total among their groups.
    return all(isinstance(item, exp.Rollup | exp.Cube) or item.sql() == "()" for item in group.iter_expressions())


def _contains_aggregate(expression: exp.Expr) -> bool:
    return any(map(is_aggregate, expression.walk(prune=lambda node: isinstance(node, exp.Query | exp.Window))))


def is_aggregate(node: exp.Expr) -> bool:
    if isinstance(node, exp.Anonymous):
        return node.name.lower() in _list_duckdb_aggregates()
    # SQLite's max(a, b) is a scalar function.
    return isinstance(node, exp.AggFunc) and not (isinstance(node, exp.Max | exp.Min) and node.expressions)


@cache
def _list_duckdb_aggregates() -> set[str]:
    """Return the names of DuckDB's aggregate functions, many of which sqlglot does not classify as such."""
    with duckdb.connect() as connection:
        names = connection.execute("SELECT function_name FROM duckdb_functions() WHERE function_type = 'aggregate'")
        return _AGGREGATE_MACROS | {name for (name,) in names.fetchall()}


def _selects_unfiltered_condition(select: exp.Select) -> bool:
    if any(map(select.args.get, _FILTER_CLAUSES)) or any(item.find(exp.Explode, exp.Unnest) for item in select.selects):
        return False
    if not select.args.get("from_"):
        return any(item.find(exp.Column, exp.Query) for item in select.selects)
    # A join or a subquery may correlate the input with the evaluated row, with or without the qualifier `t`.
    is_correlated = select.root().find(exp.Where) or any(
        references_evaluated_row(clause) for clause in select.iter_expressions() if clause.arg_key != "expressions"
    )
    if not is_correlated and any(map(references_evaluated_row, select.selects)):
        return True
    return not any(map(select.args.get, _JOIN_CLAUSES)) and any(map(_is_condition, select.selects))


def _is_condition(projection: exp.Expr) -> bool:
    return isinstance(projection.unalias().unnest(), exp.Predicate | exp.Connector | exp.Not | exp.Case | exp.If)
