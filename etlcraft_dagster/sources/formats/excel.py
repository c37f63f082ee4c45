"""Reads xlsx sheets with calamine, as the string that each cell represents."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from functools import cached_property
from itertools import batched, compress, islice, repeat
from operator import is_
from typing import Any

import polars as pl
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from etlcraft_dagster.casting import mask_values, recompute_masked
from etlcraft_dagster.config import Source
from etlcraft_dagster.errors import DataError, suggest_name
from etlcraft_dagster.sources.discovery.finder import SourceFile
from etlcraft_dagster.sources.formats.excel_xml import WorkbookXml, format_reference
from etlcraft_dagster.sources.formats.streams import get_decompressed_path
from etlcraft_dagster.sources.parsing.column_matching import find_declared_column
from etlcraft_dagster.sources.rows import OBJECTS_PER_BATCH, RawRows, SkippedRows
from etlcraft_dagster.sources.tabular.cells import LINE_NUMBER, build_cell_frame, remove_rows
from etlcraft_dagster.sources.tabular.header_detection import (
    Header,
    count_declared_names,
    detect_header,
    get_sample_size,
)
from etlcraft_dagster.sources.tabular.row_filters import build_tabular_rows, find_blank_rows

_ZERO_PADDED_FORMAT = r"(?:\[\$-[^\]]*\])?(0(?:\\?[- ]|0)*0)(?:_.)?(?:;.*)?"
_TIME_FORMAT = r'(?:[^"\[\\]|"[^"]*"|\[[^\]]*\]|\\.)*[hH].*'
_FRACTIONAL_TYPES = ("decimal", "float", "double")
_READ_ERRORS = (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, RuntimeError)


def read_excel(file: SourceFile, source: Source) -> RawRows:
    """Return the rows of the sheet that `source` names, or else of the only visible sheet that holds the table."""
    path = get_decompressed_path(file)
    with _translate_errors(), zipfile.ZipFile(path) as archive, open(path, "rb") as stream:  # noqa: PTH123
        xml = WorkbookXml(archive)
        sheet = _select_sheet(CalamineWorkbook.from_filelike(stream), xml, source)
        xml.check_formulas(sheet.name)
        header = detect_header(sheet.sample, source)
        _check_merged_header(sheet, header, source)
        cells = _read_data_cells(sheet, header, source)
    frame = build_cell_frame(cells, range(header.index + 2, header.index + 2 + cells.height))
    footer_lines = remove_rows(frame, find_blank_rows(frame))[LINE_NUMBER].tail(source.skip_footer)

    def read_cells(skipped: SkippedRows) -> Iterator[pl.DataFrame]:
        skipped.add_lines(footer_lines)
        yield remove_rows(frame, frame[LINE_NUMBER].is_in(footer_lines.implode()))

    return build_tabular_rows(header, read_cells, source)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS:
        message = "it is corrupt, protected by a password, or not an xlsx workbook."
        raise DataError(message, hint="Save it again as xlsx.") from None


class _Sheet:
    """The cells of the sheet `name`. Its XML is searched only for values that calamine's types cannot describe."""

    def __init__(self, workbook: CalamineWorkbook, xml: WorkbookXml, name: str, source: Source) -> None:
        xml.check_extent(name)
        self.name, self._xml, self._source = name, xml, source
        has_merged_cells = xml.may_have_element(name, "mergeCells")  # loading them parses the sheet again
        self._sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
        self.merged_ranges = (has_merged_cells and self._sheet.merged_cell_ranges) or []

    @cached_property
    def sample(self) -> list[list[str]]:
        """The first rows, in which a merged cell fills its first column."""
        frame = self.read_strings(0, get_sample_size(self._source), {})
        width = max((index + 1 for index, cells in enumerate(frame) if cells.count()), default=0)
        rows = [list(row[:width]) for row in frame.fill_null("").rows()]
        for (first_row, column), (last_row, _) in self.merged_ranges:
            for row in rows[first_row + 1 : last_row + 1] if column < width else ():
                row[column] = rows[first_row][column]
        return rows

    def read_strings(self, start: int, stop: int | None, separators: dict[int, str]) -> pl.DataFrame:
        """Return the rows from `start` to `stop`. `separators` has the decimal separators of the typed columns."""
        if not self._sheet.start:
            return pl.DataFrame()
        rows = islice(self._sheet.iter_rows(preserve_errors=True, empty_as_none=True), start, stop)
        frames = []
        for batch in batched(rows, OBJECTS_PER_BATCH // 2 // self._sheet.width + 1, strict=False):
            columns = [*repeat((None,) * len(batch), self._sheet.start[1]), *zip(*batch, strict=True)]
            strings = (
                self._format_column(cells, start, index, separators.get(index)) for index, cells in enumerate(columns)
            )
            frames.append(pl.DataFrame({str(index): values for index, values in enumerate(strings)}))
            start += len(batch)
        return pl.concat(frames, rechunk=True) if frames else pl.DataFrame()

    def _format_column(self, cells: Sequence[Any], start: int, column: int, separator: str | None) -> pl.Series:
        """Return `cells`, which start at the row `start` of `column`, as strings."""
        types, rows = set(map(type, cells)), pl.int_range(start, start + len(cells), eager=True)
        if len(types) == 1:
            return self._format_values(cells, rows, column, separator)
        strings = pl.repeat(None, len(cells), dtype=pl.String, eager=True)
        for cell_type in types:
            mask = list(map(is_, map(type, cells), repeat(cell_type)))
            values, indices = list(compress(cells, mask)), rows.filter(mask)
            strings = strings.scatter(indices - start, self._format_values(values, indices, column, separator))
        return strings

    def _format_values(self, values: Sequence[Any], rows: pl.Series, column: int, separator: str | None) -> pl.Series:
        """Return the strings of `values`, which have one Python type and are at `rows` of `column`."""
        match values[0]:
            case str() | bool() | None:
                strings = pl.Series(values).cast(pl.String)
                return mask_values(strings, strings != "")
            case int() | float():
                numbers = pl.Series(values, dtype=pl.Float64)
                strings = _format_numbers(numbers)
                if (numbers.abs() >= 2**53).any():  # other writers than Excel store more digits than a double holds
                    strings = _look_up_fields(self._long_integers, rows, column).fill_null(strings)
                if separator:
                    return strings.str.replace(".", separator, literal=True)
                return strings.str.zfill(_look_up_fields(self._zero_padding, rows, column).fill_null(0))
            case datetime():
                return _format_timestamps(pl.Series(values))
            case date():
                strings = pl.Series(values, dtype=pl.Date).cast(pl.String)
                return strings if separator else strings + _look_up_fields(self._midnights, rows, column).fill_null("")
            case time():
                strings = pl.Series(values).dt.to_string("%T%.6f").str.strip_suffix(".000000")
                has_midnight = time() in values  # calamine also returns it for a date before 1900
                return _look_up_fields(self._early_dates, rows, column).fill_null(strings) if has_midnight else strings
            case timedelta():
                return _format_durations(pl.Series(values))
            case _:
                return pl.Series(list(map(str, values)))  # error values, such as #N/A

    def _find_formatted_cells(self, pattern: str) -> tuple[pl.DataFrame, dict[str, str]]:
        """Return the cells whose number format matches `pattern`, and those formats by the cells' `field`."""
        codes = {str(style): code for style, code in self._xml.number_formats.items() if re.fullmatch(pattern, code)}
        predicate = f"[@s][contains(' {' '.join(codes)} ', concat(' ', @s, ' '))]"
        return self._xml.find_cells(self.name, predicate if codes else "", "@s"), codes

    @cached_property
    def _zero_padding(self) -> pl.DataFrame:
        cells, codes = self._find_formatted_cells(_ZERO_PADDED_FORMAT)
        widths = {style: re.sub(_ZERO_PADDED_FORMAT, r"\1", code).count("0") for style, code in codes.items()}
        return cells.with_columns(pl.col("field").replace_strict(widths, default=0, return_dtype=pl.Int64))

    @cached_property
    def _midnights(self) -> pl.DataFrame:
        return self._find_formatted_cells(_TIME_FORMAT)[0].with_columns(field=pl.lit(" 00:00:00"))

    @cached_property
    def _long_integers(self) -> pl.DataFrame:
        return self._xml.find_cells(
            self.name, "[string-length(x:v) > 15][not(translate(x:v, '-0123456789', ''))]", "x:v/text()"
        )

    @cached_property
    def _early_dates(self) -> pl.DataFrame:
        cells = self._xml.find_cells(self.name, "[x:v < 0]", "x:v/text()")
        epoch = datetime(1904, 1, 1) if self._xml.has_option("workbookPr", "date1904") else datetime(1899, 12, 30)
        milliseconds = (cells["field"].cast(pl.Float64) * 86_400_000).round().cast(pl.Int64, strict=False)
        timestamps = pl.select(pl.lit(epoch) + pl.duration(milliseconds=pl.lit(milliseconds))).to_series()
        return cells.with_columns(field=_format_timestamps(timestamps).str.strip_suffix(" 00:00:00"))


def _look_up_fields(cells: pl.DataFrame, rows: pl.Series, column: int) -> pl.Series:
    """Return the `field` of `cells` at each of `rows` in `column`, or null."""
    if cells.is_empty():
        return cells["field"].clear(len(rows))
    matches = cells.filter(pl.col("column") == column, pl.col("row").is_between(rows[0], rows[-1]))
    return rows.to_frame("row").join(matches, "row", "left", maintain_order="left")["field"]


def _format_numbers(numbers: pl.Series) -> pl.Series:
    """Return `numbers` without an exponent, and without a formula's rounding error, as in 0.30000000000000004."""
    rounded = numbers.round_sig_figs(12)
    is_noisy = (numbers.round_sig_figs(15) == rounded) & numbers.abs().is_between(1e-8, 1e12)
    strings = (numbers := rounded.zip_with(is_noisy, numbers)).cast(pl.String).str.strip_suffix(".0")
    return recompute_masked(strings, strings.str.contains("e", literal=True), numbers, _format_positionally)


def _format_positionally(numbers: pl.Series) -> pl.Series:
    text = numbers.to_frame().write_csv(include_header=False, float_scientific=False)
    return pl.read_lines(text.encode()).to_series()


def _format_timestamps(timestamps: pl.Series) -> pl.Series:
    return timestamps.dt.to_string("%F %T%.6f").str.strip_suffix(".000000")


def _format_durations(durations: pl.Series) -> pl.Series:
    """Return `durations` as hours, minutes and seconds, such as -36:00:01.500000."""
    microseconds = durations.dt.total_microseconds().abs()
    hours = (microseconds // 3_600_000_000).cast(pl.String).str.zfill(2)
    remainder = microseconds.cast(pl.Datetime("us")).dt.to_string(":%M:%S%.6f").str.strip_suffix(".000000")
    return ("-" + hours).zip_with(durations < timedelta(), hours) + remainder


def _select_sheet(workbook: CalamineWorkbook, xml: WorkbookXml, source: Source) -> _Sheet:
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    if source.sheet:
        names = [sheet.name for sheet in sheets if sheet.name.strip().lower() == source.sheet.strip().lower()]
    if not names:
        hint = suggest_name(source.sheet or "", workbook.sheet_names)
        raise DataError(f"it has no sheet '{source.sheet}'." if source.sheet else "it has no visible sheet.", hint=hint)
    scores: dict[str, tuple[int, int]] = {}
    for name in names:
        sheet = _Sheet(workbook, xml, name, source)
        declared_count = max((count_declared_names(row, source) for row in sheet.sample), default=0)
        width = max((sum(map(bool, row)) for row in sheet.sample), default=0)
        scores[name] = declared_count, min(2, width)  # a sheet of notes fills one column
        if scores[name] == max(scores.values()):
            best_sheet = sheet
    best_names = [name for name in names if scores[name] == scores[best_sheet.name] != (0, 0)]
    if len(best_names) > 1:
        raise DataError(
            f"its sheets {', '.join(map(repr, best_names))} each hold a table.", hint="Name one in 'sheet'."
        )
    return best_sheet


def _check_merged_header(sheet: _Sheet, header: Header, source: Source) -> None:
    """Raise `DataError` if the header's merged cells show that the next row has names too."""
    ranges = [(first, last) for first, last in sheet.merged_ranges if first[0] <= header.index <= last[0]]
    if not ranges or header.index + 1 == len(sheet.sample):
        return
    row = sheet.sample[header.index + 1]
    spans_next_row = any(last[0] > header.index for _, last in ranges)
    groups = [row[first[1] : last[1] + 1] for first, last in ranges if last[1] > first[1] and not source.header]
    has_subheadings = any(len(group) > 1 and all(group) for group in groups)
    if has_subheadings or (
        spans_next_row and any(cell not in ("", name) for cell, name in zip(row, header.cells, strict=False))
    ):
        message = f"row {header.index + 2} is a second header row, below merged header cells."
        raise DataError(message, hint="Set 'header' to the row that names the columns, or unmerge and name each.")


def _read_data_cells(sheet: _Sheet, header: Header, source: Source) -> pl.DataFrame:
    """Return the cells below `header`, in which a merged cell fills its first column."""
    columns = (find_declared_column(name, source) for name in header.cells)
    types = {index: column.type for index, column in enumerate(columns) if column and column.type != "string"}
    start, width = header.index + 1, len(header.cells)
    frame = sheet.read_strings(start, None, dict.fromkeys(types, source.decimal or "."))
    frame = frame.hstack(
        [pl.Series(str(index), [None] * frame.height, pl.String) for index in range(frame.width, width)]
    )
    ranges = [
        (first[1], first[0] - start, last[0] - start)
        for first, last in sheet.merged_ranges
        if last[0] > first[0] >= start
    ]
    if not ranges:
        return frame
    # A row that has no cell of its own stays blank, or a record that is two rows high would load twice.
    own_rows = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series().arg_true().cast(pl.Int64)
    covered = (
        pl.DataFrame(ranges, ["column", "first", "last"], orient="row")
        .with_columns(row=pl.int_ranges(pl.col("first") + 1, pl.col("last") + 1))
        .explode("row")
        .filter(pl.col("row").is_in(own_rows.implode()), pl.col("column") < width)
    )
    for (index,), targets in covered.group_by("column", maintain_order=True):
        values = frame.to_series(index)[targets["first"]]
        if types.get(index, "").startswith(_FRACTIONAL_TYPES) and values.count():
            reference = format_reference(start + targets["first"].filter(values.is_not_null())[0], index)
            message = f"the merged cell {reference} in column '{header.cells[index]}' would count in each of its rows."
            raise DataError(message, hint="Unmerge it, and give each row its own amount.")
        frame = frame.with_columns(frame.to_series(index).scatter(targets["row"], values))
    return frame
