"""Turns the cell frames of a CSV file or sheet into rows, without blank rows, header repeats, footers and totals."""

from collections.abc import Callable, Iterator

import polars as pl

from etlcraft_dagster.casting.series_utils import create_false_mask
from etlcraft_dagster.config import Source
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources.rows import RawRows, SkippedRows
from etlcraft_dagster.sources.tabular.cells import LINE_NUMBER, MISSING_FIELD_COUNT, get_cells, remove_rows
from etlcraft_dagster.sources.tabular.header_detection import Header
from etlcraft_dagster.sources.tabular.total_rows import remove_totals


def build_tabular_rows(
    header: Header,
    read_cells: Callable[[SkippedRows], Iterator[pl.DataFrame]],
    source: Source,
    separator: str | None = None,
) -> RawRows:
    """Return the data rows among the cell frames of `read_cells`, which records the rows that it omits itself."""
    schema = pl.Schema(dict.fromkeys(header.names.values(), pl.String()))
    last_skipped = SkippedRows()

    def read_frames(skipped: SkippedRows) -> Iterator[pl.DataFrame]:
        is_first = True
        for cells in read_cells(skipped):
            frame = _select_named_columns(cells, header)
            frame = remove_rows(frame, find_blank_rows(frame))
            skipped.row_count += cells.height - frame.height
            if (is_header := _find_header_rows(frame, header, is_first=is_first)).any():
                skipped.add_lines(frame[LINE_NUMBER].filter(is_header))
            frame, is_first = remove_rows(frame, is_header), is_first and not frame.height
            if frame.height:
                yield frame

    def read_batches() -> Iterator[pl.DataFrame]:
        nonlocal last_skipped
        skipped = SkippedRows()  # one for each pass, since format inference starts a pass inside another
        for frame in remove_totals(read_frames, source, skipped):
            if frame[MISSING_FIELD_COUNT].max():
                *_, line_number, missing_count = frame.filter(pl.col(MISSING_FIELD_COUNT) > 0).row(0)
                raise build_field_count_error(line_number, len(header.cells) - missing_count, header)
            yield pl.DataFrame(dict(zip(schema, get_cells(frame), strict=True)))
        last_skipped = skipped

    return RawRows(schema, read_batches, separator, is_tabular=True, get_skipped_rows=lambda: last_skipped)


def build_field_count_error(line_number: int, field_count: int, header: Header) -> DataError:
    """Return the error for a CSV line whose `field_count` differs from that of `header`."""
    reference = "the other lines have" if not header.cells[-1] else "the header has"
    expected = f"{reference if header.index >= 0 else "'columns' names"} {len(header.cells)}"
    hint = "Quote the values that hold the separator, or set 'separator' if another one is used."
    if field_count < len(header.cells):
        hint = "Check whether the file is truncated, or a value has an unquoted line break."
    hint += " If the line is a footer, set 'skip_footer'."
    return DataError(f"line {line_number} has {field_count} field(s), but {expected}.", hint=hint)


def _select_named_columns(frame: pl.DataFrame, header: Header) -> pl.DataFrame:
    unnamed = [cells for cells in get_cells(frame) if int(cells.name) not in header.names]
    for cells in unnamed:
        if value := cells.str.strip_chars().max():
            message = f"column {int(cells.name) + 1} has no name in the header, but holds '{value!s:.50}'."
            raise DataError(message, hint="Name the column, or empty it.")
    return frame.drop(cells.name for cells in unnamed) if unnamed else frame


def find_blank_rows(frame: pl.DataFrame) -> pl.Series:
    """Return a mask of the rows of the cell frame `frame` that hold only whitespace."""
    is_blank = ~create_false_mask(frame.height)
    for cells in get_cells(frame):
        # The first column usually rules out all rows. Whitespace sorts before "!".
        if not is_blank.any() or (not cells.has_nulls() and str(cells.min()) >= "!"):
            return create_false_mask(frame.height)
        is_blank &= ~cells.str.contains(r"\S").fill_null(False)
    return is_blank


def _find_header_rows(frame: pl.DataFrame, header: Header, *, is_first: bool) -> pl.Series:
    """Return a mask of the header's repeats in concatenated files, and of the underline that SQL clients print."""
    names, is_header = [header.cells[index] for index in header.names], create_false_mask(frame.height)
    # A single letter in another column is more likely a value.
    variants = {case(name) for name in names if len(name) > 1 for case in (str, str.lower, str.upper, str.title)}
    if len(names) > 1 and (is_candidate := frame.to_series(1).is_in([names[1], *variants]).fill_null(False)).any():
        # A byte order mark before a repeat keeps its quotes from being parsed.
        cells = pl.concat_list(pl.col(pl.String).fill_null("").str.replace('^\ufeff"?(.*?)"?$', "$1"))
        is_permutation = cells.list.eval(pl.element().str.to_lowercase()).list.sort() == sorted(map(str.lower, names))
        repeats = frame.filter(is_candidate).filter(is_permutation)
        for line_number in repeats.filter(cells != names)[LINE_NUMBER].head(1):
            message = f"line {line_number} is a second header, with the names in another order or case."
            raise DataError(message, hint="Split the file there.")
        is_header = frame[LINE_NUMBER].is_in(repeats[LINE_NUMBER].implode())
    if is_first and frame.height and all(cell and not cell.strip("- ") and "--" in cell for cell in frame.row(0)[:-2]):
        is_header = is_header.scatter(0, True)
    return is_header
