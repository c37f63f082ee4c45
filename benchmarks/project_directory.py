"""The directory of one workload: an etlcraft project, and the files of its peers."""

import os
import shutil
from pathlib import Path
from typing import Any

import duckdb
import yaml

from benchmarks.processes import Command, run_command

_SNAPSHOT_DIRECTORY = ".snapshot"
_STATE_PATTERNS = ("warehouse.duckdb*", "engine.db*", ".dagster", "ledger.db*", "spark", "output", "tables")

type Rows = list[tuple[Any, ...]]


class ProjectDirectory:
    """Writes files, runs commands and queries the warehouse under `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.warehouse_path = root / "warehouse.duckdb"

    def prepare_path(self, relative_path: str) -> Path:
        """Create the parent directory of `relative_path`, and return the absolute path."""
        path = self.root / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def read_file(self, relative_path: str) -> str:
        """Return the content of `relative_path`."""
        return (self.root / relative_path).read_text()

    def write_file(self, relative_path: str, content: Any) -> None:
        """Write `content` to `relative_path`: a string verbatim, and any other value as YAML."""
        serialized = content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False)
        self.prepare_path(relative_path).write_text(serialized)

    def link_file(self, relative_path: str, target: Path) -> None:
        """Create a symbolic link from `relative_path` to `target`."""
        self.prepare_path(relative_path).symlink_to(target)

    def define_table(self, name: str, source: dict[str, Any] | None = None, **fields: Any) -> None:
        """Define the table bench.`name` with `fields`. By default, `source` reads the files in landing/`name`/."""
        source = source or {}
        if source.keys().isdisjoint({"files", "sql", "external"}):
            source = {"files": f"landing/{name}/*", **source}
        self.write_file(f"tables/{name}.yaml", {"table": f"bench.{name}", "source": source, **fields})

    def run_command(self, command: Command, **variables: str) -> str:
        """Run `command` in `root` with the extra environment `variables`, and return its last line of output."""
        return run_command(command, self.root, **variables)

    def query_warehouse(self, sql: str) -> Rows:
        """Execute `sql` in the warehouse, and return the rows of its last statement."""
        return execute_sql(sql, self.warehouse_path)

    def save_snapshot(self) -> None:
        """Save the current state as the initial state of each timed run."""
        _copy_state(self.root, self.root / _SNAPSHOT_DIRECTORY)

    def restore_snapshot(self, origin: "ProjectDirectory | None" = None) -> None:
        """Restore the snapshot of `origin`, by default this directory. Input files keep their modification times."""
        _copy_state((origin or self).root / _SNAPSHOT_DIRECTORY, self.root)
        os.sync()  # otherwise the first commit of the timed run would flush the copy


def execute_sql(sql: str, database: str | Path = ":memory:") -> Rows:
    """Execute `sql` in the DuckDB `database`, and return the rows of its last statement."""
    with duckdb.connect(database) as connection:
        connection.execute("SET enable_progress_bar = false")
        return connection.execute(sql).fetchall()


def _copy_state(source: Path, target: Path) -> None:
    """Replace the paths in `target` that match `_STATE_PATTERNS` with copies of those in `source`."""
    target.mkdir(exist_ok=True)
    for pattern in _STATE_PATTERNS:
        for stale_path in target.glob(pattern):
            shutil.rmtree(stale_path) if stale_path.is_dir() else stale_path.unlink()
        for path in source.glob(pattern):
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, target / path.name)
