"""Passes Python rows to DuckDB as one JSON literal, which it parses many times faster than a VALUES list."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from etlcraft_dagster.sql.literals import quote_literal


def build_rows_query(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return a query for `rows`, which must not be empty, with every column as VARCHAR."""
    structure = json.dumps([dict.fromkeys(rows[0], "VARCHAR")])
    return f"SELECT unnest(from_json({quote_literal(json.dumps(rows, default=str))}, '{structure}'), recursive := true)"
