"""Times each format, load mode, control measure, import and export, at two sizes and through each entry point.

One project has a table for each feature, and runs once per entry point. A table's time is that of its Dagster step.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing

import polars as pl

from benchmarks import import_fixtures
from benchmarks.data import DECLARED_ORDER_COLUMNS, export_query, generate_tpch_table
from benchmarks.harness import Benchmark, Candidate, assert_results_equal
from benchmarks.markdown import format_row
from benchmarks.processes import Command, build_api_command, build_cli_command, build_job_command, measure_command
from benchmarks.project_directory import ProjectDirectory, execute_sql

_TIMING_COLUMNS = [f"{entry}, {size}" for size in ("small", "large") for entry in ("`etlcraft`", "job", "API")]
HEADER = f"{format_row('feature', 'size', *_TIMING_COLUMNS)}\n|---|---|{'--:|' * len(_TIMING_COLUMNS)}"

_SMALL_ROW_COUNT, _LARGE_ROW_COUNT_AT_SF1 = 100, 200_000
_FIRST_TABLE = "a_first_step_with_imports"  # sorts first, so its step includes the lazy imports
_TOTAL_NAME = "all tables, whole process"
_TEXT_COPY_OPTIONS = {"csv": "", "csv.gz": "", "tsv": r"FORMAT csv, DELIMITER '\t'", "json": "ARRAY true", "jsonl": ""}
_CONTROL_COLUMNS = {
    "count": "*",
    "distinctCount": "o_custkey",
    "aggregatedTotal": "o_totalprice",
    "absAggregatedTotal": "o_totalprice",
    "hashCrc32": "o_comment",
}
_UPPERCASE_RULE = {"rule": "uppercase", "input": "o_clerk", "output": "clerk", "control_measure": True}
_NESTED_RULES = [
    {"rule": "casting", "input": "legs.price", "output": "legs.amount", "to": "decimal(15,2)"},
    {"rule": "uppercase", "input": "legs.clerk", "output": "legs.upper_clerk"},
]


def measure_features(benchmark: Benchmark) -> Iterator[str]:
    """Yield a row of `benchmark` for each feature, with the columns of `HEADER`."""
    row_counts = (_SMALL_ROW_COUNT, max(benchmark.scale_count(_LARGE_ROW_COUNT_AT_SF1), _SMALL_ROW_COUNT * 10))
    durations = [seconds for row_count in row_counts for seconds in _measure_loads(benchmark, row_count)]
    for name in durations[0]:
        sizes = " and ".join(f"{_get_table_row_count(name, row_count):,}" for row_count in row_counts)
        cells = (f"{seconds[name]:.2f}" for seconds in durations)
        yield format_row(name.removeprefix("a_").replace("_", " "), f"{sizes} rows", *cells)
    yield from _measure_export_and_imports(benchmark, row_counts)


def _measure_loads(benchmark: Benchmark, row_count: int) -> list[dict[str, float]]:
    """Return, for each entry point, the seconds of each feature's load of `row_count` rows, and their total."""
    project = benchmark.prepare_project(
        f"features-{row_count}", lambda project: _define_feature_tables(benchmark, project, row_count)
    )
    names = sorted(path.stem for path in project.root.glob("tables/*"))
    expected_counts = {name: _get_table_row_count(name, row_count) for name in names}
    count_query = " UNION ALL ".join(
        f"SELECT '{name}', count(*) FROM bench.{name}{'_current' if 'scd2' in name else ''}" for name in names
    )

    def measure_entry_point(command: Command) -> dict[str, float]:
        timing = Candidate(project, command).measure_run()
        assert_results_equal(dict(project.query_warehouse(count_query)), expected_counts)
        if table_seconds := timing.metrics.get("table_seconds"):
            seconds = {name: table_seconds[f"bench.{name}"] for name in names}
        else:
            metrics = measure_command(build_api_command("read-step-durations"), project.root).metrics
            seconds = {name: metrics["step_seconds"][f"bench__{name}"] for name in names}
        return seconds | {_TOTAL_NAME: timing.seconds}

    job_command = build_job_command("-m", "etlcraft_dagster.definitions")
    commands = (build_cli_command("run"), job_command, build_api_command("load", "10"))
    return [measure_entry_point(command) for command in commands]


def _measure_export_and_imports(benchmark: Benchmark, row_counts: tuple[int, int]) -> Iterator[str]:
    """Yield the rows of `benchmark` for `export` and each import, with the small and the large of `row_counts`."""
    dataset_counts, table_counts = (1, max(benchmark.scale_count(200), 2)), (1, max(benchmark.scale_count(50), 2))
    rule_counts = [count * import_fixtures.RULES_PER_TABLE for count in table_counts]
    test_counts = [count * import_fixtures.RULES_PER_TABLE for count in dataset_counts]
    projects = [
        _prepare_import_project(benchmark, *counts)
        for counts in zip(row_counts, dataset_counts, table_counts, strict=True)
    ]
    etl_craft_sizes = "{} and {} rules, {:,} and {:,} flags".format(*rule_counts, *row_counts)
    for name, sizes, operands in (
        ("export", "{:,} and {:,} rows".format(*row_counts), "bench.orders output"),
        ("import dbt", "{:,} and {:,} tests".format(*test_counts), import_fixtures.DBT_MANIFEST),
        ("import menas", "{} and {} datasets".format(*dataset_counts), import_fixtures.MENAS_DIRECTORY),
        ("import etl-craft", etl_craft_sizes, import_fixtures.ETL_CRAFT_URL),
    ):
        arguments, cells = f"{name} {operands}".split(), []
        for project in projects:
            process_timing = Candidate(project, build_cli_command(*arguments)).measure_run()
            api_timing = Candidate(project, build_api_command("invoke-cli", *arguments)).measure_run()
            cells += [f"{process_timing.seconds:.2f}", "", f"{api_timing.execution_seconds:.2f}"]
        yield format_row(name, sizes, *cells)


