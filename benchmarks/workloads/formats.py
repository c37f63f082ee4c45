"""Loads TPC-H's `orders` from JSON Lines and xlsx, compared with a direct read of each format into DuckDB."""

from collections.abc import Callable, Iterator
from pathlib import Path

import polars as pl

from benchmarks.data import DECLARED_ORDER_COLUMNS, ORDER_COUNT_AT_SF1, export_query, generate_tpch_table
from benchmarks.environments import install_executable
from benchmarks.harness import Benchmark, Candidate, create_query_reader
from benchmarks.markdown import format_process_rows
from benchmarks.processes import Command, build_cli_command, build_program_command
from benchmarks.project_directory import ProjectDirectory

_WORKBOOK_ROW_COUNT_AT_SF1 = 200_000
# The casts remove differences between declared and inferred types.
_read_table_digest = create_query_reader("""
    SELECT count(*), sum(hash(
        o_orderkey::BIGINT, o_custkey::BIGINT, o_totalprice::DECIMAL(15, 2), o_orderdate::DATE, o_shippriority::BIGINT,
        o_orderstatus, o_orderpriority, o_clerk, trim(o_comment)
    )) FROM bench.orders HAVING count(*) > 0
""")


def measure_jsonl_load(benchmark: Benchmark) -> Iterator[str]:
    """Return the row of `benchmark` that compares a load from JSON Lines with DuckDB's `read_json`."""

    def write_file(path: Path) -> None:
        export_query(f"FROM {generate_tpch_table(benchmark, 'orders')}", path)

    def build_peer_command(path: str) -> Command:
        return build_program_command("plain_sql", f"CREATE TABLE bench.orders AS FROM read_json('{path}')")

    row_count = benchmark.scale_count(ORDER_COUNT_AT_SF1)
    return _compare_with_peer(benchmark, "jsonl", row_count, write_file, "sql", build_peer_command)


def measure_xlsx_load(benchmark: Benchmark) -> Iterator[str]:
    """Return the row of `benchmark` that compares a load from xlsx with `polars.read_excel`."""

    def write_file(path: Path) -> None:
        pl.read_parquet(generate_tpch_table(benchmark, "orders").strip("'"), n_rows=row_count).write_excel(path)

    def build_peer_command(path: str) -> Command:
        return build_program_command("read_excel", path, python=install_executable("calamine"))

    row_count = benchmark.scale_count(_WORKBOOK_ROW_COUNT_AT_SF1)
    return _compare_with_peer(benchmark, "xlsx", row_count, write_file, "calamine", build_peer_command)


def _compare_with_peer(
    benchmark: Benchmark,
    file_format: str,
    row_count: int,
    write_file: Callable[[Path], None],
    peer_name: str,
    build_peer_command: Callable[[str], Command],
) -> Iterator[str]:
    """Yield the row that compares etlcraft with `peer_name` on the `row_count` rows that `write_file` writes.

    `build_peer_command` receives the path of the `file_format` input file, relative to the project.
    """
    file_name = f"orders.{file_format}"
    input_path = f"landing/orders/{file_name}"

    def build_project(project: ProjectDirectory) -> None:
        data_directory = benchmark.prepare_data(file_name, lambda directory: write_file(directory.root / file_name))
        project.link_file(input_path, data_directory / file_name)
        project.define_table("orders", {"columns": DECLARED_ORDER_COLUMNS})

    project = benchmark.prepare_project(f"load-{file_format}", build_project)
    timings = benchmark.run_comparison(
        {"process": Candidate(project, build_cli_command("run"), _read_table_digest)},
        {peer_name: lambda: Candidate(project, build_peer_command(input_path), _read_table_digest)},
    )
    yield from format_process_rows(f"load {row_count:,} rows from {file_format}", timings, peer_name)
