"""Runs 50 small tables with 500 rules, where Dagster's overhead dominates, compared with as many empty checks."""

from collections.abc import Iterator
from functools import partial

from benchmarks.empty_jobs import create_empty_job_candidate
from benchmarks.harness import Benchmark, Candidate, assert_results_equal, create_query_reader
from benchmarks.markdown import format_process_rows, format_result_row
from benchmarks.processes import build_api_command, build_cli_command
from benchmarks.project_directory import ProjectDirectory

_TABLE_COUNT, _RULES_PER_TABLE, _ROWS_PER_TABLE = 50, 10, 100
_read_run_totals = create_query_reader(
    "SELECT count(*), sum(flagged) FROM audit.rule_runs WHERE target_table LIKE 'bench.table%'"
)


def measure_run_and_definitions(benchmark: Benchmark) -> Iterator[str]:
    """Yield the rows of `benchmark` for a run, and for loading the Dagster definitions."""

    project = benchmark.prepare_project("many-tables", _build_project)
    rule_count = _TABLE_COUNT * _RULES_PER_TABLE
    timings = benchmark.run_comparison(
        {
            "process": Candidate(project, build_cli_command("run"), _read_run_totals),
            "definitions": Candidate(project, build_api_command("load-definitions")),
        },
        {"dagster": partial(create_empty_job_candidate, benchmark, "build_many_tables")},
        lambda results: assert_results_equal(results["process"], [(rule_count, rule_count // 2)]),
    )
    workload = f"{_TABLE_COUNT} tables and {rule_count} rules"
    yield from format_process_rows(workload, timings, "dagster")
    definitions_timing = timings["definitions"].exclude_startup()
    yield format_result_row(f"{workload}, loading definitions", definitions_timing, "excludes `import dagster`")


def _build_project(project: ProjectDirectory) -> None:
    """Write the tables of `project`. Every second rule flags one row, and the last two of a table are lookups."""
    for table_index in range(_TABLE_COUNT):
        name = f"table_{table_index}"
        rows = "".join(f"{index},{index},row {index} of {table_index}\n" for index in range(_ROWS_PER_TABLE))
        project.write_file(f"landing/{name}/1.csv", f"id,amount,note\n{rows}")
        rules = []
        for index in range(_RULES_PER_TABLE):
            condition = f"t.amount = {index if index % 2 else -1 - index}"
            prefix = "FROM bench.table_0 o WHERE o.id = t.id AND" if index >= _RULES_PER_TABLE - 2 else "WHERE"
            rules.append({"name": f"rule_{index}", "sql": f"SELECT 1 {prefix} {condition}"})
        project.define_table(name, {"columns": {"id": "long", "amount": "long"}}, key="id", rules=rules)
