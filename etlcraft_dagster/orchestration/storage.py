"""Dagster's SQLite storages, with pooled connections. The stock classes connect and fsync for every event.

Existing `dagster.yaml` files refer to this module and its classes, so their names must not change.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import sqlalchemy

from etlcraft_dagster.atomic_files import write_atomically
from etlcraft_dagster.orchestration.private_api import (
    ConsolidatedSqliteEventLogStorage,
    SqliteRunStorage,
    SqliteScheduleStorage,
    SqlPollingEventWatcher,
)


def _ensure_database(directory: str, file_name: str, create_in: Callable[[str], object]) -> str:
    """Return the URL of the database `file_name`. It is created atomically, so opening it needs no schema check."""
    path = Path(directory, file_name)
    if not path.exists():
        with write_atomically(path) as temporary_path:
            create_in(str(temporary_path.parent))
    return f"sqlite:///{path}"


class _PooledConnections:
    _conn_string: str

    @cached_property
    def _engine(self) -> sqlalchemy.Engine:
        engine = sqlalchemy.create_engine(self._conn_string, max_overflow=-1, connect_args={"timeout": 30})
        # A power failure can then lose the last events, but cannot corrupt the file.
        pragmas = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL"
        sqlalchemy.event.listen(engine, "connect", lambda connection, _: connection.executescript(pragmas))
        return engine

    @contextmanager
    def connect(self) -> Iterator[sqlalchemy.Connection]:
        with self._engine.begin() as connection:
            yield connection

    def dispose(self) -> None:
        self._engine.dispose()


class Runs(_PooledConnections, SqliteRunStorage):
    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Mapping[str, Any]) -> Self:
        return cls(_ensure_database(config_value["base_dir"], "runs.db", SqliteRunStorage.from_local), inst_data)


class Ticks(_PooledConnections, SqliteScheduleStorage):
    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Mapping[str, Any]) -> Self:
        return cls(
            _ensure_database(config_value["base_dir"], "schedules.db", SqliteScheduleStorage.from_local), inst_data
        )


class EventLog(_PooledConnections, ConsolidatedSqliteEventLogStorage):
    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Mapping[str, Any]) -> Self:
        _ensure_database(config_value["base_dir"], "event_log.db", ConsolidatedSqliteEventLogStorage)
        return cls(config_value["base_dir"], inst_data)

    _connect = _PooledConnections.connect

    @cached_property
    def _table_names(self) -> list[str]:
        return sqlalchemy.inspect(self._engine).get_table_names()

    def has_table(self, table_name: str) -> bool:
        return table_name in self._table_names

    @cached_property
    def _watcher(self) -> SqlPollingEventWatcher:
        """A polling watcher. The stock watcher waits for the file to change, which a write-ahead log delays."""
        return SqlPollingEventWatcher(self)

    def watch(self, run_id: str, cursor: str | None, callback: Callable[..., Any]) -> None:
        self._watcher.watch_run(run_id, cursor, callback)

    def end_watch(self, run_id: str, handler: Callable[..., Any]) -> None:
        self._watcher.unwatch_run(run_id, handler)

    def dispose(self) -> None:
        self._watcher.close()
        super().dispose()
