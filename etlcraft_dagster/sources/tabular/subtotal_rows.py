"""Finds subtotals: rows with a label or an empty cell, whose numbers are the sums of the adjacent rows."""

import re
from collections.abc import Iterable
from functools import partial
from itertools import pairwise

import polars as pl

from etlcraft_dagster.casting.series_utils import create_false_mask
from etlcraft_dagster.sources.parsing.number_formats import DECIMAL_SEPARATORS, normalize_numbers

FIGURE = re.compile(r"[\W\d]*")
_SUBTOTAL_LABEL = r"sub[ -]?totals?|zwischensumme|sous-total|小計|小计"
TOTAL_LABEL = (
    rf"{_SUBTOTAL_LABEL}|(?:(?:grand|overall)[ -]?)?(?:totals?|totale|totaal|totalt|totaux|sum|summe|summa|suma|somme"
    r"|gesamt(?:summe)?|insgesamt|razem|celkem|итого|всего|合計|合计|总计|합계)"
)

_DATE = re.compile(r"\d+[-/:]\d|\d+\.\d\d?\.\d")
_LABEL_COLUMN_COUNT = 3
_PROBED_GROUP_COUNT = 3
_MAX_RELATIVE_ROUNDING_ERROR = 0.01


def find_subtotals(cells: pl.DataFrame, previous_cells: pl.DataFrame | None) -> pl.Series:
    """Return a mask of the rows of `cells` that are subtotals. A group may begin in `previous_cells`."""
    if cells.width == 1:
        return create_false_mask(cells.height)
    rows = cells if previous_cells is None else previous_cells.vstack(cells)
    match_label = partial(_match_label, label=rf"(?:{TOTAL_LABEL})(?:$|[\s:.])", is_anchored=False)
    if match_label(cells).any() and (is_subtotal := _find_labelled_subtotals(rows, match_label(rows))).any():
        return is_subtotal.tail(cells.height)
    for column in rows.get_columns()[:_LABEL_COLUMN_COUNT]:
        if 0 < 2 * column.null_count() <= rows.height:
            groups = pairwise([-1, *column.is_null().arg_true().head(_PROBED_GROUP_COUNT)])
            is_likely = any(_may_end_in_sum(rows[start + 1 : end + 1]) for start, end in groups if end - start > 2)
            if is_likely and (is_subtotal := _find_unlabelled_subtotals(rows, column.is_null())).any():
                return is_subtotal.tail(cells.height)
    return create_false_mask(cells.height)


def parse_floats(strings: pl.Series, decimal_separator: str) -> pl.Series:
    """Return `strings` as doubles, with null for each that is not a number."""
    return normalize_numbers(strings, decimal_separator).cast(pl.Float64, strict=False)


def is_within_rounding(
    totals: pl.Series, decimal_separator: str, sums: pl.Series | float, addend_counts: pl.Series | int
) -> pl.Series:
    """Return where the strings `totals` equal `sums`, allowing half a unit of the last digit for each number."""
    strings = normalize_numbers(totals, decimal_separator)
    numbers = strings.cast(pl.Float64, strict=False)
    unit = 0.1 ** strings.str.extract(r"\.([0-9]*)").str.len_bytes().fill_null(0).cast(pl.Float64)
    error, size = (numbers - sums).abs(), numbers.abs()
    is_close = (error <= unit * (addend_counts + 1) / 2 + size * 1e-9) & (error <= size * _MAX_RELATIVE_ROUNDING_ERROR)
    return (is_close & (numbers != 0)).fill_null(False)


def is_significant_sum(total: float, addend_count: int) -> bool:
    """Return whether `total` has enough digits, or `addend_count` is high enough, to exclude a coincidence."""
    return addend_count > (1 if len(f"{total:g}".strip("-0.")) > 2 else 2)


def _match_label(cells: pl.DataFrame, label: str, *, is_anchored: bool = True) -> pl.Series:
    """Return the rows with the pattern `label` at the start of a leading cell, or unless `is_anchored`, of a word."""
    columns, is_match = cells.get_columns()[:_LABEL_COLUMN_COUNT], create_false_mask(cells.height)
    # A labelled row starts with a letter, or has an empty cell. So most tables need no search, or only a fast one.
    has_gaps = any(column.has_nulls() for column in columns)
    for index, column in enumerate(columns if has_gaps or str(columns[0].max()) >= "A" else ()):
        prefix = r"^\s*" if is_anchored or (index and not has_gaps) else r"(?:^|\s)"
        is_match |= column.str.contains(f"(?i){prefix}{label}").fill_null(False)
    return is_match


