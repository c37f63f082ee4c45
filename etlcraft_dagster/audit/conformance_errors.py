"""Lists and summarizes the `errCol` entries of a query's rows."""

from dataclasses import dataclass
from typing import NamedTuple

from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.sql.execution import Connection

ERROR_DESCRIPTIONS = {
    "E00000": "invalid for its type",
    "E00001": "not in the mapping table",
    "E00003": "cast or expression failed",
    "E00004": "negation overflowed",
}

_MAX_VALUES = 10
_MAX_VALUE_LENGTH = 200


class ValueErrors(NamedTuple):
    """The entries that have the same error code, column and raw value."""

    code: str
    column: str
    value: str
    entry_count: int


class ColumnErrors(NamedTuple):
    """The entries that have the same error code and column."""

    code: str
    column: str
    entry_count: int
    most_common: list[ValueErrors]


@dataclass(frozen=True)
class ErrorSummary:
    """The number of rows that have an entry, and the entries by column in descending order of count."""

    error_row_count: int = 0
    columns: tuple[ColumnErrors, ...] = ()

    @property
    def most_common(self) -> list[ValueErrors]:
        values = (value for column in self.columns for value in column.most_common)
        return sorted(values, key=lambda value: -value.entry_count)[:_MAX_VALUES]


def build_error_entries_query(rows_query: str) -> str:
    """Return `rows_query` with one row per `errCol` entry: the struct `entry`, and its 1-based `entry_index`."""
    return f"""
        SELECT * EXCLUDE ({ERR_COL}), unnest({ERR_COL}) AS entry, generate_subscripts({ERR_COL}, 1) AS entry_index
        FROM ({rows_query}) WHERE len({ERR_COL}) > 0
    """


def summarize_conformance_errors(connection: Connection, rows_query: str) -> ErrorSummary:
    """Return the summary of the `errCol` column of `rows_query`."""
    rows = connection.execute(f"""
        SELECT sum(sum(row_count)) OVER (), code, column_name, sum(entry_count) AS total,
            min((-entry_count, left(value, {_MAX_VALUE_LENGTH})), {_MAX_VALUES})
        FROM (
            SELECT entry.errCode AS code, entry.errCol AS column_name,
                coalesce(array_to_string([coalesce(v, '(null)') FOR v IN entry.rawValues], ', '), '') AS value,
                count(*) AS entry_count, count(*) FILTER (entry_index = 1) AS row_count
            FROM ({build_error_entries_query(f"SELECT {ERR_COL} FROM ({rows_query})")}) GROUP BY ALL
        ) GROUP BY code, column_name ORDER BY total DESC, column_name, code
    """).fetchall()
    columns = tuple(
        ColumnErrors(code, column, total, [ValueErrors(code, column, value, -negated) for negated, value in values])
        for _, code, column, total, values in rows
    )
    return ErrorSummary(rows[0][0] if rows else 0, columns)
