"""Finds the header among the first rows of a CSV file or sheet."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from etlcraft_dagster.config import Source
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources import limits
from etlcraft_dagster.sources.parsing.column_matching import check_column_names, index_declared_names
from etlcraft_dagster.sql.identifiers import normalize_column_name

SAMPLE_ROWS = 100

_VALUE = re.compile(r"[-+(]?[$€£¥]?[.,]?\d[\d.,:/ TZ+-]*[$€£¥]?\)?")
_UNIT = re.compile(r"[-%$€£¥]|[kmc]?[gmls]|min|h|°[CF]|k?Wh?|[kMG]B|EUR|USD|GBP|CHF|pcs|\[.+\]|\(\D+\)")
_YEAR = re.compile(r"(19|20)\d\d")

type Row = Sequence[str]


@dataclass(frozen=True)
class Header:
    index: int
    """Its index in the sample, or -1 if the file has no header."""
    cells: Row
    names: dict[int, str]
    """By column index. A column with neither a name nor values is omitted."""


def get_sample_size(source: Source) -> int:
    """Return the number of leading rows that `detect_header` needs."""
    return SAMPLE_ROWS + (source.header or 0)


def count_declared_names(row: Row, source: Source) -> int:
    """Return the number of columns of `source` that `row` names."""
    declared_names = index_declared_names(source)
    return len({declared_names.get(normalize_column_name(cell)) for cell in row} - {None}) if declared_names else 0


def detect_header(rows: Sequence[Row], source: Source) -> Header:
    """Return the header of the sample `rows`, where `source.header` sets it or else where it is found."""
    if any("\x00" in cell for row in rows[:1] for cell in row):
        raise UnicodeError  # UTF-16 without a BOM
    if source.header is False:
        return Header(-1, list(source.columns), dict(enumerate(source.columns)))
    index = source.header - 1 if source.header else find_header_index(rows, source)
    if index is None:
        raise DataError("it is empty, without even a header.", hint="Request the file again, or remove it.")
    if index >= len(rows) or not any(map(_is_filled, rows[index])):
        raise DataError(f"'header' is {source.header}, but that line is empty.", hint="Fix 'header', or remove it.")
    cells, rows_below = rows[index], rows[index + 1 :]
    limits.check_column_count(len(cells))
    if not source.header and not count_declared_names(cells, source):
        hint = "Set 'header' to the header's line number, or to false with the fields listed under 'columns'."
        if values := _list_values(cells):
            raise DataError(f"it has no header: its first row holds the value '{values[0]}'.", hint=hint)
        above = rows[index - 1] if index else ()
        if len(above) == len(cells) > 1 and all(re.fullmatch(r"[^#\d]+", cell) for cell in above):
            raise DataError(f"its header may be '{', '.join(above)[:100]}' or the row below that.", hint=hint)
    if len(rows_below) > 1 and (description := _describe_subheader(cells, rows_below[0], rows_below[1], source)):
        raise DataError(
            f"the row under its header looks like {description} ({', '.join(filter(None, rows_below[0]))[:100]}).",
            hint="Remove that row, or set 'header' to its line if it names the columns.",
        )
    names = {
        column: " ".join(cell.split()) or f"column_{column + 1}"
        for column, cell in enumerate(cells)
        if _is_filled(cell) or any(_is_filled(row[column]) for row in rows_below if len(row) == len(cells))
    }
    check_column_names(names.values())
    return Header(index, cells, names)


def find_header_index(rows: Sequence[Row], source: Source) -> int | None:
    """Return the index of the row with the most declared names, else of the first that is not a title or empty."""
    filled = {index: count for index, row in enumerate(rows) if (count := sum(map(_is_filled, row)))}
    if not filled:
        return None
    uncommented = [index for index in filled if not _is_comment(rows[index])] or list(filled)
    table_rows = [index for index in uncommented if filled[index] > 1 or index - 1 in filled or index + 1 in filled]
    [(length, _)] = Counter(len(rows[index]) for index in table_rows or uncommented).most_common(1)
    width = max(filled[index] for index in uncommented if len(rows[index]) == length)
    # A trailing separator makes the header one field longer or shorter than the data rows.
    first_full = next(index for index in uncommented if abs(len(rows[index]) - length) <= 1 and filled[index] == width)

    def is_title(index: int) -> bool:
        row, count = rows[index], filled[index]
        if index >= first_full or (len(row) == width == count + 1 and not _is_filled(row[0])):
            return False  # only the corner is empty, as above a data frame's index
        is_detached = any(below not in filled for below in range(index, first_full))
        is_sparse = 2 * count <= width and (len(row) == length or " " in row[0].strip())
        is_above_names = not _list_values(rows[first_full]) and any(map(_list_values, rows[first_full + 1 :][:1]))
        return _is_comment(row) or is_sparse or (count < width and (is_detached or is_above_names))

    best = _find_header_below_wide_titles(rows, filled) or next(index for index in filled if not is_title(index))
    if best - 1 in filled and _is_hash_header(rows[best - 1]) and filled[best - 1] == length == len(rows[best]):
        best -= 1
    best_count = count_declared_names(rows[best], source)
    for index in filled if best_count < len(source.columns) else ():
        # A single name far down is more likely a value that happens to equal it.
        is_near = index <= first_full or index - 1 not in filled
        min_count = 1 if is_near or (index == first_full + 1 and _is_above_values(rows, index)) else 2
        if (count := count_declared_names(rows[index], source)) >= max(best_count + 1, min_count):
            best, best_count = index, count
    return best


def _find_header_below_wide_titles(rows: Sequence[Row], filled: Collection[int]) -> int | None:
    """Return the header below titles that are as wide as the table, so that only their wording identifies them."""
    index = next((index for index in filled if not _has_title_wording(rows[index])), 0)
    is_certain = index and (len(rows[index]) > 1 or index - 1 not in filled)
    return index if is_certain and _is_above_values(rows, index) else None


def _is_above_values(rows: Sequence[Row], index: int) -> bool:
    row, next_row = rows[index], rows[index + 1] if index + 1 < len(rows) else ()
    is_complete = len(row) == len(next_row) and all(map(_is_filled, row))
    return is_complete and not _list_values(row) and bool(_list_values(next_row))


def _describe_subheader(header: Row, row: Row, next_row: Row, source: Source) -> str | None:
    """Return what `row` is, if it has only labels above numbers, and no first cell that would make it a record."""
    nulls = {*source.nulls, *(null for column in source.columns.values() for null in column.nulls or ())}
    labels = [
        cells for cells in zip(header, row, next_row, strict=False) if _is_filled(cells[1]) and cells[0] != cells[1]
    ]
    if not labels or row[0].strip() not in ("", header[0].strip()):
        return None
    if any(label in nulls or _list_values([label]) for _, label, _ in labels):
        return None
    is_above_values = [bool(_list_values([value])) for _, _, value in labels]
    if len(labels) < len(row) - 1 and all(is_above_values) and all(_UNIT.fullmatch(label) for _, label, _ in labels):
        return "units"
    is_grouped = header[0] == row[0] != "" or not all(_is_filled(name) for name, _, _ in labels)
    return "a second header row" if is_grouped and (any(is_above_values) or _list_values(next_row[:1])) else None


def _is_filled(cell: str) -> bool:
    return bool(cell.strip())


def _is_comment(row: Row) -> bool:
    return row[0].startswith("# ") or (row[0].startswith("#") and not any(map(_is_filled, row[1:])))


def _has_title_wording(row: Row) -> bool:
    """Return whether `row` reads like 'Orders, spring' or 'Exported by:,Ann', but not like 'Name:,Score:'."""
    first, *others = filter(_is_filled, row)
    if first.endswith(":"):
        return not others or not others[-1].endswith(":")
    return all(cell[0] == " " for cell in others) if others else " " in first.strip()


def _is_hash_header(row: Row) -> bool:
    """Return whether an apparent comment is a header, as in '# of items,price'."""
    return (
        row[0].startswith("# ") and ":" not in row[0] and any(map(_is_filled, row[1:])) and not _has_title_wording(row)
    )


def _list_values(row: Row) -> list[str]:
    """Return the numbers and dates in `row`, except years, which often name a column."""
    return [cell for cell in map(str.strip, row) if _VALUE.fullmatch(cell) and not _YEAR.fullmatch(cell)]
