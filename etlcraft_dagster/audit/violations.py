"""`audit.AUD_VIOLATIONS`: the loads in which each key violates a rule. Clearing a flag does not delete them."""

from etlcraft_dagster.audit.flags import UNEXPIRED_WAIVER_IDS_QUERY, RuleId, build_rule_filter
from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.sql.literals import quote_literal

VIOLATIONS_TABLE = "audit.AUD_VIOLATIONS"


def build_violations_query(table_id: str, *rule_names: str, only_unwaived: bool = False) -> str:
    """Return a query for the `key` and `run_id` of each violation of `rule_names`."""
    condition = build_rule_filter(table_id, *rule_names)
    if only_unwaived:
        condition += f" AND coalesce(WAIVED_FLAG_ID, 0) NOT IN ({UNEXPIRED_WAIVER_IDS_QUERY})"
    return f"SELECT BUSINESS_RULE_KEY AS key, PIPELINE_RUN_ID AS run_id FROM {VIOLATIONS_TABLE} WHERE {condition}"


def build_rule_violations_query(table_id: str, *rule_names: str) -> str:
    """Like `build_violations_query`, with the `rule` of each violation."""
    return f"""SELECT BUSINESS_RULE_NAME AS rule, BUSINESS_RULE_KEY AS key, PIPELINE_RUN_ID AS run_id
        FROM {VIOLATIONS_TABLE} WHERE {build_rule_filter(table_id, *rule_names)}"""


def insert_violations(connection: Connection, rule_id: RuleId, rows_query: str) -> None:
    """Record each `key` and `run_id` of `rows_query` for `rule_id`."""
    values = ", ".join(map(quote_literal, rule_id))
    connection.execute(f"INSERT INTO {VIOLATIONS_TABLE} SELECT {values}, key, run_id, NULL FROM ({rows_query})")


def delete_violations(connection: Connection, rule_id: RuleId, rows_query: str | None = None) -> None:
    """Delete the violations of `rule_id` that have a `key` and `run_id` of `rows_query`, or else all of them."""
    rows = f"USING ({rows_query}) WHERE BUSINESS_RULE_KEY IS NOT DISTINCT FROM key AND PIPELINE_RUN_ID = run_id AND"
    connection.execute(
        f"DELETE FROM {VIOLATIONS_TABLE} {rows if rows_query else 'WHERE'} {build_rule_filter(*rule_id)}"
    )
