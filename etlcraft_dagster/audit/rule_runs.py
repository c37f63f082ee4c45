"""`audit.AUD_BUSINESS_RULES_RUN_LOG`: one row for each evaluation or retirement of a rule."""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

from etlcraft_dagster.audit.flags import FLAGS_TABLE, RuleId, build_rule_filter
from etlcraft_dagster.audit.load_thresholds import LOAD_THRESHOLDS_TABLE
from etlcraft_dagster.audit.metrics import METRICS_TABLE
from etlcraft_dagster.audit.violations import VIOLATIONS_TABLE
from etlcraft_dagster.audit.waivers import LIVE_WAIVERS_QUERY
from etlcraft_dagster.sql.execution import Connection, fetch_scalar, transaction
from etlcraft_dagster.sql.literals import quote_literal, quote_literal_list

_TABLE = "audit.AUD_BUSINESS_RULES_RUN_LOG"
_RUN_COLUMNS = """BUSINESS_RULE_RUN_ID, BUSINESS_RULE_ID, TASK_RUN_ID, PIPELINE_RUN_ID, TARGET_TABLE,
    BUSINESS_RULE_NAME, SEQUENCE_NUMBER, BUSINESS_RULE_SQL, START_DATE, END_DATE, STATUS, FLAGGED, CLEARED, ERROR"""
_PROGRESS_COLUMNS = "FINGERPRINT, KEY_COLUMNS, JUDGED_LOAD_ID, TABLE_ROWS, INSERTED, TRACKS_LOADS, INPUT_VERSIONS"


class RuleRun(NamedTuple):
    """The values of `_RUN_COLUMNS`, in that order."""

    id: int
    engine_db_id: int | None
    task_run_id: int
    pipeline_run_id: int | None
    table_id: str
    rule_name: str
    wave: int | None
    sql: str | None
    started_at: datetime
    ended_at: datetime
    status: str
    flagged_count: int
    cleared_count: int
    error: str | None


class RuleProgress(NamedTuple):
    """What a successful evaluation covered: the values of `_PROGRESS_COLUMNS`, in that order."""

    fingerprint: str | None = None
    key_columns: str | None = None
    last_load_id: int | None = None
    table_row_count: int | None = None
    is_inserted: bool | None = None
    tracks_loads: bool | None = None
    input_versions: str | None = None


class RuleState(NamedTuple):
    """A rule's open flag count and its last successful evaluation. A new or retired rule has the defaults."""

    open_count: int = 0
    has_waivers: bool = False
    last_violating_run_id: int | None = None
    task_run_id: int | None = None
    sql: str | None = None
    progress: RuleProgress = RuleProgress()


def insert_rule_run(connection: Connection, run: RuleRun, progress: RuleProgress, run_ids: list[int] | None) -> None:
    """Append `run` to the log. `run_ids` are the runs of an external table that it evaluated for the first time."""
    values = ", ".join(map(quote_literal, (*run, *progress, None if run_ids is None else str(run_ids))))
    connection.execute(f"INSERT INTO {_TABLE} ({_RUN_COLUMNS}, {_PROGRESS_COLUMNS}, JUDGED_RUN_IDS) VALUES ({values})")


def rename_rule(connection: Connection, rule_id: RuleId, new_name: str) -> None:
    """Move the log rows, flags, violations, load statuses and metrics of `rule_id` to `new_name` atomically."""
    assignment = f"SET BUSINESS_RULE_NAME = {quote_literal(new_name)} WHERE {build_rule_filter(*rule_id)}"
    with transaction(connection):
        for table in (_TABLE, FLAGS_TABLE, VIOLATIONS_TABLE, LOAD_THRESHOLDS_TABLE, METRICS_TABLE):
            connection.execute(f"UPDATE {table} {assignment}")


def replace_keys(connection: Connection, rule_id: RuleId, new_key: str, condition: str) -> None:
    """Set each `key` of `rule_id` that meets `condition` to the expression `new_key`, unless keys would collide."""
    mapping = f"""SELECT any_value(key) AS key, {new_key} AS new_key
        FROM (SELECT DISTINCT BUSINESS_RULE_KEY AS key FROM {FLAGS_TABLE} WHERE {build_rule_filter(*rule_id)})
        WHERE {condition} GROUP BY new_key HAVING count(*) = 1"""
    is_outdated = f"{build_rule_filter(*rule_id)} AND BUSINESS_RULE_KEY = key AND key <> new_key"
    with transaction(connection):
        for table in (VIOLATIONS_TABLE, FLAGS_TABLE):
            connection.execute(f"UPDATE {table} SET BUSINESS_RULE_KEY = new_key FROM ({mapping}) WHERE {is_outdated}")


def list_rules_without_violations(connection: Connection, table_id: str) -> list[tuple[str, list[str]]]:
    """Return the name and key columns of each rule of `table_id` that last succeeded without recording violations."""
    rows = connection.execute(f"""
        SELECT BUSINESS_RULE_NAME, KEY_COLUMNS FROM audit.rule_progress
        WHERE TARGET_TABLE = {quote_literal(table_id)} AND STATUS = 'SUCCESS' AND TRACKS_LOADS IS NOT TRUE
    """).fetchall()
    return [(name, json.loads(key_columns)) for name, key_columns in rows]


def mark_tracks_loads(connection: Connection, rule_id: RuleId) -> None:
    connection.execute(f"UPDATE {_TABLE} SET TRACKS_LOADS = true WHERE {build_rule_filter(*rule_id)}")


