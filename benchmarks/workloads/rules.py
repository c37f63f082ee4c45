"""Evaluates business rules on an existing ledger after 1% of new rows arrive, compared with dbt, Soda and others."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from benchmarks import ledgers, sales
from benchmarks.data import export_query, generate_tpch_table
from benchmarks.dbt import FUSION_STORAGE_VERSION, DbtProject
from benchmarks.empty_jobs import create_empty_job_candidate, prepare_default_instance
from benchmarks.environments import install_executable
from benchmarks.harness import Benchmark, Candidate, assert_results_equal, create_query_reader
from benchmarks.markdown import (
    PEER_LABELS,
    format_engine_rows,
    format_growth_row,
    format_process_rows,
    format_result_row,
)
from benchmarks.processes import Timing, build_api_command, build_cli_command, build_job_command, build_program_command
from benchmarks.project_directory import ProjectDirectory, Rows, execute_sql
from benchmarks.sales import HISTORY_PARTITIONS, HISTORY_RUN_ID, KEY_COLUMNS, NEW_RUN_ID, RULES, Rule

_PARENT_TABLES = (*sales.LOOKUP_TABLES, "supplier")


class DataTest(NamedTuple):
    """A check on bench.`table`, as an etlcraft rule and as a dbt test."""

    table: str
    rule_config: dict[str, Any]
    dbt_query: str
    join_columns: str
    """The columns of `dbt_query` that identify the violating rows of `table`."""


def measure_forced_run(benchmark: Benchmark) -> Iterator[str]:
    """Yield the rows of `benchmark` for 20 rules on every row."""

    def check_results(results: dict[str, Any]) -> None:
        if "soda" in results:
            assert_results_equal(results.pop("soda"), {name: count for name, count, _ in results["process"]})
        assert_results_equal(*results.values())

    project = _prepare_daily_project(benchmark)
    candidates, peers = _create_candidates(benchmark, project, "--force")
    peers["soda"] = partial(_create_soda_candidate, project)
    timings = benchmark.run_comparison(candidates, peers, check_results)
    yield from format_process_rows("20 rules, forced", timings, "fusion", "dbt", "soda")
    yield from format_engine_rows("20 rules, forced", timings, "reference")


def measure_daily_run(benchmark: Benchmark) -> Iterator[str]:
    """Yield the rows of `benchmark` for 20 rules on the new rows."""

    def check_results(results: dict[str, Any]) -> None:
        project.restore_snapshot()
        previous_flags = ledgers.summarize_flags(project)
        for name in results.keys() & scoped_peers:
            results[name] = _add_flag_summaries(previous_flags, results[name])
        assert_results_equal(*results.values())

    project = _prepare_daily_project(benchmark)
    candidates, peers = _create_candidates(benchmark, project)
    scoped_tests = [_convert_rule(rule, f"t.PIPELINE_RUN_ID = {NEW_RUN_ID}") for rule in RULES]
    scoped_peers = {
        "dbt-scoped": partial(_create_dbt_candidate, DbtProject(project, "dbt-scoped"), scoped_tests),
        "fusion-scoped": partial(_create_fusion_candidate, benchmark, "scoped", scoped_tests),
    }
    job_command = build_job_command("-m", "etlcraft_dagster.definitions", job_name="business_rules")
    instance_variable = f"DAGSTER_HOME={prepare_default_instance(benchmark).root / '.dagster'}"
    candidates["job"] = ledgers.create_etlcraft_candidate(project, ["env", instance_variable, *job_command])
    candidates["import"] = Candidate(project, [sys.executable, "-c", "import dagster"])
    peers["dagster"] = partial(create_empty_job_candidate, benchmark, "build_daily_checks")
    timings = benchmark.run_comparison(candidates, peers | scoped_peers, check_results)
    yield from format_process_rows("20 rules, 1% new rows", timings, "fusion", "fusion-scoped", "dbt", "dbt-scoped")
    yield from format_engine_rows("20 rules, 1% new rows", timings, "reference", "dbt-scoped")
    remainder = replace(timings["process"], seconds=timings["process"].seconds - timings["import"].seconds)
    workload = "20 rules, 1% new rows, less `import dagster`"
    yield from format_process_rows(workload, timings | {"process": remainder}, "fusion-scoped")
    workload = "20 rules, 1% new rows, `dagster job execute`"
    if "dagster" in timings:
        yield format_growth_row(workload, timings["job"], PEER_LABELS["dagster"], timings["dagster"])
    else:
        yield format_result_row(workload, timings["job"])


def measure_table_scope_run(benchmark: Benchmark) -> Iterator[str]:
    """Yield the row of `benchmark` for a load of the new rows, followed by 15 rules with `scope: table`."""
    tests = _list_table_scope_tests()
    project = prepare_table_scope_project(benchmark, "rules-table-scope", *HISTORY_PARTITIONS)
    timings = benchmark.run_comparison(
        {"process": ledgers.create_etlcraft_candidate(project, build_cli_command("run"))},
        {"fusion": partial(_create_fusion_candidate, benchmark, "table-scope", tests)},
    )
    yield from format_process_rows(f"load 1% new rows, then {len(tests)} rules with `scope: table`", timings, "fusion")


def prepare_table_scope_project(benchmark: Benchmark, name: str, *partitions: str) -> ProjectDirectory:
    """Return the project `name`, whose 15 rules have evaluated `partitions`, and whose new rows are not loaded."""

    def build_project(project: ProjectDirectory) -> None:
        for table in _PARENT_TABLES:
            query = f"FROM {generate_tpch_table(benchmark, table)}"
            export_query(query, project.prepare_path(f"landing/{table}/1.parquet"))
            project.define_table(table, load="append")
        for table, key in KEY_COLUMNS.items():
            rule_configs = [
                test.rule_config | {"scope": "table"} for test in _list_table_scope_tests() if test.table == table
            ]
            project.define_table(table, key=key, load="append", rules=rule_configs)
        sales.link_input_files(benchmark, project, *partitions)
        project.run_command(build_cli_command("run"))
        sales.link_input_files(benchmark, project, "new")

    return benchmark.prepare_project(name, build_project)


def _list_table_scope_tests() -> list[DataTest]:
    return [
        _build_unique_test("orders", "o_orderkey"),
        _build_unique_test("lineitem", "l_id"),
        _build_unique_test("lineitem", "l_orderkey", "l_linenumber"),
        _build_references_test("orders", "o_custkey", "customer", "c_custkey"),
        _build_references_test("lineitem", "l_orderkey", "orders", "o_orderkey"),
        _build_references_test("lineitem", "l_partkey", "part", "p_partkey"),
        _build_references_test("lineitem", "l_suppkey", "supplier", "s_suppkey"),
        *(_convert_rule(rule) for rule in RULES if rule.wave == 2),
    ]


def load_and_evaluate_history(
    benchmark: Benchmark, project: ProjectDirectory, rules: list[Rule], *partitions: str
) -> None:
    """Load the lookup tables and `partitions` into `project` at the scale of `benchmark`, and evaluate `rules`."""
    for table in sales.LOOKUP_TABLES:
        project.query_warehouse(f"CREATE TABLE bench.{table} AS FROM {generate_tpch_table(benchmark, table)}")
    sales.define_tables(project, rules, load="append")
    sales.link_input_files(benchmark, project, *partitions)
    project.run_command(build_api_command("load", HISTORY_RUN_ID))
    project.run_command(build_cli_command("run", "--rules-only"))


def load_new_rows(benchmark: Benchmark, project: ProjectDirectory) -> None:
    """Load the partition `new` into `project` at the scale of `benchmark`, and evaluate no rule."""
    sales.link_input_files(benchmark, project, "new")
    project.run_command(build_api_command("load", NEW_RUN_ID))


def _prepare_daily_project(benchmark: Benchmark) -> ProjectDirectory:
    """Return the project of `benchmark` whose history is evaluated, and whose new rows are only loaded."""

    def build_project(project: ProjectDirectory) -> None:
        load_and_evaluate_history(benchmark, project, RULES, *HISTORY_PARTITIONS)
        ledgers.configure_reference(project, RULES)
        project.run_command(ledgers.build_reference_command(HISTORY_RUN_ID))
        load_new_rows(benchmark, project)

    return benchmark.prepare_project("rules", build_project)


def _create_candidates(
    benchmark: Benchmark, project: ProjectDirectory, *options: str
) -> tuple[dict[str, Candidate], dict[str, Callable[[], Candidate]]]:
    """Return the candidates and the peer factories that evaluate the 20 rules in `project` with `options`."""
    tests = [_convert_rule(rule) for rule in RULES]
    candidates = {
        "process": ledgers.create_etlcraft_candidate(project, build_cli_command("run", "--rules-only", *options)),
        "engine": ledgers.create_etlcraft_candidate(project, build_api_command("evaluate", NEW_RUN_ID, *options)),
    }
    peers = {
        "reference": partial(ledgers.create_reference_candidate, project, NEW_RUN_ID, *options),
        "dbt": partial(_create_dbt_candidate, DbtProject(project, "dbt"), tests),
        "fusion": partial(_create_fusion_candidate, benchmark, "unscoped", tests),
    }
    return candidates, peers


def _add_flag_summaries(*summaries: Rows) -> Rows:
    """Return the flag count and the key sum of each rule, added over `summaries`."""
    flag_counts, key_sums = Counter(), Counter()
    for name, flag_count, key_sum in chain(*summaries):
        flag_counts[name] += flag_count
        key_sums[name] += key_sum
    return [(name, flag_counts[name], key_sums[name]) for name in sorted(flag_counts)]


def _convert_rule(rule: Rule, row_filter: str = "true") -> DataTest:
    """Return the test for `rule`, whose dbt query reads the rows that match `row_filter`."""
    return DataTest(rule.table, rule.build_config(), rule.build_violations_query(row_filter), rule.key)


def _build_unique_test(table: str, *columns: str) -> DataTest:
    """Return the test that `columns` are unique in `table`. Its query is that of dbt's `unique` test."""
    column_list = ", ".join(columns)
    not_null = " AND ".join(f"{column} IS NOT NULL" for column in columns)
    query = f"""SELECT {column_list}, count(*) AS n_records FROM bench.{table} WHERE {not_null}
        GROUP BY {column_list} HAVING count(*) > 1"""
    return DataTest(table, {"name": f"unique_{'_'.join(columns)}", "unique": list(columns)}, query, column_list)


