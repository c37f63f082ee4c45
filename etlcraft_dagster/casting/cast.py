"""The supported casts, for series and for constants. An unrepresentable value in a series becomes null."""

import re
from functools import partial
from typing import Any

import polars as pl

from etlcraft_dagster.casting import numeric
from etlcraft_dagster.casting.dtypes import NANOSECONDS, TIMESTAMP, format_type_name, normalize_dtype
from etlcraft_dagster.casting.series_utils import find_new_nulls, mask_values, recompute_masked
from etlcraft_dagster.casting.string import cast_to_string
from etlcraft_dagster.casting.temporal import format_temporal, parse_temporal
from etlcraft_dagster.errors import DefinitionError

_NUMERIC = {"integer", "fractional"}
_STRICT_CASTS = {
    "boolean": _NUMERIC,
    "integer": _NUMERIC,
    "string": {*_NUMERIC, "boolean", "date", "time", "timestamp"},
    "date": {"timestamp"},
    "timestamp": {"date"},
}
_SPARK_CASTS = {
    "integer": {"boolean", "timestamp", "binary"},
    "fractional": {"integer", "boolean", "timestamp"},
    "string": {"binary"},
    "date": {*_NUMERIC, "boolean"},
    "timestamp": {*_NUMERIC, "boolean"},
}
_BOOLEANS = {"true": True, "false": False}
_SPARK_BOOLEANS = _BOOLEANS | dict.fromkeys(("t", "yes", "y", "1"), True) | dict.fromkeys(("f", "no", "n", "0"), False)
_EXAMPLES = {"date": "2024-12-31", "time": "23:59:00", "timestamp": "2024-12-31 23:59:00", "boolean": "true"}


def can_cast(source_type: pl.DataType, target_type: pl.DataType, *, spark: bool = False) -> bool:
    """Return whether a rule may cast `source_type` to `target_type`. `spark` adds Spark's casts."""
    category = _get_type_category(source_type)
    allowed = {category, "string", *_STRICT_CASTS.get(category, ()), *(_SPARK_CASTS.get(category, ()) if spark else ())}
    return category == "null" or _get_type_category(target_type) in allowed


def cast_series(values: pl.Series, dtype: pl.DataType, *, format: str | None = None, spark: bool = False) -> pl.Series:
    """Cast `values` to `dtype`, with null for each unrepresentable value. An unsupported pair is cast via string.

    `format` must have passed `get_format_error`. `spark` rounds and truncates as Spark does; an overflow is still null.
    """
    if values.dtype == dtype:
        return values
    if values.null_count() == len(values):
        return pl.repeat(None, len(values), dtype=dtype, eager=True).alias(values.name)
    if isinstance(values.dtype, pl.Datetime) and dtype == pl.String and not format:
        return cast_to_string(values)  # keeps nanoseconds
    name, values = values.name, values.alias("")  # Polars treats a name such as ^a$ as a regular expression
    if isinstance(values.dtype, pl.Datetime):
        values = values.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        if values.dtype == dtype:
            return values.alias(name)
        if values.dtype == NANOSECONDS and dtype == TIMESTAMP and not spark:
            values = mask_values(values, values.to_physical() % 1000 == 0)
    values = values.cast(normalize_dtype(values.dtype), strict=False)
    return _cast_normalized(values, dtype, format, spark).alias(name)


def truncate_to_microseconds(values: pl.Series) -> pl.Series:
    """Return timestamp `values` without their nanoseconds, and values of other types unchanged."""
    return cast_series(values, TIMESTAMP, spark=True) if values.dtype == pl.Datetime else values


def parse_constant(raw_value: Any, dtype: pl.DataType, *, spark: bool = False) -> pl.Series:
    """Parse `raw_value` (a string, None, or nested lists and dicts of those) into a one-element series of `dtype`."""
    if raw_value is None:
        return pl.Series([None]).cast(dtype)
    if isinstance(dtype, pl.Struct) and isinstance(raw_value, dict) and raw_value.keys() <= dtype.to_schema().keys():
        fields = pl.Schema(dtype.to_schema())
        return pl.DataFrame({name: parse_constant(raw_value.get(name), fields[name]) for name in fields}).to_struct()
    if isinstance(dtype, pl.List) and isinstance(raw_value, list):
        empty = pl.Series(dtype=dtype.inner)
        return pl.concat([parse_constant(item, empty.dtype) for item in raw_value] or [empty]).implode()
    if not dtype.is_nested() and dtype != pl.Duration and not isinstance(raw_value, dict | list):
        target_type = pl.String() if dtype == pl.Null else normalize_dtype(dtype)
        value = cast_series(pl.Series([str(raw_value)]), target_type, spark=spark)
        if not value.has_nulls():
            return value.cast(dtype) if target_type == TIMESTAMP else value
    example = _EXAMPLES.get(format_type_name(dtype))
    hint = f"Write it as in {example}." if example else "Use a value of that type."
    raise DefinitionError(f"'{raw_value}' is not a valid {format_type_name(dtype)}.", hint=hint)


