"""Finds a CSV file's dialect, its header, and where its data starts and ends."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from etlcraft_dagster.config import Source
from etlcraft_dagster.config.models.source import NO_QUOTE
from etlcraft_dagster.sources import limits
from etlcraft_dagster.sources.discovery.finder import SourceFile
from etlcraft_dagster.sources.formats.streams import get_content_extension, read_line_blocks
from etlcraft_dagster.sources.tabular.header_detection import (
    Header,
    count_declared_names,
    detect_header,
    find_header_index,
    get_sample_size,
)

TEXT_FORMULA = r'^="((?:[^"]|"")*)"$'
"""The form in which exports keep Excel from reading a code as a number."""

_SEPARATORS = "\t;|,"  # on a tie the first wins, since commas also occur inside names and numbers
_EXCEL_DIRECTIVE = re.compile(r'"?sep=(.)"?[\r\n]+', re.IGNORECASE)
_SAMPLE_BLOCK_BYTES = 2**16


@dataclass(frozen=True)
class CsvDialect:
    separator: str
    quote: str | None
    escape: str | None
    has_initial_space: bool = False
    """Whether a space follows each separator."""

    def create_reader(self, lines: Iterable[str], *, strict: bool = False) -> Any:
        """Return a `csv.reader` over `lines`."""
        if self.escape:  # `csv` drops it before any character, which would turn C:\temp into C:temp
            escape, special = re.escape(self.escape), re.escape(f"{self.escape}{self.separator}{self.quote or ''}\r\n")
            pattern = re.compile(f"({escape})([{special}])|({escape})")
            lines = (pattern.sub(r"\1\2\3\3", line) for line in lines)
        options: Any = {"quotechar": self.quote, "escapechar": self.escape, "skipinitialspace": self.has_initial_space}
        return csv.reader(lines, delimiter=self.separator, strict=strict, **options)


@dataclass(frozen=True)
class CsvLayout:
    dialect: CsvDialect
    header: Header
    """Its `cells` have the field count of a data row."""
    header_end: int
    """A byte offset in the UTF-8 text."""
    first_data_line: int


def detect_layout(file: SourceFile, source: Source) -> CsvLayout:
    """Return the layout of `file`, from its first lines and the settings in `source`."""
    raw_lines = _read_first_lines(file, source)
    directive = _EXCEL_DIRECTIVE.fullmatch(raw_lines[0]) if raw_lines else None
    # Lines above a given header are not parsed, since they may hold stray quotes.
    ignored_count = max(bool(directive), (source.header or 1) - 1)
    lines = ["\n" if index < ignored_count else line for index, line in enumerate(raw_lines)]
    quote = None if source.quote == NO_QUOTE else source.quote or '"'
    dialect = CsvDialect(",", quote, None if source.escape == quote else source.escape)
    separator = source.separator or (directive[1] if directive else _detect_separator(file, lines, dialect, source))
    dialect = replace(dialect, separator=separator)
    rows, end_lines = _parse_sample(lines, dialect)
    cells = _get_first_table_row(rows, source)
    if len(cells) > 1 and cells[1] and all(cell[:1] in ("", " ") for cell in cells[1:]):
        dialect = replace(dialect, has_initial_space=True)
        rows, end_lines = _parse_sample(lines, dialect)
    header = _align_trailing_separator(detect_header(rows, source), rows)
    line_count = end_lines[header.index] if header.index >= 0 else ignored_count
    return CsvLayout(dialect, header, len("".join(raw_lines[:line_count]).encode()), line_count + 1)


def read_blocks(
    file: SourceFile, source: Source, block_bytes: int | None = None
) -> Iterator[tuple[bytes, list[bool] | None]]:
    """Yield blocks of whole lines, without the trailing NUL or Ctrl-Z padding and the `skip_footer` lines.

    The last block comes with a list that is true for each non-blank footer line, and all others with None.
    """
    blank_characters = re.escape(f'{_SEPARATORS}{source.separator or ""}"\0\x1a').encode()
    non_blank_line, pending = re.compile(rb"[^\s%b][^\r\n]*" % blank_characters), b""
    for block in read_line_blocks(file, source.encoding, block_bytes):
        if pending and next(islice(non_blank_line.finditer(block), source.skip_footer, None), None):
            yield pending, None
            pending = b""
        pending += block
    if pending[-8:].rstrip(b"\r\n").endswith((b"\0", b"\x1a")):
        pending = pending.rstrip(b"\0\x1a\r\n")
    lines = pending.splitlines(keepends=True) if source.skip_footer else [pending]
    footer: list[bool] = []
    while lines and sum(footer) < source.skip_footer:
        footer.insert(0, bool(non_blank_line.search(lines.pop())))
    yield b"".join(lines), footer


def _read_first_lines(file: SourceFile, source: Source) -> list[str]:
    lines: list[bytes] = []
    for block, _ in read_blocks(file, source, _SAMPLE_BLOCK_BYTES):
        lines += block.splitlines(keepends=True)
        if len(lines) >= get_sample_size(source) or sum(map(len, lines[source.header :])) > limits.MAX_LINE_BYTES // 8:
            break
    return [line.decode() for line in lines[: get_sample_size(source)]]


def _parse_sample(lines: list[str], dialect: CsvDialect) -> tuple[list[list[str]], list[int]]:
    """Return the rows of `lines`, and the number of the line on which each ends."""
    reader, rows, end_lines = dialect.create_reader(lines), [], []
    for row in reader:
        cells = row[: limits.MAX_COLUMNS + 1]
        rows.append([re.sub(TEXT_FORMULA, r"\1", cell) if cell[:1] == "=" else cell for cell in cells])
        end_lines.append(reader.line_num)
    return rows, end_lines


def _get_first_table_row(rows: list[list[str]], source: Source) -> list[str]:
    index = find_header_index(rows, source) if source.header is None else None
    return next(filter(None, rows), []) if index is None else rows[index]


def _detect_separator(file: SourceFile, lines: list[str], dialect: CsvDialect, source: Source) -> str:
    default = "\t" if get_content_extension(file) in (".tsv", ".tab") else ","
    sample = "".join(lines)
    candidates = [separator for separator in _SEPARATORS if separator in sample and separator != default]

    def compute_score(separator: str) -> tuple[int, ...]:
        rows, _ = _parse_sample(lines, replace(dialect, separator=separator, has_initial_space=True))
        cells = _get_first_table_row(rows, source)
        field_count = len(source.columns)
        is_complete = len(cells) >= field_count and not any(cells[field_count:])
        match_count = is_complete if source.header is False else count_declared_names(cells, source)
        if len(cells) < 2:
            return match_count, False, separator == default
        has_stray_quote = any('"' in cell for cell in cells)
        regular_count = sum(abs(len(row) - len(cells)) <= ("" in row[-1:] + cells[-1:]) for row in rows if any(row))
        return match_count, True, not has_stray_quote, regular_count, len(cells)

    return max([*candidates, default], key=compute_score) if candidates else default


def _align_trailing_separator(header: Header, rows: list[list[str]]) -> Header:
    """Give `header` the data rows' field count, if only one of the two ends with a separator.

    The whole file must agree. On a single row, an extra empty field may be the effect of an unquoted separator.
    """
    width, data_rows = len(header.cells), [row for row in rows[header.index + 1 :] if "".join(row).strip()]
    usual_width = max(counts := Counter(map(len, data_rows)), key=counts.__getitem__, default=width)
    if usual_width == width + 1 and not any("".join(row[width:]).strip() for row in data_rows):
        return replace(header, cells=[*header.cells, ""])
    if usual_width == width - 1 and usual_width not in header.names:
        return replace(header, cells=header.cells[:-1])
    return header
