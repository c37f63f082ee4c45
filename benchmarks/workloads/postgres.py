"""The workloads that need a PostgreSQL server: evaluating the 20 rules in it, and publishing to it."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import ledgers, sales
from benchmarks.data import export_query, generate_tpch_table
from benchmarks.harness import Benchmark, assert_results_equal
from benchmarks.markdown import format_engine_rows, format_process_rows, format_result_row
from benchmarks.processes import BenchmarkError, build_api_command, build_cli_command, measure_command
from benchmarks.project_directory import ProjectDirectory, Rows, execute_sql
from benchmarks.sales import HISTORY_RUN_ID, NEW_RUN_ID

_SCALE_MULTIPLIER, _VIOLATION_PERIOD = 0.2, 160
_SERVER_USER = "postgres" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
_CREATE_INDEXES = """
    ALTER TABLE bench.orders ADD PRIMARY KEY (o_orderkey);
    ALTER TABLE bench.lineitem ADD PRIMARY KEY (l_id);
    ALTER TABLE bench.customer ADD PRIMARY KEY (c_custkey);
    ALTER TABLE bench.part ADD PRIMARY KEY (p_partkey);
    CREATE INDEX ON bench.partsupp (ps_partkey, ps_suppkey);
    CREATE INDEX ON bench.lineitem (l_orderkey);
    CREATE INDEX ON bench.orders (pipeline_run_id);
    CREATE INDEX ON bench.lineitem (pipeline_run_id);
"""
_RUN_RULES = ("run", "--rules-only", "--pipeline-run-id")


def measure_daily_run(benchmark: Benchmark) -> Iterator[str]:
    """Yield the rows of `benchmark` for 20 rules on the new rows of tables in PostgreSQL."""

    def build_project(project: ProjectDirectory) -> None:
        input_directory = sales.generate_input_files(benchmark, _SCALE_MULTIPLIER, _VIOLATION_PERIOD)

        def insert_partitions(run_id: str, *partitions: str) -> None:
            for table in sales.KEY_COLUMNS:
                _copy_rows(project, table, sales.build_partition_query(input_directory, table, run_id, *partitions))

        _create_cluster(project)
        project.write_file("etlcraft.yaml", {"connections": {"sales": _build_url(project, "postgresql+psycopg")}})
        sales.define_tables(project, sales.RULES, {"external": True, "connection": "sales"})
        ledgers.configure_reference(project, sales.RULES, _build_url(project))
        with _run_server(project):
            _run_psql(project, "CREATE SCHEMA bench")
            for table in sales.LOOKUP_TABLES:
                _copy_rows(project, table, f"FROM {generate_tpch_table(benchmark, table, _SCALE_MULTIPLIER)}")
            insert_partitions(HISTORY_RUN_ID, *sales.HISTORY_PARTITIONS)
            _run_psql(project, _CREATE_INDEXES, "VACUUM ANALYZE")
            project.run_command(build_cli_command(*_RUN_RULES, HISTORY_RUN_ID))
            project.run_command(ledgers.build_reference_command(HISTORY_RUN_ID))
            insert_partitions(NEW_RUN_ID, "new")
            _run_psql(project, "VACUUM ANALYZE")

    def check_results(results: dict[str, Rows]) -> None:
        assert_results_equal(*results.values())
        flag_summary.extend(results["process"])

    project, flag_summary = benchmark.prepare_project("postgres", build_project), []
    with _run_server(project):
        timings = benchmark.run_comparison(
            {
                "process": ledgers.create_etlcraft_candidate(project, build_cli_command(*_RUN_RULES, NEW_RUN_ID)),
                "engine": ledgers.create_etlcraft_candidate(project, build_api_command("evaluate", NEW_RUN_ID)),
            },
            {"reference": lambda: ledgers.create_reference_candidate(project, NEW_RUN_ID)},
            check_results,
        )
    workload = f"20 rules in PostgreSQL, 1% new rows, {sum(count for _, count, _ in flag_summary):,} open flags"
    yield from format_process_rows(workload, timings, "reference")
    yield from format_engine_rows(workload, timings, "reference")


def measure_publication(benchmark: Benchmark) -> Iterator[str]:
    """Yield the rows of `benchmark` for publishing 1% new line items and then none, against the first publication."""

    def load_partitions(project: ProjectDirectory, *partitions: str) -> None:
        for name in partitions:
            source_path = sales.generate_input_files(benchmark) / f"lineitem/{name}.parquet"
            project.link_file(f"landing/lineitem/{name}.parquet", source_path)
        project.write_file("etlcraft.yaml", "")  # so that the run does not publish
        project.run_command(build_cli_command("run"))
        settings = {"connections": {"reporting": _build_url(project)}, "publish": [{"connection": "reporting"}]}
        project.write_file("etlcraft.yaml", settings)

    def build_project(project: ProjectDirectory) -> None:
        _create_cluster(project)
        rule = {"name": "quantity", "range": {"column": "l_quantity", "min": 1, "max": 50}}
        project.define_table("lineitem", key="l_id", load="append", rules=[rule])
        load_partitions(project, *sales.HISTORY_PARTITIONS)

    project, command = benchmark.prepare_project("publish", build_project), build_cli_command("publish")
    project.restore_snapshot()
    (project.root / "landing/lineitem/new.parquet").unlink(missing_ok=True)
    load_partitions(project)
    with _run_server(project):
        _run_psql(project, "DROP SCHEMA IF EXISTS bench, audit CASCADE")
        first = measure_command(command, project.root)
        _run_psql(project, "VACUUM ANALYZE", "CHECKPOINT")  # otherwise they would run during the next measurement
        load_partitions(project, "new")
        timings = {rows: measure_command(command, project.root) for rows in ("1% new rows", "no change")}
        totals_query = "SELECT count(*), sum(l_id), sum(l_extendedprice) FROM bench.lineitem"
        [totals] = project.query_warehouse(f"{totals_query}_clean")
        assert_results_equal("|".join(map(str, totals)), _run_psql(project, totals_query))
    for rows, timing in timings.items():
        workload = f"`publish` {totals[0]:,} rows to PostgreSQL, {rows}"
        result = f"{first.seconds / timing.seconds:.2f}x the speed"
        yield format_result_row(workload, timing, result, "first publication", first)


def _build_url(project: ProjectDirectory, scheme: str = "postgresql") -> str:
    """Return the URL, with `scheme`, of the server of `project`."""
    return f"{scheme}://bench@/postgres?host={project.root / 'cluster'}"


def _create_cluster(project: ProjectDirectory) -> None:
    """Create a cluster in `project` that listens only on a Unix socket, in a directory private to the server's user."""
    cluster_directory = project.root / "cluster"
    cluster_directory.mkdir(mode=0o700)
    if _SERVER_USER:
        shutil.chown(cluster_directory, _SERVER_USER)
    _run_cluster_program(project, "initdb", "-U", "bench", "--auth=trust", "--encoding=UTF8", "--no-sync")
    with (cluster_directory / "postgresql.conf").open("a") as settings:
        settings.write(f"listen_addresses = ''\nunix_socket_directories = '{cluster_directory}'\nfsync = off\n")
        settings.write("shared_buffers = 1GB\nwork_mem = 64MB\nrandom_page_cost = 1.1\n")


