"""`audit.AUD_LOAD_THRESHOLDS`: how each load with violations compares with a rule's percentage threshold."""

from collections.abc import Mapping
from typing import Literal

from etlcraft_dagster.audit.flags import RuleId, build_rule_filter
from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.sql.literals import quote_literal, quote_literal_list

LOAD_THRESHOLDS_TABLE = "audit.AUD_LOAD_THRESHOLDS"

type ThresholdStatus = Literal["baseline", "pending", "passed", "exceeded"]


def list_rules_with_baseline(connection: Connection, table_id: str) -> set[str]:
    condition = f"TARGET_TABLE = {quote_literal(table_id)} AND STATUS = 'baseline'"
    rows = connection.execute(f"SELECT BUSINESS_RULE_NAME FROM {LOAD_THRESHOLDS_TABLE} WHERE {condition}").fetchall()
    return {name for (name,) in rows}


def insert_baseline(connection: Connection, rule_id: RuleId, run_id: int) -> None:
    """Record that the threshold of `rule_id` applies from the load `run_id` on."""
    values = f"{', '.join(map(quote_literal, rule_id))}, {run_id}"
    connection.execute(f"INSERT INTO {LOAD_THRESHOLDS_TABLE} VALUES ({values}, 'baseline'), ({values}, 'pending')")


def delete_statuses(connection: Connection, rule_id: RuleId) -> None:
    connection.execute(f"DELETE FROM {LOAD_THRESHOLDS_TABLE} WHERE {build_rule_filter(*rule_id)}")


def build_runs_query(table_id: str, rule_names: list[str], *statuses: ThresholdStatus) -> str:
    """Return a query for the `rule` and `run_id` of the loads that have one of `statuses` for `rule_names`."""
    return f"""SELECT BUSINESS_RULE_NAME AS rule, PIPELINE_RUN_ID AS run_id FROM {LOAD_THRESHOLDS_TABLE}
        WHERE {build_rule_filter(table_id, *rule_names)} AND STATUS IN {quote_literal_list(statuses)}"""


def set_statuses(connection: Connection, rule_id: RuleId, statuses: Mapping[int, ThresholdStatus]) -> None:
    """Store the `statuses` of the loads of `rule_id`, by run id."""
    if statuses:
        rows = ", ".join(f"({run_id}, {quote_literal(status)})" for run_id, status in statuses.items())
        connection.execute(f"""
            MERGE INTO {LOAD_THRESHOLDS_TABLE} USING (VALUES {rows}) s(run_id, new_status)
            ON {build_rule_filter(*rule_id)} AND STATUS <> 'baseline' AND PIPELINE_RUN_ID = run_id
            WHEN MATCHED THEN UPDATE SET STATUS = new_status
            WHEN NOT MATCHED THEN INSERT VALUES ({", ".join(map(quote_literal, rule_id))}, run_id, new_status)
        """)
