"""Reads and writes `audit.AUD_LOADS`, which has one record for each change to a table's rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Literal

from etlcraft_dagster.audit.json_rows import build_rows_query
from etlcraft_dagster.sql.execution import Connection, fetch_scalar, get_utc_now
from etlcraft_dagster.sql.literals import quote_literal

type Action = Literal["load", "skip", "unload", "renew"]


@dataclass(frozen=True)
class LoadRecord:
    """One row of `AUD_LOADS`. The columns are described in migrations/*/loads.sql."""

    action: Action
    pipeline_run_id: int
    load_id: int = 0
    """0 until the record is inserted."""
    rows_added: int = 0
    rows_removed: int = 0
    reason: str | None = None
    source_file: str | None = None
    file_size: int = 0
    file_sha256: str | None = None
    version_token: str | None = None
    rows_digest: str | None = None
    currency_symbols: str | None = None
    control_file_text: str | None = None
    first_loaded_at: datetime = field(default_factory=get_utc_now)
    rows_read: int = 0
    rows_written: int = 0
    rows_with_errors: int = 0
    rows_skipped: int | None = 0
    """None in a record of warehouse format 1."""
    late_rows: int = 0
    keys_inserted: int = 0
    keys_updated: int = 0
    keys_removed: int = 0
    load_mode: str | None = None
    merge_key: str | None = None
    engine: str | None = None
    parquet_files: str | None = None
    cursor_column: str | None = None
    cursor_value: str | None = None
    conformance_fingerprint: str | None = None
    mapping_versions: str | None = None
    inputs_fingerprint: str | None = None

    @property
    def file_name(self) -> str:
        """The `source_file` of a record that is known to describe a file."""
        assert self.source_file is not None
        return self.source_file

    @property
    def file_identity(self) -> tuple[str | None, str | None]:
        return self.source_file, self.file_sha256


_COLUMN_BY_FIELD = {record_field.name: record_field.name for record_field in fields(LoadRecord)} | {
    "version_token": "FILE_STAMP",
    "first_loaded_at": "DELIVERED_AT",
    "parquet_files": "STORED_IN",
}


@dataclass(frozen=True)
class LoadLog:
    """The active (not replaced) records of one table, oldest first."""

    records: list[LoadRecord]

    @classmethod
    def read(cls, connection: Connection, table_id: str) -> "LoadLog":
        rows = connection.execute(f"""
            SELECT {", ".join(_COLUMN_BY_FIELD.values())} FROM audit.AUD_LOADS
            WHERE TARGET_TABLE = {quote_literal(table_id)} AND REPLACED_BY IS NULL AND ACTION <> 'renew'
            ORDER BY LOAD_ID
        """).fetchall()
        return cls([LoadRecord(*row) for row in rows])

    @property
    def loads(self) -> list[LoadRecord]:
        return self.select("load").records

    def select(self, *actions: Action) -> "LoadLog":
        """Return a log of the records that have one of `actions`."""
        return LoadLog([record for record in self.records if record.action in actions])

    def exclude(self, records: Iterable[LoadRecord]) -> "LoadLog":
        """Return this log without `records`."""
        load_ids = {record.load_id for record in records}
        return LoadLog([record for record in self.records if record.load_id not in load_ids])

    def get_latest_by_file(self) -> dict[str, LoadRecord]:
        """Return the latest record of each file name."""
        return {record.source_file: record for record in self.records if record.source_file}


def insert_records(
    connection: Connection, table_id: str, records: Sequence[LoadRecord], replaced_records: Sequence[LoadRecord]
) -> int:
    """Insert `records` under consecutive load ids, in place of `replaced_records`, and return the first id."""
    first_id = int(fetch_scalar(connection, "SELECT coalesce(max(LOAD_ID), 0) + 1 FROM audit.AUD_LOADS"))
    if replaced_records:
        connection.execute(f"""
            UPDATE audit.AUD_LOADS SET REPLACED_BY = {first_id}
            WHERE LOAD_ID IN (SELECT unnest('{[record.load_id for record in replaced_records]}'::BIGINT[]))
        """)
    common_values = {"target_table": table_id, "loaded_at": get_utc_now()}
    rows = [
        {_COLUMN_BY_FIELD[name]: value for name, value in vars(record).items()} | common_values | {"load_id": load_id}
        for load_id, record in enumerate(records, first_id)
    ]
    connection.execute(f"INSERT INTO audit.AUD_LOADS BY NAME {build_rows_query(rows)}")
    return first_id


def update_version_tokens(connection: Connection, token_by_load_id: Mapping[int, str]) -> None:
    """Store the new version tokens of files that were touched or copied without a change of content."""
    if rows := [{"id": load_id, "token": token} for load_id, token in token_by_load_id.items()]:
        connection.execute(
            f"UPDATE audit.AUD_LOADS SET FILE_STAMP = token FROM ({build_rows_query(rows)}) WHERE LOAD_ID = id::BIGINT"
        )


def update_rows_digest(connection: Connection, load_id: int, digest: str) -> None:
    """Store `digest` in the unload record `load_id`."""
    connection.execute(f"UPDATE audit.AUD_LOADS SET ROWS_DIGEST = {quote_literal(digest)} WHERE LOAD_ID = {load_id}")


def count_logged_rows(connection: Connection, table_id: str) -> int:
    """Return the row count that `table_id` has according to its records."""
    return sum(totals.rows_added - totals.rows_removed for totals in list_run_totals(connection, table_id))


def list_parquet_files(connection: Connection, table_id: str, *, include_replaced: bool = False) -> list[str]:
    """Return the files that Spark wrote for the active loads of `table_id`, relative to `spark.path`."""
    query = f"""
        SELECT flatten(list(from_json(STORED_IN, '["VARCHAR"]') ORDER BY LOAD_ID)) FROM audit.AUD_LOADS
        WHERE TARGET_TABLE = {quote_literal(table_id)} AND STORED_IN IS NOT NULL
            AND ({include_replaced} OR REPLACED_BY IS NULL)
    """
    return fetch_scalar(connection, query) or []


@dataclass(frozen=True)
class RunTotals:
    """The effect of one pipeline run on a table."""

    last_load_id: int
    run_id: int
    rows_added: int
    rows_removed: int


def list_run_totals(connection: Connection, table_id: str) -> list[RunTotals]:
    """Return the totals of each pipeline run that loaded `table_id`, including replaced loads."""
    rows = connection.execute(f"""
        SELECT max(LOAD_ID), PIPELINE_RUN_ID, sum(ROWS_ADDED), sum(ROWS_REMOVED) FROM audit.AUD_LOADS
        WHERE TARGET_TABLE = {quote_literal(table_id)} GROUP BY PIPELINE_RUN_ID
    """).fetchall()
    return [RunTotals(*row) for row in rows]


def build_loads_query(table_id: str) -> str:
    """Return a query for the `load_id` and `run_id` of every record of `table_id`."""
    return (
        "SELECT LOAD_ID AS load_id, PIPELINE_RUN_ID AS run_id "
        f"FROM audit.AUD_LOADS WHERE TARGET_TABLE = {quote_literal(table_id)}"
    )


def get_max_run_id(connection: Connection) -> int:
    """Return the greatest pipeline run id in the load log, or 0 if the log is empty."""
    return int(fetch_scalar(connection, "SELECT coalesce(max(PIPELINE_RUN_ID), 0) FROM audit.AUD_LOADS"))


def has_conformance_errors(connection: Connection, table_id: str) -> bool:
    """Return whether an active load of `table_id` read a row with an `errCol` entry."""
    condition = f"TARGET_TABLE = {quote_literal(table_id)} AND REPLACED_BY IS NULL AND ROWS_WITH_ERRORS > 0"
    return bool(fetch_scalar(connection, f"SELECT count(*) FROM audit.AUD_LOADS WHERE {condition}"))
