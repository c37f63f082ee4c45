"""Measures the cost of ten times the history, cleared flags, files, columns and conformance rules."""

from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.data import export_query
from benchmarks.harness import Benchmark, Candidate, assert_results_equal, create_query_reader
from benchmarks.markdown import format_growth_row, format_result_row
from benchmarks.processes import build_api_command, build_cli_command
from benchmarks.project_directory import ProjectDirectory
from benchmarks.sales import HISTORY_PARTITIONS, NEW_RUN_ID, RULES
from benchmarks.workloads.rules import load_and_evaluate_history, load_new_rows, prepare_table_scope_project

_RULES_WITHOUT_SELF_JOIN = [rule for rule in RULES if f"bench.{rule.table} " not in rule.sql]
_ROWS_PER_FILE = 20
_read_latest_outcomes = create_query_reader("""
    SELECT rule, flagged, cleared FROM audit.rule_runs
    QUALIFY row_number() OVER (PARTITION BY rule ORDER BY started_at DESC) = 1 ORDER BY rule
""")
_read_row_count = create_query_reader("SELECT count(*) FROM bench.rows")

type SizedBuilder = Callable[[ProjectDirectory, int], None]


def measure_history_growth(benchmark: Benchmark) -> Iterator[str]:
    """Return the rows of `benchmark` for a daily run with ten times the history."""
    small = _prepare_daily_project(benchmark, "history-short", "recent")
    large = _prepare_daily_project(benchmark, "history-long", *HISTORY_PARTITIONS)
    return _compare_daily_runs(benchmark, "ten times the history", large, "a tenth of the history", small)


def measure_table_scope_growth(benchmark: Benchmark) -> Iterator[str]:
    """Yield the row of `benchmark` for a load and 15 rules with `scope: table`, with ten times the history."""
    projects = {
        "small": prepare_table_scope_project(benchmark, "table-scope-short", "recent"),
        "large": prepare_table_scope_project(benchmark, "rules-table-scope", *HISTORY_PARTITIONS),
    }
    command = build_cli_command("run")
    timings = benchmark.run_comparison({name: Candidate(project, command) for name, project in projects.items()})
    workload = "load and `scope: table`, ten times the history"
    yield format_growth_row(workload, timings["large"], "a tenth of the history", timings["small"])


def measure_cleared_flag_growth(benchmark: Benchmark) -> Iterator[str]:
    """Return the rows of `benchmark` for a daily run with ten times the cleared flags."""
    small_count, large_count = benchmark.scale_count(500_000), benchmark.scale_count(5_000_000)
    small, large = (
        _prepare_daily_project(benchmark, f"cleared-{count}", "recent", cleared_flag_count=count)
        for count in (small_count, large_count)
    )
    return _compare_daily_runs(benchmark, f"{large_count:,} cleared flags", large, f"{small_count:,}", small)


def measure_file_growth(benchmark: Benchmark) -> Iterator[str]:
    """Yield the rows of `benchmark` for a load of ten times the files, and for a second load with no new file."""

    def build_project(project: ProjectDirectory, file_count: int) -> None:
        for file_index in range(file_count):
            first_id = file_index * _ROWS_PER_FILE
            rows = "".join(f"{first_id + index},{index}.50,name {index}\n" for index in range(_ROWS_PER_FILE))
            project.write_file(f"landing/rows/{file_index}.csv", f"id,amount,name\n{rows}")
        source = {"columns": {"id": "long", "amount": "decimal(9,2)"}}
        rules = [{"rule": "uppercase", "input": "name", "output": "upper_name"}]
        project.define_table("rows", source, load="append", conformance=rules)

    file_count = benchmark.scale_count(500) * 10
    yield _compare_loads(benchmark, "files", file_count, build_project, lambda count: count * _ROWS_PER_FILE)
    project = _prepare_sized_project(benchmark, "files", file_count, build_project)
    timing = benchmark.measure_candidate(Candidate(project, build_api_command("load-twice")))
    first_open_count, second_open_count = timing.metrics["opened_file_counts"]
    assert_results_equal(first_open_count, file_count)  # verifies that the audit hook detects opened files
    workload = f"{file_count:,} files, all loaded before"
    yield format_result_row(workload, timing.exclude_startup(), f"{second_open_count:,} opened")


def measure_column_growth(benchmark: Benchmark) -> Iterator[str]:
    """Yield the row of `benchmark` for a load of ten times the columns."""
    row_count = benchmark.scale_count(20_000)
    templates = {"long": "n * {}", "string": "'text ' || n % {}", "date": "DATE '2020-01-01' + (n % {})::INTEGER"}

    def build_project(project: ProjectDirectory, column_count: int) -> None:
        columns = {f"c{index}": list(templates)[index % 3] for index in range(column_count)}
        expressions = ", ".join(
            f"{templates[column_type].format(100 + len(name))} AS {name}" for name, column_type in columns.items()
        )
        query = f"SELECT {expressions} FROM range({row_count}) rows(n)"
        export_query(query, project.prepare_path("landing/rows/1.csv"))
        project.define_table("rows", {"columns": columns})

    yield _compare_loads(benchmark, "columns", 500, build_project, lambda _: row_count)


