"""Summarizes from `audit.AUD_LOADS` how a table's rows have changed since a given load."""

from typing import NamedTuple

from etlcraft_dagster.sql.execution import Connection, fetch_scalar
from etlcraft_dagster.sql.literals import quote_literal


class TableChanges(NamedTuple):
    """An updated row counts as added and as removed."""

    run_ids: list[int]
    """The pipeline runs that added rows."""
    rows_added: int
    rows_removed: int
    may_have_lost_keys: bool
    """Whether a merge removed a key, or a load was unloaded or rebuilt."""


def get_last_load_id(connection: Connection, table_id: str) -> int:
    query = f"SELECT coalesce(max(LOAD_ID), 0) FROM audit.AUD_LOADS WHERE TARGET_TABLE = {quote_literal(table_id)}"
    return int(fetch_scalar(connection, query))


def read_table_changes(connection: Connection, table_id: str, last_load_id: int) -> TableChanges:
    """Return the changes that the loads after `last_load_id` made to `table_id`."""
    is_new = f"LOAD_ID > {last_load_id}"
    [(run_ids, rows_added, rows_removed, may_have_lost_keys)] = connection.execute(f"""
        SELECT list(DISTINCT PIPELINE_RUN_ID) FILTER ({is_new} AND ROWS_ADDED > 0),
            sum(ROWS_ADDED) FILTER ({is_new}), sum(ROWS_REMOVED) FILTER ({is_new}),
            bool_or(REPLACED_BY > {last_load_id} OR ({is_new} AND (KEYS_REMOVED > 0 OR ACTION IN ('unload', 'renew'))))
        FROM audit.AUD_LOADS WHERE TARGET_TABLE = {quote_literal(table_id)}
    """).fetchall()
    return TableChanges(sorted(run_ids or ()), rows_added or 0, rows_removed or 0, bool(may_have_lost_keys))
