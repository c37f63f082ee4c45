"""Publishes to a DuckDB file. A copy of the file is updated and then renamed, so readers are never involved."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
from duckdb.sqltypes import DuckDBPyType

from etlcraft_dagster.atomic_files import create_scratch_directory
from etlcraft_dagster.audit.replication import FLAGS_VIEW
from etlcraft_dagster.errors import EtlcraftError, summarize_error
from etlcraft_dagster.pipeline.publishing.snapshot import NESTED_TYPE_IDS, Snapshot, Source
from etlcraft_dagster.sql.execution import Connection, fetch_scalar, get_query_columns
from etlcraft_dagster.sql.identifiers import TableName, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal

_STORAGE_VERSION = "v1.4.0"
_ALIAS = "etlcraft_target"
_COMMENT = "Published by etlcraft"
_NEWER_TYPE_IDS = {"variant", "tuple", "geometry"}


def publish_to_file(snapshot: Snapshot, path: Path) -> None:
    """Replace the file `path` if it differs from `snapshot`. DuckDB opens only a copy, so it locks no client out."""
    with create_scratch_directory(path.with_name(f".{path.name}.etlcraft")) as directory:
        new_path, wal_path, is_new = directory / path.name, Path(f"{path}.wal"), not path.exists()
        for existing_path in () if is_new else filter(Path.exists, (path, wal_path)):
            shutil.copy(existing_path, directory)
        with snapshot.open() as (connection, sources), _attach(connection, new_path):
            is_managed = _read_tables(connection)
            if not (is_new or is_managed.get(FLAGS_VIEW)):
                raise _build_foreign_file_error()
            removed_names = {name for name in is_managed if is_managed[name]} - set(snapshot.table_names)
            for name in removed_names:
                connection.execute(f"DROP TABLE {_ALIAS}.{name.sql}")
            for source in sources:
                if not is_managed.get(source.name, True):
                    message = f"it has a {source.name} that etlcraft did not create."
                    raise EtlcraftError(message, hint="Rename or drop it.")
                if insert := _prepare_table(connection, source, exists=source.name in is_managed):
                    snapshot.publication.written_rows[source.name] = fetch_scalar(connection, insert)
            connection.execute(f"CHECKPOINT {_ALIAS}")
        if removed_names or snapshot.publication.written_rows:
            if not is_new:
                _restore_truncated_blocks(path, new_path)
            wal_path.unlink(missing_ok=True)  # a client's write-ahead log belongs to the old file
            new_path.replace(path)


def _restore_truncated_blocks(old_path: Path, new_path: Path) -> None:
    """Append the blocks that the checkpoint removed from the end of `new_path`, the updated copy of `old_path`.

    A client that connects during the rename can get the old header with the new file. A checkpoint overwrites no
    block of the previous version, so that client then reads the previous version.
    """
    with old_path.open("rb") as old_file, new_path.open("ab") as new_file:
        old_file.seek(new_file.tell())
        shutil.copyfileobj(old_file, new_file)


@contextmanager
def _attach(connection: Connection, path: Path) -> Iterator[None]:
    options = f"TYPE duckdb, STORAGE_VERSION '{_STORAGE_VERSION}'"
    try:
        connection.execute(f"ATTACH {quote_literal(str(path))} AS {_ALIAS} ({options})")
    except duckdb.Error as error:
        raise _build_foreign_file_error(f", or it cannot be opened ({summarize_error(error)})") from None
    try:
        yield
    finally:
        connection.execute(f"DETACH {_ALIAS}")


def _read_tables(connection: Connection) -> dict[TableName, bool]:
    """Return, for each table and view of the attached file, whether etlcraft created it."""
    relations = connection.execute(f"""
        SELECT table_schema, table_name, TABLE_COMMENT FROM information_schema.tables WHERE table_catalog = '{_ALIAS}'
    """).fetchall()
    return {TableName(schema, name): comment == _COMMENT for schema, name, comment in relations}


def _prepare_table(connection: Connection, source: Source, *, exists: bool) -> str | None:
    """Return the INSERT that updates the table of `source`, if any. Empty it unless it only lacks pipeline runs."""
    table, values = f"{_ALIAS}.{source.name.sql}", ", ".join(map(_convert_column, source.columns.items()))
    query = f"SELECT {values} FROM {source.view.sql}"
    columns = get_query_columns(connection, query)
    if exists and list(get_query_columns(connection, f"FROM {table}").items()) == list(columns.items()):
        rows, published_rows = source.track_rows(f"({query})", columns), source.track_rows(table, columns)
        current, published = rows.read_checksums(connection), published_rows.read_checksums(connection)
        if published == current:
            return None
        if published.items() < current.items():
            is_new = rows.build_partition_filter(current.keys() - published.keys())
            return f"INSERT INTO {table} FROM ({query}) t WHERE {is_new}"
    connection.execute(f"""
        CREATE SCHEMA IF NOT EXISTS {_ALIAS}.{quote_identifier(source.name.schema)};
        CREATE OR REPLACE TABLE {table} AS {query} LIMIT 0; COMMENT ON TABLE {table} IS '{_COMMENT}'
    """)
    return f"INSERT INTO {table} {query}"


def _convert_column(column: tuple[str, DuckDBPyType]) -> str:
    """Return a select item for `column` in a type that DuckDB 1.4 has. One newer type makes the file unreadable."""
    name, dtype = quote_identifier(column[0]), column[1]
    if _NEWER_TYPE_IDS.intersection(_list_type_ids(dtype)):
        return f"to_json({name}) AS {name}"
    if "TIMESTAMPTZ_NS" in str(dtype):
        return f"replace_type({name}, NULL::TIMESTAMPTZ_NS, NULL::TIMESTAMP_NS) AS {name}"
    return name


def _list_type_ids(dtype: DuckDBPyType) -> Iterator[str]:
    yield dtype.id
    for _, child in dtype.children if dtype.id in NESTED_TYPE_IDS - _NEWER_TYPE_IDS else ():
        yield from _list_type_ids(child) if isinstance(child, DuckDBPyType) else ()


def _build_foreign_file_error(detail: str = "") -> EtlcraftError:
    return EtlcraftError(f"etlcraft did not create this file{detail}.", hint="Move it, or choose another 'path'.")
