"""Evaluates a SQL expression on whole columns, tracking the rows on which it fails.

`pl.sql_expr` cannot do this: it wraps around on integer overflow and raises for the whole batch on one invalid cast.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import partial, reduce
from typing import NamedTuple

import polars as pl
from sqlglot import exp

from etlcraft_dagster.casting import can_cast, cast_series, format_type_name, get_polars_type, parse_constant
from etlcraft_dagster.casting.dtypes import normalize_dtype
from etlcraft_dagster.config.models.column_types import MAX_PRECISION, normalize_type_name
from etlcraft_dagster.conformance.expression.functions import Function, format_operand, get_string, resolve_function
from etlcraft_dagster.conformance.expression.operands import (
    OperandError,
    build_decimal_type,
    build_type_error,
    cast_implicitly,
    find_common_type,
    require_type,
    select_series,
)
from etlcraft_dagster.conformance.steps import OperationResult
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.row_expressions import list_expression_columns, parse_row_expression

_COMPARISONS = {
    "eq": operator.eq,
    "neq": operator.ne,
    "lt": operator.lt,
    "lte": operator.le,
    "gt": operator.gt,
    "gte": operator.ge,
}


class _Result(NamedTuple):
    values: pl.Series
    """Null wherever `error_mask` is true."""
    error_mask: pl.Series | None = None
    is_string_literal: bool = False


def evaluate_row_expression(sql: str, spark: bool, *inputs: pl.Series) -> OperationResult:
    """Evaluate `sql` on `inputs`, the columns of `list_expression_columns`. `spark` selects Spark's casts.

    The result type and any `DefinitionError` depend only on the types of `inputs`, so an empty batch validates `sql`.
    """
    columns = dict(zip(list_expression_columns(sql), inputs, strict=True))
    result = _Evaluator(columns, spark).evaluate_node(parse_row_expression(sql))
    return OperationResult([result.values], result.error_mask)


class _Evaluator(NamedTuple):
    columns: Mapping[str, pl.Series]
    spark: bool

    def evaluate_node(self, node: exp.Expr) -> _Result:
        try:
            return self._dispatch_node(node)
        except OperandError as error:
            problem = error.problems[0]
            raise DefinitionError(f"{node.sql('duckdb')} {problem.message}", hint=problem.hint) from None

    def _evaluate_nodes(self, *nodes: exp.Expr) -> list[_Result]:
        return list(map(self.evaluate_node, nodes))

    def _dispatch_node(self, node: exp.Expr) -> _Result:
        match node:
            case exp.Paren():
                return self.evaluate_node(node.this)
            case exp.Column():
                return _apply_strict(_normalize_column, _Result(self.columns[node.name]))
            case exp.Null() | exp.Boolean():
                return _Result(pl.Series([node.this]))
            case exp.Literal():
                return (
                    _Result(pl.Series([node.name]), None, True) if node.is_string else _Result(_parse_number(node.name))
                )
            case exp.Cast():
                operand = self.evaluate_node(node.this)
                result = _apply_strict(partial(self._cast_values, node.to), operand)
                return result._replace(error_mask=operand.error_mask) if isinstance(node, exp.TryCast) else result
            case exp.And() | exp.Or():
                return _combine_conditions(node.key, self._evaluate_nodes(node.this, node.expression))
            case exp.EQ() | exp.NEQ() | exp.LT() | exp.LTE() | exp.GT() | exp.GTE():
                return _compare_operands(node.key, *self._evaluate_nodes(node.this, node.expression))
            case exp.Is() if isinstance(node.expression, exp.Null):
                return _apply_nullable(pl.Series.is_null, self.evaluate_node(node.this))
            case exp.Is() | exp.NullSafeEQ() | exp.NullSafeNEQ():
                compare = pl.Expr.ne_missing if isinstance(node, exp.NullSafeNEQ) else pl.Expr.eq_missing
                operands = _unify_comparable(self._evaluate_nodes(node.this, node.expression))
                return _apply_nullable(partial(select_series, compare), *operands)
            case exp.In():
                operand, *items = _unify_comparable(self._evaluate_nodes(node.this, *node.expressions))
                if not items:
                    raise OperandError("needs at least one value.")
                return _combine_conditions("or", [_compare_operands("eq", operand, item) for item in items])
            case exp.Between():
                operand, low, high = _unify_comparable(
                    self._evaluate_nodes(node.this, node.args["low"], node.args["high"])
                )
                return _combine_conditions(
                    "and", [_compare_operands("gte", operand, low), _compare_operands("lte", operand, high)]
                )
            case exp.Case() | exp.If():
                return self._evaluate_case(node)
            case exp.Coalesce():
                *operands, default = _unify_types(self._evaluate_nodes(node.this, *node.expressions))
                conditions = [_apply_nullable(pl.Series.is_not_null, operand) for operand in operands]
                return _select_branch(conditions, operands, default)
            case exp.Nullif():
                operand, other = self._evaluate_nodes(node.this, node.expression)
                null = _Result(pl.Series([None], dtype=operand.values.dtype))
                return _select_branch([_compare_operands("eq", operand, other)], [null], operand)
            case exp.Greatest() | exp.Least():
                select_extreme = partial(_select_extreme, isinstance(node, exp.Greatest))
                operands = _unify_comparable(self._evaluate_nodes(node.this, *node.expressions))
                return reduce(partial(_apply_nullable, partial(select_series, select_extreme)), operands)
            case exp.Concat() | exp.ConcatWs():
                nodes = list(node.expressions)
                separator = get_string(nodes.pop(0)) if isinstance(node, exp.ConcatWs) else ""
                if not nodes:
                    raise OperandError("needs at least one value.")
                return _apply_nullable(partial(_concatenate_values, separator), *self._evaluate_nodes(*nodes))
            case _:
                function, nodes = resolve_function(node)
                return _apply_strict(function, *self._evaluate_nodes(*nodes))

    def _evaluate_case(self, node: exp.Case | exp.If) -> _Result:
        branches = node.args["ifs"] if isinstance(node, exp.Case) else [node]
        conditions = self._evaluate_nodes(*(branch.this for branch in branches))
        if isinstance(node, exp.Case) and node.this:
            conditions = list(map(partial(_compare_operands, "eq", self.evaluate_node(node.this)), conditions))
        default_node = node.args.get("default") or node.args.get("false") or exp.Null()
        *results, default = _unify_types(
            self._evaluate_nodes(*(branch.args["true"] for branch in branches), default_node)
        )
        return _select_branch(conditions, results, default)

    def _cast_values(self, type_node: exp.DataType, values: pl.Series) -> pl.Series:
        try:
            dtype = get_polars_type(normalize_type_name(type_node.sql("duckdb")))
        except ValueError as error:
            raise OperandError(f"has an invalid type: {error}") from None
        is_numeric = values.dtype.is_numeric() and dtype.is_numeric()
        if not is_numeric and not can_cast(values.dtype, dtype, spark=self.spark):
            message = f"cannot cast {format_type_name(values.dtype)} to {format_type_name(dtype)}."
            raise OperandError(message, hint="Cast it to string first, and then cast that string.")
        return cast_series(values, dtype, spark=self.spark)


def _normalize_column(values: pl.Series) -> pl.Series:
    if values.dtype in (pl.UInt64, pl.Int128, pl.UInt128):  # wider than a long
        return values.cast(pl.Decimal(MAX_PRECISION, 0), strict=False)
    return cast_series(values, normalize_dtype(values.dtype, keep_nanoseconds=True))


def _parse_number(literal: str) -> pl.Series:
    """Return `literal` as a long or a decimal, or as a double if it has an exponent or over 38 digits."""
    integer, point, fraction = literal.partition(".")
    integer_digits = len(integer.lstrip("0"))
    if "e" in literal.lower() or integer_digits + len(fraction) > MAX_PRECISION:
        return parse_constant(literal, pl.Float64(), spark=True)
    is_long = not point and Decimal(literal) < 2**63
    return parse_constant(literal, pl.Int64() if is_long else build_decimal_type(integer_digits, len(fraction)))


def _merge_error_masks(masks: Iterable[pl.Series | None]) -> pl.Series | None:
    present = [mask for mask in masks if mask is not None]
    return reduce(operator.or_, present) if present else None


def _apply_strict(function: Function, *operands: _Result) -> _Result:
    """Apply `function`, which propagates nulls. A row fails if its result is null although no operand is."""
    values = function(*(operand.values for operand in operands))
    masks = [operand.error_mask for operand in operands]
    if values.null_count() > max(operand.values.null_count() for operand in operands):
        masks.append(reduce(operator.and_, (operand.values.is_not_null() for operand in operands), values.is_null()))
    return _Result(values, _merge_error_masks(masks))


def _apply_nullable(function: Function, *operands: _Result) -> _Result:
    """Apply `function`, which accepts nulls and cannot fail, keeping the failures of `operands`."""
    values = function(*(operand.values for operand in operands))
    if (error_mask := _merge_error_masks(operand.error_mask for operand in operands)) is None:
        return _Result(values)
    return _Result(
        select_series(lambda value, has_error: pl.when(~has_error).then(value), values, error_mask), error_mask
    )


def _unify_types(operands: Sequence[_Result]) -> list[_Result]:
    """Cast `operands` to their common type. A string literal is parsed as the type of the other operands."""
    dtype = find_common_type(*(operand.values.dtype for operand in operands if not operand.is_string_literal))
    if dtype == pl.Null and any(operand.is_string_literal for operand in operands):
        dtype = pl.String()
    return [
        _Result(parse_constant(operand.values.item(), dtype))
        if operand.is_string_literal
        else _apply_strict(partial(cast_implicitly, dtype=dtype), operand)
        for operand in operands
    ]


def _unify_comparable(operands: Sequence[_Result]) -> list[_Result]:
    unified = _unify_types(operands)
    if (dtype := unified[0].values.dtype).is_nested():
        raise build_type_error("values that are not arrays or structs", dtype)
    return unified


def _compare_operands(comparison: str, left: _Result, right: _Result) -> _Result:
    return _apply_strict(partial(select_series, _COMPARISONS[comparison]), *_unify_comparable([left, right]))


def _combine_conditions(connective: str, conditions: Sequence[_Result]) -> _Result:
    """Combine `conditions` with the `connective` "and" or "or". A failure is ignored if another condition decides."""
    operands = (require_type(condition.values, pl.Boolean()) for condition in conditions)
    values = reduce(operator.and_ if connective == "and" else operator.or_, operands)
    error_mask = _merge_error_masks(condition.error_mask for condition in conditions)
    return _Result(values, None if error_mask is None else error_mask & values.is_null())


def _select_branch(conditions: Sequence[_Result], branches: Sequence[_Result], default: _Result) -> _Result:
    """Return the first of `branches` whose condition is true, or `default`. Failures of other branches are ignored."""

    def select_values(condition: pl.Series, if_true: pl.Series, if_false: pl.Series) -> pl.Series:
        return select_series(
            lambda test, *values: pl.when(test).then(values[0]).otherwise(values[1]), condition, if_true, if_false
        )

    result = default
    for condition, branch in reversed(list(zip(conditions, branches, strict=True))):
        is_selected, error_mask = require_type(condition.values, pl.Boolean()), None
        if branch.error_mask is not None or result.error_mask is not None:
            masks = (pl.Series([False]) if mask is None else mask for mask in (branch.error_mask, result.error_mask))
            error_mask = select_values(is_selected, *masks)
        selected = _Result(select_values(is_selected, branch.values, result.values), error_mask)
        result = _apply_nullable(lambda values, _: values, selected, condition)
    return result


def _select_extreme(is_greatest: bool, left: pl.Expr, right: pl.Expr) -> pl.Expr:
    """Return the greater or lesser non-null operand. Unlike `pl.max_horizontal`, this orders NaN above all numbers."""
    return pl.when(right.is_null() | (left >= right if is_greatest else left <= right)).then(left).otherwise(right)


def _concatenate_values(separator: str, *operands: pl.Series) -> pl.Series:
    concatenate = partial(pl.concat_str, separator=separator, ignore_nulls=True)
    return select_series(concatenate, *map(format_operand, operands))
