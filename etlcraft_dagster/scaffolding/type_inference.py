"""Infers a string column's type from all of its values. A type qualifies only if it preserves each of them."""

import re
from dataclasses import dataclass

import polars as pl

from etlcraft_dagster.casting import cast_series, get_polars_type
from etlcraft_dagster.config.models.column_types import MAX_PRECISION
from etlcraft_dagster.scaffolding.rule_suggestions import ID_NAME
from etlcraft_dagster.sources.parsing.date_formats import DATE_ORDERS
from etlcraft_dagster.sources.parsing.number_formats import DECIMAL_SEPARATORS, list_currency_symbols, normalize_numbers
from etlcraft_dagster.sources.parsing.type_coercion import parse_strings

_NULL_STRINGS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "NaN", "nan", "\\N", "-")
_CODE_NAME = re.compile(
    r"(^|[\W_])(zip|postal|postcode|zipcode|plz|phone|telephone|fax|code|sku|isbn|ean|version)($|[\W_])", re.IGNORECASE
)
_CODE_VALUE = r"^[+-]?0[0-9]|^\+[0-9]{7,}$|^[0-9]+[eE][0-9]+$"  # 007, +4722334455, 12E3
_NOT_TEMPORAL = r"^[0-9]+$|:[0-9]{2}[.,][0-9]{6}0*[1-9]"  # a timestamp holds only microseconds
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_LONG_DIGITS = 18
_DOUBLE_DIGITS = 15
_MAX_DECIMAL_SCALE = 6
_PROBE_SIZE = 50


@dataclass(frozen=True)
class CandidateType:
    """One way to parse a column."""

    name: str
    """A declared type, or `number`, which the digit counts refine."""
    locale_format: str = ""
    """The decimal separator, or the order of day and month."""
    format: str | None = None

    def parse(self, strings: pl.Series) -> pl.Series:
        """Return the values of `strings`, with null for the invalid ones. A number stays a normalized string."""
        if self.name == "number":
            numbers = normalize_numbers(strings, self.locale_format)
            return numbers.set(numbers.str.contains(_CODE_VALUE).fill_null(False), None)
        if self.name == "boolean":
            return strings.str.to_lowercase().replace_strict({"true": True, "false": False}, default=None)
        is_excluded = strings.str.contains(f"{_NOT_TEMPORAL}|:" if self.name == "date" else _NOT_TEMPORAL)
        strings, dtype = strings.set(is_excluded, None), get_polars_type(self.name)
        if self.locale_format and not self.format:
            return parse_strings(strings, dtype, self.locale_format)
        return cast_series(strings, dtype, format=self.format)


_DATE_TYPES = [
    *map(CandidateType, ("date", "timestamp")),
    *(
        CandidateType("timestamp" if time else "date", order, order.replace("/", separator) + time)
        for order in DATE_ORDERS
        for separator in "/.-"
        for time in _TIME_FORMATS
    ),
    *(CandidateType(name, order) for name in ("date", "timestamp") for order in DATE_ORDERS),
]


class ColumnProfile:
    """The candidate types that fit every value of the column `name` so far, in order of preference."""

    def __init__(self, name: str, *, is_tabular: bool, decimal: str | None) -> None:
        separators = () if _CODE_NAME.search(name) else decimal or DECIMAL_SEPARATORS
        others = [*map(CandidateType, ("boolean", "time")), *(CandidateType("number", item) for item in separators)]
        # JSON and Parquet have numbers and booleans of their own, so a string there is intended, unless it is a date.
        self.candidates = others + _DATE_TYPES if is_tabular else _DATE_TYPES
        self.null_strings: set[str] = set()
        self.outlier: str | None = None
        """A value that ruled out the type of most other values."""
        self.currency_symbols: set[str] = set()
        self.has_values = self.has_separators = self.is_ambiguous = False
        self._is_id, self._fits_double = bool(ID_NAME.search(name)), True
        self._digit_counts = dict.fromkeys(DECIMAL_SEPARATORS, (0, 0))

    def add_values(self, values: pl.Series) -> None:
        """Remove the candidates that do not fit `values`."""
        strings = values.drop_nulls().unique().str.strip_chars() if self.candidates else values.clear()
        is_null = strings.is_in(_NULL_STRINGS)
        self.null_strings.update(strings.filter(is_null))
        if not len(strings := strings.filter(~is_null & (strings != ""))):
            return
        self.has_values = True
        probe = strings.gather_every(len(strings) // _PROBE_SIZE + 1)
        valid_counts = {candidate: candidate.parse(probe).count() for candidate in self.candidates}
        likely = (candidate for candidate, count in valid_counts.items() if count == len(probe))
        results = {candidate: parsed for candidate in likely if not (parsed := candidate.parse(strings)).has_nulls()}
        best_candidate = max(valid_counts, key=valid_counts.__getitem__)
        if not results and 2 * valid_counts[best_candidate] > len(probe):
            self.outlier = str(strings.filter(best_candidate.parse(strings).is_null()).min())
        if self._is_id and not strings.str.contains(r"^-?[0-9]+(\.0)?$").all():  # 1.10 and 1.1 are different ids
            results = {candidate: parsed for candidate, parsed in results.items() if candidate.name != "number"}
        self.candidates = list(results)
        for candidate, parsed in results.items():
            if candidate.name == self.candidates[0].name:
                self.is_ambiguous |= (parsed != results[self.candidates[0]]).any()
            if candidate.name == "number":
                self.has_separators |= strings.str.contains("[.,][0-9]").any()
                self.currency_symbols.update(list_currency_symbols(strings))
                self._count_digits(parsed.str.strip_suffix(".0") if self._is_id else parsed, candidate.locale_format)

    def get_number_type(self, decimal_separator: str) -> str | None:
        """Return the declared type that holds all numbers exactly, if there is one."""
        integer_digits, scale = self._digit_counts[decimal_separator]
        if not scale and not self.currency_symbols:
            return "long" if integer_digits <= _LONG_DIGITS else None
        if scale > _MAX_DECIMAL_SCALE and self._fits_double:
            return "double"
        scale = max(2, scale)
        precision = _LONG_DIGITS if integer_digits + scale + 2 <= _LONG_DIGITS else MAX_PRECISION  # 2 spare digits
        return f"decimal({precision},{scale})" if integer_digits + scale <= precision else None

    def _count_digits(self, numbers: pl.Series, decimal_separator: str) -> None:
        integers, fractions = numbers.str.extract_groups(r"^[+-]?([0-9]*)\.?([0-9]*)").struct.unnest()
        digit_counts = pl.DataFrame([integers.str.len_bytes(), fractions.str.len_bytes()])
        integer_digits, scale = digit_counts.max().row(0)
        has_exponent = numbers.str.contains("[eE]")
        scale = MAX_PRECISION + 1 if has_exponent.any() else scale
        previous = self._digit_counts[decimal_separator]
        self._digit_counts[decimal_separator] = max(previous[0], integer_digits), max(previous[1], scale)
        long_numbers = numbers.filter(has_exponent | (digit_counts.sum_horizontal() > _DOUBLE_DIGITS))
        round_trip = long_numbers.cast(pl.Float64).cast(pl.String)
        self._fits_double &= (
            _extract_significant_digits(long_numbers) == _extract_significant_digits(round_trip)
        ).all()


def _extract_significant_digits(numbers: pl.Series) -> pl.Series:
    return numbers.str.replace_all("[eE].*|[^0-9]", "").str.strip_chars("0")
