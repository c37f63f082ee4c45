"""Builds and caches project directories, and compares candidates in them."""

import hashlib
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click

from benchmarks.processes import (
    CACHE_DIRECTORY,
    REPOSITORY,
    BenchmarkError,
    Command,
    Timing,
    build_cli_command,
    measure_command,
)
from benchmarks.project_directory import ProjectDirectory

DEFAULT_REPEAT_COUNT = 3
_TIME_BUDGET_SECONDS = 12
# A change to a database schema invalidates the cached projects.
_MIGRATION_FILES = sorted(
    path for path in REPOSITORY.glob("etlcraft_dagster/*/migrations/*/*") if path.suffix in (".sql", ".py")
)

type Builder = Callable[[ProjectDirectory], Any]
type ResultReader = Callable[[ProjectDirectory, Timing], Any]
type ResultCheck = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Candidate:
    """A `command` to time in `project`."""

    project: ProjectDirectory
    command: Command
    read_result: ResultReader | None = None
    """Returns the result of the first run, which is compared with those of the other candidates."""
    read_execution_seconds: Callable[[], float] | None = None
    """Returns `Timing.execution_seconds` for a program that does not print it."""

    def measure_run(self) -> Timing:
        """Restore the snapshot of `project`, run `command` once, and return its timing."""
        self.project.restore_snapshot()
        timing = measure_command(self.command, self.project.root)
        if self.read_execution_seconds:
            return replace(timing, execution_seconds=self.read_execution_seconds())
        return timing


class Benchmark:
    """The options of one invocation: the scale factor, the repeat count, the peers to run and whether to rebuild."""

    def __init__(self, scale: float, repeat_count: int | None, peer_names: set[str], rebuild: bool) -> None:
        self.scale = scale
        self._repeat_count = repeat_count
        self._peer_names = peer_names
        self._rebuild = rebuild
        self._built_names: set[str] = set()

    def scale_count(self, count_at_sf1: int) -> int:
        """Return `count_at_sf1` multiplied by the scale factor."""
        return round(count_at_sf1 * self.scale)

    def prepare_data(self, name: str, build: Builder) -> Path:
        """Return the cached directory `name` of input files, which `build` generates."""
        return self._build_once(f"data/{name}", build, _compute_cache_key(build), rebuild=False).root

    def prepare_directory(self, name: str, build: Builder, *dependencies: Path) -> ProjectDirectory:
        """Return the cached directory `name` with a snapshot. A change in `dependencies` reruns `build`."""

        def build_and_save(project: ProjectDirectory) -> None:
            build(project)
            project.save_snapshot()

        return self._build_once(name, build_and_save, _compute_cache_key(build, *dependencies), self._rebuild)

    def prepare_project(self, name: str, build: Builder) -> ProjectDirectory:
        """Return the cached etlcraft project `name`. Its databases and Dagster instance exist before `build` runs."""

        def build_on_template(project: ProjectDirectory) -> None:
            project.write_file("etlcraft.yaml", "")
            project.restore_snapshot(self.prepare_directory("template", _build_template, *_MIGRATION_FILES))
            build(project)

        return self.prepare_directory(name, build_on_template, _get_source_file(build), *_MIGRATION_FILES)

    def run_comparison(
        self,
        candidates: Mapping[str, Candidate],
        peers: Mapping[str, Callable[[], Candidate]] | None = None,
        check_results: ResultCheck | None = None,
    ) -> dict[str, Timing]:
        """Run `candidates` and the selected `peers` interleaved, and return their median timings by name.

        `peers` holds factories, so that an unselected peer is neither installed nor set up.
        `check_results` receives the results of the first runs by name. By default, they must be equal.
        """
        selected_peers = {name: create() for name, create in (peers or {}).items() if name in self._peer_names}
        candidates = {**candidates, **selected_peers}
        timings: dict[str, list[Timing]] = {}
        results = {}
        for name, candidate in candidates.items():
            timings[name] = [candidate.measure_run()]
            if candidate.read_result:
                results[name] = candidate.read_result(candidate.project, timings[name][0])
        if results:
            check_results(results) if check_results else assert_results_equal(*results.values())
        for _ in range((self._repeat_count or DEFAULT_REPEAT_COUNT) - 1):
            for name, candidate in candidates.items():
                if self._repeat_count or sum(timing.seconds for timing in timings[name]) < _TIME_BUDGET_SECONDS:
                    timings[name].append(candidate.measure_run())
        return {name: _summarize_timings(run_timings) for name, run_timings in timings.items()}

    def measure_candidate(self, candidate: Candidate) -> Timing:
        """Return the median timing of `candidate`."""
        return self.run_comparison({"candidate": candidate})["candidate"]

    def _build_once(self, name: str, build: Builder, cache_key: str, rebuild: bool) -> ProjectDirectory:
        """Return the directory `name`. Call `build` first if `rebuild` is true or its marker is not `cache_key`."""
        project = ProjectDirectory(CACHE_DIRECTORY / f"sf{self.scale:g}" / name)
        marker_file = project.root / ".prepared"
        is_current = marker_file.exists() and marker_file.read_text() == cache_key
        if name not in self._built_names and (rebuild or not is_current):
            click.echo(f"Preparing {project.root}", err=True)
            if project.root.exists():
                shutil.rmtree(project.root)
            project.root.mkdir(parents=True)
            build(project)
            marker_file.write_text(cache_key)
            self._built_names.add(name)
        return project


def assert_results_equal(*results: Any) -> None:
    """Raise `BenchmarkError` unless `results` are equal and not empty."""
    if not results[0] or any(result != results[0] for result in results):
        raise BenchmarkError("The results differ or are empty:\n" + "\n".join(map(str, results)))


def create_query_reader(sql: str) -> ResultReader:
    """Return a result reader that executes `sql` in the warehouse."""
    return lambda project, _: project.query_warehouse(sql)


def _build_template(project: ProjectDirectory) -> None:
    """Create the warehouse, the Engine DB and the Dagster instance of `project`, and leave no table defined."""
    project.write_file("etlcraft.yaml", "")
    project.define_table("first", {"sql": "SELECT 1 AS id"}, key="id", rules=[{"name": "known", "not_null": "id"}])
    project.run_command(build_cli_command("run"))
    project.define_table("first", {"sql": "SELECT 1 AS id"})
    project.run_command(build_cli_command("run"))  # retires the rule, so that no timed run has to
    shutil.rmtree(project.root / "tables")


def _summarize_timings(timings: list[Timing]) -> Timing:
    """Return the median durations, the maximum memory and the first metrics of `timings`."""
    execution_seconds = [timing.execution_seconds for timing in timings if timing.execution_seconds is not None]
    return Timing(
        median(timing.seconds for timing in timings),
        max(timing.peak_mib for timing in timings),
        len(timings),
        timings[0].metrics,
        median(execution_seconds) if execution_seconds else None,
    )


def _compute_cache_key(build: Builder, *dependencies: Path) -> str:
    """Return a digest of the module that defines `build` and of the files in `dependencies`."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in (_get_source_file(build), *dependencies))).hexdigest()


def _get_source_file(build: Builder) -> Path:
    """Return the file that defines `build`."""
    return Path((build.func if isinstance(build, partial) else build).__code__.co_filename)