def measure_conformance_rule_growth(benchmark: Benchmark) -> Iterator[str]:
    """Yield the row of `benchmark` for a load with ten times the conformance rules."""
    row_count = benchmark.scale_count(250_000)

    def build_rule(index: int) -> dict[str, Any]:
        output = f"c{index}"
        return [
            {"rule": "casting", "input": "digits", "to": "integer", "output": output},
            {"rule": "uppercase", "input": "name", "output": output},
            {"rule": "concatenation", "inputs": ["name", "code"], "output": output},
            {"rule": "negation", "input": "n", "output": output},
            {"rule": "mapping", "table": "codes", "version": 1, "join": {"code": "k"}, "outputs": {output: "label"}},
        ][index % 5]

    def build_project(project: ProjectDirectory, rule_count: int) -> None:
        expressions = "n, if(n % 200 = 0, 'x', n::VARCHAR) AS digits, 'name ' || n % 1000 AS name, n % 101 AS code"
        for path, query in (
            ("landing/rows/1.parquet", f"SELECT {expressions} FROM range({row_count}) rows(n)"),
            ("mappings/codes/v1.parquet", "SELECT k, 'code ' || k AS label FROM range(100) codes(k)"),
        ):
            export_query(query, project.prepare_path(path))
        project.define_table("rows", conformance=[build_rule(index) for index in range(rule_count)])

    yield _compare_loads(benchmark, "conformance rules", 100, build_project, lambda _: row_count)


def _compare_loads(
    benchmark: Benchmark, unit: str, size: int, build_project: SizedBuilder, get_row_count: Callable[[int], int]
) -> str:
    """Return the row that compares loads of the projects that `build_project` writes for `size` and a tenth of it.

    `unit` names what `size` counts, and `get_row_count` returns the expected row count for a size.
    """
    sizes = {"large": size, "small": size // 10}
    candidates = {}
    for name, project_size in sizes.items():
        project = _prepare_sized_project(benchmark, unit, project_size, build_project)
        candidates[name] = Candidate(project, build_api_command("load", "10"), _read_row_count)
    expected = {name: [(get_row_count(project_size),)] for name, project_size in sizes.items()}
    timings = benchmark.run_comparison(candidates, check_results=lambda actual: assert_results_equal(actual, expected))
    large, small = (timings[name].exclude_startup() for name in sizes)
    return format_growth_row(f"load with {size:,} {unit}, engine only", large, f"{sizes['small']:,}", small)


def _prepare_sized_project(benchmark: Benchmark, unit: str, size: int, build_project: SizedBuilder) -> ProjectDirectory:
    """Return the project of `benchmark` that `build_project` writes with `size` of `unit`."""
    return benchmark.prepare_project(f"{unit.replace(' ', '-')}-{size}", lambda project: build_project(project, size))


def _compare_daily_runs(
    benchmark: Benchmark, large_label: str, large: ProjectDirectory, small_label: str, small: ProjectDirectory
) -> Iterator[str]:
    """Yield the rows that compare daily runs in `large` and `small`, described by `large_label` and `small_label`."""
    commands = {
        "process": build_cli_command("run", "--rules-only"),
        "engine": build_api_command("evaluate", NEW_RUN_ID),
    }
    timings = benchmark.run_comparison(
        {
            f"{size}-{name}": Candidate(project, command, _read_latest_outcomes)
            for name, command in commands.items()
            for size, project in (("large", large), ("small", small))
        }
    )
    workload = f"daily run, {large_label}"
    yield format_growth_row(
        f"{workload}, whole process", timings["large-process"], small_label, timings["small-process"]
    )
    large_engine, small_engine = timings["large-engine"].exclude_startup(), timings["small-engine"].exclude_startup()
    yield format_growth_row(f"{workload}, engine only", large_engine, small_label, small_engine)


def _prepare_daily_project(
    benchmark: Benchmark, name: str, *partitions: str, cleared_flag_count: int = 0
) -> ProjectDirectory:
    """Return the project `name` with `partitions` evaluated, `cleared_flag_count` cleared flags, and new rows."""

    def build_project(project: ProjectDirectory) -> None:
        load_and_evaluate_history(benchmark, project, _RULES_WITHOUT_SELF_JOIN, *partitions)
        # Cleared copies of the open flags simulate a long history.
        project.query_warehouse(f"""
            INSERT INTO audit.AUD_BUSINESS_RULES_RESULTS BY NAME
            SELECT f.* EXCLUDE (BUSINESS_RULE_RESULT_ID)
                REPLACE ('N' AS ACTIVE_FLAG, START_DATE AS END_DATE, 'mended' AS CLEARED_REASON)
            FROM audit.AUD_BUSINESS_RULES_RESULTS f, range({cleared_flag_count}) LIMIT {cleared_flag_count}
        """)
        load_new_rows(benchmark, project)

    return benchmark.prepare_project(name, build_project)
