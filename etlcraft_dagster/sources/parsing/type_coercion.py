"""Applies the declared names and types. Regular values take one fast cast; only irregular ones are normalized."""

from collections import Counter
from collections.abc import Callable, Iterator

import polars as pl

from etlcraft_dagster import casting
from etlcraft_dagster.casting import cast_series, find_new_nulls, get_polars_type, mask_values
from etlcraft_dagster.config import Column, Source
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.errors import DataError, DefinitionError
from etlcraft_dagster.sources.parsing import number_formats
from etlcraft_dagster.sources.parsing.column_matching import check_column_names, match_declared_names
from etlcraft_dagster.sources.parsing.date_formats import DATE_ORDERS, DAY_FIRST, YEAR_LAST, normalize_dates
from etlcraft_dagster.sources.parsing.format_inference import FormatInference, implies_decimal_point
from etlcraft_dagster.sources.rows import BATCH_ROWS, RawRows

type GetLocation = Callable[..., str]
"""Returns the `file:line` of a field of the source."""

_MIN_SPARSE_ERRORS = 10
_THOUSANDS = r"\.[0-9]{3}(?:$|[^0-9])"
_CERTAIN_POINT = r"^-?(?:(?:0|[0-9]{4,})\.[0-9]+|[0-9]+\.(?:[0-9]{1,2}|[0-9]{4,}))$"
_BOOLEANS = dict.fromkeys(("t", "y", "yes", "1"), "true") | dict.fromkeys(("f", "n", "no", "0"), "false")


def parse_strings(strings: pl.Series, dtype: pl.DataType, locale_format: str) -> pl.Series:
    """Parse `strings` as `dtype`. `locale_format` is the decimal separator for numbers, and the order for dates."""
    if dtype.is_numeric():
        strings = number_formats.normalize_numbers(strings, locale_format)
    elif dtype == pl.Boolean:
        strings = strings.str.strip_chars().str.to_lowercase().replace(_BOOLEANS)
    elif dtype.is_temporal():
        strings = normalize_dates(strings, locale_format)
    return cast_series(strings, dtype)


def is_parseable(strings: pl.Series, column: Column, source: Source) -> pl.Series:
    """Return where `strings` are null, or valid for `column` in any locale format."""
    dtype = get_polars_type(column.type)
    is_valid = strings.str.strip_chars().is_in(["", *(source.nulls if column.nulls is None else column.nulls)])
    for locale_format in number_formats.DECIMAL_SEPARATORS if dtype.is_numeric() else DATE_ORDERS:
        is_valid |= parse_strings(strings, dtype, locale_format).is_not_null()
    return is_valid | cast_series(strings, dtype, format=column.format).is_not_null()


