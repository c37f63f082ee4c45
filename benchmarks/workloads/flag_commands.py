"""Times the commands that read or waive flags, with a million open flags, compared with equivalent plain SQL."""

from collections.abc import Iterator

from benchmarks.data import export_query
from benchmarks.harness import Benchmark, Candidate, ResultReader, create_query_reader
from benchmarks.markdown import PEER_LABELS, format_result_row
from benchmarks.processes import build_cli_command, build_program_command
from benchmarks.project_directory import ProjectDirectory, execute_sql
from benchmarks.workloads.flags import FLAG_COUNT_AT_SF1, RULE, open_flags

_STARTUP_FLAG_COUNT = 10
_FLAGGED_ROWS_QUERY = "FROM audit.open_flags f JOIN bench.orders o ON o.o_orderkey = f.key::BIGINT"
_INSERT_WAIVERS = """INSERT INTO audit.AUD_WAIVERS (BUSINESS_RULE_RESULT_ID, WAIVED_BY, REASON, WAIVED_AT)
    SELECT BUSINESS_RULE_RESULT_ID, 'bench', reason, now() FROM audit.AUD_BUSINESS_RULES_RESULTS JOIN {}
    ON ACTIVE_FLAG = 'Y' AND TARGET_TABLE = "table" AND BUSINESS_RULE_NAME = rule AND BUSINESS_RULE_KEY = key"""
_SINGLE_WAIVER = f"(SELECT 'bench.orders' AS \"table\", '{RULE.name}' AS rule, '1' AS key, 'known' AS reason)"
_CSV_WAIVERS = "read_csv('waivers.csv', all_varchar = true) waivers(\"table\", rule, key, reason)"
_PREVIEW_QUERY = f"""SELECT count(*) FILTER (key IS NULL), count(*) FILTER (o_orderkey IS NULL), count(o_orderkey)
    FROM ({RULE.build_violations_query()}) FULL JOIN audit.open_flags ON o_orderkey = key::BIGINT"""
_REPORT_QUERIES = """
    SELECT target_table, rule, flagged_at::DATE, cleared_at::DATE, waived, count(*), min(key, 10),
        median(epoch(cleared_at - flagged_at)) FROM audit.flags GROUP BY ALL;
    SELECT e.errCode, e.errCol, e.rawValues, count(*) FROM (SELECT unnest(errCol) e FROM bench.orders) GROUP BY ALL
"""
_read_waived_keys = create_query_reader(
    "SELECT count(*), sum(key::BIGINT) FROM audit.open_flags WHERE waived HAVING count(*) > 0"
)


def measure_flag_commands(benchmark: Benchmark) -> Iterator[str]:
    """Yield a row of `benchmark` for each command. Its startup time is its duration in a project with ten flags."""
    flag_count = benchmark.scale_count(FLAG_COUNT_AT_SF1)
    large, small = _prepare_project(benchmark, flag_count), _prepare_project(benchmark, _STARTUP_FLAG_COUNT)

    def compare_command(
        arguments: str, sql: str, read_result: ResultReader, read_sql_result: ResultReader | None = None
    ) -> str:
        command = build_cli_command(*arguments.split())
        timings = benchmark.run_comparison(
            {"process": Candidate(large, command, read_result), "startup": Candidate(small, command)},
            {"sql": lambda: Candidate(large, build_program_command("plain_sql", sql), read_sql_result)},
        )
        workload, timing = f"`{arguments}`, {flag_count:,} open flags", timings["process"]
        startup_seconds = timings["startup"].seconds
        startup = f"{startup_seconds:.2f} s of startup"
        if "sql" not in timings:
            return format_result_row(workload, timing, startup)
        sql_timing = timings["sql"].exclude_startup()
        result = f"{max(timing.seconds - startup_seconds, 0) / sql_timing.seconds:.2f}x the time, plus {startup}"
        return format_result_row(workload, timing, result, PEER_LABELS["sql"], sql_timing)

    def create_count_check(relative_path: str) -> ResultReader:
        return lambda project, _: f"{flag_count:,}" in project.read_file(relative_path)

    first_page_sql = f"SELECT count(*) FROM audit.open_flags; {_FLAGGED_ROWS_QUERY} ORDER BY o_orderkey LIMIT 20"
    yield compare_command("flags", first_page_sql, create_count_check("stdout.log"))
    for file_format, copy_options in (("csv", "FORMAT csv"), ("json", "FORMAT json, ARRAY true")):
        yield compare_command(
            f"flags --format {file_format}",
            f"COPY ({_FLAGGED_ROWS_QUERY}) TO 'output' ({copy_options})",
            _create_key_reader(file_format, "stdout.log"),
            _create_key_reader(file_format, "output"),
        )
    for arguments, waivers in (
        (f"waive bench.orders {RULE.name} 1 --reason known", _SINGLE_WAIVER),
        ("waive --from waivers.csv", _CSV_WAIVERS),
    ):
        yield compare_command(arguments, _INSERT_WAIVERS.format(waivers), _read_waived_keys, _read_waived_keys)
    yield compare_command("preview", _PREVIEW_QUERY, create_count_check("stdout.log"))
    yield compare_command("report", _REPORT_QUERIES, create_count_check("report.html"))


def _prepare_project(benchmark: Benchmark, flag_count: int) -> ProjectDirectory:
    """Return the project of `benchmark` with `flag_count` open flags, all of which waivers.csv lists."""

    def build_project(project: ProjectDirectory) -> None:
        open_flags(benchmark, project, flag_count)
        waivers = f"""SELECT 'bench.orders' AS target_table, '{RULE.name}' AS rule, o_orderkey AS key, 'known' AS reason
            FROM '{project.root}/landing/orders/1.parquet' t WHERE {RULE.definition}"""
        export_query(waivers, project.root / "waivers.csv")

    return benchmark.prepare_project(f"flag-commands-{flag_count}", build_project)


def _create_key_reader(file_format: str, relative_path: str) -> ResultReader:
    """Return a reader of the count and the sum of the keys in the `file_format` file at `relative_path`."""
    query = "SELECT count(*), sum(key::BIGINT) FROM read_{}('{}')"
    return lambda project, _: execute_sql(query.format(file_format, project.root / relative_path))
