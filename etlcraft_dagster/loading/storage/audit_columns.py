"""Adds the audit columns to conformed rows."""

from collections.abc import Collection

from etlcraft_dagster.config import Table
from etlcraft_dagster.config.audit_columns import ERR_COL, HISTORY_COLUMNS, RUN_ID, SOURCE_FILE
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.loading.models import LoadContext
from etlcraft_dagster.sql.execution import get_query_columns
from etlcraft_dagster.sql.identifiers import find_column_name, quote_identifier

FILE_NAME_COLUMN = "__source_file"
"""Holds each row's file name in a stream of batches."""

ERR_COL_SQL_TYPE = (
    "STRUCT(errType VARCHAR, errCode VARCHAR, errMsg VARCHAR, errCol VARCHAR, rawValues VARCHAR[], "
    "mappings STRUCT(mappingTableColumn VARCHAR, mappedDatasetColumn VARCHAR)[])[]"
)

_STORAGE_CASTS = {"timestamp with time zone": "::TIMESTAMP", "time_ns": "::TIME", "enum": "::VARCHAR"}


def add_audit_columns(context: LoadContext, query: str) -> str:
    """Return `query` with the audit columns and the types that the table stores."""
    columns = get_query_columns(context.connection, query)
    error_column = find_column_name(ERR_COL, columns)
    omitted = {FILE_NAME_COLUMN, error_column, *find_replaced_columns(context.table, columns)}
    expressions = [
        f"{quote_identifier(name)}{_STORAGE_CASTS.get(column_type.id, '')} AS {quote_identifier(name)}"
        for name, column_type in columns.items()
        if name not in omitted
    ]
    errors = f"[]::{ERR_COL_SQL_TYPE}"
    if error_column:
        errors = ERR_COL if FILE_NAME_COLUMN in columns else f"coalesce({ERR_COL}, [])"
    expressions += [f"{errors} AS {ERR_COL}", f"{context.pipeline_run_id}::BIGINT AS {RUN_ID}"]
    if FILE_NAME_COLUMN in columns:
        expressions.append(f"{FILE_NAME_COLUMN} AS {SOURCE_FILE}")
    return f"SELECT {', '.join(expressions)} FROM ({query})"


def find_replaced_columns(table: Table, column_names: Collection[str]) -> list[str]:
    """Return the upstream audit columns in `column_names` that this load replaces. Reject user columns so named."""
    is_loaded_table = bool(find_column_name(RUN_ID, column_names))
    is_scd2_table = is_loaded_table and all(find_column_name(name, column_names) for name in HISTORY_COLUMNS)
    replaced_names = []
    for audit_column in table.audit_columns:
        name = find_column_name(audit_column, column_names)
        if not name or audit_column == ERR_COL or (audit_column == SOURCE_FILE and not table.source.files):
            continue
        if not (is_scd2_table if audit_column in HISTORY_COLUMNS else is_loaded_table):
            raise DefinitionError(
                f"the source has a column '{name}', and the load adds an audit column of that name.",
                location=table.get_location("source"),
                hint=f"Copy it with {{rule: coalesce, inputs: [{name}, {name}], output: source_{name.lower()}}}, "
                f"then {{rule: drop, column: {name}}}.",
            )
        replaced_names.append(name)
    return replaced_names
