"""Casts to numeric types, from strings and from other numeric types. An unrepresentable value becomes null."""

import polars as pl

from etlcraft_dagster.casting.series_utils import (
    VALUE,
    evaluate_expression,
    find_new_nulls,
    mask_values,
    recompute_masked,
)
from etlcraft_dagster.config.models.column_types import MAX_PRECISION

_NUMBER = r"^(?<sign>[+-]?)(?<integer>[0-9]*)\.?(?<fraction>[0-9]*)(?:[eE](?<exponent>[+-]?[0-9]+))?$"
_EXACT_DIGITS: dict[pl.DataType, int] = {pl.Float32(): 6, pl.Float64(): 15}
_MAX_EXPONENT = 10**6


def parse_numbers(strings: pl.Series, dtype: pl.DataType, *, spark: bool) -> pl.Series:
    """Parse `strings` as the numeric `dtype`. `spark` rounds or truncates excess digits."""
    if isinstance(dtype, pl.Decimal):
        return _parse_decimals(strings, dtype, spark)
    return (_parse_integers if dtype.is_integer() else _parse_floats)(strings, dtype, spark)


def cast_numbers(numbers: pl.Series, dtype: pl.DataType, *, spark: bool) -> pl.Series:
    """Cast `numbers` to the numeric `dtype`. `spark` rounds or truncates excess digits."""
    if isinstance(dtype, pl.Decimal):
        return _cast_to_decimals(numbers, dtype, spark)
    return (_cast_to_integers if dtype.is_integer() else _cast_to_floats)(numbers, dtype, spark)


def split_significant_digits(strings: pl.Series) -> pl.DataFrame:
    """Split each number into `sign` 0.`digits` * 10^`exponent`, where `digits` has no leading or trailing zeros."""
    mantissa = pl.col("integer") + pl.col("fraction")
    unpadded = mantissa.str.strip_chars_start("0")
    exponent = pl.col("exponent").fill_null("0").cast(pl.Float64).clip(-_MAX_EXPONENT, _MAX_EXPONENT)
    exponent += unpadded.str.len_bytes().cast(pl.Int64) - pl.col("fraction").str.len_bytes()
    parts = strings.str.extract_groups(_NUMBER).struct.unnest()
    return parts.select(
        "sign",
        digits=pl.when(mantissa != "").then(unpadded.str.strip_chars_end("0")),
        exponent=pl.when(unpadded == "").then(0).otherwise(exponent).cast(pl.Int64),
    )


def _parse_integers(strings: pl.Series, dtype: pl.DataType, spark: bool) -> pl.Series:
    def parse_exactly(irregular: pl.Series) -> pl.Series:
        if spark:
            truncated = irregular.str.strip_chars().str.replace(r"^([+-]?)(?:([0-9]+)\.[0-9]*|\.[0-9]+)$", "${1}0${2}")
            return truncated.cast(dtype, strict=False)
        return _parse_exact_decimals(irregular, pl.Decimal(MAX_PRECISION, 0), rounding=False).cast(dtype, strict=False)

    fast_result = strings.cast(dtype, strict=False)
    return recompute_masked(fast_result, find_new_nulls(strings, fast_result), strings, parse_exactly)


def _parse_decimals(strings: pl.Series, dtype: pl.Decimal, spark: bool) -> pl.Series:
    fast_result = strings.cast(dtype, strict=False)
    mask = find_new_nulls(strings, fast_result) | strings.str.contains(rf"[eE]|\.[0-9]{{{dtype.scale}}}0*[1-9]")
    return recompute_masked(fast_result, mask, strings, lambda values: _parse_exact_decimals(values, dtype, spark))


def _parse_floats(strings: pl.Series, dtype: pl.DataType, spark: bool) -> pl.Series:
    def parse_exactly(irregular: pl.Series) -> pl.Series:
        irregular = irregular.str.strip_chars()
        if spark:
            irregular = irregular.str.replace(r"([0-9.])[dDfF]$", "$1")
        floats = irregular.cast(dtype, strict=False)
        is_valid = floats.is_finite() | ~irregular.str.contains("[0-9]")
        if not spark:
            integers = irregular.cast(pl.Int128, strict=False)
            is_valid &= (floats != 0) | (split_significant_digits(irregular)["digits"] == "")
            is_valid &= integers.is_null() | integers.eq_missing(floats.cast(pl.Int128, strict=False))
        return mask_values(floats, is_valid)

    fast_result = strings.cast(dtype, strict=False)
    magnitude = fast_result.abs()
    needs_exact_cast = find_new_nulls(strings, fast_result) | (magnitude >= 10.0 ** _EXACT_DIGITS[dtype])
    if (is_zero := magnitude == 0).any():
        needs_exact_cast |= recompute_masked(is_zero, is_zero, strings, lambda zeros: zeros.str.contains("[1-9]"))
    return recompute_masked(fast_result, needs_exact_cast, strings, parse_exactly)


