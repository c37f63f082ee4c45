"""Reads CSV and TSV files.

Polars parses well-formed lines many times faster than the standard library, but it pads short lines and drops stray
quotes; Arrow accepts stray quotes too. So a block that may have either goes to the standard library's strict reader.
"""

import csv
import re
from collections.abc import Generator, Iterator
from functools import partial

import polars as pl

from etlcraft_dagster.config import Source
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources import limits
from etlcraft_dagster.sources.discovery.finder import SourceFile
from etlcraft_dagster.sources.formats.csv_layout import TEXT_FORMULA, CsvLayout, detect_layout, read_blocks
from etlcraft_dagster.sources.parsing.column_matching import find_declared_column
from etlcraft_dagster.sources.parsing.type_coercion import is_parseable
from etlcraft_dagster.sources.rows import OBJECTS_PER_BATCH, RawRows, SkippedRows
from etlcraft_dagster.sources.tabular.cells import (
    LINE_NUMBER,
    MISSING_FIELD_COUNT,
    build_cell_frame,
    build_cell_schema,
    get_cells,
)
from etlcraft_dagster.sources.tabular.row_filters import build_field_count_error, build_tabular_rows

_MAX_UNCHECKED_COLUMNS = 20
_QUOTE_HINT = """Set 'quote: none' if quotes are ordinary characters, or 'escape' if they are written as \\"."""

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_BYTES))


def read_csv(file: SourceFile, source: Source) -> RawRows:
    """Return the rows of the delimited text `file`, as strings."""
    layout = detect_layout(file, source)
    read_cells = partial(_read_cells, file, source, layout)
    return build_tabular_rows(layout.header, read_cells, source, separator=layout.dialect.separator)


def _read_cells(file: SourceFile, source: Source, layout: CsvLayout, skipped: SkippedRows) -> Iterator[pl.DataFrame]:
    parser, remainder, bytes_to_skip = _BlockParser(source, layout, skipped), b"", layout.header_end
    for block, footer in read_blocks(file, source):
        block, bytes_to_skip = remainder + block[bytes_to_skip:], max(0, bytes_to_skip - len(block))
        remainder = block[(yield from parser.parse_block(block, is_last=footer is not None)) :]
        if footer:
            skipped.add_lines(pl.Series(footer).arg_true() + parser.line_number)
            skipped.row_count += footer.count(False)


