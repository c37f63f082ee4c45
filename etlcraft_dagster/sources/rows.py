"""The values that pass between the format readers, the type coercion and the load."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

BATCH_ROWS = 122_880  # a DuckDB row group
VALUES_PER_BATCH = 8_000_000
OBJECTS_PER_BATCH = 1_000_000  # for values that are Python objects
MAX_REPORTED_LINES = 20


@dataclass(frozen=True)
class ReadOptions:
    """The state of the target table that affects how a file is read."""

    known_columns: Collection[str] = ()
    """The names of the undeclared columns in the table's earlier files."""
    rule_inputs: pl.Struct | None = None
    """The undeclared fields that conformance rules read. In a JSON file that omits one, it is null of this type."""


@dataclass
class SkippedRows:
    """The rows below the header that one pass over a file has left out."""

    row_count: int = 0
    non_blank_count: int = 0
    line_numbers: tuple[int, ...] = ()
    """The first `MAX_REPORTED_LINES` non-blank rows."""

    def add_lines(self, line_numbers: pl.Series) -> None:
        """Record the non-blank rows at `line_numbers`."""
        self.row_count += len(line_numbers)
        self.non_blank_count += len(line_numbers)
        first_lines = sorted((*self.line_numbers, *line_numbers.head(MAX_REPORTED_LINES)))
        self.line_numbers = tuple(first_lines[:MAX_REPORTED_LINES])


@dataclass(frozen=True)
class ReadReport:
    """What reading a file found besides its rows."""

    skipped_rows: SkippedRows
    currency_symbols: Mapping[str, str]
    """By column name, for the numeric columns that have one."""
    column_names: Sequence[str]
    partition_columns: Sequence[str]
    """The undeclared columns that only Hive directories provide."""
    omits_null_fields: bool
    """If true, a missing column is not a change of schema."""


@dataclass(frozen=True)
class RawRows:
    """A file's rows under its own column names, before any declared type is applied."""

    schema: pl.Schema
    read_batches: Callable[[], Iterator[pl.DataFrame]]
    """Reads from the start on each call."""
    separator: str | None = None
    """Set only for CSV. In other formats, a number may have had a numeric type before it became a string."""
    is_tabular: bool = False
    """Whether all values are cells, in which the empty string and null are the same."""
    omits_null_fields: bool = False
    """True for JSON."""
    is_single_pass: bool = False
    """True for a query, whose batches cannot be read again."""
    get_skipped_rows: Callable[[], SkippedRows] = SkippedRows
    """Valid once `read_batches` is exhausted."""
