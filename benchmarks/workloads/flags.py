"""Opens a million flags with one rule, and clears them after a load corrects their rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks import ledgers
from benchmarks.data import export_query, generate_tpch_table
from benchmarks.harness import Benchmark
from benchmarks.markdown import format_engine_rows, format_result_row
from benchmarks.processes import build_api_command
from benchmarks.project_directory import ProjectDirectory
from benchmarks.sales import HISTORY_RUN_ID, NEW_RUN_ID, RULES

FLAG_COUNT_AT_SF1 = 1_000_000
RULE = next(rule for rule in RULES if rule.name == "total_is_positive")


def measure_opening_and_clearing(benchmark: Benchmark) -> Iterator[str]:
    """Yield the rows of `benchmark` for opening the flags, for clearing them, and for the sum of both."""
    flag_count = benchmark.scale_count(FLAG_COUNT_AT_SF1)

    def build_violating_project(project: ProjectDirectory) -> None:
        _load_violating_orders(benchmark, project, flag_count)
        ledgers.configure_reference(project, [RULE])

    def build_corrected_project(project: ProjectDirectory) -> None:
        open_flags(benchmark, project, flag_count)
        ledgers.configure_reference(project, [RULE])
        project.run_command(ledgers.build_reference_command(HISTORY_RUN_ID))
        valid_orders = f"FROM {generate_tpch_table(benchmark, 'orders')}"
        export_query(valid_orders, project.prepare_path("landing/orders/2.parquet"))
        project.run_command(build_api_command("load", NEW_RUN_ID))

    phase_timings = []
    for phase, build_project, run_id, cleared in (
        ("opening", build_violating_project, HISTORY_RUN_ID, False),
        ("clearing", build_corrected_project, NEW_RUN_ID, True),
    ):
        project = benchmark.prepare_project(f"flags-{phase}", build_project)
        timings = benchmark.run_comparison(
            {"engine": ledgers.create_etlcraft_candidate(project, build_api_command("evaluate", run_id), cleared)},
            {"reference": partial(ledgers.create_reference_candidate, project, run_id, cleared=cleared)},
        )
        phase_timings.append(timings)
        yield from format_engine_rows(f"{phase} {flag_count:,} flags", timings, "reference")
    opening, clearing = phase_timings
    total_timings = {
        name: replace(timing, execution_seconds=opening[name].execution_seconds + timing.execution_seconds)
        for name, timing in clearing.items()
    }
    yield from format_engine_rows(f"opening and clearing {flag_count:,} flags", total_timings, "reference")


def measure_evidence(benchmark: Benchmark) -> Iterator[str]:
    """Yield the row of `benchmark` that compares opening the flags with and without samples of their rows."""
    flag_count = benchmark.scale_count(FLAG_COUNT_AT_SF1)
    candidates = {}
    for name, evidence in (("engine", True), ("baseline", False)):
        build_project = partial(_load_violating_orders, benchmark, violation_count=flag_count, evidence=evidence)
        project = benchmark.prepare_project(f"flags-evidence-{name}", build_project)
        candidates[name] = ledgers.create_etlcraft_candidate(project, build_api_command("evaluate", HISTORY_RUN_ID))
    timing, baseline = (item.exclude_startup() for item in benchmark.run_comparison(candidates, {}).values())
    result = f"{timing.seconds / baseline.seconds:.2f}x the time"
    yield format_result_row(f"opening {flag_count:,} flags, engine only", timing, result, "`evidence: false`", baseline)


def open_flags(benchmark: Benchmark, project: ProjectDirectory, flag_count: int) -> None:
    """Load orders of `benchmark` into `project`, and evaluate `RULE` so that `flag_count` flags are open."""
    _load_violating_orders(benchmark, project, flag_count)
    project.run_command(build_api_command("evaluate", HISTORY_RUN_ID))


def _load_violating_orders(
    benchmark: Benchmark, project: ProjectDirectory, violation_count: int, evidence: bool = True
) -> None:
    """Load orders of `benchmark` into `project`, of which two thirds, `violation_count` rows, violate `RULE`."""
    total_price = "if(row_number() OVER () % 3 = 0, o_totalprice, -o_totalprice) AS o_totalprice"
    orders = generate_tpch_table(benchmark, "orders")
    query = f"SELECT * REPLACE ({total_price}) FROM {orders} LIMIT {violation_count * 3 // 2}"
    export_query(query, project.prepare_path("landing/orders/1.parquet"))
    examples = {"breaks": [{"o_totalprice": 0}], "passes": [{"o_totalprice": 1}]}
    project.define_table(
        "orders", key=RULE.key, load="scd1", evidence=evidence, rules=[RULE.build_config() | {"examples": examples}]
    )
    project.run_command(build_api_command("load", HISTORY_RUN_ID))