def _find_labelled_subtotals(cells: pl.DataFrame, is_labelled: pl.Series) -> pl.Series:
    is_subtotal = _match_label(cells, rf"(?:{_SUBTOTAL_LABEL})[\s:.]*$").filter(is_labelled)
    is_consistent = _match_label(cells, rf"(?:{_SUBTOTAL_LABEL})").filter(is_labelled)
    has_sum = create_false_mask(len(is_subtotal))
    for column in cells:
        # A span of 2 or 3 includes data rows that only look like labels.
        sums = _match_group_sums(column, is_labelled, spans=(1, -1, 2, 3))
        matches = sums.filter("is_sum").sort("addend_count")
        is_consistent &= sums["is_sum"] | sums["is_neutral"] | sums["total"].is_null()
        has_sum |= sums["is_sum"]
        # Among the many rows of a company called Total, a few match by coincidence.
        if 2 * matches.height >= sums.height + (sums.height > 2):
            total, addend_count = matches["total"][-1], matches["addend_count"][-1]
            if is_significant_sum(total, addend_count) or (addend_count > 1 and matches.height > 1):
                is_subtotal |= sums["is_sum"]
    return create_false_mask(cells.height).scatter(is_labelled.arg_true(), is_subtotal | (is_consistent & has_sum))


def _find_unlabelled_subtotals(cells: pl.DataFrame, has_gap: pl.Series) -> pl.Series:
    """Return the rows of `has_gap` whose cells only repeat or sum those above, if that is nearly certain."""
    follows_gap = has_gap.shift(fill_value=False).filter(has_gap)
    is_sum = pl.col("is_sum") | (pl.lit(follows_gap) & pl.col("total").is_not_null())  # the latter is a grand total
    digit_count = pl.col("string").str.replace_all(r"\D", "").str.strip_chars("0").str.len_chars()
    checks = (
        _match_group_sums(column, has_gap, spans=(1,))
        .select(
            has_sum=is_sum, is_valid=is_sum | pl.col("is_neutral"), digits=digit_count * (pl.col("addend_count") > 1)
        )
        .with_row_index()
        for column in cells
    )
    rows = pl.concat(checks).group_by("index", maintain_order=True)
    totals = rows.agg(pl.col("is_valid").all() & pl.col("has_sum").any(), pl.max("digits"))
    # Each significant digit of a sum makes a coincidence about ten times less likely.
    is_certain = totals.filter("is_valid")["digits"].sum() > 2 and 4 * totals["is_valid"].sum() >= 3 * totals.height
    return create_false_mask(cells.height).scatter(has_gap.arg_true(), totals["is_valid"] & is_certain)


def _may_end_in_sum(group: pl.DataFrame) -> bool:
    """Check one cell of the last row of `group`, which spares most tables the full search."""
    changed = [column for column in group if column[-1] not in (None, column[-2])]
    if not changed or not all(FIGURE.fullmatch(column[-1]) and not _DATE.match(column[-1]) for column in changed):
        return False
    strings = changed[0]
    numbers = strings.cast(pl.Float64, strict=False)
    is_plain = numbers.count() == strings.count() and not strings.str.contains(r"\.\d{3}$").any()
    parsed = [numbers] if is_plain else [parse_floats(strings, decimal) for decimal in DECIMAL_SEPARATORS]
    return any(abs(float(row[:-1].sum()) / row[-1] - 1) <= _MAX_RELATIVE_ROUNDING_ERROR for row in parsed if row[-1])


def _match_group_sums(strings: pl.Series, is_candidate: pl.Series, spans: Iterable[int]) -> pl.DataFrame:
    """Return, for each candidate row, whether its cell is a sum, and of how many non-zero addends.

    A span of n sums the rows back to the nth previous candidate, and -n those down to the nth next one.
    """
    candidates = strings.filter(is_candidate)
    totals = parse_floats(candidates, ".").fill_null(parse_floats(candidates, ","))
    addend_counts = pl.zeros(len(candidates), pl.Int64, eager=True)
    for decimal in DECIMAL_SEPARATORS if totals.count() else ():
        numbers = parse_floats(strings, decimal).fill_null(0)
        for span in spans:
            sums, counts = (
                _sum_span(values, is_candidate, span) for values in (numbers, (numbers != 0).cast(pl.Int64))
            )
            is_match = is_within_rounding(candidates, decimal, sums, counts) & (addend_counts == 0)
            addend_counts = counts.zip_with(is_match, addend_counts)
    is_neutral = (
        candidates.is_null() | candidates.eq_missing(strings.shift().filter(is_candidate)) | totals.eq_missing(0)
    )
    columns = {"string": candidates, "total": totals, "addend_count": addend_counts, "is_neutral": is_neutral}
    return pl.DataFrame(columns).with_columns(is_sum=addend_counts > 0)


def _sum_span(values: pl.Series, is_candidate: pl.Series, span: int) -> pl.Series:
    running_sums = values.cum_sum(reverse=span < 0).filter(is_candidate)
    return running_sums - values.filter(is_candidate) - running_sums.shift(span, fill_value=0)
