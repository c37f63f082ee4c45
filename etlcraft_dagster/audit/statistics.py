"""Aggregate queries over the audit tables. DuckDB does the aggregation, so that each result stays small."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import NamedTuple

from etlcraft_dagster.config import Table
from etlcraft_dagster.sql.execution import Connection, fetch_scalar
from etlcraft_dagster.sql.literals import quote_literal, quote_literal_list

_MAX_SAMPLE_KEYS = 3
_MAX_WAIVER_KEYS = 1000
_DISPLAYED_KEY = "coalesce(nullif(key, ''), if(key = '', '(empty)', '(null)'))"


@dataclass(frozen=True)
class RuleStatistics:
    """The flag counts and the evaluation status of one rule."""

    table_id: str
    name: str
    type: str | None = None
    open_count: int = 0
    waived_count: int = 0
    reject_count: int = 0
    recently_opened_count: int = 0
    recently_cleared_count: int = 0
    recently_resolved_count: int = 0
    median_age: timedelta | None = None
    max_age: timedelta | None = None
    resolved_count: int = 0
    median_resolution_time: timedelta | None = None
    sample_keys: Sequence[str] = ()
    last_status: str | None = None
    last_error: str | None = None
    is_stale: bool = False
    """Whether the table's rows have changed since the rule was last evaluated."""

    @property
    def unwaived_count(self) -> int:
        return self.open_count - self.waived_count


class RunStatistics(NamedTuple):
    run_id: int
    opened_count: int
    cleared_count: int


class WaiverGroup(NamedTuple):
    until: date | None
    table_id: str
    rule_name: str
    waived_by: str
    reason: str
    flag_count: int
    keys: list[str]


class ControlTotal(NamedTuple):
    """One control of one load. A measured value is None if its column does not exist at that checkpoint."""

    table_id: str
    control_file: str | None
    name: str
    type: str
    run_id: int
    expected_value: str | None
    start_value: str | None
    end_value: str | None


def list_rule_statistics(connection: Connection, now: datetime, recent_since: datetime) -> list[RuleStatistics]:
    """Return the statistics of each rule that has a flag or an evaluation, with ages relative to `now`."""
    is_open, is_resolved = "cleared_at IS NULL", "cleared_reason = 'mended'"
    age, since = f"{quote_literal(now)}::TIMESTAMP - flagged_at", quote_literal(recent_since)
    rows = connection.execute(f"""
        WITH flags AS (
            SELECT target_table, rule, arg_max(type, flagged_at) AS type,
                count(*) FILTER ({is_open}) AS open,
                count(*) FILTER ({is_open} AND waived) AS waived,
                count(*) FILTER ({is_open} AND type = 'REJECT' AND NOT waived) AS rejects,
                count(*) FILTER (flagged_at >= {since}) AS opened,
                count(*) FILTER (cleared_at >= {since}) AS cleared,
                count(*) FILTER (cleared_at >= {since} AND {is_resolved}) AS recently_resolved,
                median({age}) FILTER ({is_open}) AS median_age,
                max({age}) FILTER ({is_open}) AS max_age,
                count(*) FILTER ({is_resolved}) AS resolved,
                median(cleared_at - flagged_at) FILTER ({is_resolved}) AS resolution_time,
                min({_DISPLAYED_KEY}, {_MAX_SAMPLE_KEYS}) FILTER ({is_open} AND NOT waived) AS keys
            FROM audit.flags GROUP BY target_table, rule
        ), runs AS (
            SELECT target_table, rule, arg_max(status, started_at) AS status, arg_max_null(error, started_at) AS error
            FROM audit.rule_runs GROUP BY ALL
        ), progress AS (
            SELECT TARGET_TABLE AS target_table, BUSINESS_RULE_NAME AS rule, JUDGED_LOAD_ID < last_load_id AS is_stale
            FROM audit.rule_progress JOIN (
                SELECT TARGET_TABLE, max(LOAD_ID) AS last_load_id FROM audit.AUD_LOADS
                WHERE ROWS_ADDED > 0 OR ROWS_REMOVED > 0 GROUP BY ALL
            ) USING (TARGET_TABLE)
        )
        SELECT target_table, rule, type, coalesce(open, 0), coalesce(waived, 0), coalesce(rejects, 0),
            coalesce(opened, 0), coalesce(cleared, 0), coalesce(recently_resolved, 0), median_age, max_age,
            coalesce(resolved, 0), resolution_time, coalesce(keys, []), status, error, coalesce(is_stale, false)
        FROM flags FULL JOIN runs USING (target_table, rule) LEFT JOIN progress USING (target_table, rule)
    """).fetchall()
    return [RuleStatistics(*row) for row in rows]


