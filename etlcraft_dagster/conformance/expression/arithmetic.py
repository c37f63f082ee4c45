"""Checked arithmetic. A result is null on overflow or division by zero, where Polars would wrap around or raise."""

import operator
from collections.abc import Callable
from datetime import date
from itertools import product
from typing import Any

import polars as pl

from etlcraft_dagster.casting import cast_series, mask_values
from etlcraft_dagster.config.models.column_types import MAX_PRECISION
from etlcraft_dagster.conformance.expression.operands import (
    OperandError,
    build_decimal_type,
    build_type_error,
    cast_implicitly,
    find_common_type,
    get_digit_counts,
    select_series,
)

type Operator = Callable[[Any, Any], Any]

_MIN_LONG, _MAX_LONG = -(2**63), 2**63 - 1
_MAX_UNSCALED = pl.Series([10**MAX_PRECISION - 1], dtype=pl.Int128)
_MIN_UNSCALED = pl.Series([1 - 10**MAX_PRECISION], dtype=pl.Int128)


def apply_operator(operation: Operator, left: pl.Series, right: pl.Series) -> pl.Series:
    """Return `left` and `right` combined by `operation`, which is `operator.add`, `sub`, `mul` or `truediv`."""
    if pl.Date in (left.dtype, right.dtype) and operation in (operator.add, operator.sub):
        return _apply_to_dates(operation, left, right)
    dtype = _find_numeric_type(left, right)
    if operation is operator.truediv and not dtype.is_float():
        dtype = pl.Float64()
    if operation is operator.mul and dtype.is_decimal():
        return _multiply_decimals(left, right)
    left, right = cast_implicitly(left, dtype), cast_implicitly(right, dtype)
    if isinstance(dtype, pl.Decimal):
        integer_digits, scale = get_digit_counts(dtype)
        # A sum that wraps around in 128 bits has more than 38 digits, so it becomes null too.
        return _build_decimals(operation(left.to_physical(), right.to_physical()), integer_digits + 1, scale)
    return (_apply_to_floats if dtype.is_float() else _apply_to_integers)(operation, left, right)


