"""Reads waiver requests from the CSV output of `etlcraft flags`, to which a user has added reasons."""

from datetime import date
from pathlib import Path

import polars as pl

from etlcraft_dagster.business_rules.flags.export import unescape_formula
from etlcraft_dagster.config import Source
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.errors import DataError, DefinitionError
from etlcraft_dagster.sources import read_local_file
from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.sql.literals import quote_literal

_FLAG_COLUMNS = ("target_table", "rule", "key")


def read_waiver_file(path: Path) -> pl.DataFrame:
    """Return the columns `target_table`, `rule`, `key`, `reason` and `until` of the file at `path`."""
    columns: dict[str, object] = dict.fromkeys(_FLAG_COLUMNS, "string")
    columns |= {"reason": {"type": "string", "optional": True}, "until": {"type": "date", "optional": True}}
    source = Source.model_validate({"files": path.name, "columns": columns})
    try:
        rows = read_local_file(path, source, lambda *_: "--from", str(path))
    except DataError as error:
        raise DefinitionError(*error.problems, "--from takes the output of `etlcraft flags --format csv`.") from None
    if values := rows[ERR_COL].list.first().struct.field("rawValues").list.first().drop_nulls().head(1).to_list():
        raise DefinitionError(f"'{values[0]}' in 'until' is not a date.", location=str(path), hint="Write YYYY-MM-DD.")
    return rows.select(pl.col(name) if name in rows else pl.lit(None, pl.String).alias(name) for name in columns)


def build_requests_query(
    connection: Connection, rows: pl.DataFrame, reason: str | None, until: date | None, *, revoke: bool
) -> str:
    """Return a query for the `rows` that have a reason, or with `revoke` for all if none has one.

    `reason` and `until` are the defaults of those columns.
    """
    connection.register("waiver_file", rows)
    return f"""FROM (
        SELECT {", ".join(f"{unescape_formula(name)} AS {name}" for name in _FLAG_COLUMNS)},
            coalesce(nullif(trim(reason), ''), {quote_literal(reason)}) AS reason,
            coalesce(until::DATE, {quote_literal(until)}::DATE) AS until FROM waiver_file
    ) WHERE reason IS NOT NULL OR ({revoke} AND NOT EXISTS (FROM waiver_file WHERE trim(reason) <> ''))"""
