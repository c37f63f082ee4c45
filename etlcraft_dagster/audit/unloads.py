"""Reads the unloads in `audit.AUD_LOADS`."""

from dataclasses import dataclass

from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.sql.literals import quote_literal


@dataclass(frozen=True)
class Unload:
    """At most `row_count` rows of an unloaded file, with the ids of the loads that added and removed them."""

    run_id: int
    row_count: float
    loaded_by: int
    removed_by: float
    """Infinite while a table that copied the rows still has them."""


def list_unloads(connection: Connection, table_id: str) -> list[Unload]:
    """Return the unloads of `table_id` whose files had rows."""
    rows = connection.execute(f"""
        SELECT u.PIPELINE_RUN_ID, max(l.ROWS_READ), min(l.LOAD_ID), u.LOAD_ID
        FROM audit.AUD_LOADS u JOIN audit.AUD_LOADS l USING (TARGET_TABLE, SOURCE_FILE, FILE_SHA256)
        WHERE TARGET_TABLE = {quote_literal(table_id)} AND u.ACTION = 'unload' AND l.ACTION = 'load' AND l.ROWS_READ > 0
        GROUP BY ALL
    """).fetchall()
    return [Unload(*row) for row in rows]