def get_last_evaluation_time(connection: Connection) -> datetime | None:
    """Return when the latest rule evaluation ended, or None if there has been none."""
    ended_at: datetime | None = fetch_scalar(connection, "SELECT max(ended_at) FROM audit.rule_runs")
    return ended_at


def get_flag_time_range(connection: Connection) -> tuple[datetime, datetime] | None:
    """Return the times of the first and the latest flag change or evaluation, or None without flags."""
    return connection.execute("""
        SELECT least(min(START_DATE), (SELECT min(started_at) FROM audit.rule_runs)),
            greatest(max(START_DATE), max(END_DATE), (SELECT max(ended_at) FROM audit.rule_runs))
        FROM audit.AUD_BUSINESS_RULES_RESULTS HAVING count(*) > 0
    """).fetchone()


def count_flag_changes(connection: Connection, start: datetime, interval: timedelta) -> dict[tuple[str, int], int]:
    """Return the flags opened minus those cleared, by rule type and by the index of the `interval` since `start`."""
    rows = connection.execute(f"""
        SELECT type, {_build_interval_index("changed_at", start, interval)}, sum(change) FROM (
            SELECT type, flagged_at AS changed_at, 1 AS change FROM audit.flags
            UNION ALL SELECT type, cleared_at, -1 FROM audit.flags WHERE cleared_at IS NOT NULL
        ) GROUP BY ALL
    """).fetchall()
    return {(rule_type, index): change for rule_type, index, change in rows}


def compute_violation_rates(
    connection: Connection, table: Table, rule_names: Sequence[str], start: datetime, interval: timedelta
) -> dict[int, float]:
    """Return the keys that violate `rule_names` as a percentage of rows, by the index of the `interval` since `start`.

    An overwritten table has the rate of all its rows. Any other has the rate of the rows that the interval loaded,
    without the flags that a new or edited rule opened, which may be on rows of any age.
    """
    is_table = f"TARGET_TABLE = {quote_literal(table.id)}"
    start_index, end_index = (_build_interval_index(name, start, interval) for name in ("START_DATE", "END_DATE"))
    if table.is_overwritten:
        row_count = "sum(sum(ROWS_ADDED - ROWS_REMOVED)) OVER (ORDER BY load_index)"
        is_counted = "opened_index <= load_index AND coalesce(cleared_index > load_index, true)"
    else:
        row_count = "sum(ROWS_ADDED) FILTER (ACTION = 'load' AND is_first_load)"
        is_counted = "opened_index = load_index AND (NOT is_rule_change OR load_index = first_index)"
    rows = connection.execute(f"""
        WITH evaluations AS (  -- all waves of a load count in the interval of its first evaluation
            SELECT BUSINESS_RULE_RUN_ID, START_DATE,
                min({start_index}) OVER (PARTITION BY JUDGED_LOAD_ID) AS load_index, FINGERPRINT IS DISTINCT FROM
                lag(FINGERPRINT) OVER (PARTITION BY BUSINESS_RULE_NAME ORDER BY BUSINESS_RULE_RUN_ID) AS is_rule_change
            FROM audit.AUD_BUSINESS_RULES_RUN_LOG WHERE {is_table} AND STATUS = 'SUCCESS'
        ), loads AS (  -- a load belongs to the interval in which it was evaluated
            SELECT load_index, min(load_index) OVER () AS first_index, {row_count} AS row_count FROM (
                SELECT *, LOAD_ID = min(LOAD_ID) OVER (PARTITION BY SOURCE_FILE, DELIVERED_AT) AS is_first_load
                FROM audit.AUD_LOADS WHERE {is_table}
            ) ASOF JOIN evaluations ON LOADED_AT <= START_DATE GROUP BY load_index
        ), flags AS (
            SELECT [BUSINESS_RULE_KEY] AS key, opening.load_index AS opened_index, opening.is_rule_change,
                coalesce(clearing.load_index, {end_index}) AS cleared_index
            FROM audit.AUD_BUSINESS_RULES_RESULTS JOIN evaluations opening USING (BUSINESS_RULE_RUN_ID)
            LEFT JOIN evaluations clearing ON clearing.BUSINESS_RULE_RUN_ID = CLEARED_BY_RULE_RUN_ID
            WHERE BUSINESS_RULE_NAME IN {quote_literal_list(rule_names)}
        )
        SELECT load_index, 100 * coalesce(key_count, 0) / row_count FROM loads LEFT JOIN (
            SELECT load_index, count(DISTINCT key) AS key_count FROM loads JOIN flags ON {is_counted} GROUP BY ALL
        ) USING (load_index) WHERE row_count > 0
    """).fetchall()
    return dict(rows)


