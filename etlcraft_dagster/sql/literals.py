"""Builds SQL literals and conditions, for composed queries and for views, which take no parameters."""

from collections.abc import Iterable
from datetime import date


def quote_literal(value: str | int | date | None) -> str:
    """Return `value` as a DuckDB literal."""
    if value is None:
        return "NULL"
    if isinstance(value, int):
        return str(value)
    return " || chr(0) || ".join("'" + part.replace("'", "''") + "'" for part in str(value).split("\0"))


def quote_literal_list(strings: Iterable[str]) -> str:
    """Return `strings` as the parenthesized operand of `IN`. SQL has no empty list, so that becomes `('')`."""
    return f"({', '.join(map(quote_literal, strings)) or quote_literal('')})"


def join_conditions(*conditions: str | None) -> str:
    """Return the conjunction of the `conditions` that are not None or empty."""
    return " AND ".join(f"({condition})" for condition in conditions if condition) or "1 = 1"
