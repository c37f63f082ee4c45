"""Measures duplicate detection: its growth with a table's history, and its share of a first load."""

from collections.abc import Iterator
from functools import partial

from benchmarks.data import export_query
from benchmarks.harness import Benchmark, Candidate, assert_results_equal, create_query_reader
from benchmarks.markdown import format_growth_row
from benchmarks.processes import build_api_command, build_cli_command
from benchmarks.project_directory import ProjectDirectory

_DAILY_ROWS = 60_000
_DAYS_PER_FILE = 10
# With random keys and no date, no range of values excludes any of the history.
_COLUMNS_BY_LAYOUT = {
    "increasing keys": "n AS id, DATE '2020-01-01' + (n // {daily_rows})::INTEGER AS day",
    "random keys": "md5(n::VARCHAR) AS id",
}
_read_row_count = create_query_reader("SELECT count(*) FROM bench.rows")


def measure_daily_load(benchmark: Benchmark) -> Iterator[str]:
    """Yield the rows that compare a daily append on 100 days of history with one on 10 days."""
    commands = {"whole process": build_cli_command("run"), "engine only": build_api_command("load", "20")}
    for layout in _COLUMNS_BY_LAYOUT:
        projects = {day_count: _prepare_history(benchmark, layout, day_count) for day_count in (100, 10)}
        expected = {str(days): [((days + 1) * benchmark.scale_count(_DAILY_ROWS),)] for days in projects}
        for label, command in commands.items():
            timings = benchmark.run_comparison(
                {str(days): Candidate(project, command, _read_row_count) for days, project in projects.items()},
                check_results=partial(assert_results_equal, expected),
            )
            large, small = (item.exclude_startup() if label == "engine only" else item for item in timings.values())
            yield format_growth_row(f"daily append, {layout}, ten times the history, {label}", large, "a tenth", small)


def measure_first_load(benchmark: Benchmark) -> Iterator[str]:
    """Yield the row that compares a first load of ten files with the same load under `repeated_files: load`."""

    def create_candidate(policy: str) -> Candidate:
        project = benchmark.prepare_project(
            f"duplicates-first-{policy}",
            lambda project: _write_history(benchmark, project, "increasing keys", 100, policy),
        )
        return Candidate(project, build_cli_command("run"), _read_row_count)

    timings = benchmark.run_comparison({policy: create_candidate(policy) for policy in ("refuse", "load")})
    workload = f"first load of {100 * benchmark.scale_count(_DAILY_ROWS):,} rows with duplicate detection"
    yield format_growth_row(workload, timings["refuse"], "without", timings["load"])


def _prepare_history(benchmark: Benchmark, layout: str, day_count: int) -> ProjectDirectory:
    """Return a project that has loaded `day_count` days, and has the file of the next day."""

    def build_project(project: ProjectDirectory) -> None:
        _write_history(benchmark, project, layout, day_count, "refuse")
        project.run_command(build_cli_command("run"))
        _write_days(benchmark, project, layout, day_count, 1)

    return benchmark.prepare_project(f"duplicates-{layout.replace(' ', '-')}-{day_count}", build_project)


def _write_history(benchmark: Benchmark, project: ProjectDirectory, layout: str, day_count: int, policy: str) -> None:
    project.define_table("rows", {"repeated_files": policy}, key="id", load="append")
    for first_day in range(0, day_count, _DAYS_PER_FILE):
        _write_days(benchmark, project, layout, first_day, _DAYS_PER_FILE)


def _write_days(benchmark: Benchmark, project: ProjectDirectory, layout: str, first_day: int, day_count: int) -> None:
    daily_rows = benchmark.scale_count(_DAILY_ROWS)
    query = f"""
        SELECT {_COLUMNS_BY_LAYOUT[layout].format(daily_rows=daily_rows)}, (hash(n) % 100000) / 100 AS amount,
            'customer ' || hash(n, 1) % 50000 AS customer, ['open', 'paid', 'void'][1 + n % 3] AS status
        FROM range({first_day * daily_rows}, {(first_day + day_count) * daily_rows}) rows(n)
    """
    export_query(query, project.prepare_path(f"landing/rows/{first_day}.parquet"))
