"""The operands of SQL operators and functions: series with one value per row, or with one constant value."""

from collections.abc import Callable

import polars as pl

from etlcraft_dagster.casting import TIMESTAMP, cast_series, format_type_name
from etlcraft_dagster.config.models.column_types import MAX_PRECISION
from etlcraft_dagster.errors import DefinitionError

_LONG_DIGITS = 19


class OperandError(DefinitionError):
    """An operand has a type or a value that its operator does not accept. The evaluator adds the operator's SQL."""


def select_series(build_expression: Callable[..., pl.Expr], *operands: pl.Series) -> pl.Series:
    """Evaluate `build_expression` on `operands`, broadcasting those of length 1."""
    literals = (pl.lit(operand).first() if len(operand) == 1 else pl.lit(operand) for operand in operands)
    return pl.select(build_expression(*literals).alias("")).to_series()


def require_type(operand: pl.Series, *dtypes: pl.DataType) -> pl.Series:
    """Return `operand` if it has one of `dtypes`. A null-typed operand is cast to the first."""
    if operand.dtype != pl.Null and operand.dtype not in dtypes:
        raise build_type_error(" or ".join(dict.fromkeys(map(format_type_name, dtypes))), operand.dtype)
    return operand.cast(dtypes[0]) if operand.dtype == pl.Null else operand


def build_type_error(expected: str, *dtypes: pl.DataType) -> OperandError:
    actual = " and ".join(map(format_type_name, dtypes))
    return OperandError(f"expects {expected}, but got {actual}.", hint="Declare the column's type, or use CAST.")


def get_digit_counts(dtype: pl.DataType) -> tuple[int, int]:
    """Return the number of digits before and after the decimal point of the integer or decimal `dtype`."""
    if isinstance(dtype, pl.Decimal):
        return (dtype.precision or MAX_PRECISION) - dtype.scale, dtype.scale
    return _LONG_DIGITS, 0


def build_decimal_type(integer_digits: int, scale: int) -> pl.Decimal:
    return pl.Decimal(max(1, min(integer_digits + scale, MAX_PRECISION)), scale)


def find_common_type(*dtypes: pl.DataType) -> pl.DataType:
    """Return the type to which SQL implicitly casts operands of `dtypes`. Strings never mix with other types."""
    distinct_types = [dtype for dtype in dict.fromkeys(dtypes) if dtype != pl.Null] or [pl.Null()]
    if len(distinct_types) == 1:
        return distinct_types[0]
    if all(dtype in (pl.Date, pl.Datetime) for dtype in distinct_types):
        return TIMESTAMP
    if not all(dtype.is_numeric() for dtype in distinct_types):
        raise build_type_error("values of one type", *distinct_types)
    if any(dtype.is_float() for dtype in distinct_types):
        return pl.Float64() if pl.Float64 in distinct_types else pl.Float32()
    if all(dtype.is_integer() for dtype in distinct_types):
        return pl.Int64()
    integer_digits, scales = zip(*map(get_digit_counts, distinct_types), strict=True)
    return build_decimal_type(max(integer_digits), max(scales))


def cast_implicitly(operand: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Cast `operand` to the common type `dtype`. Only a cast to a float may round."""
    return cast_series(operand, dtype, spark=dtype.is_float())
