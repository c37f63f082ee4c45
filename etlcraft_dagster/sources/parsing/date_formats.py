"""Normalizes locale-specific date and time formats."""

import polars as pl

from etlcraft_dagster.casting.series_utils import VALUE, evaluate_expression

DAY_FIRST, MONTH_FIRST = "%d/%m/%Y", "%m/%d/%Y"
DATE_ORDERS = (DAY_FIRST, MONTH_FIRST)
YEAR_LAST = r"^\s*([0-9]{1,2})[./-] ?([0-9]{1,2})[./-] ?([0-9]{4})\b"

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    f"-{variant}-": f"-{number}-"
    for number, name in enumerate(_MONTHS.split(), 1)
    for variant in (name, name[:3], "sept" if number == 9 else name)
}
_DAY, _MONTH_NAME, _YEAR = r"([0-9]{1,2})(?:st|nd|rd|th)?", r"([a-z]{3,9})\.?", r"([0-9]{4})\b"
_COMPACT_TIME = r"([0-9]{2})\.?([0-9]{2})\.?([0-9]{2})([^0-9]|$)"
_ISO_REPLACEMENTS = {
    r"^([0-9]{4})[./]([0-9]{1,2})[./]([0-9]{1,2})": "${1}-${2}-${3}",
    r"^([0-9]{4})([0-9]{2})([0-9]{2})$": "${1}-${2}-${3}",
    rf"^([0-9]{{4}})-?([0-9]{{2}})-?([0-9]{{2}})[ t-]?{_COMPACT_TIME}": "${1}-${2}-${3} ${4}:${5}:${6}${7}",
    rf"^{_DAY}\.?[ /-]?{_MONTH_NAME},?[ /-]?{_YEAR}": "${3}-${2}-${1}",
    rf"^{_MONTH_NAME} {_DAY},? {_YEAR}": "${3}-${1}-${2}",
    r"^([0-9]{4}-\w+-[0-9]+),? +": "${1} ",
}
_TWELVE_HOUR_TIME = r"^(.*?)\b(0?[1-9]|1[0-2])((?::[0-9.]+)+) ?([ap])\.?m\.?(.*)$"


def normalize_dates(strings: pl.Series, date_order: str) -> pl.Series:
    """Return dates, times and timestamps in ISO format. `date_order` applies to those with the year last."""
    iso = VALUE.str.strip_chars().str.to_lowercase()
    iso = iso.str.replace(YEAR_LAST, "${3}-${2}-${1}" if date_order == DAY_FIRST else "${3}-${1}-${2}")
    for pattern, replacement in _ISO_REPLACEMENTS.items():
        iso = iso.str.replace(pattern, replacement)
    distinct = strings.unique()
    normalized = evaluate_expression(distinct, iso.str.replace_many(_MONTH_NUMBERS))
    prefix, hour, minutes, meridiem, suffix = normalized.str.extract_groups(_TWELVE_HOUR_TIME).struct.unnest()
    hour = (hour.cast(pl.Int8) % 12 + (meridiem == "p").cast(pl.Int8) * 12).cast(pl.String)
    normalized = (prefix + hour + minutes + suffix).fill_null(normalized).str.to_uppercase()
    return strings.replace_strict(distinct, normalized, return_dtype=pl.String)