def divide_integers(left: pl.Series, right: pl.Series, *, is_remainder: bool) -> pl.Series:
    """Return the quotient, truncated towards zero, or if `is_remainder` the remainder, which has the sign of `left`."""
    if not _find_numeric_type(left, right).is_integer():
        raise build_type_error("integers", left.dtype, right.dtype)

    def build_expression(dividend: pl.Expr, divisor: pl.Expr) -> pl.Expr:
        is_rounded_down = ((dividend % divisor != 0) & ((dividend < 0) != (divisor < 0))).cast(pl.Int64)
        if is_remainder:
            return dividend % divisor - divisor * is_rounded_down
        return pl.when((dividend != _MIN_LONG) | (divisor != -1)).then(dividend // divisor + is_rounded_down)

    return select_series(build_expression, left.cast(pl.Int64), right.cast(pl.Int64))


def negate_numbers(numbers: pl.Series, *, is_absolute: bool = False) -> pl.Series:
    """Return the negation of `numbers`, or if `is_absolute` their absolute values."""
    numbers = cast_implicitly(numbers, _find_numeric_type(numbers))
    if numbers.dtype.is_integer():
        numbers = mask_values(numbers, numbers != _MIN_LONG)
    return numbers.abs() if is_absolute else -numbers


def round_numbers(numbers: pl.Series, scale: int) -> pl.Series:
    """Round `numbers` to `scale` decimal places, with ties away from zero."""
    numbers = cast_implicitly(numbers, dtype := _find_numeric_type(numbers))
    if dtype.is_float():
        factor = pl.Series([10.0**scale])
        rounded = (numbers.cast(pl.Float64) * factor).round(mode="half_away_from_zero")
        result = _apply_to_floats(operator.truediv, rounded, factor).cast(dtype)
        return result.zip_with(result.is_finite(), numbers)
    integer_digits, current_scale = get_digit_counts(dtype)
    if scale >= current_scale:
        return numbers
    return cast_series(numbers, build_decimal_type(integer_digits + 1, scale), spark=True)


def round_to_integers(numbers: pl.Series, *, is_ceiling: bool) -> pl.Series:
    """Return the floor of `numbers`, or if `is_ceiling` their ceiling."""
    numbers = cast_implicitly(numbers, dtype := _find_numeric_type(numbers))
    if not dtype.is_decimal():
        return numbers.ceil() if is_ceiling else numbers.floor()
    integer_digits, scale = get_digit_counts(dtype)
    unscaled, divisor = numbers.to_physical(), pl.Series([10**scale], dtype=pl.Int128)
    sign = pl.Series([-1 if is_ceiling else 1], dtype=pl.Int128)
    return _build_decimals(unscaled * sign // divisor * sign, integer_digits + 1, 0)


def _find_numeric_type(*operands: pl.Series) -> pl.DataType:
    dtypes = [operand.dtype for operand in operands]
    if not all(dtype.is_numeric() or dtype == pl.Null for dtype in dtypes):
        raise build_type_error("numbers", *dtypes)
    dtype = find_common_type(*dtypes)
    return pl.Int64() if dtype.is_integer() or dtype == pl.Null else dtype


def _apply_to_integers(operation: Operator, left: pl.Series, right: pl.Series) -> pl.Series:
    # If the bounds of the operands do not overflow, no row does.
    if all(_MIN_LONG <= operation(*pair) <= _MAX_LONG for pair in product(_find_bounds(left), _find_bounds(right))):
        return select_series(operation, left, right)
    return select_series(operation, left.cast(pl.Int128), right.cast(pl.Int128)).cast(pl.Int64, strict=False)


def _find_bounds(integers: pl.Series) -> tuple[Any, Any]:
    """Return a lower and an upper bound of `integers`. A bitwise OR finds both in one pass if none is negative."""
    upper_bound: Any = integers.bitwise_or() or 0
    return (0, upper_bound) if upper_bound >= 0 else (integers.min(), integers.max())


def _apply_to_floats(operation: Operator, left: pl.Series, right: pl.Series) -> pl.Series:
    if operation is operator.truediv and len(right) == 1:
        right = right.new_from_index(0, len(left))  # Polars multiplies by a scalar's reciprocal, which rounds twice
    result: pl.Series = operation(left, right)
    if result.is_finite().all():
        return result
    is_valid = result.is_finite() | ~(left.is_finite() & right.is_finite())
    return mask_values(result, is_valid & (right != 0) if operation is operator.truediv else is_valid)


def _multiply_decimals(*operands: pl.Series) -> pl.Series:
    integer_digits, scale = map(sum, zip(*(get_digit_counts(operand.dtype) for operand in operands), strict=True))
    if scale > MAX_PRECISION:
        hint = "Round an operand, or cast it to double."
        raise OperandError(f"has {scale} decimal places, and the maximum is {MAX_PRECISION}.", hint=hint)
    left, right = (operand.to_physical().cast(pl.Int128) for operand in operands)
    unscaled = left * right
    if integer_digits + scale > MAX_PRECISION:
        unscaled = mask_values(unscaled, left.abs() <= _MAX_UNSCALED // right.abs().clip(1))
    return _build_decimals(unscaled, integer_digits, scale)


def _build_decimals(unscaled: pl.Series, integer_digits: int, scale: int) -> pl.Series:
    """Return `unscaled` / 10^`scale` as decimals, with null for more than 38 digits."""
    if integer_digits + scale > MAX_PRECISION:
        unscaled = mask_values(unscaled, (unscaled <= _MAX_UNSCALED) & (unscaled >= _MIN_UNSCALED))
    return unscaled.reinterpret(dtype=build_decimal_type(integer_digits, scale))


def _apply_to_dates(operation: Operator, left: pl.Series, right: pl.Series) -> pl.Series:
    """Return the days between two dates, or a date moved by a number of days. Dates must be in the years 1 to 9999."""

    def mask_out_of_range(values: pl.Series) -> pl.Series:
        return mask_values(values, values.is_between(date.min, date.max)) if values.dtype == pl.Date else values

    other = right if left.dtype == pl.Date else left
    is_difference = operation is operator.sub and right.dtype == pl.Date
    is_valid = left.dtype in (pl.Date, pl.Null) if is_difference else other.dtype.is_integer() or other.dtype == pl.Null
    if not is_valid:
        raise build_type_error("date + integer, date - integer or date - date", left.dtype, right.dtype)
    days = _apply_to_integers(operation, *(mask_out_of_range(operand).cast(pl.Int64) for operand in (left, right)))
    return days if is_difference else mask_out_of_range(days.cast(pl.Int32, strict=False).cast(pl.Date))
