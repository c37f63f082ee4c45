"""Maintains the replica of `publish_flags`: etl-craft's ledger tables, in any database that SQLAlchemy supports."""

from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sqlalchemy
from sqlalchemy import BigInteger, Column, DateTime, MetaData, Table, Text, func, select

from etlcraft_dagster import warehouse
from etlcraft_dagster.audit.replication import LEDGER_TABLES, Checksums, build_change_set, track_ledger_table
from etlcraft_dagster.config import Project
from etlcraft_dagster.config.connections import open_database
from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.pipeline.publishing.transfer import Transfer, replace_nul
from etlcraft_dagster.sql.execution import Connection, transaction

_CHECKSUM_COLUMN = "ETLCRAFT_CHECKSUM"
_IDS_PER_DELETE = 1000
_SQL_TYPES: dict[type, Any] = {int: BigInteger, str: Text, datetime: DateTime(timezone=True)}


def publish_flags(project: Project) -> None:
    """Update the replica of `project`, if it has one, in one transaction."""
    if not (connection_name := project.settings.publish_flags):
        return
    with open_database(project, connection_name) as engine, engine.connect() as replica, TemporaryDirectory() as spool:
        transfer = Transfer(replica, Path(spool))
        tables = [_ensure_table(replica, name, connection_name) for name in LEDGER_TABLES]
        sums = {table: replica.scalar(select(func.sum(table.c[_CHECKSUM_COLUMN]))) for table in tables}
        with warehouse.connect(project, managed=True) as connection, transaction(connection):
            for table, checksum in sums.items():
                _add_changes(transfer, connection, table, {} if checksum is None else {0: int(checksum)})
        transfer.commit()


def _add_changes(transfer: Transfer, connection: Connection, table: Table, checksums: Checksums) -> None:
    rows = track_ledger_table(table.name)
    if not (changes := build_change_set(connection, table.name, rows, checksums)):
        return
    if changes.deleted_partitions:
        transfer.add_statement(f"DELETE FROM {table.name}")
    numbered_ids = f"SELECT id, row_number() OVER (ORDER BY id) AS n FROM {changes.deleted_rows}"
    id_lists = connection.sql(f"SELECT string_agg(id, ',') FROM ({numbered_ids}) GROUP BY n // {_IDS_PER_DELETE}")
    for (ids,) in id_lists.fetchall():
        transfer.add_statement(f"DELETE FROM {table.name} WHERE {rows.id} IN ({ids})")
    values = (replace_nul(name) if dtype is str else name for name, dtype in LEDGER_TABLES[table.name].items())
    query = f"SELECT {', '.join(values)}, {rows.checksum} FROM {changes.inserted_rows} ORDER BY {rows.id}"
    transfer.add_rows(connection, query, table)


def _ensure_table(replica: sqlalchemy.Connection, name: str, connection_name: str) -> Table:
    """Return the table `name` of `replica`, creating it if necessary. Unquoted names match in any letter case."""
    columns = [
        Column(column, _SQL_TYPES[dtype], primary_key=index == 0, autoincrement=False, quote=False)
        for index, (column, dtype) in enumerate((LEDGER_TABLES[name] | {_CHECKSUM_COLUMN: int}).items())
    ]
    table, inspector = Table(name, MetaData(), *columns, quote=False), sqlalchemy.inspect(replica)
    stored_name = next((candidate for candidate in inspector.get_table_names() if candidate.upper() == name), None)
    if stored_name is None:
        table.create(replica)
    elif _CHECKSUM_COLUMN not in (column["name"].upper() for column in inspector.get_columns(stored_name)):
        location = f"connection '{connection_name}'"
        raise EtlcraftError(f"it has another program's {name}.", location=location, hint="Publish to another database.")
    return table
