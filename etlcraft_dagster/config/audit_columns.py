"""The columns, views and schema that etlcraft adds to the warehouse."""

RUN_ID = "PIPELINE_RUN_ID"
ERR_COL = "errCol"
SOURCE_FILE = "SOURCE_FILE"
ACTIVE_FLAG = "ACTIVE_FLAG"
VALID_FROM = "VALID_FROM"
VALID_TO = "VALID_TO"

LOAD_COLUMNS = (ERR_COL, RUN_ID, SOURCE_FILE)
"""The audit columns of every load mode."""
HISTORY_COLUMNS = {ACTIVE_FLAG: "VARCHAR", VALID_FROM: "TIMESTAMP", VALID_TO: "TIMESTAMP"}
"""The further audit columns of an SCD2 table, with their types."""
AUDIT_COLUMNS = (*LOAD_COLUMNS, *HISTORY_COLUMNS)

CURRENT_SUFFIX = "_current"
CLEAN_SUFFIX = "_clean"
AUDIT_SCHEMA = "audit"


def build_current_row_condition(active_flag: str) -> str:
    """Return the SQL condition that excludes closed versions. `active_flag` is that column, cast to a string."""
    return f"COALESCE({active_flag}, 'Y') NOT IN ('N', 'n')"
