"""Splits ledger keys into batches, each with a condition that selects its rows in another database."""

from sqlglot import Dialect

from etlcraft_dagster.business_rules.backends.table_schema import KEY_ORDER, UNTYPED, RowKey
from etlcraft_dagster.sql.execution import Connection, create_temp_table
from etlcraft_dagster.sql.literals import quote_literal

KEY_CHUNK = 500
"""The number of flagged keys that one query re-evaluates in another database."""


def create_key_batches(cursor: Connection, key: RowKey, key_filter: str, opening_quote: str) -> tuple[str, list[str]]:
    """Return a temporary table of each `key` of `key_filter` with its `batch` index, and each batch's condition.

    Keys become literals, which the database converts to the column's type, so that it can use an index. A string
    literal starts with `opening_quote`. A composite key's condition also matches other combinations of its components.
    """
    batch = f"(row_number() OVER (ORDER BY {KEY_ORDER}) - 1) // {KEY_CHUNK}"
    table = create_temp_table(cursor, f"SELECT key, {batch} AS batch FROM (SELECT DISTINCT key FROM ({key_filter}))")
    dialect = key.schema.dialect
    aggregates = ", ".join(
        _build_literal_aggregate(component, dtype, dialect, opening_quote)
        for component, dtype in zip(key.split("key"), key.types, strict=True)
    )
    return table, [
        " AND ".join(
            _build_in_condition(column, *literals, as_array=(dialect, dtype) == ("postgres", "BIGINT"))
            for column, dtype, literals in zip(build_comparable_columns(key), key.types, row, strict=True)
        )
        for row in cursor.execute(f"SELECT {aggregates} FROM {table} GROUP BY batch ORDER BY batch").fetchall()
    ]


def build_comparable_columns(key: RowKey) -> list[str]:
    """Return the columns of `key`, with untyped ones cast to strings."""
    pairs = zip(key.expressions, key.types, strict=True)
    return [key.schema.cast_to_string(column) if dtype == UNTYPED else column for column, dtype in pairs]


def _build_literal_aggregate(component: str, dtype: str, dialect: str, opening_quote: str) -> str:
    """Return a DuckDB aggregate of a batch's comma-separated literals for `component`, and whether it has a null."""
    # A flag from before the key's type changed must not make the database reject the whole batch.
    is_valid = "true" if dtype == UNTYPED else f"TRY_CAST({component} AS {dtype}) IS NOT NULL"
    escaped = f"replace({component}, '''', '''''')"
    if "\\" in Dialect.get_or_raise(dialect).tokenizer_class.STRING_ESCAPES:
        escaped = rf"replace({escaped}, '\', '\\')"
    string_literal = f"{quote_literal(opening_quote)} || {escaped} || ''''"
    literal = f"TRY_CAST({component} AS BIGINT)::VARCHAR" if dtype == "BIGINT" else string_literal
    return f"(string_agg({literal}, ', ') FILTER ({is_valid}), bool_or({component} IS NULL))"


def _build_in_condition(column: str, literals: str | None, has_null: bool, *, as_array: bool) -> str:
    # PostgreSQL parses one array in half the time of as many literals.
    membership = f"= ANY('{{{literals}}}'::bigint[])" if as_array else f"IN ({literals})"
    condition = f"{column} {membership}" if literals else "1 = 0"
    return f"({condition} OR {column} IS NULL)" if has_null else condition