@contextmanager
def _run_server(project: ProjectDirectory) -> Iterator[None]:
    """Run the server of `project` for the duration of the block."""
    _run_cluster_program(project, "pg_ctl", "start", "-l", "cluster/log")
    try:
        yield
    finally:
        _run_cluster_program(project, "pg_ctl", "stop", "-m", "fast")


def _run_cluster_program(project: ProjectDirectory, name: str, *arguments: str) -> None:
    """Run the PostgreSQL program `name` with `arguments` on the cluster of `project`, as the server's user."""
    command = [_find_program(name), "-D", "cluster", *arguments]
    if exit_code := subprocess.run(command, cwd=project.root, user=_SERVER_USER, stdout=subprocess.DEVNULL).returncode:
        raise BenchmarkError(f"{name} exited with code {exit_code} in {project.root}.")


def _find_program(name: str) -> str | Path:
    """Return the path of the PostgreSQL program `name`."""
    if path := shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None):
        return path
    raise BenchmarkError(f"The PostgreSQL program {name} is not on PATH or in /usr/lib/postgresql.")


def _copy_rows(project: ProjectDirectory, table: str, query: str) -> None:
    """Append the rows of the DuckDB `query` to bench.`table` on the server of `project`, creating it if necessary."""
    columns = ", ".join(f"{name} {column_type}" for name, column_type, *_ in execute_sql(f"DESCRIBE {query}"))
    csv_path = export_query(query, project.root / "rows.csv")
    create_table = f"CREATE TABLE IF NOT EXISTS bench.{table} ({columns})"
    _run_psql(project, create_table, rf"\copy bench.{table} FROM rows.csv CSV HEADER")
    csv_path.unlink()


def _run_psql(project: ProjectDirectory, *statements: str) -> str:
    """Execute `statements` on the server of `project`, and return the last line of output."""
    options = ["--no-psqlrc", "--no-align", "--tuples-only", "--set=ON_ERROR_STOP=1"]
    options += (f"--command={statement}" for statement in statements)
    return project.run_command([_find_program("psql"), *options, _build_url(project)])
