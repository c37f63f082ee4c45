"""Formats timings as rows of a Markdown table."""

from collections.abc import Iterator, Mapping

from benchmarks.harness import DEFAULT_REPEAT_COUNT
from benchmarks.processes import Timing

HEADER = "| workload | seconds | MiB | baseline | seconds | MiB | result |\n|---|--:|--:|---|--:|--:|---|"
PEER_LABELS = {
    "dbt": "dbt Core",
    "dbt-scoped": "dbt Core, new rows only",
    "fusion": "dbt Fusion",
    "fusion-scoped": "dbt Fusion, new rows only",
    "soda": "Soda, counts only",
    "reference": "reference implementation",
    "pyspark": "PySpark",
    "sql": "plain SQL",
    "calamine": "`polars.read_excel`",
    "dagster": "`dagster job execute`, empty checks",
}


def format_row(*cells: str) -> str:
    """Return the table row that contains `cells`."""
    return f"| {' | '.join(cells)} |"


def format_result_row(
    workload: str, timing: Timing, result: str = "", baseline: str = "", baseline_timing: Timing | None = None
) -> str:
    """Return the row of `workload` with its `timing` and `result`, and the `baseline_timing` of `baseline` if any."""
    baseline_cells = _format_timing(baseline_timing) if baseline_timing else ("", "")
    return format_row(workload, *_format_timing(timing), baseline, *baseline_cells, result)


def format_process_rows(workload: str, timings: Mapping[str, Timing], *peer_names: str) -> Iterator[str]:
    """Return the rows of `workload` that compare `timings["process"]` with the timing of each of `peer_names`."""
    peer_timings = {name: timings[name] for name in peer_names if name in timings}
    return _format_speed_rows(f"{workload}, whole process", timings["process"], peer_timings)


def format_engine_rows(workload: str, timings: Mapping[str, Timing], *peer_names: str) -> Iterator[str]:
    """Return the rows of `workload` that compare `timings["engine"]` with each of `peer_names`, without startup."""
    peer_timings = {name: timings[name].exclude_startup() for name in peer_names if name in timings}
    return _format_speed_rows(f"{workload}, engine only", timings["engine"].exclude_startup(), peer_timings)


def format_growth_row(workload: str, timing: Timing, baseline: str, baseline_timing: Timing) -> str:
    """Return the row of `workload` whose result is the ratio of `timing` to the `baseline_timing` of `baseline`."""
    result = f"{timing.seconds / baseline_timing.seconds:.2f}x the time"
    return format_result_row(workload, timing, result, baseline, baseline_timing)


def _format_speed_rows(workload: str, timing: Timing, peer_timings: Mapping[str, Timing]) -> Iterator[str]:
    """Yield a row of `workload` for each of `peer_timings`, or one row with only `timing` if there are none."""
    if not peer_timings:
        yield format_result_row(workload, timing)
    for name, peer_timing in peer_timings.items():
        result = f"{peer_timing.seconds / timing.seconds:.2f}x the speed"
        yield format_result_row(workload, timing, result, PEER_LABELS[name], peer_timing)


def _format_timing(timing: Timing) -> tuple[str, str]:
    """Return the seconds cell and the memory cell of `timing`."""
    precision = 3 if timing.seconds < 1 else 2
    footnote = "†" if timing.run_count < DEFAULT_REPEAT_COUNT else ""
    return f"{timing.seconds:.{precision}f}{footnote}", f"{timing.peak_mib:,.0f}"
