"""`audit.AUD_METRICS`: the values that table-level rules have measured."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from etlcraft_dagster.audit.flags import RuleId, build_rule_filter
from etlcraft_dagster.sql.execution import Connection, fetch_scalar, get_utc_now
from etlcraft_dagster.sql.literals import quote_literal, quote_literal_list

METRICS_TABLE = "audit.AUD_METRICS"
MEASUREMENT_COLUMNS = """key, load_id, first_load_id, pipeline_run_id, row_count, is_absent, raw_value,
    value, lower_limit, upper_limit, baseline, passed"""

_NUMBER = r"regexp_replace(raw_value, '\.0+$|(\.\d*[1-9])0+$', '\1')"
VALUE_DIGEST = f"""coalesce(if(
    contains({_NUMBER}, '.') AND length({_NUMBER}) > 15, printf('%.12g', TRY_CAST(raw_value AS DOUBLE)), NULL
), {_NUMBER}, 'null')"""
"""Identifies `raw_value` for a waiver. It omits the last digits of a floating-point sum, which vary between runs."""

_QUERY = f"""SELECT *, BUSINESS_RULE_NAME AS rule, BUSINESS_RULE_KEY AS key, BUSINESS_RULE_RUN_ID AS rule_run_id
    FROM {METRICS_TABLE}"""
_UNREVOKED_FLAG_IDS = "SELECT BUSINESS_RULE_RESULT_ID FROM audit.AUD_WAIVERS WHERE REVOKED_AT IS NULL"


class Measurement(NamedTuple):
    """One value, with the range in which it would have passed."""

    key: str | None
    value: float | None
    lower_limit: float | None
    upper_limit: float | None
    baseline: float | None
    passed: bool


class SeriesPoint(NamedTuple):
    point_id: int
    """Orders the points: one for each file, or else for each evaluation."""
    measured_at: datetime
    measurement: Measurement


def build_source_loads_query(table_id: str, columns: str = "*") -> str:
    """Return a query for `columns` of the view `source_loads`, for `table_id`."""
    return f"SELECT {columns} FROM audit.source_loads WHERE target_table = {quote_literal(table_id)}"


def get_last_load_id(connection: Connection, table_id: str) -> int:
    """Return the id of the last record that loaded or unloaded rows of `table_id`, or 0."""
    condition = f"TARGET_TABLE = {quote_literal(table_id)} AND ACTION IN ('load', 'unload')"
    return int(fetch_scalar(connection, f"SELECT coalesce(max(LOAD_ID), 0) FROM audit.AUD_LOADS WHERE {condition}"))


def build_current_query(rule_id: RuleId, fingerprint: str | None = None) -> str:
    """Return a query for the measurements on which the flags of `rule_id` are based, if they have `fingerprint`."""
    condition = f" AND FINGERPRINT = {quote_literal(fingerprint)}" if fingerprint else ""
    return f"{_QUERY} WHERE {build_rule_filter(*rule_id)} AND IS_CURRENT{condition}"


def build_history_query(table_id: str, fingerprints: Mapping[str, str], *, is_per_file: bool) -> str:
    """Return a query for each load's last value if it passed or was waived, for the rules in `fingerprints`."""
    pairs = ", ".join(map(quote_literal_list, fingerprints.items()))
    unloaded_ids = f"{build_source_loads_query(table_id, 'first_load_id')} AND is_unloaded"
    return f"""FROM (
            {_QUERY} WHERE TARGET_TABLE = {quote_literal(table_id)} AND (rule, FINGERPRINT) IN ({pairs})
            QUALIFY row_number() OVER (PARTITION BY rule, key, first_load_id ORDER BY rule_run_id DESC) = 1
        ) WHERE (passed OR waived_flag_id IN ({_UNREVOKED_FLAG_IDS})) AND value IS NOT NULL AND NOT is_absent
            {f"AND first_load_id NOT IN ({unloaded_ids})" if is_per_file else ""}"""


def insert_measurements(
    connection: Connection,
    rule_id: RuleId,
    rule_run_id: int,
    fingerprint: str,
    measurements_query: str,
    *,
    is_per_file: bool,
) -> None:
    """Make the rows of `measurements_query` the current ones of `rule_id`. Those that are `is_new` are inserted."""
    literals: tuple[str | int | datetime, ...] = (*rule_id, rule_run_id, get_utc_now(), fingerprint)
    values = ", ".join(map(quote_literal, literals))
    columns = MEASUREMENT_COLUMNS.replace("key", "BUSINESS_RULE_KEY")
    is_outdated = f"LOAD_ID NOT IN (SELECT load_id FROM ({measurements_query}) WHERE NOT is_new)"
    connection.execute(f"""
        UPDATE {METRICS_TABLE} SET IS_CURRENT = false
        WHERE {build_rule_filter(*rule_id)} AND IS_CURRENT AND {is_outdated if is_per_file else "true"};
        INSERT INTO {METRICS_TABLE} (TARGET_TABLE, BUSINESS_RULE_NAME, BUSINESS_RULE_RUN_ID, MEASURED_AT, FINGERPRINT,
            IS_CURRENT, WAIVED_FLAG_ID, {columns})
        SELECT {values}, true, waived_flag_id, {MEASUREMENT_COLUMNS} FROM ({measurements_query}) WHERE is_new
    """)


def mark_waived(connection: Connection, rule_id: RuleId, waivers_query: str) -> str:
    """Assign the failing current values to each `flag_id` and `key` of `waivers_query`, and select its `digests`."""
    is_failing = f"{build_rule_filter(*rule_id)} AND IS_CURRENT AND NOT PASSED"
    connection.execute(f"""
        UPDATE {METRICS_TABLE} SET WAIVED_FLAG_ID = flag_id FROM (SELECT flag_id, key FROM ({waivers_query}))
        WHERE {is_failing} AND BUSINESS_RULE_KEY IS NOT DISTINCT FROM key
    """)
    digests = f"SELECT {VALUE_DIGEST} FROM {METRICS_TABLE} WHERE {is_failing} AND WAIVED_FLAG_ID = flag_id"
    return f"SELECT flag_id, ARRAY({digests}) AS digests FROM ({waivers_query})"


def read_series(
    connection: Connection, rule_id: RuleId, max_series: int, max_points: int, *, is_per_file: bool
) -> list[SeriesPoint]:
    """Return the latest values of `rule_id` under its current definition, with the failing groups first."""
    rows = f"{_QUERY} WHERE {build_rule_filter(*rule_id)}"
    series, point_id = ("'*'", "first_load_id") if is_per_file else ("key", "rule_run_id")
    points = connection.execute(f"""
        SELECT point_id, measured_at, {", ".join(Measurement._fields)} FROM (
            SELECT DISTINCT ON (series, point_id) *, {series} AS series, {point_id} AS point_id,
                bool_and(passed OR NOT is_current) OVER (PARTITION BY series) AS is_passing
            FROM ({rows} AND FINGERPRINT = (SELECT arg_max(FINGERPRINT, rule_run_id) FROM ({rows})))
            ORDER BY series, point_id, rule_run_id DESC
        ) QUALIFY dense_rank() OVER (ORDER BY point_id DESC) <= {max_points}
            AND dense_rank() OVER (ORDER BY is_passing, series) <= {max_series}
        ORDER BY is_passing, series, point_id
    """).fetchall()
    return [SeriesPoint(point_id, measured_at, Measurement(*fields)) for point_id, measured_at, *fields in points]
