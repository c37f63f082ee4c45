"""Runs queries and transactions on a DuckDB connection."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

import duckdb
from duckdb.sqltypes import DuckDBPyType

Connection = duckdb.DuckDBPyConnection


def get_utc_now() -> datetime:
    """Return the current time as the warehouse stores it: naive, in UTC."""
    return datetime.now(UTC).replace(tzinfo=None)


def fetch_scalar(connection: Connection, sql: str) -> Any:
    """Return the first value of the first row of `sql`, or None if it has no rows."""
    rows = connection.execute(sql).fetchall()
    return rows[0][0] if rows else None


def get_query_columns(connection: Connection, query: str) -> dict[str, DuckDBPyType]:
    """Return the column types of `query` by name, without running it."""
    relation = connection.sql(query)
    return dict(zip(relation.columns, relation.types, strict=True))


@contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    """Run the block in a transaction on `connection`, and roll it back on any exception."""
    connection.begin()
    try:
        yield
        connection.commit()
    except BaseException:
        with suppress(duckdb.Error):  # a failed commit has rolled back already
            connection.rollback()
        raise


def create_temp_table(connection: Connection, query: str) -> str:
    """Store the rows of `query` until `connection` closes, and return the table's name."""
    name = f"temp_{uuid4().hex}"
    connection.execute(f"CREATE TEMP TABLE {name} AS {query}")
    return name
