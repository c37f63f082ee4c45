"""Checks that a rebuild loses no rows or history that the source can no longer provide."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.audit_columns import SOURCE_FILE
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.loading.file_tracking.change_detection import has_grown
from etlcraft_dagster.loading.models import FileScan, LoadContext
from etlcraft_dagster.loading.query_source.unloaded_rows import count_unloaded_rows
from etlcraft_dagster.sql.execution import create_temp_table, fetch_scalar
from etlcraft_dagster.sql.identifiers import quote_identifier

_MAX_LISTED_FILES = 5


def find_missing_files(
    context: LoadContext, loads: Sequence[LoadRecord], scan: FileScan, correctable: Sequence[LoadRecord]
) -> list[str]:
    """Return the file names of the `loads` whose content is not in `scan`, unchanged, extended or corrected."""
    stored_names: list[str] = []
    if context.table.is_merged:  # an unload can give rows to a load that had changed nothing
        query = f"SELECT list(DISTINCT {SOURCE_FILE}) FROM {context.table.name.sql}"
        stored_names = fetch_scalar(context.connection, query) or []
    changing_loads = [load for load in loads if load.rows_added + load.rows_removed]
    inheriting_names = set(stored_names) - {load.source_file for load in changing_loads}
    hashes = {pending.record.file_sha256 for pending in scan.candidates}
    files = {pending.file.name: pending.file for pending in scan.candidates}
    correctable_ids = {load.load_id for load in correctable}
    file_names = (
        load.file_name
        for load in (*changing_loads, *(load for load in loads if load.source_file in inheriting_names))
        if load.rows_read
        and load.file_sha256 not in hashes
        and not ((file := files.get(load.file_name)) and (load.load_id in correctable_ids or has_grown(file, load)))
    )
    return list(dict.fromkeys(file_names))


@contextmanager
def require_row_count(context: LoadContext) -> Iterator[None]:
    """Raise a `DataError` if the table has fewer rows after the block, beyond those of unloaded files."""
    query = f"SELECT count(*) FROM {context.table.name.sql}"
    row_count = fetch_scalar(context.connection, query)
    unloaded_count = count_unloaded_rows(context)
    yield
    if (lost_count := row_count - fetch_scalar(context.connection, query)) > unloaded_count:
        lost_data = f"{lost_count:,} of its {row_count:,} rows, which its source no longer returns"
        raise build_data_loss_error(context.table, lost_data)


@contextmanager
def require_all_keys(context: LoadContext, error: DataError) -> Iterator[None]:
    """Raise `error` if the block removes a key from the table."""
    connection, table = context.connection, context.table
    query = f"SELECT {', '.join(f'{quote_identifier(name)}::VARCHAR' for name in table.key)} FROM {table.name.sql}"
    previous_keys = create_temp_table(connection, query)
    yield
    if fetch_scalar(connection, f"SELECT count(*) FROM (FROM {previous_keys} EXCEPT {query})"):
        raise error
    connection.execute(f"DROP TABLE {previous_keys}")


def build_missing_files_error(table: Table, file_names: Sequence[str]) -> DataError:
    """Return the error for a rebuild of `table` without the loaded content of `file_names`."""
    names = ", ".join(file_names[:_MAX_LISTED_FILES]) + (" and more" if len(file_names) > _MAX_LISTED_FILES else "")
    return build_data_loss_error(table, f"the rows loaded from {names}, whose content is gone. Restore those files")


def build_data_loss_error(table: Table, lost_data: str) -> DataError:
    """Return the error for a rebuild of `table` that would lose what the phrase `lost_data` describes."""
    hint = "To rebuild it from scratch anyway, drop it in DuckDB and run again."
    return DataError(f"Rebuilding {table.name} would lose {lost_data}.", hint=hint)
