"""Reads and writes `audit.AUD_CONTROL_MEASURES`, which holds each control's value at each checkpoint of a load."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from etlcraft_dagster.audit.json_rows import build_rows_query
from etlcraft_dagster.sql.execution import Connection, fetch_scalar, get_utc_now
from etlcraft_dagster.sql.literals import quote_literal


class ControlMeasure(NamedTuple):
    """One control at one checkpoint. The fields have the names of their columns."""

    control_file: str | None
    checkpoint_name: str
    checkpoint_order: int
    control_name: str
    control_type: str
    control_column: str
    measured_value: str
    expected_value: str | None


def insert_measures(
    connection: Connection, table_id: str, run_id: int, measures_by_load_id: Mapping[int, Iterable[ControlMeasure]]
) -> None:
    """Insert the measures that the pipeline run `run_id` took of `table_id`."""
    common_values = {"target_table": table_id, "pipeline_run_id": run_id, "measured_at": get_utc_now()}
    rows = [
        measure._asdict() | common_values | {"load_id": load_id}
        for load_id, measures in measures_by_load_id.items()
        for measure in measures
    ]
    if rows:
        connection.execute(f"INSERT INTO audit.AUD_CONTROL_MEASURES BY NAME {build_rows_query(rows)}")


def read_latest_measures(connection: Connection, table_id: str) -> tuple[list[ControlMeasure], str | None]:
    """Return the measures of the latest active load of `table_id` that has any, and its control file's content."""
    latest_id = f"""(
        SELECT max(LOAD_ID) FROM audit.AUD_LOADS SEMI JOIN audit.AUD_CONTROL_MEASURES USING (LOAD_ID)
        WHERE TARGET_TABLE = {quote_literal(table_id)} AND REPLACED_BY IS NULL
    )"""
    rows = connection.execute(f"""
        SELECT {", ".join(ControlMeasure._fields)} FROM audit.AUD_CONTROL_MEASURES
        WHERE LOAD_ID = {latest_id} ORDER BY CHECKPOINT_ORDER, rowid
    """).fetchall()
    content = fetch_scalar(connection, f"SELECT CONTROL_FILE_TEXT FROM audit.AUD_LOADS WHERE LOAD_ID = {latest_id}")
    return [ControlMeasure(*row) for row in rows], content