class _BlockParser:
    """Parses the consecutive blocks of one file into cell frames."""

    def __init__(self, source: Source, layout: CsvLayout, skipped: SkippedRows) -> None:
        self._source, self._header, self._dialect, self._skipped = source, layout.header, layout.dialect, skipped
        self._width, self._quote = len(layout.header.cells), (layout.dialect.quote or "").encode()
        self._ordinary_bytes = bytes(set(range(256)) - {*self._quote, *b"\n"})
        self._short_rows: dict[int, int] = {}  # field counts by line number
        self.line_number = layout.first_data_line
        """The number of the next line to parse."""

    def parse_block(self, block: bytes, *, is_last: bool) -> Generator[pl.DataFrame, None, int]:
        """Yield the complete records of `block`, and return the offset at which they end."""
        has_formulas = b"=" in block and b'="' in block
        end, first_line, outline = len(block), self.line_number, self._outline_quotes(block)
        if outline.count(b'"') % 2:  # the last record continues in the next block
            open_line_count = outline.rpartition(b'"')[2].count(b"\n") + 1
            end -= len(b"\n".join(block.rsplit(b"\n", open_line_count)[-open_line_count:]))
            outline = self._outline_quotes(block[:end])
        frame = None if is_last and end < len(block) else self._parse_with_polars(block[:end], outline)
        lines = block.splitlines(keepends=True) if frame is None else []
        for cells in self._parse_strictly(lines, is_last=is_last) if frame is None else [frame]:
            yield _unwrap_formulas(cells) if has_formulas else cells
        return len(block) - sum(map(len, lines[self.line_number - first_line :])) if frame is None else end

    def _outline_quotes(self, block: bytes) -> bytes:
        """Return the line feeds of `block`, and a `"` on each line with an odd quote count. Empty without quotes."""
        if not self._quote or self._quote not in block:
            return b""
        return block.translate(None, self._ordinary_bytes).replace(self._quote * 2, b"").replace(self._quote, b'"')

    def _parse_with_polars(self, block: bytes, outline: bytes) -> pl.DataFrame | None:
        """Return the records of `block`, or None if the strict reader might give another result."""
        separator, quote, blank_line_count = self._dialect.separator, self._dialect.quote, 0
        if not self._is_safe_for_polars(block):
            return None
        if block.endswith((b"\n\n", b"\n\r\n")):
            end = len(block.rstrip(b"\r\n"))
            block, blank_line_count = block[:end] + b"\n", block.count(b"\n", end) - 1
        schema = build_cell_schema(self._width)
        try:
            cells = pl.read_csv(
                block, has_header=False, separator=separator, quote_char=quote, schema=schema, null_values=""
            )
        except pl.exceptions.PolarsError:
            return None
        if cells.to_series(-1).has_nulls():  # as it would for a short line
            counts = cells.select(pl.all().str.count_matches(separator, literal=True).sum()).row(0) if outline else ()
            if block.count(separator.encode()) != cells.height * (self._width - 1) + sum(counts):
                return None
        line_count = cells.height
        frame = build_cell_frame(cells, range(self.line_number, self.line_number + line_count))
        if b'"' in outline:
            line_count = outline.count(b"\n") + (not block.endswith(b"\n")) - blank_line_count
            quote_counts = pl.Series([outline.decode()]).str.split("\n")[0].head(line_count).str.len_bytes()
            end_lines = (quote_counts.cum_sum() % 2 == 0).arg_true().cast(pl.Int64) + self.line_number
            if len(end_lines) != cells.height:
                return None
            frame = build_cell_frame(cells, end_lines.shift(fill_value=self.line_number - 1) + 1)
            self._reject_ambiguous_quotes(frame.filter(end_lines > frame[LINE_NUMBER]))
        self._skipped.row_count += blank_line_count
        self.line_number += line_count + blank_line_count
        return frame

    def _is_safe_for_polars(self, block: bytes) -> bool:
        """Return False for a stray quote, a lone carriage return, or a dialect that Polars lacks."""
        dialect, quote = self._dialect, self._dialect.quote or '"'
        if block[:1] in b"\r\n" or dialect.has_initial_space or not (dialect.separator + quote).isascii():
            return False
        if self._width > _MAX_UNCHECKED_COLUMNS and block.count(b"\n") * self._width > len(block):
            return False  # padding so many short lines could exhaust memory
        ordinary = f"[^\\r\\n{re.escape(dialect.separator + quote)}]"
        patterns = {
            dialect.quote: f"{re.escape(quote)}(?<={ordinary}.){ordinary}",
            dialect.escape: "",
            "\r": r"\r(?!\n)",
        }
        return not any(key and key.encode() in block and re.search(p.encode(), block) for key, p in patterns.items())

    def _parse_strictly(self, lines: list[bytes], *, is_last: bool) -> Iterator[pl.DataFrame]:
        reader = self._dialect.create_reader(map(bytes.decode, lines), strict=True)
        first_line, width, error = self.line_number, self._width, None
        rows: dict[int, list[str]] = {}  # by line number
        try:
            for row in reader:
                if len(row) == width:
                    rows[self.line_number] = row
                elif not "".join(row).strip():
                    self._skipped.row_count += 1
                elif len(row) < width:
                    rows[self.line_number] = row + [""] * (width - len(row))
                    self._short_rows[self.line_number] = len(row)
                else:
                    error = build_field_count_error(self.line_number, len(row), self._header)
                    break
                self.line_number = first_line + reader.line_num
                if len(rows) * width >= OBJECTS_PER_BATCH:
                    yield self._build_frame(rows)
                    rows = {}
        except csv.Error as csv_error:
            if is_last or "end of data" not in str(csv_error):
                message = f"line {self.line_number} has a quote that is not closed, or is followed by text."
                error = DataError(message, hint=f'Inside a quoted value, write a quote as "". {_QUOTE_HINT}')
        if error:  # a short row above it is the file's first error
            raise next((build_field_count_error(*row, self._header) for row in self._short_rows.items()), error)
        yield self._build_frame(rows)

    def _build_frame(self, rows: dict[int, list[str]]) -> pl.DataFrame:
        cells = pl.DataFrame(list(rows.values()), build_cell_schema(self._width), orient="row")
        frame = build_cell_frame(cells.select(_nullify_empty(pl.all())), pl.Series(list(rows)))
        line_number = pl.col(LINE_NUMBER)
        self._reject_ambiguous_quotes(
            frame.filter(line_number.shift(-1, fill_value=self.line_number) > line_number + 1)
        )
        field_counts = line_number.replace_strict(self._short_rows, default=self._width, return_dtype=pl.Int64)
        return (
            frame.with_columns((self._width - field_counts).alias(MISSING_FIELD_COUNT)) if self._short_rows else frame
        )

    def _reject_ambiguous_quotes(self, frame: pl.DataFrame) -> None:
        """Raise `DataError` for a multi-line record whose lines would each be a valid row without quoting."""
        if self._source.quote or self._source.escape or not frame.height:
            return
        separator, cells, line = self._dialect.separator, pl.col(get_cells(frame).columns), pl.col("line")
        joined = pl.concat_str(cells.fill_null(""), separator=separator)
        lines = frame.select(LINE_NUMBER, line=joined.str.extract_all(r"[^\r\n]+")).explode("line")
        is_complete = line.str.count_matches(separator, literal=True) == self._width - 1
        lines = lines.filter((is_complete & (pl.len() > 1)).all().over(LINE_NUMBER))
        for index, name in self._header.names.items():
            if lines.height and (column := find_declared_column(name, self._source)):
                is_valid = is_parseable(lines["line"].str.split(separator).list.get(index), column, self._source)
                lines = lines.filter(pl.lit(is_valid).all().over(LINE_NUMBER))
        if lines.height:
            raise DataError(
                f"line {lines[LINE_NUMBER][0]} starts a quoted value that spans lines, each of which is a valid row.",
                hint=f"""{_QUOTE_HINT} If it is one value, set quote: '"'.""",
            )


def _unwrap_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    cells = pl.col(pl.String)
    literal = cells.str.extract(TEXT_FORMULA).str.replace_all('""', '"', literal=True)
    return frame.with_columns(_nullify_empty(literal.fill_null(cells)))


def _nullify_empty(cells: pl.Expr) -> pl.Expr:
    return pl.when(cells != "").then(cells)
