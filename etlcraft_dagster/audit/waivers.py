"""`audit.AUD_WAIVERS`: who accepted which rows of a flag, why, and until when."""

from etlcraft_dagster.audit.flags import (
    FLAGS_TABLE,
    GONE,
    OPEN_KEYS_QUERY,
    RETIRED,
    RuleId,
    build_open_keys_query,
    build_rule_filter,
)
from etlcraft_dagster.audit.violations import VIOLATIONS_TABLE
from etlcraft_dagster.sql.execution import Connection, fetch_scalar, get_utc_now
from etlcraft_dagster.sql.literals import quote_literal, quote_literal_list

_TABLE = "audit.AUD_WAIVERS"
_JOIN_FLAGS = f"JOIN {FLAGS_TABLE} USING (BUSINESS_RULE_RESULT_ID) WHERE (ACTIVE_FLAG = 'Y' OR ROW_DIGESTS IS NOT NULL)"
_COLUMNS = """TARGET_TABLE AS target_table, BUSINESS_RULE_NAME AS rule, BUSINESS_RULE_KEY AS key,
    BUSINESS_RULE_RESULT_ID AS flag_id, ROW_DIGESTS AS digests, DIGEST_COLUMNS AS digest_columns, SAMPLES AS samples"""

LIVE_WAIVERS_QUERY = f"SELECT {_COLUMNS} FROM audit.unexpired_waivers {_JOIN_FLAGS}"
"""The waivers that cover rows, or may do so again. A key has at most one for each rule."""
REVOCABLE_WAIVERS_QUERY = f"SELECT {_COLUMNS} FROM {_TABLE} {_JOIN_FLAGS} AND REVOKED_AT IS NULL"


def build_live_waivers_query(table_id: str, rule_name: str) -> str:
    return f"{LIVE_WAIVERS_QUERY} AND {build_rule_filter(table_id, rule_name)}"


def list_rules_with_live_waivers(connection: Connection) -> set[RuleId]:
    return set(connection.execute(f"SELECT DISTINCT target_table, rule FROM ({LIVE_WAIVERS_QUERY})").fetchall())


def list_rules_with_unbound_waivers(connection: Connection) -> set[RuleId]:
    query = f"SELECT DISTINCT target_table, rule FROM ({LIVE_WAIVERS_QUERY}) WHERE digests IS NULL"
    return set(connection.execute(query).fetchall())


def insert_waivers(connection: Connection, flags_query: str, author: str, login_name: str | None) -> int:
    """Waive each `flag_id` of `flags_query` with its `reason` and `until`, replacing its key's waiver.

    Return the count. The new waivers cover all recorded violations of their keys, and are not bound yet.
    """
    keys = f"SELECT * FROM ({OPEN_KEYS_QUERY}) SEMI JOIN ({flags_query}) USING (flag_id)"
    replaced = f"""SELECT a.flag_id, 'replaced by a newer waiver' AS reason FROM ({REVOCABLE_WAIVERS_QUERY}) a
        SEMI JOIN ({keys}) b
            ON a.target_table = b.target_table AND a.rule = b.rule AND a.key IS NOT DISTINCT FROM b.key"""
    revoke_waivers(connection, replaced, author, keep_superseded=True)
    cover_violations(connection, keys)
    values = f"{quote_literal(author)}, {quote_literal(login_name)}, TIMESTAMP {quote_literal(get_utc_now())}"
    statement = f"""INSERT INTO {_TABLE}
            (BUSINESS_RULE_RESULT_ID, REASON, VALID_UNTIL, WAIVED_BY, LOGIN_NAME, WAIVED_AT)
        SELECT flag_id, reason, until, {values} FROM ({flags_query})"""
    return int(fetch_scalar(connection, statement))


def cover_violations(connection: Connection, keys_query: str) -> None:
    """Assign the violations of each `target_table`, `rule` and `key` of `keys_query` to the waiver of its `flag_id`."""
    connection.execute(f"""
        UPDATE {VIOLATIONS_TABLE} v SET WAIVED_FLAG_ID = flag_id FROM ({keys_query}) f
        WHERE v.TARGET_TABLE = f.target_table AND BUSINESS_RULE_NAME = rule
            AND BUSINESS_RULE_KEY IS NOT DISTINCT FROM key
    """)


