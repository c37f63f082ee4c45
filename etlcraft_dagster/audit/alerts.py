"""`audit.AUD_ALERTS`: each webhook's position in the logs of rule runs and loads, and the changes since then."""

from collections.abc import Sequence
from typing import NamedTuple

from etlcraft_dagster.sql.execution import Connection, get_utc_now
from etlcraft_dagster.sql.literals import quote_literal


class AlertPosition(NamedTuple):
    rule_run_id: int
    load_id: int


class RuleChange(NamedTuple):
    """One rule's changes since a position. The field names are keys of the webhook's JSON."""

    table: str
    rule: str
    opened: int
    cleared: int
    open: int
    event: str | None


class LoadErrors(NamedTuple):
    """The rows with conformance errors that the pipeline runs `run_ids` read for one table."""

    table_id: str
    row_count: int
    run_ids: list[int]


def record_baseline(connection: Connection, tasks: Sequence[str]) -> None:
    """Unless a position exists, record one just before the latest runs of `tasks`, so that history is not reported."""
    connection.execute(f"""
        INSERT INTO audit.AUD_ALERTS (LAST_RULE_RUN_ID, LAST_LOAD_ID)
        WITH latest AS (
            FROM audit.AUD_TASK_RUNS WHERE TASK_NAME IN ({", ".join(map(quote_literal, tasks))})
            QUALIFY TASK_RUN_ID = max(TASK_RUN_ID) OVER (PARTITION BY TASK_NAME)
        )
        SELECT coalesce(
            min(BUSINESS_RULE_RUN_ID) FILTER (TASK_RUN_ID IN (SELECT TASK_RUN_ID FROM latest)) - 1,
            max(BUSINESS_RULE_RUN_ID), 0
        ), (
            SELECT coalesce(max(LOAD_ID), 0) FROM audit.AUD_LOADS
            WHERE PIPELINE_RUN_ID <> (SELECT arg_max(PIPELINE_RUN_ID, LOAD_ID) FROM audit.AUD_LOADS)
                OR LOADED_AT < (SELECT max(START_DATE) FROM audit.AUD_TASK_RUNS ANTI JOIN latest USING (RUN_KEY))
        )
        FROM audit.AUD_BUSINESS_RULES_RUN_LOG HAVING NOT EXISTS (FROM audit.AUD_ALERTS)
    """)


def read_position(connection: Connection, webhook_id: str | None) -> AlertPosition:
    """Return the position of `webhook_id`. A new webhook starts at the position that all the others have reached."""
    [row] = connection.execute(f"""
        SELECT max(LAST_RULE_RUN_ID), max(LAST_LOAD_ID) FROM audit.AUD_ALERTS
        WHERE WEBHOOK_ID IS NULL OR WEBHOOK_ID = {quote_literal(webhook_id)}
    """).fetchall()
    return AlertPosition(*row)


def read_end_position(connection: Connection) -> AlertPosition:
    """Return the position after the latest rule run and the latest load."""
    [row] = connection.execute("""
        SELECT coalesce(max(BUSINESS_RULE_RUN_ID), 0), (SELECT coalesce(max(LOAD_ID), 0) FROM audit.AUD_LOADS)
        FROM audit.AUD_BUSINESS_RULES_RUN_LOG
    """).fetchall()
    return AlertPosition(*row)


def record_position(connection: Connection, webhook_id: str | None, position: AlertPosition, *, was_sent: bool) -> None:
    """Record that `webhook_id`, or every webhook if it is None, has reached `position`."""
    values = (*position, webhook_id, get_utc_now() if was_sent else None)
    connection.execute(f"""
        INSERT INTO audit.AUD_ALERTS (LAST_RULE_RUN_ID, LAST_LOAD_ID, WEBHOOK_ID, SENT_AT)
        VALUES ({", ".join(map(quote_literal, values))})
    """)


def list_rule_changes(connection: Connection, position: AlertPosition) -> dict[RuleChange, str | None]:
    """Return the changes after `position`, each with the type of the rule's latest flag, which outlives the rule."""
    rows = connection.execute(f"""
        WITH outcomes AS (
            SELECT *, STATUS = 'FAILED' AS failed, coalesce(lag(STATUS = 'FAILED') OVER (
                PARTITION BY TARGET_TABLE, BUSINESS_RULE_NAME ORDER BY BUSINESS_RULE_RUN_ID
            ), false) AS had_failed
            FROM audit.AUD_BUSINESS_RULES_RUN_LOG
        ), changes AS (
            SELECT TARGET_TABLE, BUSINESS_RULE_NAME, sum(FLAGGED) AS opened, sum(CLEARED) AS cleared,
                CASE WHEN bool_or(failed <> had_failed) THEN arg_max(
                    CASE STATUS WHEN 'FAILED' THEN 'failed' WHEN 'SUCCESS' THEN 'recovered' ELSE 'retired' END,
                    BUSINESS_RULE_RUN_ID
                ) END AS event
            FROM outcomes WHERE BUSINESS_RULE_RUN_ID > {position.rule_run_id} GROUP BY ALL
        ), flags AS (
            SELECT TARGET_TABLE, BUSINESS_RULE_NAME, count(*) FILTER (ACTIVE_FLAG = 'Y') AS open,
                arg_max(STATUS, START_DATE) AS type
            FROM audit.AUD_BUSINESS_RULES_RESULTS GROUP BY ALL
        )
        SELECT type, TARGET_TABLE, BUSINESS_RULE_NAME, opened, cleared, coalesce(open, 0), event
        FROM changes LEFT JOIN flags USING (TARGET_TABLE, BUSINESS_RULE_NAME)
        WHERE opened > 0 OR cleared > 0 OR event IS NOT NULL
        ORDER BY event, opened DESC, 2, 3
    """).fetchall()
    return {RuleChange(*values): rule_type for rule_type, *values in rows}


def list_load_errors(connection: Connection, position: AlertPosition) -> list[LoadErrors]:
    """Return the errors of the active loads after `position`. A source that is read again adds only its excess."""
    rows = connection.execute(f"""
        WITH sources AS (
            SELECT TARGET_TABLE, sum(if(LOAD_ID > {position.load_id}, 1, -1) * ROWS_WITH_ERRORS) AS row_count,
                list(PIPELINE_RUN_ID) FILTER (LOAD_ID > {position.load_id}) AS run_ids
            FROM audit.AUD_LOADS WHERE ACTION = 'load' AND ROWS_WITH_ERRORS > 0
                AND if(LOAD_ID > {position.load_id}, REPLACED_BY IS NULL, REPLACED_BY > {position.load_id})
            GROUP BY TARGET_TABLE, FILE_SHA256
        )
        SELECT TARGET_TABLE, sum(row_count), list_distinct(flatten(list(run_ids)))
        FROM sources WHERE row_count > 0 GROUP BY ALL ORDER BY ALL
    """).fetchall()
    return [LoadErrors(*row) for row in rows]
