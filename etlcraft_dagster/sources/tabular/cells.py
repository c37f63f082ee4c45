"""Cell frames: the string cells of a CSV file or sheet, named by their index, with each row's line number."""

import polars as pl

LINE_NUMBER = "line_number"
MISSING_FIELD_COUNT = "missing_field_count"
"""Positive for a CSV row that is shorter than the header, and was padded with nulls."""


def build_cell_schema(column_count: int) -> dict[str, pl.DataType]:
    """Return the schema of `column_count` cells."""
    return dict.fromkeys(map(str, range(column_count)), pl.String())


def build_cell_frame(cells: pl.DataFrame, line_numbers: pl.Series | range) -> pl.DataFrame:
    """Return the cell frame for the string columns of `cells`, in which an empty cell must be null."""
    zeros = pl.Series([0]).new_from_index(0, cells.height)
    metadata = {LINE_NUMBER: pl.Series(line_numbers, dtype=pl.Int64), MISSING_FIELD_COUNT: zeros}
    return pl.DataFrame(dict(zip(build_cell_schema(cells.width), cells, strict=True)) | metadata)


def get_cells(frame: pl.DataFrame) -> pl.DataFrame:
    """Return the cell frame `frame` without its row metadata."""
    return pl.DataFrame(frame.get_columns()[:-2])


def remove_rows(frame: pl.DataFrame, mask: pl.Series) -> pl.DataFrame:
    """Return `frame` without the rows of `mask`. A query has a fixed cost, which most small files are spared."""
    return frame.filter(~mask) if mask.any() else frame
