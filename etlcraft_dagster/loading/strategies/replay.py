"""Removes one load from a merged table, by merging the other loads again and copying the keys that differ."""

from collections.abc import Sequence
from dataclasses import replace

from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.audit_columns import ERR_COL, RUN_ID, SOURCE_FILE, VALID_TO
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.loading.file_tracking.change_detection import has_grown
from etlcraft_dagster.loading.models import FileScan, PendingFile
from etlcraft_dagster.loading.storage.table_writer import TableWriter
from etlcraft_dagster.loading.strategies.reload_checks import build_missing_files_error
from etlcraft_dagster.sql.execution import create_temp_table, fetch_scalar
from etlcraft_dagster.sql.identifiers import quote_identifier
from etlcraft_dagster.sql.literals import quote_literal


def select_replayed_files(
    table: Table, scan: FileScan, loads: Sequence[LoadRecord], unloaded: LoadRecord
) -> list[PendingFile]:
    """Return the files of `loads` in that order, under their loaded names. Raise if a required content is gone."""
    by_identity = {pending.record.file_identity: pending for pending in (*scan.candidates, *scan.unloaded_files)}
    by_hash = {sha256: pending for (_, sha256), pending in by_identity.items()}
    # A load that changed nothing may change keys once the unloaded one no longer precedes it.
    required = [load for load in loads if load.rows_added + load.rows_removed or load.load_id > unloaded.load_id]
    if table.missing_keys == "close" and not (table.keeps_history or table.order_by):
        required = list(loads[-1:])  # the table equals its last snapshot
    required_ids = {load.load_id for load in required if load.rows_read}
    files: dict[str, PendingFile] = {}
    missing_names = []
    for load in reversed(loads):
        later, pending = files.get(load.file_name), by_identity.get(load.file_identity) or by_hash.get(load.file_sha256)
        if pending and not later:
            file = replace(pending.file, name=load.file_name)
            files[load.file_name] = PendingFile(file, load, is_reloaded=True)
        elif load.load_id in required_ids and not (later and has_grown(later.file, load)):
            missing_names.append(load.file_name)
    if missing_names:
        raise build_missing_files_error(table, list(dict.fromkeys(reversed(missing_names))))
    return list(reversed(files.values()))


def copy_changed_keys(target: TableWriter, replay: TableWriter, unloaded: LoadRecord) -> tuple[int, int]:
    """Give the keys that `unloaded` changed their rows in `replay`. Return the counts of added and removed rows."""
    table, connection = target.table, target.connection
    replayed = f"(SELECT {target.evolve_schema(replay.sql, replay.columns, unloaded.file_name)} FROM {replay.sql})"
    key = ", ".join(map(quote_identifier, table.key))

    def select_lost_keys(columns: str, left: str = target.sql, right: str = replayed) -> str:
        return f"SELECT {key} FROM (SELECT {columns} FROM {left} EXCEPT ALL SELECT {columns} FROM {right})"

    def select_different_keys(*ignored_names: str) -> str:
        columns = ", ".join(quote_identifier(name) for name in target.columns if name not in ignored_names)
        return f"{select_lost_keys(columns)} UNION {select_lost_keys(columns, replayed, target.sql)}"

    written_keys = f"SELECT {key} FROM {target.sql} WHERE {SOURCE_FILE} = {quote_literal(unloaded.source_file)}"
    # A merge also changes keys without writing its file's name: it updates `order_by`, and closes or deletes keys.
    own_keys = [written_keys]
    if table.order_by:
        own_keys.append(select_lost_keys(f"{key}, {quote_identifier(table.order_by)} AS __order"))
    if table.missing_keys == "close" and table.keeps_history:
        own_keys.append(select_lost_keys(f"{key}, {VALID_TO}", f"(FROM {target.sql} WHERE {VALID_TO} IS NOT NULL)"))
    elif table.missing_keys == "close":
        own_keys.append(select_lost_keys(key, replayed, target.sql))
    other_keys = f"({select_different_keys(RUN_ID, SOURCE_FILE, ERR_COL)}) EXCEPT ({' UNION '.join(own_keys)})"
    if other_count := fetch_scalar(connection, f"SELECT count(*) FROM ({other_keys})"):
        raise DataError(
            f"Unloading {unloaded.source_file} would also change keys of {table.name} that it did not write, "
            f"{other_count:,} in all, because the other files now give different rows.",
            hint="Restore the definition, mapping tables and --conf values of their loads, "
            f"or first apply the current ones with `etlcraft run --reload {table.name}`.",
        )
    keys = create_temp_table(connection, f"{select_different_keys(RUN_ID, SOURCE_FILE)} UNION {written_keys}")
    is_changed = f"({key}) IN (FROM {keys})"
    removed_count = fetch_scalar(connection, f"DELETE FROM {target.sql} WHERE {is_changed}")
    added_count = fetch_scalar(connection, f"INSERT INTO {target.sql} BY NAME FROM {replayed} WHERE {is_changed}")
    connection.execute(f"DROP TABLE {keys}")
    return added_count, removed_count
