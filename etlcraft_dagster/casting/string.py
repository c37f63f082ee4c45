"""Formats values of any type as strings, as Spark does."""

import polars as pl

from etlcraft_dagster.casting.numeric import split_significant_digits
from etlcraft_dagster.casting.series_utils import build_lists, flatten_lists, mask_values, recompute_masked

_UNITS_PER_DAY = {"ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


def cast_to_string(values: pl.Series) -> pl.Series:
    """Return `values` as strings. The result is null only where `values` is."""
    return _format_values(values.alias("")).alias(values.name)


def _format_values(values: pl.Series) -> pl.Series:
    match values.dtype:
        case pl.Float32 | pl.Float64:
            magnitude = values.abs()
            is_fixed_point = ((magnitude >= 1e-3) & (magnitude < 1e7)) | (magnitude == 0) | magnitude.is_nan()
            return recompute_masked(values.cast(pl.String), ~is_fixed_point, values, _format_scientific)
        case pl.Date | pl.Datetime:
            return _format_dates_or_timestamps(values)
        case pl.Time:
            return _strip_fraction_zeros(values.dt.to_string("%H:%M:%S%.9f"))
        case pl.Duration:
            return values.dt.to_string()
        case pl.Binary:
            return _decode_utf8(values)
        case pl.Array:
            return _format_values(values.arr.to_list())
        case pl.List:
            return "[" + _join_elements(values, _format_values(flatten_lists(values))) + "]"
        case pl.Map:
            entries = values.map.entries()
            keys, items = map(_format_values, flatten_lists(entries).struct.unnest())
            return "{" + _join_elements(entries, keys + " -> " + items.fill_null("null")) + "}"
        case pl.Struct:
            fields = [_format_values(field).fill_null("null") for field in values.struct.unnest()]
            joined = pl.select(pl.concat_str(fields, separator=", ") if fields else pl.repeat("", len(values)))
            return mask_values("{" + joined.to_series() + "}", values.is_not_null())
        case _:
            return values.cast(pl.String)


def _format_scientific(floats: pl.Series) -> pl.Series:
    strings = floats.cast(pl.String)
    digits = pl.col("digits").str.pad_end(2, "0")
    java_form = pl.format("{}{}.{}E{}", "sign", digits.str.head(1), digits.str.slice(1), pl.col("exponent") - 1)
    formatted = split_significant_digits(strings).select(java_form).to_series()
    return formatted.fill_null(strings.str.replace("inf", "Infinity"))


def _format_dates_or_timestamps(values: pl.Series) -> pl.Series:
    units_per_day = 1
    if isinstance(values.dtype, pl.Datetime):
        units_per_day = _UNITS_PER_DAY[values.dtype.time_unit]
        values = values.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    # Databases store 'infinity' as a date outside the range that Polars can format.
    is_infinite = (values.to_physical() // units_per_day).cast(pl.Int64).abs() > 90_000_000
    finite = mask_values(values, ~is_infinite)
    if values.dtype == pl.Date:
        strings = _format_dates(finite)
    else:
        strings = _strip_fraction_zeros(finite.dt.to_string("%Y-%m-%d %H:%M:%S%.9f"))
    names = {-1: "-infinity", 1: "infinity"}
    return recompute_masked(
        strings, is_infinite, values.to_physical(), lambda units: units.sign().replace_strict(names)
    )


def _format_dates(dates: pl.Series) -> pl.Series:
    days = dates.to_physical()
    min_day, max_day = days.min(), days.max()
    if not isinstance(min_day, int) or not isinstance(max_day, int) or max_day - min_day > len(days) // 2:
        return dates.cast(pl.String)
    # Formatting is slow, so format each day of the range once.
    return pl.int_range(min_day, max_day + 1, eager=True).cast(pl.Date).cast(pl.String).gather(days - min_day)


def _strip_fraction_zeros(strings: pl.Series) -> pl.Series:
    return strings.str.strip_chars_end("0").str.strip_suffix(".")


def _decode_utf8(values: pl.Series) -> pl.Series:
    try:
        return values.cast(pl.String)
    except pl.exceptions.ComputeError:  # Polars has no lossy decoder
        strings = [None if value is None else value.decode(errors="replace") for value in values.to_list()]
        return pl.Series(strings, dtype=pl.String)


def _join_elements(lists: pl.Series, formatted_elements: pl.Series) -> pl.Series:
    return build_lists(formatted_elements.fill_null("null"), lists.list.len()).list.join(", ")
