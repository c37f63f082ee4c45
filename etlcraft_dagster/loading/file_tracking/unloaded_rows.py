"""Recognizes the rows of an unloaded file, whatever their bytes and order, by a digest that is stored on unloading."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import duckdb
from duckdb.sqltypes import DuckDBPyType

from etlcraft_dagster.audit.load_log import LoadLog, LoadRecord, update_rows_digest
from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.loading.file_tracking.row_comparison import (
    build_raw_values,
    normalize_line_ends,
    select_compared_columns,
)
from etlcraft_dagster.loading.models import FileScan, LoadContext, LoadPlan
from etlcraft_dagster.loading.storage.base import TableStorage
from etlcraft_dagster.loading.storage.table_writer import Columns, TableWriter
from etlcraft_dagster.sql.execution import fetch_scalar, get_query_columns
from etlcraft_dagster.sql.identifiers import normalize_column_name, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal
from etlcraft_dagster.warehouse import open_cursor


class UnloadedRowsError(Exception):
    """Files have the rows of an unloaded file. The load starts again, with their unload `records`."""

    def __init__(self, records: Sequence[LoadRecord]) -> None:
        self.records = records


def require_no_unloaded_rows(
    context: LoadContext, plan: LoadPlan, records: Sequence[LoadRecord], build_query: Callable[[LoadRecord], str]
) -> None:
    """Raise `UnloadedRowsError` if the rows that `build_query` selects for one of `records` were unloaded before."""
    unloaded_names = {record.rows_digest: record.source_file for record in plan.retained_log.select("unload").records}
    row_counts = {int(digest.partition(":")[0]) for digest in unloaded_names if digest}
    unloads = [
        replace(
            pending.record, action="unload", reason=f"it has the rows of {name}, which was unloaded", rows_digest=""
        )
        for pending, record in zip(plan.files, records, strict=False)
        if record.rows_read in row_counts - {0}
        and not pending.is_reloaded
        and (name := unloaded_names.get(_compute_rows_digest(context, build_query(record))))
    ]
    if unloads:
        raise UnloadedRowsError(unloads)


def compute_load_digest(
    context: LoadContext, storage: TableStorage, scan: FileScan, load: LoadRecord, loads: Sequence[LoadRecord]
) -> str | None:
    """Return the digest of `load`, one of `loads`: from `storage` if that has all its rows, or else from its file."""
    if load.rows_written == load.rows_read and not context.table.order_by:  # a merge updates `order_by` in place
        digest = _compute_rows_digest(context, storage.build_load_query(load, loads, "*"))
        if digest.startswith(f"{load.rows_read}:"):
            return digest
    return _compute_file_digest(context, scan, load, storage.columns)


def add_missing_digests(context: LoadContext, storage: TableStorage, plan: LoadPlan) -> LoadLog:
    """Store the digests that unload records lack, as in warehouse format 1, and return the retained log with them."""
    records = list(plan.retained_log.records)
    for index, record in enumerate(records):
        is_missing = record.action == "unload" and record.rows_digest is None
        if is_missing and (digest := _compute_file_digest(context, plan.scan, record, storage.columns)) is not None:
            update_rows_digest(context.connection, record.load_id, digest)
            records[index] = replace(record, rows_digest=digest)
    return LoadLog(records)


def _compute_file_digest(context: LoadContext, scan: FileScan, record: LoadRecord, columns: Columns) -> str | None:
    """Return the digest of the file of `record`: None if it is gone, and "" if the current definition rejects it."""
    files = [pending for pending in scan.unloaded_files if pending.record.file_sha256 == record.file_sha256]
    if not files:
        return None
    from etlcraft_dagster.loading.file_source import FileSource

    with open_cursor(context.connection) as cursor:  # so that a failure does not abort the load's transaction
        context, staging = replace(context, connection=cursor), TableWriter(cursor, context.table, "etlcraft_unloaded")
        try:
            FileSource(context, files[:1], scan.source_files, columns).write_to(staging)
        except (EtlcraftError, duckdb.DataError):
            return ""
        return _compute_rows_digest(context, f"FROM {staging.sql}")


def _compute_rows_digest(context: LoadContext, query: str) -> str:
    """Return the row count of `query`, and the sum of 96 bits of each row's MD5 hash.

    A row is hashed as text that omits nulls, so the digest depends on no library's own hash function, and stays valid
    when columns are added, reordered or widened.
    """
    columns = select_compared_columns(context.table, get_query_columns(context.connection, query))
    values = {
        normalize_column_name(name): _build_text(quote_identifier(name), dtype) for name, dtype in columns.items()
    }
    fields = [f"{quote_literal(name)} || to_json({values[name]})::VARCHAR" for name in sorted(values)]
    row = f"concat({', '.join([*fields, f'to_json({build_raw_values(columns)})::VARCHAR'])})"
    digest = f"count(*) || ':' || coalesce(sum((md5_number({row}) >> 32)::HUGEINT), 0)"
    return str(fetch_scalar(context.connection, f"SELECT {digest} FROM ({query})"))


def _build_text(column: str, dtype: DuckDBPyType) -> str:
    """Return the SQL for the text of `column`, which is the same in each type that `dtype` may be widened to."""
    if dtype.id in ("float", "double", "decimal"):
        number = column if dtype.id == "decimal" else f"{column}::DOUBLE"
        return rf"regexp_replace({number}::VARCHAR, '\.0*$|(\.\d*[1-9])0+$', '\1')"
    if dtype.id.startswith("timestamp"):
        return f"replace({column}::VARCHAR, ' 00:00:00', '')"
    return normalize_line_ends(f"{column}::VARCHAR")
