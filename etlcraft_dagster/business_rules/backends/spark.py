"""Evaluates rules on Spark. Input tables and violating keys are exchanged as Parquet files."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from uuid import uuid4

from sqlglot import exp
from sqlglot.errors import SqlglotError

from etlcraft_dagster.business_rules.backends.base import Conditions, KeyQuery, find_violations_in_one_scan
from etlcraft_dagster.business_rules.backends.cancellation import CancellationToken
from etlcraft_dagster.business_rules.backends.conditions import RuleCondition
from etlcraft_dagster.business_rules.backends.duckdb import DuckDbBackend
from etlcraft_dagster.business_rules.backends.spark_sql import AllowListChecker, translate_query
from etlcraft_dagster.business_rules.backends.table_schema import TableSchema
from etlcraft_dagster.config import Project
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.spark.parquet_view import build_read_parquet_call, get_output_directory, list_stored_files
from etlcraft_dagster.spark.session import SparkError, open_spark_session
from etlcraft_dagster.sql.execution import Connection, create_temp_table, get_query_columns
from etlcraft_dagster.sql.identifiers import TableName, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal
from etlcraft_dagster.sql.parser import Query, parse_query
from etlcraft_dagster.warehouse import Catalog

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_logger = logging.getLogger("etlcraft_dagster.spark.judging")  # the documented name


class SparkBackend(DuckDbBackend):
    """Finds the violations of allow-listed rules on Spark. All else reads the warehouse's view of the Parquet files."""

    def __init__(self, catalog: Catalog, project: Project) -> None:
        super().__init__(catalog)
        self._project = project
        self._fallback_reasons: dict[tuple[TableSchema, str], str | None] = {}
        self._query_fallback_reasons: dict[str, str | None] = {}

    def get_engine(self, cursor: Connection, rule: RuleCondition) -> tuple[str, str | None]:
        if (rule_key := (rule.schema, rule.query.sql)) not in self._fallback_reasons:
            sql = f"SELECT 1 FROM {rule.schema.sql} t WHERE {rule.build_sql(inline=True)}"
            self._set_fallback_reason(rule, _find_unsupported_construct(cursor, sql))
        return "duckdb" if (reason := self._fallback_reasons[rule_key]) else "spark", reason

    def find_violations(self, cursor: Connection, query: KeyQuery, rules: Conditions, token: CancellationToken) -> str:
        if query.key_filter:
            return super().find_violations(cursor, query, rules, token)
        if query.scope and parse_query(f"SELECT 1 WHERE {query.scope}").tables:
            for rule in rules.values():
                self._set_fallback_reason(rule, "Its scope is selected from the ledger.")
        spark_rules = {name: rule for name, rule in rules.items() if self.get_engine(cursor, rule)[0] == "spark"}
        subqueries = []
        if spark_rules:
            try:
                subqueries.append(self._find_on_spark(cursor, query, spark_rules, token))
            except SparkError as error:
                token.raise_if_cancelled()
                if len(spark_rules) > 1:
                    raise  # the wave executor retries each rule alone
                self._set_fallback_reason(spark_rules.popitem()[1], error.problems[0].message)
        if duckdb_rules := {name: rule for name, rule in rules.items() if name not in spark_rules}:
            subqueries.append(super().find_violations(cursor, query, duckdb_rules, token))
        return f"(FROM {' UNION ALL FROM '.join(subqueries)})"

    def fetch_query(self, cursor: Connection, sql: str, columns: Sequence[str], token: CancellationToken) -> str:
        self._query_fallback_reasons[sql] = _find_unsupported_construct(cursor, sql)
        if not self._query_fallback_reasons[sql]:
            try:
                with run_query(self._project, cursor, sql, token.register_cancel_callback) as result:
                    return super().fetch_query(cursor, f"FROM {result}", columns, token)
            except SparkError as error:
                token.raise_if_cancelled()
                self._query_fallback_reasons[sql] = error.problems[0].message
        return super().fetch_query(cursor, sql, columns, token)

    def get_query_engine(self, sql: str) -> tuple[str, str | None]:
        return "duckdb" if (reason := self._query_fallback_reasons[sql]) else "spark", reason

    def _find_on_spark(self, cursor: Connection, query: KeyQuery, rules: Conditions, token: CancellationToken) -> str:
        """Select the violating rows on Spark, and compute their keys and values in DuckDB."""
        schema = query.key.schema
        expressions = parse_query(query.build_select_clause()).tree
        columns = {name: schema.qualify_column(name) for name in _select_columns(expressions, schema.columns)}
        casts = ", ".join(
            f"{value}::{schema.columns[name]} AS {quote_identifier(name)}" for name, value in columns.items()
        )

        def fetch_rows(scan: KeyQuery) -> str:
            indicators = {name: value for name, value in scan.values.items() if name not in query.values}
            sql = replace(scan, values=columns | indicators).build_sql()
            stored_indicators = {name: quote_identifier(name) for name in indicators}
            select = replace(scan, values={**query.values, **stored_indicators}).build_select_clause()
            with run_query(self._project, cursor, sql, token.register_cancel_callback) as result:
                rows = f"SELECT * REPLACE ({casts}) FROM {result} t"
                return scan.serialize_keys(create_temp_table(cursor, f"{select} FROM ({rows}) t"))

        return find_violations_in_one_scan(replace(query, optimize=True), rules, fetch_rows)

    def _set_fallback_reason(self, rule: RuleCondition, reason: str | None) -> None:
        self._fallback_reasons[rule.schema, rule.query.sql] = reason
        if reason:
            _logger.info("DuckDB evaluates a rule on %s. %s", rule.schema.name, reason)


