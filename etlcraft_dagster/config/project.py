"""A project's settings and tables, with lookups by name."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from etlcraft_dagster.config.audit_columns import CLEAN_SUFFIX, CURRENT_SUFFIX
from etlcraft_dagster.config.models.settings import PublishTarget, Settings
from etlcraft_dagster.config.models.table import Table
from etlcraft_dagster.config.yaml.reader import SourceMap
from etlcraft_dagster.errors import DefinitionError, Problem, suggest_name
from etlcraft_dagster.sql.identifiers import TableName

SETTINGS_FILE = "etlcraft.yaml"
GITIGNORE = "warehouse.duckdb*\nengine.db*\n.dagster/\nreport.html\n"

_DUCKDB_SUFFIXES = ("", ".wal", ".wal.checkpoint", ".wal.recovery", ".tmp")
_WAREHOUSE_SUFFIXES = (*_DUCKDB_SUFFIXES, ".lock", ".queue", ".stoppages", ".stoppages.new", ".stoppages.lock")
_SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")


@dataclass(frozen=True)
class Project:
    """The content of a project's YAML files. `EngineDb.load_effective_project` adds the Engine DB's rules."""

    root: Path
    settings: Settings
    tables: tuple[Table, ...]
    inserted_rule_problems: Mapping[str, tuple[Problem, ...]] = field(default_factory=dict)
    """The problems of the Engine DB's rules, by table id. They fail only that table's task."""
    settings_source_map: SourceMap = field(default=SourceMap(SETTINGS_FILE), compare=False, repr=False)

    @property
    def warehouse_path(self) -> Path:
        return self.root / os.path.expanduser(self.settings.warehouse)  # noqa: PTH111 (Path's raises for ~unknown)

    @property
    def publish_directory(self) -> Path:
        """The directory for the lock and the spooled rows of publications."""
        return Path(f"{self.warehouse_path}.publish")

    @property
    def database(self) -> str:
        """The warehouse's database name in SQL, in lower case."""
        return self.warehouse_path.name.partition(".")[0].lower()

    @cached_property
    def tasks(self) -> dict[str, tuple[Table, ...]]:
        """The tables of each task, by task name."""
        tasks: dict[str, tuple[Table, ...]] = {}
        for table in self.tables:
            tasks[table.task_name] = (*tasks.get(table.task_name, ()), table)
        return tasks

    @property
    def managed_paths(self) -> frozenset[Path]:
        """The resolved paths of the files and directories that etlcraft writes, and of `etlcraft.yaml`.

        No `files` pattern may list them: merely opening and closing the warehouse would release DuckDB's lock on it.
        """
        databases: list[tuple[Path, tuple[str, ...]]] = [(self.warehouse_path, _WAREHOUSE_SUFFIXES)]
        if sqlite_url := re.match(r"sqlite[^:]*:///(?:file:)?([^?]+)", self.settings.engine_db.get_secret_value()):
            databases.append((self.root / sqlite_url[1], _SQLITE_SUFFIXES))
        databases += ((self.get_target_path(item), _DUCKDB_SUFFIXES) for item in self.settings.publish if item.path)
        paths = [self.publish_directory, *(self.root / name for name in (SETTINGS_FILE, "report.html", ".dagster"))]
        for database, suffixes in databases:  # a symlinked database has side files beside the link and its target
            paths += (Path(f"{base}{suffix}") for base in {database, os.path.realpath(database)} for suffix in suffixes)
        if any(table.engine == "spark" for table in self.tables):
            paths.append(self.root / self.settings.spark.path)
        return frozenset(Path(os.path.realpath(path)) for path in paths)

    def get_location(self, *path: str | int) -> str:
        """Return `file:line` of the setting at `path`, as in `get_location("alerts", "webhook")`."""
        return self.settings_source_map.get_location(*path)

    def get_alert_location(self, index: int, field_name: str) -> str:
        """Return `file:line` of a field of the entry `index` of `alerts`, which may be written as a single mapping."""
        is_list = ("alerts", index) in self.settings_source_map.lines
        return self.get_location("alerts", *([index] if is_list else []), field_name)

    def get_table(self, name: str) -> Table:
        """Return the table `name`, ignoring case. The schema is optional if the name is unambiguous."""
        table_id = name.lower()
        if table := self._by_id.get(table_id) or self._by_id.get(table_id.removeprefix(f"{self.database}.")):
            return table
        matches = [table for table in self.tables if table.name.table.lower() == table_id]
        if len(matches) > 1:
            names = " or ".join(str(table.name) for table in matches)
            raise DefinitionError(f"The table name '{name}' is ambiguous.", hint=f"Write {names}.")
        if not matches:
            hint = suggest_name(name, (str(table.name) for table in self.tables))
            raise DefinitionError(f"The project has no table '{name}'.", hint=hint)
        return matches[0]

    def get_target_path(self, target: PublishTarget) -> Path:
        """Return the resolved `path` of `target`."""
        return Path(os.path.realpath(self.root / os.path.expanduser(target.name)))  # noqa: PTH111

    def get_target_tables(self, target: PublishTarget) -> list[Table]:
        """Return the tables that `target` receives."""
        if target.tables is None:
            return [table for table in self.tables if not table.source.external]
        return list({table.id: table for table in map(self.get_table, target.tables)}.values())

    def find_owner(self, name: TableName) -> Table | None:
        """Return the table `name`, or the table whose `_current` or `_clean` view has that name."""
        return self._by_id.get(name.id) or self.find_view_owner(name)

    def find_view_owner(self, name: TableName) -> Table | None:
        """Return the table whose `_current` or `_clean` view is called `name`."""
        return self._by_view_name.get(name)

    def find_clean_view_owner(self, name: TableName) -> Table | None:
        """Return the table whose `_clean` view is called `name`, unless `name` is itself a table of the project."""
        owner = self.find_owner(name)
        return owner if owner and name == owner.name.with_suffix(CLEAN_SUFFIX) else None

    @cached_property
    def _by_id(self) -> dict[str, Table]:
        return {table.id: table for table in self.tables}

    @cached_property
    def _by_view_name(self) -> dict[TableName, Table]:
        views = {table.name.with_suffix(CLEAN_SUFFIX): table for table in self.tables}
        return views | {table.name.with_suffix(CURRENT_SUFFIX): table for table in self.tables if table.load == "scd2"}
