"""Profiles the sample files, and derives a source's `columns` and `decimal` from the profiles."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import polars as pl

from etlcraft_dagster.config import Source
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.config.yaml.writer import BlockMapping
from etlcraft_dagster.errors import AmbiguousFormatError
from etlcraft_dagster.scaffolding.type_inference import CandidateType, ColumnProfile
from etlcraft_dagster.sources import SourceFile
from etlcraft_dagster.sources.formats.registry import read_raw_rows
from etlcraft_dagster.sources.parsing.column_matching import find_column_renames
from etlcraft_dagster.sources.parsing.format_inference import FormatInference, implies_decimal_point
from etlcraft_dagster.sources.reader import locate_read_errors
from etlcraft_dagster.sql.identifiers import normalize_column_name


class ColumnDeclarations:
    """The inferred types of the string columns in `files`. Creating it reads all rows."""

    def __init__(self, files: Sequence[SourceFile], source: Source) -> None:
        self._files, self._source = files, source
        self._profiles: dict[str, ColumnProfile] = {}
        self._file_counts: Counter[str] = Counter()
        self._non_string_names: set[str] = set()
        self._is_tabular = False
        self._field_separator: str | None = None
        self.notes: dict[str, str] = {}
        """What the user should check, by column name."""
        for values in self._read_string_columns():
            self._profiles[values.name].add_values(values)
        self._types: dict[str, CandidateType] = {}
        for name in self._profiles:
            if reason := self._infer_type(name):
                self.keep_as_string(name, reason)

    def keep_as_string(self, name: str, reason: str) -> None:
        """Discard the inferred type of the column `name`, with `reason` in its note."""
        self._types.pop(name, None)
        self.notes[name] = f"'{name}' stays a string: {reason}"

    def list_ambiguous_columns(self, decimal: str | None) -> set[str]:
        """Return the typed columns with ambiguous values that neither a `format` nor `decimal` resolves."""
        names = (name for name, item in self._types.items() if not item.format and item.locale_format != decimal)
        return {name for name in names if self._profiles[name].is_ambiguous}

    def build_settings(self) -> dict[str, Any]:
        """Return the source's `decimal` and `columns`."""
        columns = BlockMapping()
        for name, profile in self._profiles.items():
            fields: dict[str, Any] = {"type": "string", "optional": self._file_counts[name] < len(self._files)}
            if candidate := self._types.get(name):
                # `nulls` is set for each column, since NA in a column of strings may be Namibia.
                fields |= {"type": candidate.name, "format": candidate.format, "nulls": sorted(profile.null_strings)}
            fields = {field: value for field, value in fields.items() if value}
            if candidate or self._is_tabular:
                columns[name] = fields if len(fields) > 1 else fields["type"]
        separators = {self._types[name].locale_format for name in self._types if self._profiles[name].has_separators}
        separators &= {".", ","}
        return {"decimal": separators.pop() if len(separators) == 1 else self._source.decimal, "columns": columns}

    def _read_string_columns(self) -> Iterator[pl.Series]:
        """Yield each batch of each string column under its declared name, and register the columns."""
        self._file_counts.clear()
        for file in self._files:
            with locate_read_errors(file.name, self._source):
                rows = read_raw_rows(file, self._source)
                self._is_tabular, self._field_separator = rows.is_tabular, rows.separator
                names = self._match_names([name for name, dtype in rows.schema.items() if dtype == pl.String])
                self._file_counts.update(names.values())
                typed = (name for name, dtype in rows.schema.items() if dtype.is_numeric() or dtype.is_nested())
                self._non_string_names.update(map(normalize_column_name, typed))
                for name in names.values():
                    profile = ColumnProfile(name, is_tabular=rows.is_tabular, decimal=self._source.decimal)
                    self._profiles.setdefault(name, profile)
                for batch in rows.read_batches():
                    yield from (batch[header].alias(name) for header, name in names.items())

    def _match_names(self, headers: list[str]) -> dict[str, str]:
        """Return the declared name for each of `headers`: that of an earlier sample, or else its identifier."""
        counts = Counter(map(normalize_column_name, headers))
        known_names = {name.lower(): name for name in self._profiles}
        renames = find_column_renames(headers, self._profiles)
        return {
            header: known_names.get(header.lower())
            or renames.get(header)
            or (_convert_to_identifier(header) if counts[normalize_column_name(header)] == 1 else header)
            for header in headers
            if header.lower() != ERR_COL.lower()
        }

    @cached_property
    def _format_inference(self) -> FormatInference:
        """The loader's inference, over the columns that hold only numbers or only dates. It reads all rows again."""
        inference = FormatInference(self._field_separator)
        for values in self._read_string_columns():
            if (profile := self._profiles[values.name]).has_values and profile.candidates:
                inference.add_values(values, is_numeric=profile.candidates[0].name == "number")
        return inference

    def _infer_type(self, name: str) -> str | None:
        """Record the type of the column `name`. Return the reason if it almost qualifies for one."""
        profile = self._profiles[name]
        if profile.outlier:
            return f"'{profile.outlier[:50]}' does not have the type of most other values."
        if not profile.has_values or not profile.candidates or normalize_column_name(name) in self._non_string_names:
            return None
        candidate, symbols = profile.candidates[0], sorted(profile.currency_symbols)
        if profile.is_ambiguous and len({item.locale_format for item in profile.candidates}) > 1:
            try:
                locale_format = self._infer_locale_format(name, is_numeric=candidate.name == "number")
            except AmbiguousFormatError as error:
                [problem] = error.problems
                return f"{problem.message} Declare its type. {problem.hint}"
            candidate = next(item for item in profile.candidates if item.locale_format == locale_format)
        if candidate.name != "number":
            self._types[name] = candidate
            return None
        if len(symbols) > 1:
            return f"it has amounts in several currencies ({', '.join(symbols)})."
        if not (type_name := profile.get_number_type(candidate.locale_format)):
            return "its numbers have too many digits for a numeric type."
        if symbols:
            self.notes[name] = f"'{name}' holds amounts in {symbols[0]}, which are loaded without the symbol."
        self._types[name] = CandidateType(type_name, candidate.locale_format)
        return None

    def _infer_locale_format(self, name: str, *, is_numeric: bool) -> str:
        if not is_numeric:
            return self._format_inference.get_date_order(name)
        # Where the decimal separator is a point, 1,234 is an integer.
        return self._format_inference.get_decimal_separator(
            name, is_integer=implies_decimal_point(self._field_separator)
        )


def _convert_to_identifier(header: str) -> str:
    """Return `order_id` for `Order ID`, so that SQL needs no quotes."""
    name = re.sub(r"[\s-]+", "_", header.strip()).lower()
    return name if name.isidentifier() and not header.isidentifier() else header