def _get_table_row_count(name: str, project_row_count: int) -> int:
    """Return the row count of the table `name` in the project of size `project_row_count`."""
    if name == _FIRST_TABLE:
        return _SMALL_ROW_COUNT
    return max(project_row_count // 10, _SMALL_ROW_COUNT) if name == "format_xlsx" else project_row_count


def _define_feature_tables(benchmark: Benchmark, project: ProjectDirectory, row_count: int) -> None:
    """Write a table and its input files to `project` for each feature, from `row_count` orders of `benchmark`."""

    def write_input_file(table: str, file_name: str, query: str, copy_options: str = "") -> None:
        export_query(query, project.prepare_path(f"landing/{table}/{file_name}"), copy_options)

    orders = f"FROM {generate_tpch_table(benchmark, 'orders')} LIMIT {row_count}"
    declared_source = {"columns": DECLARED_ORDER_COLUMNS}
    write_input_file(_FIRST_TABLE, "1.csv", f"FROM range({_SMALL_ROW_COUNT})")
    project.define_table(_FIRST_TABLE)

    for file_format, copy_options in {**_TEXT_COPY_OPTIONS, "parquet": ""}.items():
        name = f"format_{file_format.replace('.', '_')}"
        write_input_file(name, f"1.{file_format}", orders, copy_options)
        project.define_table(name, declared_source if file_format in _TEXT_COPY_OPTIONS else {})
    frame = pl.read_parquet(project.root / "landing/format_parquet/1.parquet")
    workbook_frame = frame.head(_get_table_row_count("format_xlsx", row_count))
    workbook_frame.write_excel(project.prepare_path("landing/format_xlsx/1.xlsx"))
    project.define_table("format_xlsx", declared_source)
    european_frame = frame.with_columns(pl.col("o_totalprice").cast(pl.String).str.replace(".", ",", literal=True))
    european_csv = european_frame.write_csv(separator=";", date_format="%d.%m.%Y")
    project.prepare_path("landing/format_utf16_european_csv/1.csv").write_text(european_csv, encoding="utf-16")
    project.define_table("format_utf16_european_csv", declared_source | {"encoding": "utf-16"})

    changed_comment = "if(hash(o_orderkey) % 20 = 0, 'changed', o_comment) AS o_comment"
    disjoint_queries = [f"FROM ({orders}) WHERE o_orderkey % 2 = {remainder}" for remainder in (0, 1)]
    overlapping_queries = [orders, f"SELECT * REPLACE ({changed_comment}) {orders}"]
    for mode in ("append", "scd1", "scd2"):
        name = f"load_{mode}_of_two_files"
        for index, query in enumerate(disjoint_queries if mode == "append" else overlapping_queries):
            write_input_file(name, f"{index}.parquet", query)
        project.define_table(name, key="o_orderkey", load=mode)

    warehouse_query = "SELECT * EXCLUDE (PIPELINE_RUN_ID, SOURCE_FILE) FROM bench.format_parquet"
    project.define_table("source_sql", {"sql": warehouse_query})
    with closing(sqlite3.connect(project.root / "orders.db")) as database, database:
        database.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, total REAL, comment TEXT)")
        rows = execute_sql(f"SELECT o_orderkey, o_totalprice::DOUBLE, o_comment {orders}")
        database.executemany("INSERT INTO orders VALUES (?, ?, ?)", rows)
    project.write_file("etlcraft.yaml", {"connections": {"legacy": "sqlite:///orders.db"}})
    sqlite_source = {"sql": "SELECT * FROM orders", "connection": "legacy", "cursor": "id"}
    project.define_table("source_sqlite", sqlite_source, load="append")

    for control_type, column in _CONTROL_COLUMNS.items():
        project.define_table(
            f"control_{control_type.lower()}",
            {"files": "landing/format_parquet/*"},
            conformance=[_UPPERCASE_RULE],
            controls=[{"name": control_type, "type": control_type, "column": column}],
        )
    leg = "{price: o_totalprice::VARCHAR, clerk: o_clerk}"
    write_input_file("nested_rules", "1.parquet", f"SELECT o_orderkey, [{leg}, {leg}, {leg}] AS legs {orders}")
    project.define_table("nested_rules", conformance=_NESTED_RULES)


def _prepare_import_project(
    benchmark: Benchmark, row_count: int, dataset_count: int, table_count: int
) -> ProjectDirectory:
    """Return a project with `row_count` orders and flags, and with the input of each import."""

    def build_project(project: ProjectDirectory) -> None:
        orders = f"FROM {generate_tpch_table(benchmark, 'orders')} LIMIT {row_count}"
        export_query(orders, project.prepare_path("landing/orders/1.parquet"))
        project.define_table("orders")
        project.run_command(build_api_command("load", "10"))
        import_fixtures.write_dbt_manifest(project, dataset_count)
        import_fixtures.write_menas_exports(project, dataset_count)
        import_fixtures.write_etl_craft_database(project, table_count, flag_count=row_count)

    return benchmark.prepare_project(f"imports-{row_count}", build_project)