def _build_references_test(table: str, column: str, parent: str, parent_column: str) -> DataTest:
    """Return the test that `table`.`column` is in `parent`.`parent_column`, with dbt's `relationships` query."""
    references = {"column": column, "table": f"bench.{parent}", "to": parent_column}
    query = f"""SELECT {column} FROM bench.{table} LEFT JOIN bench.{parent} ON {column} = {parent_column}
        WHERE {column} IS NOT NULL AND {parent_column} IS NULL"""
    return DataTest(table, {"name": f"references_{parent}", "references": references}, query, column)


def _create_dbt_candidate(dbt_project: DbtProject, tests: list[DataTest]) -> Candidate:
    """Write `tests` to `dbt_project`, and return the candidate that runs them and stores their failures."""
    tests_by_name = {test.rule_config["name"]: test for test in tests}
    config_block = "{{ config(severity='warn') }}\n"
    dbt_project.write_files(
        {f"tests/{name}.sql": config_block + test.dbt_query for name, test in tests_by_name.items()}
    )
    summary_query = " UNION ALL ".join(
        f"""SELECT '{name}', count(*), sum({KEY_COLUMNS[test.table]}) FROM bench.{test.table}
        SEMI JOIN main_dbt_test__audit.{name} USING ({test.join_columns}) HAVING count(*) > 0"""
        for name, test in tests_by_name.items()
    )
    read_failures = create_query_reader(f"{summary_query} ORDER BY 1")
    return dbt_project.create_candidate("test", "--store-failures", read_result=read_failures)


