"""Conforms and loads TPC-H's `lineitem` with twelve rules, compared with PySpark and one CREATE TABLE AS."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.data import export_query, generate_tpch_table
from benchmarks.environments import install_executable
from benchmarks.harness import Benchmark, Candidate, assert_results_equal, create_query_reader
from benchmarks.markdown import format_engine_rows, format_growth_row, format_process_rows
from benchmarks.processes import BenchmarkError, build_api_command, build_cli_command, build_program_command
from benchmarks.project_directory import ProjectDirectory, execute_sql

_MONEY_TYPE = "decimal(15,2)"
_COLUMNS = {
    **dict.fromkeys(("l_orderkey", "l_partkey", "l_suppkey"), "bigint"),
    "l_linenumber": "integer",
    "units_text": "string",
    **dict.fromkeys(("l_extendedprice", "l_discount", "l_tax"), _MONEY_TYPE),
    **dict.fromkeys(("l_returnflag", "l_linestatus"), "string"),
    "l_shipdate": "date",
    "due_text": "string",
    "l_receiptdate": "date",
    **dict.fromkeys(("l_shipinstruct", "l_shipmode", "l_comment"), "string"),
}
# The hash bucket selects 1.1% of the rows to fail a cast or a mapping, and 5% to have no receipt date.
_RAW_EXPRESSIONS = {
    "units_text": "if(bucket < 3, 'n/a', l_quantity::INTEGER::VARCHAR)",
    "due_text": "if(bucket BETWEEN 2 AND 5, '1996-02-30', l_commitdate::VARCHAR)",
    "l_shipmode": "if(bucket BETWEEN 6 AND 8, 'PIGEON', l_shipmode)",
    "l_suppkey": "if(bucket BETWEEN 9 AND 10, 0, l_suppkey)",
    "l_receiptdate": "if(bucket >= 950, NULL, l_receiptdate)",
    "l_shipinstruct": "nullif(l_shipinstruct, 'NONE')",
}


def _build_mapping_rule(table: str, join: dict[str, str], outputs: dict[str, str]) -> dict[str, Any]:
    """Return the rule that joins version 1 of the mapping `table` on `join`, and adds `outputs`."""
    return {"rule": "mapping", "table": table, "version": 1, "join": join, "outputs": outputs}


_RULES = [
    {"rule": "casting", "input": "units_text", "output": "units", "to": "integer"},
    {"rule": "casting", "input": "due_text", "output": "due", "to": "date"},
    _build_mapping_rule("modes", {"l_shipmode": "mode"}, {"carrier": "carried_by"}),
    _build_mapping_rule("suppliers", {"l_suppkey": "s_suppkey"}, {"supplier": "s_name"}),
    {"rule": "uppercase", "input": "l_comment", "output": "comment_upper"},
    {"rule": "concatenation", "inputs": ["l_orderkey", "l_linenumber"], "separator": "-", "output": "line_ref"},
    {"rule": "coalesce", "inputs": ["l_receiptdate", "l_shipdate"], "output": "settled"},
    {"rule": "fill_nulls", "input": "l_shipinstruct", "value": "NONE", "output": "instructions"},
    {"rule": "literal", "output": "origin", "value": "tpch"},
    {"rule": "negation", "input": "l_extendedprice", "output": "credit"},
    {"rule": "single_column", "input": "l_partkey", "alias": "id", "output": "part"},
    {"rule": "drop", "column": "l_tax"},
]
_CREATE_TABLE_AS = """
    CREATE TEMP MACRO build_error(error_type, code, message, output, raw_value, pairs) AS {{
        errType: error_type, errCode: code, errMsg: 'Conformance Error - ' || message || ' conformance rule',
        errCol: output, rawValues: [raw_value::VARCHAR],
        mappings: pairs::STRUCT(mappingTableColumn VARCHAR, mappedDatasetColumn VARCHAR)[]
    }};
    CREATE TEMP MACRO build_cast_error(output, raw_value) AS
        build_error('confCastError', 'E00003', 'Null returned by casting', output, raw_value, []);
    CREATE TEMP MACRO build_mapping_error(output, raw_value, mapping_column, source_column) AS
        build_error('confMapError', 'E00001', 'Null produced by mapping', output, raw_value,
            [(mapping_column, source_column)]);
    CREATE TABLE bench.lineitem AS
    SELECT l.* EXCLUDE (l_tax), carried_by AS carrier, s_name AS supplier, upper(l_comment) AS comment_upper,
        l_orderkey || '-' || l_linenumber AS line_ref, coalesce(l_receiptdate, l_shipdate) AS settled,
        coalesce(l_shipinstruct, 'NONE') AS instructions, 'tpch' AS origin, -l_extendedprice AS credit,
        {{id: l_partkey}} AS part,
        CASE WHEN units IS NULL OR due IS NULL OR mode IS NULL OR s_suppkey IS NULL THEN list_filter([
            CASE WHEN units IS NULL AND units_text IS NOT NULL THEN build_cast_error('units', units_text) END,
            CASE WHEN due IS NULL AND due_text IS NOT NULL THEN build_cast_error('due', due_text) END,
            CASE WHEN mode IS NULL THEN build_mapping_error('carrier', l_shipmode, 'mode', 'l_shipmode') END,
            CASE WHEN s_suppkey IS NULL THEN build_mapping_error('supplier', l_suppkey, 's_suppkey', 'l_suppkey') END
        ], lambda e: e IS NOT NULL) ELSE [] END AS errCol
    FROM (SELECT *, TRY_CAST(units_text AS INTEGER) AS units, TRY_CAST(due_text AS DATE) AS due FROM {relation}) l
    LEFT JOIN 'mappings/modes/v1.parquet' ON mode = l_shipmode
    LEFT JOIN 'mappings/suppliers/v1.parquet' ON s_suppkey = l_suppkey
