"""Reads flags together with their evidence and waivers, as JSON-compatible dicts."""

import json
from collections.abc import Iterable
from typing import Any

from etlcraft_dagster.audit.flags import FLAGS_TABLE, IS_WAIVED, RuleId, build_rule_filter
from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.sql.literals import quote_literal, quote_literal_list

_SAMPLES = "concat('[', SAMPLES, ']')::JSON"
_OPEN_FLAGS_QUERY = f"""
    SELECT BUSINESS_RULE_RESULT_ID AS flag_id, TARGET_TABLE AS table_id, BUSINESS_RULE_NAME AS rule,
        BUSINESS_RULE_KEY AS key, STATUS AS type, START_DATE AS flagged_at, {IS_WAIVED} AS waived,
        ROW_COUNT AS row_count, SAMPLES
    FROM {FLAGS_TABLE} WHERE ACTIVE_FLAG = 'Y'"""
_LISTING_ORDER = "waived, flagged_at DESC, length(key), key"


def read_key_flags(connection: Connection, table_id: str, key_condition: str) -> list[dict[str, Any]]:
    """Return the flags of `table_id` whose `key` meets `key_condition`, open and cleared, oldest first."""
    query = f"""
        SELECT f.BUSINESS_RULE_NAME AS rule, f.STATUS AS type, key, f.START_DATE AS flagged_at,
            f.END_DATE AS cleared_at, CLEARED_REASON AS cleared_reason, waived, BUSINESS_RULE_SQL AS sql,
            ROW_COUNT AS row_count, {_SAMPLES} AS samples,
            coalesce(list_distinct(string_split(SOURCE_FILES, chr(10))).list_sort(), []) AS source_files, (
                SELECT coalesce(list(w ORDER BY w.waived_at), []) FROM (
                    SELECT * EXCLUDE (target_table, rule, key, flag_id) FROM audit.waiver_details
                    WHERE flag_id = f.BUSINESS_RULE_RESULT_ID
                ) w
            ) AS waivers
        FROM (
            SELECT *, BUSINESS_RULE_KEY AS key,
                if(ACTIVE_FLAG = 'Y', {IS_WAIVED}, CLEARED_WHILE_WAIVED IS TRUE) AS waived
            FROM {FLAGS_TABLE} WHERE TARGET_TABLE = {quote_literal(table_id)} AND {key_condition}
        ) f LEFT JOIN audit.AUD_BUSINESS_RULES_RUN_LOG USING (BUSINESS_RULE_RUN_ID)"""
    return _fetch_dicts(connection, query, "flagged_at, rule")


def list_rule_flags(
    connection: Connection, table_id: str, rule_name: str, limit: int, offset: int = 0
) -> list[dict[str, Any]]:
    """Return up to `limit` open flags of a rule, unwaived and newest first, each with its active waiver."""
    page = f"{_OPEN_FLAGS_QUERY} AND {build_rule_filter(table_id, rule_name)} ORDER BY {_LISTING_ORDER}"
    return _fetch_open_flags(connection, f"{page} LIMIT {limit} OFFSET {offset}")


def list_newest_flags(
    connection: Connection, table_ids: Iterable[str], limit: int
) -> dict[RuleId, list[dict[str, Any]]]:
    """Return by rule of `table_ids` the first `limit` unwaived and `limit` waived flags of `list_rule_flags`."""
    flags_query = f"{_OPEN_FLAGS_QUERY} AND TARGET_TABLE IN {quote_literal_list(table_ids)}"
    ids = f"""SELECT unnest(arg_min(flag_id, (-epoch_us(flagged_at), length(key), key), {limit}))
        FROM ({flags_query}) GROUP BY table_id, rule, waived"""
    flags: dict[RuleId, list[dict[str, Any]]] = {}
    for flag in _fetch_open_flags(connection, f"{flags_query} AND flag_id IN ({ids})"):
        flags.setdefault((flag["table_id"], flag["rule"]), []).append(flag)
    return flags


def _fetch_open_flags(connection: Connection, flags_query: str) -> list[dict[str, Any]]:
    query = f"""
        SELECT table_id, rule, key, type, flagged_at, waived, row_count, {_SAMPLES} AS samples,
            WAIVED_BY AS waived_by, REASON AS reason, VALID_UNTIL AS until
        FROM ({flags_query}) LEFT JOIN audit.unexpired_waivers
            ON BUSINESS_RULE_RESULT_ID = flag_id AND NOT IS_SUPERSEDED"""
    return _fetch_dicts(connection, query, _LISTING_ORDER)


def _fetch_dicts(connection: Connection, query: str, order: str) -> list[dict[str, Any]]:
    rows = connection.execute(f"SELECT to_json(flag) FROM ({query}) flag ORDER BY {order}").fetchall()
    return [json.loads(row, parse_constant=str) for (row,) in rows]
