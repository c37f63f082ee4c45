"""Compares the values of a `cursor` column, which are stored as strings, and subtracts `lookback` from them."""

from datetime import timedelta

from etlcraft_dagster.config import Table
from etlcraft_dagster.errors import DefinitionError, suggest_name
from etlcraft_dagster.loading.sort_keys import build_sort_key, require_sortable
from etlcraft_dagster.loading.storage.table_writer import Columns, TableWriter
from etlcraft_dagster.sql.execution import Connection, fetch_scalar
from etlcraft_dagster.sql.identifiers import find_column_name, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal

_NUMERIC_TYPE_SUFFIXES = ("int", "integer", "decimal", "float", "double")


class CursorColumn:
    """The cursor column of `table` among the `columns` of its query."""

    def __init__(self, table: Table, columns: Columns) -> None:
        self._table, self._location = table, table.get_location("source", "cursor")
        declared_name = table.source.cursor or ""
        if not (name := find_column_name(declared_name, columns)):
            message = f"the query has no column '{declared_name}'."
            raise DefinitionError(message, location=self._location, hint=suggest_name(declared_name, columns))
        self.name, self.sql, self._type = name, quote_identifier(name), columns[name]

    def build_sort_key(self, expression: str) -> str:
        """Return the sort key of `expression`, cast to this column's type."""
        return build_sort_key(f"TRY_CAST({expression} AS {self._type})", self._type)

    def build_is_below(self, value: str | None, expression: str | None = None) -> str:
        """Return the condition that `expression`, by default the column, is less than `value`. It is never null."""
        return self._build_comparison(expression or self.sql, "<", value)

    def build_is_above(self, value: str | None) -> str:
        """Return the condition that the column is greater than `value`. None is less than every value."""
        return f"{self.sql} IS NOT NULL" if value is None else self._build_comparison(self.sql, ">", value)

    def build_fetch_condition(self, value: str | None) -> str:
        """Return the negation of `build_is_below`, in a form that lets DuckDB skip row groups."""
        value_key = self.build_sort_key(quote_literal(value))
        return f"({self.sql} IS NULL OR {value_key} IS NULL OR {self.build_sort_key(self.sql)} >= {value_key})"

    def find_maximum(self, staging: TableWriter, value: str | None) -> str | None:
        """Return the greatest of `value` and the column's values in `staging`."""
        require_sortable(staging.connection, staging.sql, self.name, self._type, self._location)
        query = f"SELECT arg_max({self.sql}, {self.build_sort_key(self.sql)})::VARCHAR FROM {staging.sql}"
        return fetch_scalar(staging.connection, f"{query} WHERE {self.build_is_above(value)}") or value

    def subtract_lookback(self, connection: Connection, value: str | None) -> str | None:
        """Return `value` less the source's `lookback`, or None if that is outside of the type's range."""
        if value is None or not (distance := self._table.source.lookback_distance):
            return value
        type_id, literal = self._type.id, quote_literal(value)
        if isinstance(distance, timedelta):
            is_supported, string_type = type_id.startswith(("date", "timestamp")), "TIMESTAMPTZ"
            operand, step = f"to_seconds({distance.total_seconds()})", "INTERVAL 1 MICROSECOND"
        else:
            is_supported, string_type = type_id.endswith(_NUMERIC_TYPE_SUFFIXES), "DECIMAL(38, 10)"
            operand, step = f"{distance:f}", "0.0000000001"
        difference = f"{literal}::{self._type} - {operand}"
        if type_id == "varchar":
            is_supported = fetch_scalar(connection, f"SELECT TRY_CAST({literal} AS {string_type}) IS NOT NULL")
            difference = f"{literal}::{string_type} - {operand} - {step}"  # below every spelling of the exact bound
        if not is_supported:
            raise DefinitionError(
                f"'lookback: {self._table.source.lookback}' cannot be subtracted from the cursor value '{value}'.",
                location=self._table.get_location("source", "lookback"),
                hint="Use a duration, such as 15m, for a date or timestamp, and a number for a numeric cursor.",
            )
        bound: str | None = fetch_scalar(connection, f"SELECT TRY(({difference})::{self._type})::VARCHAR")
        return bound

    def _build_comparison(self, expression: str, operator: str, value: str | None) -> str:
        value_key = self.build_sort_key(quote_literal(value))
        return f"coalesce({self.build_sort_key(expression)} {operator} {value_key}, false)"
