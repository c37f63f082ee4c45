"""Generates the TPC-H tables as Parquet, and writes query results to files."""

from pathlib import Path

from benchmarks.environments import install_executable
from benchmarks.harness import Benchmark
from benchmarks.project_directory import ProjectDirectory, execute_sql

ORDER_COUNT_AT_SF1 = 1_500_000
DECLARED_ORDER_COLUMNS = {
    "o_orderkey": "long",
    "o_custkey": "long",
    "o_totalprice": "decimal(15,2)",
    "o_orderdate": "date",
}


def generate_tpch_table(benchmark: Benchmark, table: str, scale_multiplier: float = 1) -> str:
    """Generate `table` at `scale_multiplier` times the scale of `benchmark`, and return its path as a SQL literal."""
    scale = f"{max(benchmark.scale * scale_multiplier, 0.01):g}"

    def generate_file(directory: ProjectDirectory) -> None:
        generator = install_executable("tpchgen", "tpchgen-cli")
        directory.run_command([generator, "parquet", "--scale-factor", scale, "--tables", table, "--quiet"])

    return f"'{benchmark.prepare_data(f'tpch-{scale}-{table}', generate_file) / table}.parquet'"


def export_query(query: str, path: Path, copy_options: str = "") -> Path:
    """Write the rows of `query` to `path` with `copy_options`, in the format of its extension, and return `path`."""
    execute_sql(f"COPY ({query}) TO '{path}' {f'({copy_options})' if copy_options else ''}")
    return path
