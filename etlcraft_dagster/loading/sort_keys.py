"""Defines the sort order of an `order_by` or `cursor` column."""

from duckdb.sqltypes import DuckDBPyType

from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sql.execution import Connection, fetch_scalar
from etlcraft_dagster.sql.identifiers import quote_identifier

_NON_ISO_DATE = r"\d{1,2}[./ -]\w{1,9}[./ -]\d{2,4}\b|[A-Za-z]{3,9},? \d|\d{4}[./-](\d[./-]|\d\d[./-]\d\b)"


def build_sort_key(expression: str, value_type: DuckDBPyType) -> str:
    """Return the sort key of `expression`. An undeclared CSV column is a string, in which 10 would precede 9."""
    if value_type.id != "varchar":
        return expression
    number = f"coalesce(TRY_CAST({expression} AS DOUBLE), epoch(TRY_CAST({expression} AS TIMESTAMPTZ)), 0)"
    return f"CASE WHEN {expression} IS NOT NULL THEN ({number}, {expression}) END"


def require_sortable(connection: Connection, relation: str, name: str, value_type: DuckDBPyType, location: str) -> None:
    """Raise a `DataError` if the column `name` of `relation` has date strings that do not sort chronologically."""
    if value_type.id != "varchar":
        return
    column = quote_identifier(name)
    is_ambiguous = f"regexp_matches({column}, '^({_NON_ISO_DATE})') AND TRY_CAST({column} AS TIMESTAMPTZ) IS NULL"
    if value := fetch_scalar(connection, f"SELECT {column} FROM {relation} WHERE {is_ambiguous} LIMIT 1"):
        raise DataError(
            f"the column '{name}' is a string, and values such as '{value}' do not sort by date.",
            location=location,
            hint="Declare its type and 'format' under 'source.columns'.",
        )
