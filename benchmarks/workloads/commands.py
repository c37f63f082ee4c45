"""Times the commands that start no Dagster run on a minimal project, and lists the large libraries they import."""

import re
from collections.abc import Iterator

from benchmarks import import_fixtures
from benchmarks.harness import Benchmark, Candidate
from benchmarks.markdown import format_result_row
from benchmarks.processes import BenchmarkError, build_cli_command
from benchmarks.project_directory import ProjectDirectory
from benchmarks.workloads.flags import RULE, open_flags

_COMMAND_ARGUMENTS = {
    "--help": "",
    "init": "sample.csv",
    "validate": "",
    "test": "",
    "preview": "",
    "flags": "",
    "history": "bench.orders 1",
    "waive": f"bench.orders {RULE.name} 1 --reason known",
    "report": "",
    "export": "bench.orders output",
    "unload": "bench.orders landing/orders/1.parquet --reason wrong",
    "import menas": import_fixtures.MENAS_DIRECTORY,
    "import etl-craft": import_fixtures.ETL_CRAFT_URL,
}
_LARGE_LIBRARIES = ("dagster", "duckdb", "polars", "sqlalchemy", "sqlglot")


def measure_startup(benchmark: Benchmark) -> Iterator[str]:
    """Yield a row of `benchmark` for each command."""

    def build_project(project: ProjectDirectory) -> None:
        open_flags(benchmark, project, flag_count=10)
        project.write_file("sample.csv", "id,amount\n1,2.50\n")
        import_fixtures.write_menas_exports(project, dataset_count=1)
        import_fixtures.write_etl_craft_database(project, table_count=1, flag_count=10)

    project = benchmark.prepare_project("commands", build_project)
    for name, arguments in _COMMAND_ARGUMENTS.items():
        command = build_cli_command(*name.split(), *arguments.split())
        timing = benchmark.measure_candidate(Candidate(project, command))
        project.restore_snapshot()
        project.run_command(command, PYTHONPROFILEIMPORTTIME="1")
        packages = set(re.findall(r"^import time:.*\| +(\w+)", project.read_file("stderr.log"), re.MULTILINE))
        if "click" not in packages:
            raise BenchmarkError(f"The import profile of `etlcraft {name}` is incomplete: it does not list click.")
        large_libraries = ", ".join(library for library in _LARGE_LIBRARIES if library in packages)
        yield format_result_row(f"`etlcraft {name}`", timing, f"imports {large_libraries or 'no large library'}")
