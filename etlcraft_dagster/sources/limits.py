"""Limits on input files. They are far above ordinary sizes, so that only a runaway file is rejected."""

from etlcraft_dagster.errors import DataError

MAX_LINE_BYTES = 16 * 2**20
MAX_COLUMNS = 5_000  # including the fields of nested values
MAX_WORKBOOK_BYTES = 2**30  # decompressed
MAX_SHEET_CELLS = 30_000_000  # in the rectangle around the values, for which calamine allocates 32 bytes each
MAX_WORKBOOK_STYLE_BYTES = 64 * 2**20  # the parts that hold neither cells nor shared strings


def check_column_count(column_count: int) -> None:
    """Raise `DataError` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise DataError(f"it exceeds the limit of {MAX_COLUMNS:,} columns.", hint="Split it, or unpivot its columns.")


def build_length_error(subject: str, hint: str = "Check for a missing line ending or quote.") -> DataError:
    """Return the error for a line or record, named by `subject`, that exceeds `MAX_LINE_BYTES`."""
    return DataError(f"{subject} exceeds the limit of {MAX_LINE_BYTES // 2**20} MiB.", hint=hint)