def _create_fusion_candidate(benchmark: Benchmark, name: str, tests: list[DataTest]) -> Candidate:
    """Return the candidate that runs `tests` in the Fusion project `name`, on its own copy of all the rows."""

    def build_warehouse(directory: ProjectDirectory) -> None:
        input_directory = sales.generate_input_files(benchmark)
        statements = [
            f"ATTACH '{directory.warehouse_path}' AS warehouse (STORAGE_VERSION '{FUSION_STORAGE_VERSION}')",
            "USE warehouse",
            "CREATE SCHEMA bench",
        ]
        for table in _PARENT_TABLES:
            statements.append(f"CREATE TABLE bench.{table} AS FROM {generate_tpch_table(benchmark, table)}")
        for table in KEY_COLUMNS:
            history = sales.build_partition_query(input_directory, table, HISTORY_RUN_ID, *HISTORY_PARTITIONS)
            new_rows = sales.build_partition_query(input_directory, table, NEW_RUN_ID, "new")
            statements.append(f"CREATE TABLE bench.{table} AS {history} UNION ALL {new_rows}")
        execute_sql(";".join(statements))

    directory = benchmark.prepare_directory("rules-fusion", build_warehouse)
    return _create_dbt_candidate(DbtProject(directory, name, use_fusion=True), tests)


def _create_soda_candidate(project: ProjectDirectory) -> Candidate:
    """Write a contract for each table to `project`, and return the candidate that verifies them."""

    def build_check(rule: Rule) -> dict[str, Any]:
        # Soda evaluates all the expressions of a table in one scan.
        expression = {"expression": rule.definition.replace("t.", "")}
        definition = expression if rule.wave == 1 else {"query": rule.build_violations_query()}
        return {"failed_rows": {"name": rule.name, "qualifier": rule.name, **definition}}

    def read_counts(_: ProjectDirectory, timing: Timing) -> dict[str, int]:
        return {name: count for name, count in timing.metrics["failed_row_counts"].items() if count}

    connection = {"database": "warehouse.duckdb", "read_only": True}
    project.write_file("soda/source.yml", {"type": "duckdb", "name": "warehouse", "connection": connection})
    for table in KEY_COLUMNS:
        checks = [build_check(rule) for rule in RULES if rule.table == table]
        contract = {"dataset": f"warehouse/bench/{table}", "columns": [], "checks": checks}
        project.write_file(f"soda/{table}.contract.yml", contract)
    return Candidate(project, build_program_command("soda_checks", python=install_executable("soda")), read_counts)
