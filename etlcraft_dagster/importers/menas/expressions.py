"""Converts Menas filters to SQL conditions, and Spark SQL defaults to YAML values."""

import re
from typing import Any

from sqlglot import exp, parse_one
from sqlglot.errors import SqlglotError

from etlcraft_dagster.config.yaml.writer import ExplicitValue
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.importers.menas.models import Filter

_NUMERIC_TYPES = ("byte", "tinyint", "short", "smallint", "int", "long", "bigint", "float", "double", "decimal")


def build_filter_sql(menas_filter: Filter) -> str:
    """Return `menas_filter` as a DuckDB condition."""
    return _build_condition(menas_filter).sql("duckdb")


def parse_default_value(expression: str) -> Any:
    """Return the YAML value of the constant Spark SQL `expression`."""
    try:
        return _evaluate_constant(parse_one(expression, dialect="spark"))
    except (SqlglotError, RecursionError, AttributeError, IndexError, KeyError, TypeError, ValueError):
        raise DefinitionError(f"{expression} is not a constant") from None


def _build_condition(menas_filter: Filter) -> exp.Expr:
    column = exp.column(menas_filter.column_name)
    match menas_filter.type_name:
        case "EqualsFilter":
            return column.eq(_build_literal(menas_filter))
        case "DiffersFilter":
            return column.neq(_build_literal(menas_filter))
        case "IsNullFilter":
            return column.is_(exp.null())
        case "NotFilter" if menas_filter.input_filter:
            return exp.not_(exp.paren(_build_condition(menas_filter.input_filter)))
        case "AndJoinedFilters" | "OrJoinedFilters":
            combine = exp.and_ if menas_filter.type_name == "AndJoinedFilters" else exp.or_
            return (
                combine(*map(_build_condition, menas_filter.filter_items)) if menas_filter.filter_items else exp.true()
            )
    raise DefinitionError(f"the filter type '{menas_filter.type_name}' is unknown")


def _build_literal(menas_filter: Filter) -> exp.Expr:
    value, value_type = menas_filter.value, menas_filter.value_type.lower()
    if value_type.startswith(_NUMERIC_TYPES) and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value):
        return exp.Literal.number(value)
    if value_type == "boolean" and value.lower() in ("true", "false"):
        return exp.Boolean(this=value.lower() == "true")
    return (
        exp.cast(exp.Literal.string(value), value_type)
        if value_type in ("date", "timestamp")
        else exp.Literal.string(value)
    )


def _evaluate_constant(node: exp.Expr) -> Any:
    match node:
        case exp.Null():
            return ExplicitValue(None)
        case exp.Boolean() | exp.Literal():
            return node.this
        case exp.Neg() if node.this.is_number:
            return str(node.to_py())
        case exp.Paren() | exp.Cast() | exp.TsOrDsToDate() if not node.args.get("format"):
            return _evaluate_constant(node.this)
        case exp.Array():
            return ExplicitValue([_evaluate_constant(item) for item in node.expressions])
        case exp.Struct() if all(isinstance(field, exp.PropertyEQ) for field in node.expressions):
            return {field.name: _evaluate_constant(field.expression) for field in node.expressions}
    raise ValueError
