"""`audit.AUD_BUSINESS_RULES_RESULTS`: one row for each flag, open or cleared."""

from collections.abc import Iterable

from etlcraft_dagster.sql.execution import Connection, get_utc_now
from etlcraft_dagster.sql.literals import quote_literal, quote_literal_list

FLAGS_TABLE = "audit.AUD_BUSINESS_RULES_RESULTS"
OPEN_KEYS_QUERY = f"""SELECT TARGET_TABLE AS target_table, BUSINESS_RULE_NAME AS rule, BUSINESS_RULE_KEY AS key,
    BUSINESS_RULE_RESULT_ID AS flag_id, START_DATE AS flagged_at FROM {FLAGS_TABLE} WHERE ACTIVE_FLAG = 'Y'"""

UNEXPIRED_WAIVER_IDS_QUERY = "SELECT BUSINESS_RULE_RESULT_ID FROM audit.unexpired_waivers"
IS_WAIVED = f"BUSINESS_RULE_RESULT_ID IN ({UNEXPIRED_WAIVER_IDS_QUERY} WHERE NOT IS_SUPERSEDED)"
"""The condition that an open flag of `FLAGS_TABLE` is waived."""

RESOLVED, GONE, RETIRED, RULE_CHANGED = "'mended'", "'gone'", "'retired'", "'rule_changed'"
"""The values of `cleared_reason`, as SQL literals."""

type RuleId = tuple[str, str]
"""The table id and the rule name, which identify a rule in the ledger."""


def build_rule_filter(table_id: str, *rule_names: str) -> str:
    """Return the condition that selects the rows of `rule_names` in any table of the ledger."""
    return f"TARGET_TABLE = {quote_literal(table_id)} AND BUSINESS_RULE_NAME IN {quote_literal_list(rule_names)}"


def build_open_keys_query(table_id: str, *rule_names: str) -> str:
    """Return a query for the columns of `OPEN_KEYS_QUERY`, for the open flags of `rule_names`. It reads no waivers."""
    return f"{OPEN_KEYS_QUERY} AND {build_rule_filter(table_id, *rule_names)}"


def build_open_flags_query(table_id: str, *rule_names: str) -> str:
    """Return a query for the rows of `rule_names` in the public view of open flags."""
    names = quote_literal_list(rule_names)
    return f"FROM audit.open_flags WHERE target_table = {quote_literal(table_id)} AND rule IN {names}"


def count_open_flags(connection: Connection, table_ids: Iterable[str] | None = None) -> dict[RuleId, tuple[int, int]]:
    """Return the open and waived counts of each rule that has open flags, for `table_ids` or for all tables."""
    condition = "true" if table_ids is None else f"TARGET_TABLE IN {quote_literal_list(table_ids)}"
    rows = connection.execute(f"""
        SELECT TARGET_TABLE, BUSINESS_RULE_NAME, count(*), count(*) FILTER ({IS_WAIVED}) FROM {FLAGS_TABLE}
        WHERE ACTIVE_FLAG = 'Y' AND {condition} GROUP BY ALL ORDER BY ALL
    """).fetchall()
    return {(table_id, name): (open_count, waived_count) for table_id, name, open_count, waived_count in rows}


def has_flags(connection: Connection, table_id: str) -> bool:
    """Return whether `table_id` has a flag, open or cleared."""
    return bool(
        connection.execute(f"SELECT 1 FROM {FLAGS_TABLE} WHERE TARGET_TABLE = ? LIMIT 1", [table_id]).fetchall()
    )


def insert_flags(
    connection: Connection, rule_id: RuleId, engine_db_id: int | None, rule_type: str, rule_run_id: int, keys_query: str
) -> None:
    """Open a flag of `rule_id` for each `key` of `keys_query`, with its `row_count`, `samples` and `source_files`."""
    values = ", ".join(map(quote_literal, (*rule_id, engine_db_id, rule_type, rule_run_id)))
    connection.execute(f"""
        INSERT INTO {FLAGS_TABLE} (TARGET_TABLE, BUSINESS_RULE_NAME, BUSINESS_RULE_ID, STATUS, BUSINESS_RULE_RUN_ID,
            START_DATE, BUSINESS_RULE_KEY, ROW_COUNT, SAMPLES, SOURCE_FILES)
        SELECT {values}, TIMESTAMP {quote_literal(get_utc_now())}, key, row_count, samples, source_files
        FROM ({keys_query})
    """)


def clear_flags(connection: Connection, rule_run_id: int, flags_query: str) -> None:
    """Clear each `flag_id` of `flags_query` with its `reason`."""
    connection.execute(f"""
        UPDATE {FLAGS_TABLE} SET ACTIVE_FLAG = 'N', CLEARED_REASON = c.reason, CLEARED_BY_RULE_RUN_ID = {rule_run_id},
            END_DATE = TIMESTAMP {quote_literal(get_utc_now())}, CLEARED_WHILE_WAIVED = {IS_WAIVED}
        FROM ({flags_query}) c WHERE BUSINESS_RULE_RESULT_ID = c.flag_id AND ACTIVE_FLAG = 'Y'
    """)


def update_flag_type(connection: Connection, rule_id: RuleId, rule_type: str) -> None:
    """Set the type of the open flags of `rule_id` to `rule_type`."""
    is_outdated = f"{build_rule_filter(*rule_id)} AND ACTIVE_FLAG = 'Y' AND STATUS <> {quote_literal(rule_type)}"
    connection.execute(f"UPDATE {FLAGS_TABLE} SET STATUS = {quote_literal(rule_type)} WHERE {is_outdated}")
