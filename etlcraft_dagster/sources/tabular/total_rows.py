"""Removes the total row and footnotes below a table, and the subtotals among its rows."""

import re
from collections.abc import Callable, Iterator
from itertools import product

import polars as pl

from etlcraft_dagster.config import Source
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources.parsing.number_formats import DECIMAL_SEPARATORS
from etlcraft_dagster.sources.rows import SkippedRows
from etlcraft_dagster.sources.tabular.cells import LINE_NUMBER, MISSING_FIELD_COUNT, get_cells, remove_rows
from etlcraft_dagster.sources.tabular.subtotal_rows import (
    FIGURE,
    TOTAL_LABEL,
    find_subtotals,
    is_significant_sum,
    is_within_rounding,
    parse_floats,
)

_MAX_FOOTER_ROWS = 5
_BALANCE_LABEL = r"(?:closing|ending|final) balance|endsaldo|schlusssaldo|kontostand|solde final|saldo final"
_LABEL = re.compile(rf"(?:{TOTAL_LABEL}|{_BALANCE_LABEL})(?P<suffix>\b.*)", re.IGNORECASE)
_CODE = r"^\S*\d\S*(?: [\d:.]+)?$"
_NUMBER_OR_DATE = r"^[\W\dTZ]+$"
_SENTENCE = re.compile(r"[^\W\d]{2}[:.,]? \S+ \S|[^\W\d]: \S")
_STATISTIC = re.compile(r"(?:average|avg|mean|median|count|min(?:imum)?|max(?:imum)?)[ :.]*", re.IGNORECASE)
_FOOTER_PHRASE = re.compile(
    r"\W*((report )?(generated|exported|printed|created)( on| at| by|:)|source:"
    r"|end of (file|report)|\d+ (row|record)s?\b)",
    re.IGNORECASE,
)

type ReadFrames = Callable[[SkippedRows], Iterator[pl.DataFrame]]


class TotalsRowError(DataError):
    """The file has rows of totals, and `totals_row` is `refuse`."""


def remove_totals(read_frames: ReadFrames, source: Source, skipped: SkippedRows) -> Iterator[pl.DataFrame]:
    """Yield the non-empty cell frames of `read_frames`, without the rows that `source.totals_row` skips."""
    if source.totals_row == "load":
        yield from read_frames(skipped)
        return
    previous_cells = None
    for frame, footer in _split_footer(read_frames, skipped):
        cells = get_cells(frame)
        is_subtotal, previous_cells = find_subtotals(cells, previous_cells), cells
        totals = frame.filter(is_subtotal).vstack(footer) if is_subtotal.any() else footer
        if totals.height and source.totals_row == "refuse":
            *first_cells, line_number, _ = totals.row(0)
            raise TotalsRowError(
                f"line {line_number} looks like totals or a footnote ({', '.join(filter(None, first_cells))[:100]}).",
                hint="Add 'totals_row: skip' to the source to skip such rows, or 'totals_row: load' if they are data.",
            )
        skipped.add_lines(totals[LINE_NUMBER])
        yield remove_rows(frame, is_subtotal)


def _split_footer(read_frames: ReadFrames, skipped: SkippedRows) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Yield each frame's data rows and footer rows. Only the last frame can have a footer."""
    last = None
    for frame in read_frames(skipped):
        if last is not None and frame.height > _MAX_FOOTER_ROWS:
            yield last, last.clear()
            last = None
        last = frame if last is None else last.vstack(frame)
    if last is not None:
        data_end = _find_footnote_start(last)
        total_index = _find_total_row(last[:data_end], read_frames)
        data_end = data_end if total_index is None else total_index
        yield last[:data_end], last[data_end:]


def _find_total_row(frame: pl.DataFrame, read_frames: ReadFrames) -> int | None:
    for index in reversed(range(max(0, frame.height - _MAX_FOOTER_ROWS), frame.height)):
        *row, _, missing_field_count = frame.row(index)
        cells = [cell.strip() for cell in row if cell]
        words = [cell for cell in cells if not FIGURE.fullmatch(cell)]
        label = _LABEL.fullmatch(words[0]) if words else None
        if len(words) == 1 and not label and (len(cells) == 1 or _STATISTIC.fullmatch(words[0])):
            continue  # a footnote, or an average
        is_unlabelled = not words and not (row[0] or "").strip("* ")  # SAP marks a total with *
        is_trailer = words == [row[0]] and frame.to_series()[:index].str.contains(_NUMBER_OR_DATE).all()
        if len(row) == 1 or not (label or is_unlabelled or is_trailer):
            return None
        # 'Total' is also a company, whose row may be truncated. Unless the label is explicit, the sum must match.
        suffixes = (":",) if missing_field_count else (":", "")
        is_explicit = label and len(words) == 1 and cells[0] == words[0] and label["suffix"].strip(" .")[:1] in suffixes
        return index if is_explicit or _is_sum_of_rows_above(frame[index], read_frames) else None
    return None


def _find_footnote_start(frame: pl.DataFrame) -> int:
    """Return the index of the first of the closing rows that cannot be data rows, not even truncated ones."""
    first_column, start = frame.to_series(), frame.height
    for index in reversed(range(max(0, frame.height - _MAX_FOOTER_ROWS), frame.height)):
        first, *others, _, missing_field_count = frame.row(index)
        first, patterns = first or "", []
        if others and not any(others) and _SENTENCE.search(first):
            patterns.append(_CODE)
        if missing_field_count and re.search(r"[^\W\d]{2}", first):
            patterns.append(_NUMBER_OR_DATE)
        if not patterns:
            break
        above = first_column[:index]
        is_foreign = index and above.str.contains("|".join(patterns)).all(ignore_nulls=False)
        if is_foreign or (missing_field_count and _FOOTER_PHRASE.match(first) and start == index + 1):
            start = index
    return start


def _is_sum_of_rows_above(row: pl.DataFrame, read_frames: ReadFrames) -> bool:
    """Return whether a number in `row` is the sum of its column. This reads the file again."""
    cells, totals = get_cells(row), {}
    for cell, decimal in product(cells, DECIMAL_SEPARATORS):
        if parse_floats(cell, decimal)[0]:  # in a short row, it may belong to any column
            names = cells.columns if row[MISSING_FIELD_COUNT][0] else [cell.name]
            totals.update({(name, decimal, cell.name): cell for name in names})
    sums, counts = dict.fromkeys(totals, 0.0), dict.fromkeys(totals, 0)
    for frame in read_frames(SkippedRows()) if totals else ():
        above = frame.filter(pl.col(LINE_NUMBER) < row[LINE_NUMBER][0])
        for key in totals:
            addends = parse_floats(above[key[0]], key[1])
            sums[key] += float(addends.sum())
            counts[key] += int((addends != 0).sum())
    return any(
        is_within_rounding(total, key[1], sums[key], counts[key])[0] and is_significant_sum(sums[key], counts[key])
        for key, total in totals.items()
    )
