"""Parses and formats dates, times and timestamps. An invalid value becomes null."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime

import polars as pl

from etlcraft_dagster.casting.dtypes import TIMESTAMP, format_type_name
from etlcraft_dagster.casting.series_utils import create_false_mask, find_new_nulls, mask_values, recompute_masked

_TIME = r"(?<hour>[0-9]{1,2}):(?<minute>[0-9]{2})(?::(?<second>[0-5][0-9])(?:[.,](?<fraction>[0-9]{1,6})0*)?)?"
_ZONE = r"\s*(?:[zZ]|UTC|GMT|(?<offset>[+-][0-9]{2}(?::?[0-9]{2})?))?"
_ISO = rf"^(?<year>[0-9]{{4}})-(?<month>[0-9]{{1,2}})-(?<day>[0-9]{{1,2}})(?:[tT ]{_TIME}{_ZONE})?$"
_SPARK_DATE = r"^(?<year>[0-9]{4})(?:-(?<month>[0-9]{1,2})(?:-(?<day>[0-9]{1,2})"
_SPARK_TIME = r"(?<hour>[0-9]{1,2})(?::(?<minute>[0-9]{1,2})(?::(?<second>[0-5]?[0-9])(?:\.(?<fraction>[0-9]*))?)?)?"
_SPARK_TIMESTAMP = rf"{_SPARK_DATE}(?:[T ]{_SPARK_TIME}{_ZONE})?)?)?$"
_PART_DEFAULTS = {"month": "1", "day": "1", "hour": "0", "minute": "0", "second": "0", "fraction": "", "offset": "+00"}

_FIXED_WIDTH_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:([T ])\d\d:\d\d:\d\d(\.\d{3}|\.\d{6})?(Z?))?")
_DIRECTIVE = re.compile(r"(?:\.(?=%f))?%[-_0]?[.:#]*\d?.")
_POLARS_DIRECTIVES = {".%f": "%.f", "%f": "%6f", "%Z": "UTC"}  # keyed by Python's equivalents
_FOUR_DIGIT_YEAR_DAYS = (date(1000, 1, 1) - date(1970, 1, 1)).days, (date.max - date(1970, 1, 1)).days + 1
_SAMPLE = datetime(2001, 11, 23, 16, 45, 56, tzinfo=UTC)


def parse_temporal(strings: pl.Series, dtype: pl.DataType, *, format: str | None, spark: bool) -> pl.Series:
    """Parse `strings` as `dtype` with the strftime `format`, or else as ISO 8601 or, if `spark`, as Spark does."""
    if format:
        return _parse_with_format(strings, dtype, format)
    if dtype == pl.Time:
        times = mask_values(strings, strings.str.contains(rf"^\s*{_TIME}\s*$")).str.strip_chars()
        return _parse_with_pattern("1970-01-01 " + times, _ISO).dt.time()

    def parse_exactly(irregular: pl.Series) -> pl.Series:
        if spark and dtype == pl.Date:
            irregular = irregular.str.extract(r"(?s)^\s*([0-9]+-[0-9]+-[0-9]+)[T ]").fill_null(irregular)
        timestamps = _parse_with_pattern(irregular, _SPARK_TIMESTAMP if spark else _ISO)
        if dtype != pl.Date:
            return timestamps
        dates = timestamps.dt.date()
        return dates if spark else mask_values(dates, dates.cast(TIMESTAMP) == timestamps)

    # Most columns use one format throughout, and a fixed format is parsed many times faster.
    first_match = _FIXED_WIDTH_ISO.fullmatch(str(strings.first(ignore_nulls=True)))
    if not first_match or (first_match[1] and dtype == pl.Date):
        return parse_exactly(strings)
    separator, fraction, zone = first_match.groups("")
    time_format = separator and f"{separator}%H:%M:%S{fraction and f'.%{len(fraction) - 1}f'}{zone}"
    fast_result = strings.str.strptime(dtype, f"%Y-%m-%d{time_format}", strict=False, cache=False)  # type: ignore[arg-type]
    needs_exact_cast = find_new_nulls(strings, fast_result) | _find_irregular_years(fast_result)
    if time_format:
        needs_exact_cast |= strings.str.contains(":60", literal=True)
    return recompute_masked(fast_result, needs_exact_cast, strings, parse_exactly)


def format_temporal(values: pl.Series, format: str) -> pl.Series:
    """Format date, time or timestamp `values` with the strftime `format`."""
    if values.dtype != pl.Time:
        values = values.cast(TIMESTAMP, strict=False).dt.replace_time_zone("UTC")
        values = mask_values(values, values.dt.year().is_not_null())
    return values.dt.to_string(_translate_format(format, {".%f": "%.6f"}))


def get_format_error(format: str, dtype: pl.DataType, *, is_output: bool = False) -> str | None:
    """Return why `format` cannot parse (or, if `is_output`, format) values of `dtype`, or None if it can."""
    type_name = format_type_name(dtype)
    if dtype.base_type() not in (pl.Date, pl.Datetime, pl.Time):
        return f"'format' is for dates, times and timestamps, not for {type_name}. Remove it."
    with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException):
        sample = format_temporal(pl.Series([_SAMPLE.time() if dtype == pl.Time else _SAMPLE]), format)
        if "%" in format and (is_output or not _parse_with_format(sample, dtype, format).has_nulls()):
            return None
    example = {"date": "%d/%m/%Y", "time": "%H:%M"}.get(type_name, "%d/%m/%Y %H:%M:%S")
    return f"'{format}' is not a valid format for a {type_name}. Use strftime's notation, as in \"{example}\"."


def _parse_with_pattern(strings: pl.Series, pattern: str) -> pl.Series:
    month, day, hour, minute, second, fraction, offset = (
        pl.col(part).fill_null(default) for part, default in _PART_DEFAULTS.items()
    )
    microseconds = fraction.str.pad_end(6, "0").str.head(6)
    normalized = pl.format("{}-{}-{} {}:{}:{}.{}{}", "year", month, day, hour, minute, second, microseconds, offset)
    timestamps = normalized.str.to_datetime("%Y-%m-%d %H:%M:%S%.6f%#z", time_unit="us", strict=False, cache=False)
    parts = strings.str.strip_chars().str.extract_groups(pattern).struct.unnest()
    return parts.select(pl.when(pl.col("year") != "0000").then(timestamps.dt.replace_time_zone(None))).to_series()


def _parse_with_format(strings: pl.Series, dtype: pl.DataType, format: str) -> pl.Series:
    format = _translate_format(format, {"%z": "%#z", "%:z": "%#z"})
    letters = {directive[-1] for directive in _DIRECTIVE.findall(format)}
    strings = strings.str.strip_chars()
    # A month without a day defaults to day 1, and an hour without a minute to minute 0.
    for coarse, fine, directive, default in (("mbBh", "deDFxc", "%d", "01"), ("HkIl", "MRTXrc", "%M", "00")):
        if letters.intersection(coarse) and letters.isdisjoint(fine):
            strings, format = strings + f"|{default}", f"{format}|{directive}"
    values = strings.str.strptime(dtype, format, strict=False)  # type: ignore[arg-type]
    if isinstance(values.dtype, pl.Datetime):
        values = values.dt.replace_time_zone(None)
    if dtype == pl.Time or not (has_irregular_year := _find_irregular_years(values)).any():
        return values
    year = values.dt.year()  # %Y parses "24" as the year 24, so require all four digits
    has_four_digits = strings.str.contains(pl.lit(year).cast(pl.String).str.zfill(4), literal=True)
    return mask_values(values, ~has_irregular_year | (has_four_digits & year.is_between(1, 9999)))


def _find_irregular_years(values: pl.Series) -> pl.Series:
    """Return a mask of the `values` whose year is outside 1000 to 9999."""
    start, end = (day * (1 if values.dtype == pl.Date else 86_400 * 10**6) for day in _FOUR_DIGIT_YEAR_DAYS)
    units = values.to_physical()
    if start <= (units.min() or 0) and (units.max() or 0) < end:  # type: ignore[operator]
        return create_false_mask(len(values))
    return (units < start) | (units >= end)


def _translate_format(format: str, overrides: dict[str, str]) -> str:
    return _DIRECTIVE.sub(lambda match: (_POLARS_DIRECTIVES | overrides).get(match[0], match[0]), format)
