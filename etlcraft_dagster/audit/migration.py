"""Migrates the `audit` schema. Each directory under `migrations/` holds the scripts of one format version."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import duckdb

from etlcraft_dagster.errors import EtlcraftError, summarize_error
from etlcraft_dagster.sql.execution import Connection, fetch_scalar, transaction
from etlcraft_dagster.sql.identifiers import quote_identifier
from etlcraft_dagster.sql.literals import quote_literal

MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")


def get_latest_version() -> int:
    return max(int(directory.name) for directory in MIGRATIONS_DIRECTORY.iterdir() if directory.name.isdigit())


def get_stored_version(connection: Connection) -> int:
    try:
        return int(fetch_scalar(connection, "SELECT max(VERSION) FROM audit.AUD_FORMAT"))
    except duckdb.CatalogException:
        return 0


def migrate(connection: Connection, display_name: str) -> None:
    """Upgrade the `audit` schema of `connection` to the latest version, in one transaction per version."""
    stored_version, latest_version = get_stored_version(connection), get_latest_version()
    if stored_version > latest_version:
        message = (
            f"the warehouse has format {stored_version}, and this version of etlcraft reads up to {latest_version}."
        )
        raise EtlcraftError(message, location=display_name, hint="Upgrade etlcraft-dagster.")
    for version in range(stored_version + 1, latest_version + 1):
        try:
            with transaction(connection):
                _apply_version(connection, version)
        except duckdb.CatalogException as error:
            message = f"the schema 'audit' contains another program's tables ({summarize_error(error)})."
            hint = "Rename them, or set 'warehouse' to another file."
            raise EtlcraftError(message, location=display_name, hint=hint) from None


@contextmanager
def migrate_in_memory(connection: Connection, display_name: str) -> Iterator[None]:
    """Resolve the `audit` schema of the read-only `connection` to an upgraded copy in memory, within the block."""
    stored_version, copy = get_stored_version(connection), f"etlcraft_{uuid4().hex}"
    database = quote_identifier(fetch_scalar(connection, "SELECT current_database()"))
    connection.execute(f"ATTACH ':memory:' AS {copy} (READ_WRITE); USE {copy}")
    try:
        for version in range(1, stored_version + 1):
            _apply_version(connection, version)
        tables = f"SELECT table_name FROM duckdb_tables() WHERE database_name = '{copy}'"
        for (table,) in connection.execute(tables).fetchall():
            connection.execute(f"INSERT INTO {copy}.audit.{table} BY NAME FROM {database}.audit.{table}")
        migrate(connection, display_name)
        connection.execute(f"SET search_path = {quote_literal(f'{database}.main,{copy}.audit')}")
        yield
    finally:
        connection.execute(f"USE {database}; DETACH {copy}")


def _apply_version(connection: Connection, version: int) -> None:
    connection.execute("CREATE SCHEMA IF NOT EXISTS audit")
    connection.execute("CREATE TABLE IF NOT EXISTS audit.AUD_FORMAT (VERSION INTEGER NOT NULL)")
    for script in sorted((MIGRATIONS_DIRECTORY / str(version)).glob("*.sql")):
        connection.execute(script.read_text(encoding="utf-8"))
    connection.execute(f"INSERT INTO audit.AUD_FORMAT VALUES ({version})")