"""
_CONFORMED_COLUMNS = """units, due, carrier, supplier, comment_upper, line_ref, settled, instructions, origin,
    credit::DECIMAL(18, 2), part, errCol"""
_DIGEST_QUERY = f"""SELECT count(*), count(*) FILTER (len(errCol) > 0),
    sum(hash({", ".join(name for name in _COLUMNS if name != "l_tax")}, {_CONFORMED_COLUMNS})) FROM """
_read_table_digest = create_query_reader(_DIGEST_QUERY + "bench.lineitem")


def measure_parquet_load(benchmark: Benchmark) -> Iterator[str]:
    """Return the rows of `benchmark` for a load from Parquet."""
    return _compare_with_peers(benchmark, "parquet")


def measure_csv_load(benchmark: Benchmark) -> Iterator[str]:
    """Return the rows of `benchmark` for a load from CSV."""
    return _compare_with_peers(benchmark, "csv")


def measure_spark_load(benchmark: Benchmark) -> Iterator[str]:
    """Yield the row of `benchmark` for a load from Parquet with `engine: spark`."""
    if not find_spec("pyspark"):
        raise BenchmarkError("`engine: spark` requires the spark extra: pip install -e '.[spark]'")
    project = _prepare_project(benchmark, "parquet", engine="spark")
    timings = benchmark.run_comparison(
        {"process": Candidate(project, build_cli_command("run"), _read_table_digest)},
        {"pyspark": lambda: _create_pyspark_candidate(project, "parquet")},
    )
    yield from format_process_rows("conform and load on Spark", timings, "pyspark")


def measure_tenfold_scale(benchmark: Benchmark) -> Iterator[str]:
    """Yield a row for each file format that compares a load at ten times the scale of `benchmark` with one at 1x."""
    multipliers = {"small": 1, "large": 10}

    def check_results(results: dict[str, Any]) -> None:
        for name, multiplier in multipliers.items():
            relation = _build_bucketed_relation(benchmark, multiplier)
            expected = execute_sql(f"SELECT count(*), count(*) FILTER (bucket <= 10) FROM {relation}")
            assert_results_equal(results[name], expected)

    read_counts = create_query_reader("SELECT count(*), count(*) FILTER (len(errCol) > 0) FROM bench.lineitem")
    for file_format in ("parquet", "csv"):
        candidates = {
            name: Candidate(_prepare_project(benchmark, file_format, multiplier), build_cli_command("run"), read_counts)
            for name, multiplier in multipliers.items()
        }
        timings = benchmark.run_comparison(candidates, check_results=check_results)
        workload = f"load from {file_format} at SF{benchmark.scale * 10:g}"
        yield format_growth_row(workload, timings["large"], f"SF{benchmark.scale:g}", timings["small"])


def _compare_with_peers(benchmark: Benchmark, file_format: str) -> Iterator[str]:
    """Yield the rows of `benchmark` that compare a load from `file_format` with PySpark and plain SQL."""
    project = _prepare_project(benchmark, file_format)
    relation = f"'{_get_input_path(file_format)}'"
    if file_format == "csv":
        relation = f"read_csv({relation}, header = true, auto_detect = false, columns = {_COLUMNS})"
    sql_command = build_program_command("plain_sql", _CREATE_TABLE_AS.format(relation=relation))
    timings = benchmark.run_comparison(
        {
            "process": Candidate(project, build_cli_command("run"), _read_table_digest),
            "engine": Candidate(project, build_api_command("load", "10"), _read_table_digest),
        },
        {
            "sql": lambda: Candidate(project, sql_command, _read_table_digest),
            "pyspark": lambda: _create_pyspark_candidate(project, file_format),
        },
    )
    [(row_count,)] = execute_sql(f"SELECT count(*) FROM {generate_tpch_table(benchmark, 'lineitem')}")
    workload = f"conform and load {row_count:,} rows from {file_format}"
    yield from format_process_rows(workload, timings, "pyspark", "sql")
    yield from format_engine_rows(workload, timings, "sql")


def _create_pyspark_candidate(project: ProjectDirectory, file_format: str) -> Candidate:
    """Return the native PySpark candidate for the `file_format` input of `project`."""
    schema = ", ".join(f"{name} {column_type}" for name, column_type in _COLUMNS.items())
    python = install_executable("spark")
    command = build_program_command("pyspark_load", _get_input_path(file_format), schema, python=python)
    return Candidate(project, command, create_query_reader(_DIGEST_QUERY + f"'{project.root}/output/*.parquet'"))


def _prepare_project(
    benchmark: Benchmark, file_format: str, scale_multiplier: int = 1, **fields: str
) -> ProjectDirectory:
    """Return the project that loads `file_format`, at `scale_multiplier` times the scale, with the table `fields`."""

    def build_project(project: ProjectDirectory) -> None:
        project.link_file(_get_input_path(file_format), _generate_input_file(benchmark, file_format, scale_multiplier))
        modes = "unnest(['AIR', 'FOB', 'MAIL', 'RAIL', 'REG AIR', 'SHIP', 'TRUCK']) modes(mode)"
        suppliers = generate_tpch_table(benchmark, "supplier", scale_multiplier)
        for name, query in (
            ("modes", f"SELECT mode, 'by ' || lower(mode) AS carried_by FROM {modes}"),
            ("suppliers", f"SELECT s_suppkey, s_name FROM {suppliers}"),
        ):
            export_query(query, project.prepare_path(f"mappings/{name}/v1.parquet"))
        source = {"columns": _COLUMNS} if file_format == "csv" else {}
        project.define_table("lineitem", source, conformance=_RULES, **fields)

    name = "-".join(["load", file_format, *fields.values(), f"x{scale_multiplier}"])
    return benchmark.prepare_project(name, build_project)


def _get_input_path(file_format: str) -> str:
    """Return the path of the `file_format` input file, relative to the project."""
    return f"landing/lineitem/lineitem.{file_format}"


def _generate_input_file(benchmark: Benchmark, file_format: str, scale_multiplier: int) -> Path:
    """Generate the raw rows in `file_format` at `scale_multiplier` times the scale, and return the file's path."""
    columns = ", ".join(f"{_RAW_EXPRESSIONS.get(name, name)} AS {name}" for name in _COLUMNS)
    file_name = f"lineitem.{file_format}"

    def generate_file(directory: ProjectDirectory) -> None:
        relation = _build_bucketed_relation(benchmark, scale_multiplier)
        export_query(f"SELECT {columns} FROM {relation}", directory.root / file_name)

    return benchmark.prepare_data(f"lineitem-{file_format}-{scale_multiplier}", generate_file) / file_name


def _build_bucketed_relation(benchmark: Benchmark, scale_multiplier: int) -> str:
    """Return a subquery of `lineitem` at `scale_multiplier` times the scale, with a hash `bucket` from 0 to 999."""
    line_items = generate_tpch_table(benchmark, "lineitem", scale_multiplier)
    return f"(SELECT *, hash(l_orderkey * 8 + l_linenumber) % 1000 AS bucket FROM {line_items})"