def _build_interval_index(column: str, start: datetime, interval: timedelta) -> str:
    return f"date_diff('microsecond', TIMESTAMP {quote_literal(start)}, {column}) // {interval // interval.resolution}"


def list_run_statistics(connection: Connection, limit: int) -> list[RunStatistics]:
    """Return the flag counts of the latest `limit` pipeline runs that changed a flag, oldest first."""
    rows = connection.execute(f"""
        SELECT pipeline_run_id, sum(flagged), sum(cleared) FROM audit.rule_runs WHERE pipeline_run_id IS NOT NULL
        GROUP BY pipeline_run_id HAVING sum(flagged + cleared) > 0 ORDER BY max(started_at) DESC LIMIT {limit}
    """).fetchall()
    return [RunStatistics(*row) for row in reversed(rows)]


def list_active_waivers(connection: Connection) -> list[WaiverGroup]:
    """Return the active waivers in order of expiry, grouping those that differ only in their key."""
    rows = connection.execute(f"""
        SELECT until, target_table, rule, waived_by, reason, count(*), min({_DISPLAYED_KEY}, {_MAX_WAIVER_KEYS})
        FROM audit.waivers WHERE status = 'active' GROUP BY ALL ORDER BY ALL
    """).fetchall()
    return [WaiverGroup(*row) for row in rows]


def list_control_totals(connection: Connection) -> list[ControlTotal]:
    """Return the controls of each table's active loads, from the latest run that measured any."""
    rows = connection.execute("""
        SELECT TARGET_TABLE, CONTROL_FILE, CONTROL_NAME, CONTROL_TYPE, PIPELINE_RUN_ID, any_value(EXPECTED_VALUE),
            any_value(MEASURED_VALUE) FILTER (CHECKPOINT_NAME = 'Conformance - Start'),
            any_value(MEASURED_VALUE) FILTER (CHECKPOINT_NAME = 'Conformance - End')
        FROM (
            FROM audit.AUD_CONTROL_MEASURES
            WHERE LOAD_ID IN (SELECT LOAD_ID FROM audit.AUD_LOADS WHERE REPLACED_BY IS NULL)
            QUALIFY PIPELINE_RUN_ID = arg_max(PIPELINE_RUN_ID, LOAD_ID) OVER (PARTITION BY TARGET_TABLE)
        ) GROUP BY 1, 2, 3, 4, 5, LOAD_ID, CONTROL_COLUMN ORDER BY TARGET_TABLE, LOAD_ID DESC, 2, 3
    """).fetchall()
    return [ControlTotal(*row) for row in rows]
