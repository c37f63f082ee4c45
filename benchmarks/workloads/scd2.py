"""Loads a full extract of `orders`, with 5% of the rows changed, into an SCD2 table, compared with `dbt snapshot`."""

from collections.abc import Iterator

from benchmarks.data import ORDER_COUNT_AT_SF1, export_query, generate_tpch_table
from benchmarks.dbt import DbtProject
from benchmarks.harness import Benchmark, Candidate, create_query_reader
from benchmarks.markdown import format_engine_rows, format_process_rows
from benchmarks.processes import build_api_command, build_cli_command
from benchmarks.project_directory import ProjectDirectory

_SNAPSHOT_HEADER = """{% snapshot orders %}
{{ config(target_schema='bench', unique_key='o_orderkey', strategy='check', check_cols='all') }}
"""
_CHANGED_PRICE = "if(hash(o_orderkey) % 20 = 0, o_totalprice + 1, o_totalprice)::DECIMAL(15, 2) AS o_totalprice"
_DIGEST_QUERY = "SELECT {} IS NULL, count(*), sum(hash(*COLUMNS('^o_'))) FROM bench.orders GROUP BY 1 ORDER BY 1"


def measure_scd2_load(benchmark: Benchmark) -> Iterator[str]:
    """Yield the rows of `benchmark` for the load of the second extract."""

    def build_project(project: ProjectDirectory) -> None:
        orders = generate_tpch_table(benchmark, "orders")
        project.define_table("orders", key="o_orderkey", load="scd2")
        export_query(f"FROM {orders}", project.prepare_path("landing/orders/1.parquet"))
        project.run_command(build_cli_command("run"))
        changed_orders = f"SELECT * REPLACE ({_CHANGED_PRICE}) FROM {orders}"
        export_query(changed_orders, project.prepare_path("landing/orders/2.parquet"))

    project = benchmark.prepare_project("scd2", build_project)
    read_digest = create_query_reader(_DIGEST_QUERY.format("VALID_TO"))
    timings = benchmark.run_comparison(
        {
            "process": Candidate(project, build_cli_command("run"), read_digest),
            "engine": Candidate(project, build_api_command("load", "10"), read_digest),
        },
        {"dbt": lambda: _create_dbt_candidate(benchmark, project)},
    )
    workload = f"SCD2, {benchmark.scale_count(ORDER_COUNT_AT_SF1):,} rows, 5% changed"
    yield from format_process_rows(workload, timings, "dbt")
    yield from format_engine_rows(workload, timings, "dbt")


def _create_dbt_candidate(benchmark: Benchmark, project: ProjectDirectory) -> Candidate:
    """Return the `dbt snapshot` candidate of `benchmark`, which reads the second file of `project`."""

    def build_directory(directory: ProjectDirectory) -> None:
        def define_snapshot(file_name: str) -> None:
            query = f"SELECT * FROM '{project.root}/landing/orders/{file_name}'"
            dbt_project.write_files({"snapshots/orders.sql": f"{_SNAPSHOT_HEADER}{query}\n{{% endsnapshot %}}"})

        dbt_project = DbtProject(directory, "dbt")
        define_snapshot("1.parquet")
        directory.run_command(dbt_project.build_command("snapshot"))
        define_snapshot("2.parquet")

    dbt_project = DbtProject(benchmark.prepare_directory("scd2-dbt", build_directory), "dbt")
    read_digest = create_query_reader(_DIGEST_QUERY.format("dbt_valid_to"))
    return dbt_project.create_candidate("snapshot", read_result=read_digest)
