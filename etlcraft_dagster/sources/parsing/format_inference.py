"""Infers decimal separators and the order of day and month, only where the values are unambiguous."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import polars as pl

from etlcraft_dagster.errors import AmbiguousFormatError
from etlcraft_dagster.sources.parsing.date_formats import DATE_ORDERS, DAY_FIRST, MONTH_FIRST, YEAR_LAST
from etlcraft_dagster.sources.parsing.number_formats import DECIMAL_SEPARATORS, normalize_numbers

_AMBIGUOUS_COMMA, _AMBIGUOUS_POINT, _AMBIGUOUS_DATE = "1,234", "1.234", "03/04/2026"


@dataclass
class _FormatCount:
    example: str
    first_batch_index: int
    count: int = 0


def implies_decimal_point(field_separator: str | None) -> bool:
    """Return whether 1.234 has a decimal point. A locale with a decimal comma does not separate fields with one."""
    return field_separator in (",", None)


class FormatInference:
    """Counts the formats in the string columns of one file, which are identified by their series' names."""

    def __init__(self, field_separator: str | None) -> None:
        self._field_separator = field_separator
        self._format_counts: dict[str, dict[str, _FormatCount]] = defaultdict(dict)

    def add_values(self, values: pl.Series, *, is_numeric: bool, batch_index: int = 0) -> None:
        """Count the formats of `values`, which are numbers if `is_numeric` and otherwise dates."""
        distinct, counts = values.alias("string").value_counts()
        for name, mask in (_classify_numbers if is_numeric else _classify_dates)(distinct).items():
            if mask.any():
                first = _FormatCount(str(distinct.filter(mask).min()), batch_index)
                self._format_counts[values.name].setdefault(name, first).count += int(counts.filter(mask).sum())

    def get_decimal_separator(self, column: str, *, is_integer: bool, parsed_batch_count: int = 0) -> str:
        """Return the separator of `column`. The first `parsed_batch_count` batches were already parsed with a point."""
        counts, separator = self._format_counts[column], self._field_separator
        inferred, point = self._list_formats(column, DECIMAL_SEPARATORS), counts.get(_AMBIGUOUS_POINT)
        if not (ambiguous := counts.get(_AMBIGUOUS_COMMA) or point):
            # Values with the other separator become errors, so none is misread.
            return max(DECIMAL_SEPARATORS, key=lambda name: counts[name].count if name in counts else 0)
        is_implied = (
            implies_decimal_point(separator) and ambiguous is point if point else is_integer and separator != ";"
        )
        if inferred == ["."] or (is_implied and not inferred):
            return "."
        is_point_likely = point and (
            point.first_batch_index < parsed_batch_count
            or separator is None
            or (separator == "," and "," not in counts)
        )
        if inferred == [","] and not is_point_likely:
            return ","
        raise AmbiguousFormatError(
            f"in column '{column}', '{ambiguous.example}' may have a decimal or a thousands separator.",
            hint='Add decimal: "." or decimal: "," to the source.',
        )

    def get_date_order(self, column: str) -> str:
        """Return `DAY_FIRST` or `MONTH_FIRST` for `column`."""
        counts, inferred = self._format_counts[column], self._list_formats(column, DATE_ORDERS)
        if DAY_FIRST in counts and MONTH_FIRST in counts:
            reason = f"'{counts[DAY_FIRST].example}' has the day first and '{counts[MONTH_FIRST].example}' the month"
        elif _AMBIGUOUS_DATE in counts and len(inferred) != 1:
            reason = f"'{counts[_AMBIGUOUS_DATE].example}' may have the day or the month first"
        else:
            return inferred[0] if inferred else DAY_FIRST
        hint = f"Give the column a 'format', such as \"{DAY_FIRST}\"."
        raise AmbiguousFormatError(f"in column '{column}', {reason}.", hint=hint)

    def _list_formats(self, column: str, formats: Iterable[str]) -> list[str]:
        """Return the `formats` that occur unambiguously in `column`, or if none does, in any column."""
        in_column = [name for name in formats if name in self._format_counts[column]]
        return in_column or [name for name in formats if any(name in counts for counts in self._format_counts.values())]


def _classify_numbers(strings: pl.Series) -> Mapping[str, pl.Series]:
    point, comma = (normalize_numbers(strings, decimal) for decimal in DECIMAL_SEPARATORS)
    is_ambiguous, has_point = point != comma, strings.str.contains(r"\.[0-9]")
    return {
        ".": point.is_not_null() & comma.is_null(),
        ",": comma.is_not_null() & point.is_null(),
        _AMBIGUOUS_COMMA: is_ambiguous & ~has_point,
        _AMBIGUOUS_POINT: is_ambiguous & has_point,
    }


def _classify_dates(strings: pl.Series) -> Mapping[str, pl.Series]:
    first, second, _ = strings.str.extract_groups(YEAR_LAST).struct.unnest().cast(pl.Int32)
    return {
        DAY_FIRST: first.is_between(13, 31) & second.is_between(1, 12),
        MONTH_FIRST: first.is_between(1, 12) & second.is_between(13, 31),
        _AMBIGUOUS_DATE: first.is_between(1, 12) & second.is_between(1, 12) & (first != second),
    }
