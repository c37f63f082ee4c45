"""Inserts open flags from another system into the ledger."""

from etlcraft_dagster.sql.execution import Connection, fetch_scalar


def import_open_flags(connection: Connection, flags_query: str) -> int:
    """Insert the rows (table_id, rule_name, rule_type, key, flagged_at) of `flags_query`, and return their count.

    A rule that already has a flag or an evaluation is skipped, so a repeated import duplicates and reopens no flag.
    """
    statement = f"""
        INSERT INTO audit.AUD_BUSINESS_RULES_RESULTS
            (TARGET_TABLE, BUSINESS_RULE_NAME, STATUS, BUSINESS_RULE_KEY, START_DATE)
        SELECT table_id, rule_name, rule_type, key, min(flagged_at) FROM ({flags_query}) ANTI JOIN (
            SELECT TARGET_TABLE, BUSINESS_RULE_NAME FROM audit.AUD_BUSINESS_RULES_RESULTS
            UNION SELECT TARGET_TABLE, BUSINESS_RULE_NAME FROM audit.AUD_BUSINESS_RULES_RUN_LOG
        ) ON TARGET_TABLE = table_id AND BUSINESS_RULE_NAME = rule_name GROUP BY ALL
    """
    return int(fetch_scalar(connection, statement))