def clear_input_versions(connection: Connection) -> None:
    """Make the next evaluation of each rule with `scope: table` read every row."""
    connection.execute(f"UPDATE {_TABLE} SET INPUT_VERSIONS = NULL WHERE INPUT_VERSIONS IS NOT NULL")


def get_max_run_id(connection: Connection) -> int:
    """Return the greatest pipeline run id under which a rule was evaluated, or 0."""
    return int(fetch_scalar(connection, f"SELECT coalesce(max(PIPELINE_RUN_ID), 0) FROM {_TABLE}"))


def get_max_rule_run_id(connection: Connection) -> int:
    return int(fetch_scalar(connection, f"SELECT coalesce(max(BUSINESS_RULE_RUN_ID), 0) FROM {_TABLE}"))


def read_rule_states(connection: Connection, excluded_table_ids: Iterable[str]) -> dict[RuleId, RuleState]:
    """Return the state of each unretired rule in the ledger, except those of `excluded_table_ids`."""
    is_included = f"TARGET_TABLE NOT IN {quote_literal_list(excluded_table_ids)}"
    rows = connection.execute(f"""
        SELECT TARGET_TABLE, BUSINESS_RULE_NAME, coalesce(open_count, 0),
            (TARGET_TABLE, BUSINESS_RULE_NAME) IN (SELECT (target_table, rule) FROM ({LIVE_WAIVERS_QUERY})),
            last_violating_run_id, TASK_RUN_ID, BUSINESS_RULE_SQL, {_PROGRESS_COLUMNS}
        FROM (FROM audit.rule_progress WHERE STATUS = 'SUCCESS' AND {is_included})
        FULL JOIN (
            SELECT TARGET_TABLE, BUSINESS_RULE_NAME, count(*) AS open_count FROM {FLAGS_TABLE}
            WHERE ACTIVE_FLAG = 'Y' AND {is_included} GROUP BY ALL
        ) USING (TARGET_TABLE, BUSINESS_RULE_NAME)
        LEFT JOIN (
            SELECT TARGET_TABLE, BUSINESS_RULE_NAME, max(PIPELINE_RUN_ID) AS last_violating_run_id
            FROM {VIOLATIONS_TABLE} WHERE {is_included} GROUP BY ALL
        ) USING (TARGET_TABLE, BUSINESS_RULE_NAME)
    """).fetchall()
    return {row[:2]: RuleState(*row[2:7])._replace(progress=RuleProgress(*row[7:])) for row in rows}


def read_latest_results(connection: Connection, table_id: str) -> dict[str, tuple[str, str | None, int | None]]:
    """Return, by rule name, the status, fingerprint and last evaluated load id of its latest run on `table_id`."""
    query = f"""SELECT BUSINESS_RULE_NAME, arg_max((STATUS, FINGERPRINT, JUDGED_LOAD_ID), BUSINESS_RULE_RUN_ID)
        FROM {_TABLE} WHERE TARGET_TABLE = {quote_literal(table_id)} GROUP BY ALL"""
    return dict(connection.execute(query).fetchall())


def list_succeeded_rules(connection: Connection, task_run_id: int) -> set[RuleId]:
    rows = f"{_TABLE} WHERE TASK_RUN_ID = {task_run_id} AND STATUS = 'SUCCESS'"
    return set(connection.execute(f"SELECT TARGET_TABLE, BUSINESS_RULE_NAME FROM {rows}").fetchall())


def read_inserted_rule_keys(connection: Connection, table_id: str) -> dict[str, list[str]]:
    """Return the key columns of each unretired rule of `table_id` that was inserted into the Engine DB, by name."""
    rows = connection.execute(f"""
        SELECT BUSINESS_RULE_NAME, arg_max(KEY_COLUMNS, BUSINESS_RULE_RUN_ID) FROM {_TABLE}
        WHERE TARGET_TABLE = {quote_literal(table_id)} AND STATUS <> 'FAILED'
        GROUP BY ALL HAVING arg_max_null(INSERTED, BUSINESS_RULE_RUN_ID) ORDER BY ALL
    """).fetchall()
    return {name: json.loads(key_columns) for name, key_columns in rows}


def build_progress_query(table_id: str, fingerprints: Mapping[str, str]) -> str:
    """Return a query for the `last_load_id` of each rule that last succeeded with its entry of `fingerprints`."""
    condition = _build_fingerprint_filter(table_id, fingerprints)
    return f"SELECT JUDGED_LOAD_ID AS last_load_id FROM audit.rule_progress WHERE {condition}"


def build_evaluated_runs_query(table_id: str, fingerprints: Mapping[str, str]) -> str:
    """Return a query for each `run_id` of an external table that all rules in `fingerprints` have evaluated."""
    return f"""SELECT run_id FROM {_TABLE}, unnest(JUDGED_RUN_IDS) evaluated(run_id)
        WHERE {_build_fingerprint_filter(table_id, fingerprints)}
        GROUP BY run_id HAVING count(DISTINCT BUSINESS_RULE_NAME) = {len(fingerprints)}"""


def _build_fingerprint_filter(table_id: str, fingerprints: Mapping[str, str]) -> str:
    pairs = ", ".join(map(quote_literal_list, fingerprints.items()))
    return f"TARGET_TABLE = {quote_literal(table_id)} AND (BUSINESS_RULE_NAME, FINGERPRINT) IN ({pairs})"
