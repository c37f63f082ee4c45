"""Evaluates ten `metric` rules on every row of `lineitem`, compared with one query that computes the same values."""

from collections.abc import Iterator

from benchmarks.data import generate_tpch_table
from benchmarks.harness import Benchmark, Candidate
from benchmarks.markdown import format_growth_row
from benchmarks.processes import Timing, build_api_command, build_program_command
from benchmarks.project_directory import ProjectDirectory

_AGGREGATES = (
    "count(*)",
    "count(DISTINCT t.l_orderkey)",
    "count(DISTINCT t.l_partkey)",
    "count(*) FILTER (t.l_receiptdate > t.l_commitdate)",
    "sum(t.l_extendedprice * (1 - t.l_discount))",
    "avg(t.l_quantity)",
    "avg(length(t.l_comment))",
    "max(t.l_tax)",
    "median(t.l_extendedprice)",
    "stddev(t.l_extendedprice)",
)
_SIGNIFICANT_DIGITS = 9


def measure_metrics(benchmark: Benchmark) -> Iterator[str]:
    """Yield the row of `benchmark` for the ten metrics."""

    def build_project(project: ProjectDirectory) -> None:
        project.query_warehouse(f"CREATE TABLE bench.lineitem AS FROM {generate_tpch_table(benchmark, 'lineitem')}")
        rules = [
            {"name": f"metric_{index}", "metric": {"value": sql, "min": 0}} for index, sql in enumerate(_AGGREGATES)
        ]
        project.define_table("lineitem", {"external": True}, rules=rules)

    def read_metrics(project: ProjectDirectory, _: Timing) -> list[str]:
        return [
            _round_value(value) for (value,) in project.query_warehouse("SELECT value FROM audit.metrics ORDER BY rule")
        ]

    def read_query_result(_: ProjectDirectory, timing: Timing) -> list[str]:
        return list(map(_round_value, timing.metrics["rows"][0]))

    project = benchmark.prepare_project("metrics", build_project)
    query = f"SELECT {', '.join(_AGGREGATES)} FROM bench.lineitem t"
    timings = benchmark.run_comparison(
        {
            "engine": Candidate(project, build_api_command("evaluate", "10"), read_metrics),
            "query": Candidate(project, build_program_command("plain_sql", query), read_query_result),
        }
    )
    engine_timing, query_timing = (timings[name].exclude_startup() for name in ("engine", "query"))
    yield format_growth_row("10 metrics, engine only", engine_timing, "one hand-written query", query_timing)


def _round_value(value: float | str) -> str:
    return f"{float(value):.{_SIGNIFICANT_DIGITS}g}"