def revoke_waivers(connection: Connection, flags_query: str, author: str, *, keep_superseded: bool = False) -> int:
    """Revoke the waiver of each `flag_id` of `flags_query` with its `reason`, and return the count."""
    statement = f"""UPDATE {_TABLE} SET REVOKED_REASON = w.reason, REVOKED_BY = {quote_literal(author)},
            REVOKED_AT = TIMESTAMP {quote_literal(get_utc_now())}, IS_SUPERSEDED = IS_SUPERSEDED AND {keep_superseded}
        FROM ({flags_query}) w WHERE BUSINESS_RULE_RESULT_ID = w.flag_id AND REVOKED_AT IS NULL"""
    return int(fetch_scalar(connection, statement))


def bind_waivers(connection: Connection, digests_query: str, columns: list[str]) -> None:
    """Store the `digests` of `columns` for the waiver of each `flag_id` of `digests_query`."""
    connection.execute(f"""
        UPDATE {_TABLE} SET ROW_DIGESTS = digests, DIGEST_COLUMNS = {_quote_list(columns)}
        FROM ({digests_query}) WHERE BUSINESS_RULE_RESULT_ID = flag_id AND REVOKED_AT IS NULL
    """)


def apply_coverage(connection: Connection, rule_id: RuleId, coverage_query: str, columns: list[str]) -> None:
    """Update the waivers of `rule_id`, after its flags and violations, from the rows that now violate it.

    `coverage_query` has each waiver's `flag_id` and `key`, the `uncovered_run_ids` of the rows that it does not cover,
    and the `covered_digests` of `columns` for those that it does.
    """
    # A waiver moves to its key's open flag if it covers every row.
    coverage = f"""(SELECT a.*, len(uncovered_run_ids) = 0 AS is_complete, len(covered_digests) > 0 AS covers_rows,
            if(is_complete AND covers_rows, coalesce(b.flag_id, a.flag_id), a.flag_id) AS new_flag_id,
            coalesce(new_flag_id = b.flag_id, false) AS is_open,
            is_open OR covers_rows OR CLEARED_REASON IN ({GONE}, {RETIRED}) AS is_live
        FROM ({coverage_query}) a JOIN {FLAGS_TABLE} ON BUSINESS_RULE_RESULT_ID = a.flag_id
        LEFT JOIN ({build_open_keys_query(*rule_id)}) b ON a.key IS NOT DISTINCT FROM b.key)"""
    covering_id = "if(list_contains(uncovered_run_ids, PIPELINE_RUN_ID), NULL, new_flag_id)"
    connection.execute(f"""
        UPDATE {VIOLATIONS_TABLE} SET WAIVED_FLAG_ID = {covering_id} FROM {coverage}
        WHERE {build_rule_filter(*rule_id)} AND BUSINESS_RULE_KEY IS NOT DISTINCT FROM key
            AND WAIVED_FLAG_ID IS DISTINCT FROM {covering_id}
    """)
    is_rebound = f"covers_rows AND DIGEST_COLUMNS <> {_quote_list(columns)}"
    connection.execute(f"""
        UPDATE {_TABLE} SET BUSINESS_RULE_RESULT_ID = new_flag_id,
            IS_SUPERSEDED = if(is_open, NOT is_complete, IS_SUPERSEDED),
            ROW_DIGESTS = CASE WHEN {is_rebound} THEN covered_digests WHEN is_live THEN coalesce(ROW_DIGESTS, []) END,
            DIGEST_COLUMNS = if({is_rebound}, {_quote_list(columns)}, DIGEST_COLUMNS)
        FROM {coverage} WHERE BUSINESS_RULE_RESULT_ID = flag_id AND REVOKED_AT IS NULL AND (
            new_flag_id <> flag_id OR (is_open AND IS_SUPERSEDED = is_complete) OR NOT is_live OR {is_rebound}
            OR ROW_DIGESTS IS NULL
        )
    """)


def _quote_list(strings: list[str]) -> str:
    return f"list_value{quote_literal_list(strings)}"
