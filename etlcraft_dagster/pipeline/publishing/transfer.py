"""Spools changes to files and sends them later, so that the warehouse is free while another database works."""

import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import sqlalchemy

from etlcraft_dagster.sql.connections import DatabaseError
from etlcraft_dagster.sql.execution import Connection, fetch_scalar
from etlcraft_dagster.sql.literals import quote_literal

_ROWS_PER_INSERT = 20_000
_COPY_BUFFER_BYTES = 2**20


def replace_nul(string_expression: str) -> str:
    """Return SQL that replaces NUL, which PostgreSQL's text type cannot store, with U+FFFD."""
    return f"replace({string_expression}, chr(0), chr(65533))"


class Transfer:
    """The statements and rows of one transaction on `database`. Rows wait in `spool_directory` until `commit`."""

    def __init__(self, database: sqlalchemy.Connection, spool_directory: Path) -> None:
        self._database = database
        self._spool_directory = spool_directory
        self._actions: list[Callable[[], object]] = []

    def add_statement(self, sql: str) -> None:
        self._actions.append(partial(self._database.exec_driver_sql, sql, execution_options={"no_parameters": True}))

    def add_rows(self, connection: Connection, query: str, table: sqlalchemy.Table) -> None:
        """Add an insert of the rows of `query` into `table`, in any database."""
        if self._database.dialect.driver == "psycopg":
            self.add_statement("SET LOCAL TimeZone = 'UTC'")
            self.add_copy(connection, query, table.name, table.columns.keys())
        else:
            path, _ = self._spool_rows(connection, query, "FORMAT parquet")
            self._actions.append(partial(self._insert_rows, path, table))

    def add_copy(self, connection: Connection, query: str, table_sql: str, columns_sql: Iterable[str]) -> int:
        """Add a PostgreSQL `COPY` of the rows of `query` into `table_sql`, and return their count."""
        # Without quotes, a line with only `\.` would end the data.
        path, row_count = self._spool_rows(connection, query, "FORMAT csv, HEADER false, FORCE_QUOTE *")
        self._actions.append(partial(self._copy_rows, path, table_sql, ", ".join(columns_sql)))
        return row_count

    def commit(self) -> None:
        """Send everything in the order in which it was added, and commit."""
        for action in self._actions:
            action()
        self._database.commit()

    def _spool_rows(self, connection: Connection, query: str, options: str) -> tuple[Path, int]:
        path = self._spool_directory / str(len(self._actions))
        return path, fetch_scalar(connection, f"COPY ({query}) TO {quote_literal(str(path))} ({options})")

    def _copy_rows(self, path: Path, table_sql: str, columns_sql: str) -> None:
        import psycopg

        statement = f"COPY {table_sql} ({columns_sql}) FROM STDIN (FORMAT csv, ENCODING 'UTF8')"
        try:
            with path.open("rb") as file, self._database.connection.cursor().copy(statement) as stream:
                shutil.copyfileobj(file, stream, _COPY_BUFFER_BYTES)
        except (psycopg.Error, OSError) as error:
            raise DatabaseError(f"{table_sql} could not be written: {str(error).splitlines()[0]}") from None

    def _insert_rows(self, path: Path, table: sqlalchemy.Table) -> None:
        from pyarrow.parquet import ParquetFile

        with ParquetFile(path) as file:
            for batch in file.iter_batches(_ROWS_PER_INSERT):
                self._database.execute(table.insert(), batch.rename_columns(table.columns.keys()).to_pylist())