def _cast_to_integers(numbers: pl.Series, dtype: pl.DataType, spark: bool) -> pl.Series:
    truncated = numbers
    if isinstance(numbers.dtype, pl.Decimal):
        unscaled = numbers.to_physical()
        truncated = unscaled.abs() // pl.Series([10**numbers.dtype.scale], dtype=pl.Int128) * unscaled.sign()
    integers = truncated.cast(dtype, strict=False)
    if spark or numbers.dtype.is_integer():
        return integers
    return mask_values(integers, integers.cast(numbers.dtype, strict=False) == numbers)


def _cast_to_decimals(numbers: pl.Series, dtype: pl.Decimal, spark: bool) -> pl.Series:
    def round_half_up(values: pl.Series) -> pl.Series:
        return _parse_exact_decimals(values.cast(pl.String), dtype, rounding=True)

    source_type = numbers.dtype
    if source_type.is_float():
        # Polars rounds the binary value half to even, which differs from rounding its decimal form only near a tie.
        scaled = VALUE.cast(pl.Float64).abs() * 10.0**dtype.scale
        is_near_tie = (scaled - scaled.floor() - 0.5).abs() <= scaled * 10.0 ** -(_EXACT_DIGITS[source_type] - 1)
        # Polars also raises on some out-of-range values, even with strict=False.
        is_safe = ~is_near_tie & (scaled < 10.0 ** (dtype.precision or MAX_PRECISION) - 1)
        fast_result = evaluate_expression(numbers, pl.when(is_safe).then(VALUE.cast(pl.Float64)).cast(dtype))
        return recompute_masked(fast_result, find_new_nulls(numbers, fast_result), numbers, round_half_up)
    fast_result = numbers.cast(dtype, strict=False)
    if not isinstance(source_type, pl.Decimal) or source_type.scale <= dtype.scale:
        return fast_result
    divisor = pl.Series([10 ** (source_type.scale - dtype.scale)], dtype=pl.Int128)
    remainder = numbers.to_physical().abs() % divisor
    if spark:
        return recompute_masked(fast_result, remainder == divisor // 2, numbers, round_half_up)
    return mask_values(fast_result, remainder == 0)


def _cast_to_floats(numbers: pl.Series, dtype: pl.DataType, spark: bool) -> pl.Series:
    source_type, digit_count = numbers.dtype, _EXACT_DIGITS.get(dtype, 0)
    fast_result = numbers.cast(dtype, strict=False)
    if source_type.is_float():
        is_in_range = fast_result.is_finite() == numbers.is_finite()
        return mask_values(fast_result, is_in_range if spark else is_in_range & ((fast_result == 0) == (numbers == 0)))
    if not isinstance(source_type, pl.Decimal):
        if spark or (fast_result.abs() < 10.0**digit_count).all():
            return fast_result
        return mask_values(fast_result, fast_result.cast(source_type, strict=False) == numbers)

    def cast_exactly(decimals: pl.Series) -> pl.Series:
        floats = decimals.cast(pl.String).cast(dtype)
        return floats if spark else mask_values(floats, _cast_to_decimals(floats, source_type, False) == decimals)

    if (source_type.precision or MAX_PRECISION) <= digit_count:
        return fast_result
    integer_digit_count = digit_count - source_type.scale
    mask = numbers.is_not_null() if integer_digit_count < 0 else fast_result.abs() >= 10.0**integer_digit_count
    return recompute_masked(fast_result, mask, numbers, cast_exactly)


def _parse_exact_decimals(strings: pl.Series, dtype: pl.Decimal, rounding: bool) -> pl.Series:
    digits, exponent = pl.col("digits"), pl.col("exponent")
    is_exact = digits.str.len_bytes() - exponent <= dtype.scale
    # An extra trailing digit turns Polars' half-to-even rounding into Spark's half-up rounding.
    number = pl.concat_str("sign", pl.lit("0."), digits, pl.when(is_exact).then(0).otherwise(1), pl.lit("e"), exponent)
    decimals = pl.when(is_exact | rounding).then(number).cast(dtype, strict=False)
    return split_significant_digits(strings.str.strip_chars()).select(decimals).to_series()
