"""Runs the selected workloads and prints their results as a Markdown table."""

import compileall
import os
import platform
import time
from importlib.metadata import version

import click

from benchmarks import markdown
from benchmarks.harness import Benchmark
from benchmarks.processes import REPOSITORY, BenchmarkError
from benchmarks.workloads import (
    commands,
    duplicates,
    features,
    flag_commands,
    flags,
    formats,
    growth,
    load,
    many_tables,
    metrics,
    postgres,
    rules,
    scd2,
)

WORKLOADS = {
    "rules-forced": rules.measure_forced_run,
    "rules-daily": rules.measure_daily_run,
    "rules-table-scope": rules.measure_table_scope_run,
    "metrics": metrics.measure_metrics,
    "flags": flags.measure_opening_and_clearing,
    "evidence": flags.measure_evidence,
    "load-parquet": load.measure_parquet_load,
    "load-csv": load.measure_csv_load,
    "load-jsonl": formats.measure_jsonl_load,
    "load-xlsx": formats.measure_xlsx_load,
    "scd2": scd2.measure_scd2_load,
    "many-tables": many_tables.measure_run_and_definitions,
    "commands": commands.measure_startup,
    "growth-history": growth.measure_history_growth,
    "growth-table-scope": growth.measure_table_scope_growth,
    "growth-cleared": growth.measure_cleared_flag_growth,
    "growth-duplicates": duplicates.measure_daily_load,
    "first-load-duplicates": duplicates.measure_first_load,
    "growth-files": growth.measure_file_growth,
    "growth-columns": growth.measure_column_growth,
    "growth-rules": growth.measure_conformance_rule_growth,
    "postgres": postgres.measure_daily_run,
    "publish": postgres.measure_publication,
    "spark": load.measure_spark_load,
    "flag-commands": flag_commands.measure_flag_commands,
    "features": features.measure_features,
    "sf10": load.measure_tenfold_scale,
}
_EXCLUDED_BY_DEFAULT = {"sf10"}


@click.command(epilog=f"Workloads: {', '.join(WORKLOADS)}")
@click.argument("prefixes", nargs=-1, metavar="[WORKLOAD]...")
@click.option("--scale", type=click.FloatRange(0.01), default=1.0, show_default=True, help="The TPC-H scale factor.")
@click.option("--repeats", type=click.IntRange(1), help="Runs of each program.  [default: 3, or fewer if it is slow]")
@click.option("--peer", "peers", type=click.Choice(markdown.PEER_LABELS), multiple=True, help="Run only this peer.")
@click.option("--no-peers", is_flag=True, help="Run etlcraft only.")
@click.option("--fresh", is_flag=True, help="Rebuild the projects that are cached in .bench/.")
def main(
    prefixes: tuple[str, ...], scale: float, repeats: int | None, peers: tuple[str, ...], no_peers: bool, fresh: bool
) -> None:
    """Time etlcraft and its peers, and check that their results are equal.

    WORKLOAD selects each workload whose name starts with it. The default is every workload except sf10.
    The exit code is 1 if a program fails or results differ.
    """
    if peers and no_peers:
        raise click.UsageError("--peer and --no-peers are mutually exclusive.")
    workload_names = _select_workloads(prefixes)
    benchmark = Benchmark(scale, repeats, set() if no_peers else set(peers or markdown.PEER_LABELS), fresh)
    compileall.compile_dir(REPOSITORY / "etlcraft_dagster", quiet=1)  # the peers are installed with bytecode too
    start_time, failed_names = time.monotonic(), []
    libraries = ", ".join(f"{name} {version(name)}" for name in ("duckdb", "polars", "dagster"))
    click.echo(f"TPC-H SF{scale:g} on {os.cpu_count()} cores. Python {platform.python_version()}, {libraries}.")
    click.echo("Median seconds, † for fewer than three runs; MiB is the peak memory of the largest process.")
    previous_header = None
    for name in workload_names:
        header = features.HEADER if name == "features" else markdown.HEADER
        if header != previous_header:
            click.echo(f"\n{header}")
            previous_header = header
        try:
            for row in WORKLOADS[name](benchmark):
                click.echo(row)
        except BenchmarkError as error:
            failed_names.append(name)
            click.echo(markdown.format_row(name, "**failed**"))
            click.echo(error, err=True)
    click.echo(f"\nElapsed time: {time.monotonic() - start_time:.0f} s.")
    if failed_names:
        raise click.ClickException(f"Failed workloads: {', '.join(failed_names)}.")


def _select_workloads(prefixes: tuple[str, ...]) -> list[str]:
    """Return the workload names that start with one of `prefixes`, or the default workloads if it is empty."""
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in WORKLOADS):
            raise click.UsageError(f"No workload name starts with '{prefix}'. Workloads: {', '.join(WORKLOADS)}.")
    return [name for name in WORKLOADS if (name.startswith(prefixes) if prefixes else name not in _EXCLUDED_BY_DEFAULT)]


if __name__ == "__main__":
    main()