def _find_unsupported_construct(cursor: Connection, sql: str) -> str | None:
    """Return why `sql` might have another result on Spark than in DuckDB, or None if it cannot."""
    collated = cursor.execute("""
        SELECT schema_name, table_name FROM duckdb_tables() WHERE sql ILIKE '% collate %'
        UNION ALL SELECT schema_name, view_name FROM duckdb_views() WHERE sql ILIKE '% collate %'
    """).fetchall()
    try:
        query = parse_query(sql)
        if any(TableName(*name) in query.tables for name in collated):
            return "Spark does not have the collation of a table that it reads."
        tables = {name: get_query_columns(cursor, f"FROM {name.sql}") for name in query.tables}
        AllowListChecker(query.tree, tables).check_query()
    except (SqlglotError, DefinitionError, RecursionError) as error:
        return str(error)
    return None


@contextmanager
def run_query(
    project: Project, cursor: Connection, sql: str, on_start: Callable[[Callable[[], object]], None]
) -> Iterator[str]:
    """Run the DuckDB query `sql` on Spark, and yield a DuckDB table function that reads its result.

    `on_start` receives a function that cancels the Spark job.
    """
    query, tag = parse_query(sql), f"etlcraft_{uuid4().hex}"
    views = {name: f"{tag}_{index}" for index, name in enumerate(query.tables)}
    with open_spark_session(project) as session, ExitStack() as stack:
        directory = stack.enter_context(
            TemporaryDirectory("", "_", get_output_directory(project), ignore_cleanup_errors=True)
        )
        # Outside Spark Connect, only the context's tags can be cancelled from another thread.
        add_tag, remove_tag, cancel_jobs = (
            (session.addTag, session.removeTag, session.interruptTag)
            if project.settings.spark.remote
            else ((context := session.sparkContext).addJobTag, context.removeJobTag, context.cancelJobsWithTag)
        )
        add_tag(tag)
        stack.callback(remove_tag, tag)
        on_start(partial(cancel_jobs, tag))
        for name, view in views.items():
            groups = _group_stored_files(project, cursor, name)
            groups = groups or [[_export_table(cursor, name, query, Path(directory, view))]]
            _read_files(session, groups).createTempView(view)
            stack.callback(session.catalog.dropTempView, view)
        session.sql(translate_query(query.tree, views)).write.parquet(str(Path(directory, "result")))
        yield build_read_parquet_call(list(Path(directory).glob("result/*.parquet")))


def _group_stored_files(project: Project, cursor: Connection, name: TableName) -> list[list[Path]]:
    """Return the files of `name` if it is a Spark table, grouped by the schema digest that ends their directory."""
    table = project.find_owner(name)
    groups: dict[str, list[Path]] = {}
    for file in list_stored_files(table, cursor) if table and table.name == name and table.engine == "spark" else ():
        path = get_output_directory(project) / file
        groups.setdefault(path.parent.name.rpartition("-")[2], []).append(path)
    return list(groups.values())


def _export_table(cursor: Connection, name: TableName, query: Query, path: Path) -> Path:
    """Write the columns of the table `name` that `query` may read to the Parquet file `path`, and return `path`."""
    types = get_query_columns(cursor, f"FROM {name.sql}")
    columns = ", ".join(map(quote_identifier, _select_columns(query.tree, types) or list(types)[:1]))
    cursor.execute(f"COPY (SELECT {columns} FROM {name.sql}) TO {quote_literal(str(path))} (FORMAT parquet)")
    return path


def _select_columns(tree: exp.Expr, column_names: Iterable[str]) -> list[str]:
    """Return the `column_names` that `tree` may read."""
    identifiers = {identifier.name.lower() for identifier in tree.find_all(exp.Identifier)}
    reads_all_columns = any(not isinstance(star.parent, exp.Count) for star in tree.find_all(exp.Star))
    return [name for name in column_names if reads_all_columns or name.lower() in identifiers]


def _read_files(session: "SparkSession", groups: list[list[Path]]) -> "DataFrame":
    """Return the union of the Parquet files in `groups`. The files of one group have the same schema."""
    escape_glob = partial(re.sub, r"[\\*?\[\]{}]", r"\\\g<0>")
    frames = (session.read.parquet(*(escape_glob(str(path)) for path in group)) for group in groups)
    return reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), frames)
