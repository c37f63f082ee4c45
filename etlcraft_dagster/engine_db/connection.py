"""Runs queries and write transactions on the Engine DB, and migrates it before the first write."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

import sqlalchemy
from sqlalchemy import Connection, Executable, Row

from etlcraft_dagster.config import Project
from etlcraft_dagster.engine_db.schema import RULES, RUNS
from etlcraft_dagster.errors import DefinitionError, EtlcraftError, raise_without_context
from etlcraft_dagster.sql.connections import create_engine, translate_database_errors

_MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")
_VERSION_TABLE = "etlcraft_version"
_LOCATION = "'engine_db' in etlcraft.yaml"
_ALEMBIC_LOCK = Lock()  # Alembic keeps its state in module globals
_WRITE_LOCKS = {"sqlite": "BEGIN IMMEDIATE", "postgresql": "SELECT pg_advisory_xact_lock(hashtext('etlcraft'))"}


class EngineDbConnection:
    """The SQLite or PostgreSQL database. The first write creates its tables; until then, queries return no rows."""

    def __init__(self, project: Project) -> None:
        self.engine = create_engine(project.settings.engine_db.get_secret_value(), project.root, _LOCATION)
        dialect, path = self.engine.name, Path(self.engine.url.database or ":memory:")
        if dialect not in _WRITE_LOCKS or (dialect == "sqlite" and path.name == ":memory:"):
            raise DefinitionError("the URL must name a SQLite file or a PostgreSQL database.", location=_LOCATION)
        self._file = path if dialect == "sqlite" and "uri" not in self.engine.url.query else None
        self._revisions = sorted(
            file.name.partition("_")[0] for file in _MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py")
        )
        self._revision: str | None = None

    def fetch_rows(self, query: Executable) -> Sequence[Row[*tuple[Any, ...]]]:
        """Return the rows of `query`, or none if the Engine DB does not exist yet."""
        if self._file and not self._file.exists():
            return ()
        with translate_database_errors(self.engine.url, _LOCATION), self.engine.connect() as connection:
            self._revision = self._revision or self._read_revision(connection)
            return connection.execute(query).all() if self._revision else ()

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Yield a connection in a transaction that excludes the writes of other etlcraft processes."""
        if self._file and not self._file.exists():
            self._prepare_new_file(self._file)
        with translate_database_errors(self.engine.url, _LOCATION), self.engine.begin() as connection:
            connection.exec_driver_sql(_WRITE_LOCKS[self.engine.name])
            if (self._revision or self._read_revision(connection)) != self._revisions[-1]:
                _run_migrations(connection)
            yield connection
        self._revision = self._revisions[-1]

    def _prepare_new_file(self, file: Path) -> None:
        self.engine.dispose()  # a pooled connection would still refer to a deleted file
        self._revision = None
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:  # the error names the path, which is part of the URL
            message = f"the SQLite file's directory cannot be created: {error.strerror}."
            raise_without_context(EtlcraftError(message, location=_LOCATION))

    def _read_revision(self, connection: Connection) -> str | None:
        table_names = {name.lower() for name in sqlalchemy.inspect(connection).get_table_names()}
        engine_tables = [table.name for table in (RULES, RUNS) if table.name.lower() in table_names]
        if not engine_tables:
            return None
        if _VERSION_TABLE not in table_names:
            message = f"the database contains another program's {' and '.join(engine_tables)}."
            hint = "Name another database. To import etl-craft's rules and flags, use `etlcraft import etl-craft URL`."
            raise DefinitionError(message, location=_LOCATION, hint=hint)
        revision = connection.exec_driver_sql(f"SELECT version_num FROM {_VERSION_TABLE}").scalar()
        if revision not in self._revisions:
            message = (
                f"the database has format {revision}, and this version of etlcraft reads up to {self._revisions[-1]}."
            )
            raise DefinitionError(message, location=_LOCATION, hint="Upgrade etlcraft-dagster.")
        return str(revision)


def _run_migrations(connection: Connection) -> None:
    from alembic import command, config  # slow to import, and needed only once per database

    if not sqlalchemy.inspect(connection).has_table(RULES.name.lower()):
        connection.exec_driver_sql(f"DROP TABLE IF EXISTS {_VERSION_TABLE}")  # stale, as its tables were dropped
    alembic_config = config.Config(attributes={"connection": connection, "version_table": _VERSION_TABLE})
    alembic_config.set_main_option("script_location", str(_MIGRATIONS_DIRECTORY).replace("%", "%%"))
    with _ALEMBIC_LOCK:
        command.upgrade(alembic_config, "head")