def infer_constant_type(literal: str) -> str:
    """Return the type name that Enceladus infers for `literal`: numeric only if formatting restores `literal`."""
    if re.fullmatch("0|-?[1-9][0-9]{0,18}", literal) and -(2**63) <= int(literal) < 2**63:
        return "integer" if -(2**31) <= int(literal) < 2**31 else "long"
    if cast_to_string(pl.Series([literal]).cast(pl.Float64, strict=False))[0] == literal:
        return "double"
    return "boolean" if literal.lower() in _BOOLEANS else "string"


def _cast_normalized(values: pl.Series, dtype: pl.DataType, format: str | None, spark: bool) -> pl.Series:
    match _get_type_category(values.dtype), _get_type_category(dtype):
        case "date" | "time" | "timestamp", "string" if format:
            return format_temporal(values, format)
        case "binary", "string" if not spark:
            strings = cast_to_string(values)
            return mask_values(strings, strings.cast(pl.Binary) == values)
        case "boolean", "integer" | "fractional":
            return numeric.cast_numbers(values.cast(pl.Int8), dtype, spark=spark)
        case "integer" | "fractional", "integer" | "fractional":
            return numeric.cast_numbers(values, dtype, spark=spark)
        case "date" | "timestamp", "date" | "timestamp":
            return values.cast(dtype, strict=False)
        case "integer" | "fractional", "boolean" if spark:
            return values != 0
        case "timestamp", "boolean" if spark:
            return values.to_physical() != 0
        case "timestamp", "integer" if spark:
            return numeric.cast_numbers(values.dt.epoch("s"), dtype, spark=spark)
        case "timestamp", "fractional" if spark:
            return numeric.cast_numbers(values.to_physical().cast(pl.Decimal(38, 6)) / 10**6, dtype, spark=spark)
        case "integer" | "fractional", "timestamp" if spark:
            seconds = cast_series(values, pl.Decimal(19, 6), spark=True)
            return seconds.to_physical().cast(pl.Int64, strict=False).cast(TIMESTAMP)
        case "integer", "binary" if spark:
            return _encode_big_endian(values)
        case _:
            return _parse_strings(cast_to_string(values), dtype, format, spark)


def _parse_strings(strings: pl.Series, dtype: pl.DataType, format: str | None, spark: bool) -> pl.Series:
    if dtype.is_numeric():
        return numeric.parse_numbers(strings, dtype, spark=spark)
    if dtype.is_temporal():
        return parse_temporal(strings, dtype, format=format, spark=spark)
    if dtype != pl.Boolean:
        return strings.cast(dtype)
    parse = partial(pl.Series.replace_strict, old=_SPARK_BOOLEANS if spark else _BOOLEANS, default=None)
    fast_result = parse(strings)
    is_unparsed = find_new_nulls(strings, fast_result)
    return recompute_masked(
        fast_result, is_unparsed, strings, lambda unparsed: parse(unparsed.str.strip_chars().str.to_lowercase())
    )


def _encode_big_endian(integers: pl.Series) -> pl.Series:
    byte_count = pl.select(integers.dtype.max().cast(pl.Float64).log(256).ceil()).item()  # type: ignore[attr-defined]
    hex_by_byte = pl.lit(pl.Series([f"{byte:02x}" for byte in range(256)]))
    widened = pl.lit(integers).cast(pl.Int128)
    digits = [hex_by_byte.gather((widened // 256**index % 256).cast(pl.UInt32)) for index in range(int(byte_count))]
    return pl.select(pl.concat_str(reversed(digits)).str.decode("hex")).to_series()


def _get_type_category(dtype: pl.DataType) -> str:
    return "integer" if dtype.is_integer() else "fractional" if dtype.is_numeric() else format_type_name(dtype)
