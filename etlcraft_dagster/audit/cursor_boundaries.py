"""Reads and writes `AUD_CURSOR_BOUNDARIES` and `AUD_CURSOR_ROWS`: where a cursor resumes, and what it has loaded."""

from dataclasses import astuple, dataclass, fields

from duckdb import DuckDBPyRelation

from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.sql.literals import quote_literal


@dataclass(frozen=True)
class Boundary:
    """One row of `AUD_CURSOR_BOUNDARIES`. The columns are described in migrations/2/cursors.sql."""

    lower_bound: str | None = None
    committed_value: str | None = None
    lookback: str | None = None
    pending_checkpoint: str | None = None


_COLUMNS = ", ".join(field.name for field in fields(Boundary))


def read_boundary(connection: Connection, table_id: str) -> Boundary | None:
    """Return the stored boundary of `table_id`, if there is one."""
    query = f"SELECT {_COLUMNS} FROM audit.AUD_CURSOR_BOUNDARIES {_build_filter(table_id)}"
    rows = connection.execute(query).fetchall()
    return Boundary(*rows[0]) if rows else None


def replace_boundary(connection: Connection, table_id: str, boundary: Boundary) -> None:
    """Store `boundary` for `table_id`."""
    values = ", ".join(map(quote_literal, (table_id, *astuple(boundary))))
    connection.execute(f"DELETE FROM audit.AUD_CURSOR_BOUNDARIES {_build_filter(table_id)}")
    connection.execute(f"INSERT INTO audit.AUD_CURSOR_BOUNDARIES (TARGET_TABLE, {_COLUMNS}) VALUES ({values})")


def build_digests_query(table_id: str) -> str:
    """Return a query for the `digest_schema`, `cursor_value`, `row_digest` and `key_digest` of the loaded rows."""
    return f"SELECT * EXCLUDE (TARGET_TABLE) FROM audit.AUD_CURSOR_ROWS {_build_filter(table_id)}"


def delete_digests(connection: Connection, table_id: str, condition: str) -> None:
    """Delete the digests that satisfy `condition`, which may name the columns of `build_digests_query`."""
    connection.execute(f"DELETE FROM audit.AUD_CURSOR_ROWS {_build_filter(table_id)} AND ({condition})")


def insert_digests(connection: Connection, table_id: str, digests: DuckDBPyRelation) -> None:
    """Insert `digests`, which has the columns of `build_digests_query` and belongs to `connection`."""
    digests.project(f"{quote_literal(table_id)}, *").insert_into("audit.AUD_CURSOR_ROWS")


def _build_filter(table_id: str) -> str:
    return f"WHERE TARGET_TABLE = {quote_literal(table_id)}"
