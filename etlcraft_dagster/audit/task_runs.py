"""`audit.AUD_TASK_RUNS`: one row for each run of a task, which its retries share."""

from etlcraft_dagster.sql.execution import Connection, get_utc_now
from etlcraft_dagster.sql.literals import quote_literal

_TABLE = "audit.AUD_TASK_RUNS"


def resolve_task_run(connection: Connection, task: str, run_key: str, *, reuse_succeeded: bool) -> tuple[int, bool]:
    """Return the id of the task run for `run_key` and whether it exists. A succeeded one needs `reuse_succeeded`."""
    is_same_run = f"TASK_NAME = {quote_literal(task)} AND RUN_KEY = {quote_literal(run_key)}"
    [(existing_id, next_id)] = connection.execute(f"""
        SELECT max(TASK_RUN_ID) FILTER ({is_same_run} AND ({reuse_succeeded} OR SUCCEEDED_AT IS NULL)),
            coalesce(max(TASK_RUN_ID), 0) + 1 FROM {_TABLE}
    """).fetchall()
    return existing_id or next_id, bool(existing_id)


def insert_task_run(connection: Connection, task_run_id: int, task: str, run_key: str, run_id: int | None) -> None:
    """Record a task run. `run_id` is the pipeline run that the caller specified for external tables, if any."""
    values = ", ".join(map(quote_literal, (task_run_id, task, run_key, run_id, get_utc_now())))
    connection.execute(f"INSERT INTO {_TABLE} VALUES ({values}, NULL)")


def mark_succeeded(connection: Connection, task_run_id: int) -> None:
    now = quote_literal(get_utc_now())
    connection.execute(f"UPDATE {_TABLE} SET SUCCEEDED_AT = {now} WHERE TASK_RUN_ID = {task_run_id}")


def read_specified_run_ids(connection: Connection, task: str) -> dict[int, int | None]:
    """Return the pipeline run id that each run of `task` specified, by task run id."""
    query = f"SELECT TASK_RUN_ID, NAMED_RUN_ID FROM {_TABLE} WHERE TASK_NAME = {quote_literal(task)}"
    return dict(connection.execute(query).fetchall())
