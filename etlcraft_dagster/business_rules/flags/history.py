"""Reads everything that the ledger knows about one key."""

from typing import Any

from etlcraft_dagster.audit.history import read_key_flags
from etlcraft_dagster.business_rules.flags.waivers import normalize_key, resolve_table_id
from etlcraft_dagster.config import Project
from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.sql.literals import quote_literal


def read_key_history(
    project: Project, connection: Connection, table_name: str, key: str | None
) -> list[dict[str, Any]]:
    """Return the flags of `key`, open and cleared, oldest first, each with its evidence and its `waivers`."""
    table_id = resolve_table_id(project, connection, table_name)
    return read_key_flags(
        connection,
        table_id,
        f"coalesce(key, '') IN ({quote_literal(key)}, {normalize_key(quote_literal(key) + '::VARCHAR')})",
    )
