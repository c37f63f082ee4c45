"""Orders the files of a merged table by name, in natural order, with each date in a name compared as a date."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date

from natsort import natsorted

from etlcraft_dagster.config import Table
from etlcraft_dagster.errors import DataError

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_NAME, _YEAR, _SEPARATOR = rf"(?:{'|'.join(_MONTHS)})[a-z]*", r"(?:19|20)\d\d", r"[-._/ ]"
_DATE = re.compile(
    rf"""(?<!\d)(?:
        {_YEAR}{_SEPARATOR}\d\d?{_SEPARATOR}\d\d? | {_YEAR}[01]\d{{3}}  # already sorts by date, so it has no groups
        | (\d\d?){_SEPARATOR}(\d\d?){_SEPARATOR}({_YEAR}) | (\d\d)(\d\d)({_YEAR})
        | (\d\d){_SEPARATOR}(\d\d){_SEPARATOR}(\d\d)
        | (\d\d?){_SEPARATOR}?({_MONTH_NAME}){_SEPARATOR}?({_YEAR}|\d\d)
        | ({_MONTH_NAME}){_SEPARATOR}?(\d\d?){_SEPARATOR}({_YEAR})
    )(?!\d)""",
    re.IGNORECASE | re.VERBOSE,
)
_FIELD_ORDERS = ("dmy", "mdy", "ymd")


def sort_new_names(table: Table, names: Sequence[str], loaded_names: Iterable[str]) -> list[str]:
    """Return `names` in order, or raise a `DataError` if even with `loaded_names` their dates allow several orders."""
    if len(names) < 2:
        return list(names)
    first, *others = (_sort_names(names, order) for order in _list_field_orders(table, [*names, *loaded_names]))
    for pair in (pair for other in others for pair in zip(first, other, strict=True) if pair[0] != pair[1]):
        raise DataError(
            f"the order of {' and '.join(pair)} depends on which number in their dates is the day.",
            location=table.get_location("source", "files"),
            hint="Capture the date as {day} in 'files', and declare that column's 'format', such as \"%d-%m-%Y\". "
            "'order_by' can then name it.",
        )
    return first


def sort_names(table: Table, names: Sequence[str]) -> list[str]:
    """Return `names` in order, reading ambiguous dates as day-first."""
    return _sort_names(names, _list_field_orders(table, names)[0])


def sort_loaded_names(table: Table, names: Sequence[str]) -> list[str]:
    """Return `names`, which are in the order of loading, in name order if they differ only in their numbers."""
    return sort_names(table, names) if len({re.sub(r"\d+", "0", name) for name in names}) == 1 else list(names)


def _list_field_orders(table: Table, names: Sequence[str]) -> list[str]:
    """Return the order of a captured column's `format`, or else the orders in which most `names` have a valid date."""
    for name, column in table.source.columns.items():
        order = "".join(re.findall(r"%([dmy])", (column.format or "").lower()))
        if order in _FIELD_ORDERS and f"{{{name}}}" in (table.source.files or ""):
            return [order]
    counts = {order: sum(_rewrite_date(name, order) != name for name in names) for order in _FIELD_ORDERS}
    return [order for order, count in counts.items() if count == max(counts.values())]


def _sort_names(names: Iterable[str], field_order: str) -> list[str]:
    return natsorted(sorted(names), key=lambda name: _rewrite_date(name, field_order))


def _rewrite_date(name: str, field_order: str) -> str:
    """Return `name` with its first date in ISO format, if that date is valid in `field_order`."""
    if (match := _DATE.search(name)) and match.lastindex:
        fields = dict(zip(field_order, filter(None, match.groups()), strict=True))
        with suppress(ValueError):
            month = int(fields["m"]) if fields["m"].isdigit() else _MONTHS.index(fields["m"][:3].lower()) + 1
            year = int(fields["y"]) + (2000 if len(fields["y"]) == 2 else 0)
            return f"{name[: match.start()]}{date(year, month, int(fields['d']))}{name[match.end() :]}"
    return name