class TypedRows:
    """One pass over `rows` with the names and types that `source` declares."""

    def __init__(self, rows: RawRows, source: Source, get_location: GetLocation) -> None:
        self._rows, self._source, self._get_location = rows, source, get_location
        self._dtypes = {name: get_polars_type(column.type) for name, column in source.columns.items()}
        for name, column in source.columns.items():
            if column.format and (message := casting.get_format_error(column.format, self._dtypes[name])):
                raise DefinitionError(message, location=get_location("columns", name, "format"))
        self._names = self._match_names()
        dtypes = {self._names[name]: dtype for name, dtype in rows.schema.items() if name.lower() != ERR_COL.lower()}
        self.schema = pl.Schema(dtypes | self._dtypes | {ERR_COL: casting.ERR_COL_TYPE})
        self.currency_symbols: dict[str, str] = {}
        strings = {name: dtype for name, dtype in self._dtypes.items() if dtypes.get(name) == pl.String}
        self._number_columns = [name for name, dtype in strings.items() if dtype.is_numeric()]
        self._date_columns = [
            name for name in strings if strings[name] in (pl.Date, pl.Datetime) and not source.columns[name].format
        ]
        self._inference = FormatInference(rows.separator)
        self._scanned_columns: set[str] = set()
        self._decimal_separators: dict[str, str] = dict.fromkeys(self._number_columns, source.decimal or ".")
        self._batch, self._batch_count, self._row_count = pl.DataFrame(), 0, 0
        self._value_counts: Counter[str] = Counter()
        self._error_counts: Counter[str] = Counter()
        self._error_examples: dict[str, str] = {}

    def read_batches(self) -> Iterator[pl.DataFrame]:
        """Yield at least one batch of `schema`, then raise `DataError` if most values of a column were invalid."""
        for batch in self._read_renamed_batches():
            self._batch = batch
            if self._rows.is_single_pass:
                self._scanned_columns.clear()
            yield self._convert_batch(batch)
            self._batch_count += 1
            self._row_count += len(batch)
        if not self._batch_count:
            yield pl.DataFrame(schema=self.schema)
        for name, error_count in self._error_counts.items():
            # A few placeholders in a nearly empty column do not show that its type is wrong.
            is_sparse = 2 * self._value_counts[name] <= self._row_count and error_count < _MIN_SPARSE_ERRORS
            if 2 * error_count > self._value_counts[name] and not is_sparse:
                dtype = self._dtypes[name]
                setting = "its 'format'" if dtype.is_temporal() else "'decimal'" if dtype.is_numeric() else "its name"
                raise DataError(
                    f"{error_count:,} of the {self._value_counts[name]:,} values in column '{name}' are not of type "
                    f"{self._source.columns[name].type}, such as '{self._error_examples[name][:50]}'.",
                    hint=f"Check the column's type at {self._get_location('columns', name)} and {setting}, "
                    "or list the strings that mean null under 'nulls'.",
                )

    def _match_names(self) -> dict[str, str]:
        """Return the output name of each of the file's columns."""
        file_names = self._rows.schema.names()
        check_column_names(file_names)
        names = {name: name for name in file_names} | match_declared_names(file_names, self._source)
        required = (name for name, column in self._source.columns.items() if not column.optional)
        if names and (missing := [name for name in required if name not in names.values()]):
            raise DataError(
                f"required column {', '.join(map(repr, missing))} ({self._get_location('columns', missing[0])}) "
                f"is missing; found columns: {', '.join(names)[:500]}.",
                hint="Fix the name, list the file's name under 'aliases', or set 'optional: true'.",
            )
        return names

    def _read_renamed_batches(self) -> Iterator[pl.DataFrame]:
        for frame in self._rows.read_batches():
            # The slices are equal, since a small remainder would cost as much to conform as a full batch.
            slice_count = max(1, round(frame.height / BATCH_ROWS))
            for batch in frame.iter_slices(max(1, -(-frame.height // slice_count))):
                yield pl.DataFrame([self._apply_nulls(values.alias(self._names[values.name])) for values in batch])

    def _get_nulls(self, name: str) -> tuple[str, ...]:
        column = self._source.columns.get(name)
        if column and column.nulls is not None:
            return column.nulls
        return self._source.nulls if self._rows.is_tabular or "nulls" in self._source.model_fields_set else ()

    def _apply_nulls(self, values: pl.Series) -> pl.Series:
        nulls, is_tabular = self._get_nulls(values.name), self._rows.is_tabular
        if values.dtype != pl.String or nulls == (("",) if is_tabular else ()):
            return values
        if is_tabular and "" not in nulls and self.schema.get(values.name) == pl.String:
            values = values.fill_null("")
        return mask_values(values, ~values.is_in(nulls)).alias(values.name)

    def _convert_batch(self, batch: pl.DataFrame) -> pl.DataFrame:
        columns, errors = {values.name: values for values in batch}, []
        fast_results = {
            name: cast_series(columns[name], self._dtypes[name], format=column.format)
            for name, column in self._source.columns.items()
            if name in columns
        }
        self._infer_decimal_separators(batch, fast_results)
        for name, dtype in self._dtypes.items():
            if name not in fast_results:
                columns[name] = pl.repeat(None, batch.height, dtype=dtype, eager=True).alias(name)
                continue
            values, typed = columns[name], fast_results[name]
            if values.dtype.is_integer() and not dtype.is_numeric():  # such as 1 for true, or 20260325 for a date
                values = values.cast(pl.String)
            if values.dtype == pl.String and dtype != pl.String:
                values, typed = self._reparse_failures(values, typed)
                typed = number_formats.mask_shortened_integers(values, typed) if dtype == pl.Int64 else typed
            columns[name] = typed.alias(name)
            self._value_counts[name] += values.count()
            if typed.null_count() > values.null_count():
                error = casting.RowErrors.from_mask(
                    find_new_nulls(values, typed), casting.ErrorKind.UNREADABLE, name, values
                )
                self._error_counts[name] += len(error.rows)
                self._error_examples.setdefault(name, casting.cast_to_string(error.raw_values[0][:1])[0])
                errors.append(error)
        return casting.add_errors(pl.DataFrame(columns), errors)

    def _reparse_failures(self, strings: pl.Series, fast_result: pl.Series) -> tuple[pl.Series, pl.Series]:
        """Return `strings` with null for the blank ones, and their values."""
        is_irregular = find_new_nulls(strings, fast_result)
        if self._decimal_separators.get(strings.name) == ",":
            is_irregular |= strings.str.contains(".", literal=True).fill_null(False)
        typed = casting.recompute_masked(fast_result, is_irregular, strings, self._parse_irregular)
        if typed.null_count() > strings.null_count():
            is_blank = strings.str.strip_chars().is_in(["", *self._get_nulls(strings.name)]) & typed.is_null()
            strings = mask_values(strings, ~is_blank).alias(strings.name)
        return strings, typed

    def _parse_irregular(self, strings: pl.Series) -> pl.Series:
        name, dtype = strings.name, self._dtypes[strings.name]
        if dtype.is_numeric():
            numbers = parse_strings(strings, dtype, self._decimal_separators[name])
            for symbol in number_formats.list_currency_symbols(strings.filter(numbers.is_not_null())):
                if (first_symbol := self.currency_symbols.setdefault(name, symbol)) != symbol:
                    message = f"column '{name}' has amounts in two currencies, {first_symbol} and {symbol}."
                    raise DataError(message, hint="Declare it as a string, or give the currency its own column.")
            return numbers
        if self._source.columns[name].format:
            # `format` applies to typed text. A sheet's date cells arrive in ISO format.
            return cast_series(strings if self._rows.separator is None else strings.clear(len(strings)), dtype)
        if name in self._date_columns and strings.str.contains(YEAR_LAST).any():
            self._scan_formats(self._date_columns)
            return parse_strings(strings, dtype, self._inference.get_date_order(name))
        return parse_strings(strings, dtype, DAY_FIRST)

    def _infer_decimal_separators(self, batch: pl.DataFrame, fast_results: dict[str, pl.Series]) -> None:
        """Scan for the decimal separators, but only once a value depends on them."""

        def depends_on_separator(strings: pl.Series, typed: pl.Series) -> bool:
            may_be_grouped = not implies_decimal_point(self._rows.separator) and strings.str.contains(_THOUSANDS).any()
            if may_be_grouped and not strings.str.contains(_CERTAIN_POINT).any():
                return True
            has_failures, pattern = typed.null_count() > strings.null_count(), r"[0-9],[0-9]|^\D*,[0-9]|\.[0-9]{3}\."
            return has_failures and bool(strings.filter(typed.is_null()).str.contains(pattern).any())

        if self._source.decimal or self._scanned_columns.issuperset(self._number_columns):
            return
        if any(depends_on_separator(batch[name], fast_results[name]) for name in self._number_columns):
            self._scan_formats(self._number_columns)
            for name in self._number_columns:
                self._decimal_separators[name] = self._inference.get_decimal_separator(
                    name, is_integer=self._dtypes[name].is_integer(), parsed_batch_count=self._batch_count
                )

    def _scan_formats(self, names: list[str]) -> None:
        """Count the formats of the columns `names` in the whole file, once. A query is counted batch by batch."""
        if not self._scanned_columns.issuperset(names):
            for index, batch in enumerate([self._batch] if self._rows.is_single_pass else self._read_renamed_batches()):
                for name in names:
                    self._inference.add_values(batch[name], is_numeric=name in self._number_columns, batch_index=index)
            self._scanned_columns.update(names)
