"""Evaluates each rule on its `examples`, in an in-memory warehouse."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import duckdb
from sqlglot import exp
from sqlglot.errors import SqlglotError

from etlcraft_dagster.audit.rule_runs import RuleState
from etlcraft_dagster.business_rules.backends.base import KeyQuery
from etlcraft_dagster.business_rules.backends.cancellation import CancellationToken
from etlcraft_dagster.business_rules.backends.conditions import RuleCondition
from etlcraft_dagster.business_rules.backends.duckdb import DuckDbBackend
from etlcraft_dagster.business_rules.backends.table_schema import UNTYPED
from etlcraft_dagster.business_rules.compiler import shorthands
from etlcraft_dagster.business_rules.compiler.rule_compiler import RuleCompiler, locate_rule_problem
from etlcraft_dagster.business_rules.compiler.static_checks import parse_user_queries
from etlcraft_dagster.business_rules.compiler.validation import validate_rule
from etlcraft_dagster.business_rules.evaluation.scope import RuleEvaluation, Scope
from etlcraft_dagster.business_rules.evaluation.table_level.changes import compute_metric_changes
from etlcraft_dagster.business_rules.results import SqlGuardError
from etlcraft_dagster.config import RuleConfig, Table
from etlcraft_dagster.config.audit_columns import ACTIVE_FLAG, RUN_ID
from etlcraft_dagster.config.models.business_rule import PREDICATE_PREFIX, Examples, Row
from etlcraft_dagster.config.models.column_types import get_duckdb_type
from etlcraft_dagster.config.models.source import Source
from etlcraft_dagster.config.models.table_level_forms import Reference, RowCount
from etlcraft_dagster.errors import DefinitionError, EtlcraftError, Problem, suggest_name, summarize_error
from etlcraft_dagster.sql.execution import Connection, fetch_scalar
from etlcraft_dagster.sql.identifiers import TableName, find_column_name, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal
from etlcraft_dagster.warehouse import Catalog, build_current_rows_query, get_column_types

type _RowsByTable = Mapping[TableName, Sequence[Row]]

_EXAMPLE_TABLE = TableName("main", "etlcraft example")
_INDEX_COLUMN = "etlcraft index"
_DEFAULT_VALUES: Row = {ACTIVE_FLAG.lower(): "Y", RUN_ID.lower(): "1"}
_TYPE_PATTERNS = {
    "BIGINT": r"-?(0|[1-9]\d{0,17})",
    "DOUBLE": r"-?(0|[1-9]\d{0,17})(\.\d+)?",
    "BOOLEAN": r"(?i)true|false",
    "DATE": r"\d{4}-\d\d-\d\d",
    "TIMESTAMP": r"\d{4}-\d\d-\d\d([ T]\d\d:[\d:.]+)?",
}


@dataclass(frozen=True)
class ExampleResult:
    table: str
    rule: str
    example_count: int
    failures: Sequence[Problem]


def run_examples(compiler: RuleCompiler) -> Iterator[ExampleResult]:
    """Yield a result for each rule with examples. `compiler` must use an in-memory warehouse."""
    for table in compiler.project.tables:
        for rule_index, rule in enumerate(table.rules):
            if not (examples := rule.examples):
                continue
            failures = []
            try:
                for field, verb, rows in (("breaks", "misses", examples.breaks), ("passes", "flags", examples.passes)):
                    flagged_indices = _find_flagged_indices(compiler, table, rule, examples, rows) if rows else set()
                    if rule.is_table_level:
                        message = (
                            f"rule '{rule.name}' {verb} the rows listed in '{field}', which are measured together."
                        )
                        if rows and bool(flagged_indices) != (field == "breaks"):
                            failures.append(
                                Problem(message, table.get_location("rules", rule_index, "examples", field))
                            )
                        continue
                    failures += [
                        Problem(
                            f"rule '{rule.name}' {verb} {json.dumps(row, ensure_ascii=False)}, listed in '{field}'.",
                            table.get_location("rules", rule_index, "examples", field, index),
                        )
                        for index, row in enumerate(rows)
                        if (index in flagged_indices) != (field == "breaks")
                    ]
            except (EtlcraftError, duckdb.Error, SqlglotError) as error:
                failures.append(locate_rule_problem(table, rule, Problem(summarize_error(error))))
            yield ExampleResult(table.id, rule.name, len(examples.breaks) + len(examples.passes), failures)


def _find_flagged_indices(
    compiler: RuleCompiler, table: Table, rule: RuleConfig, examples: Examples, rows: Sequence[Row]
) -> set[int]:
    """Return the indices of the `rows` that violate `rule`, when `table` has only `rows` and the `given` rows."""
    project, connection = compiler.project, compiler.connection
    connection.begin()
    try:
        table_rows = (*examples.given.get(table.name, ()), *examples.breaks, *examples.passes)
        for name in dict.fromkeys([table.name, *examples.given, *shorthands.list_rule_inputs(project, table, rule)]):
            _create_fixture(compiler, table, name, {**examples.given, table.name: table_rows})
        for name, fixture_rows in [*examples.given.items(), (table.name, rows)]:
            _insert_rows(connection, name, fixture_rows)
        if shorthands.get_remote_connection_name(table):
            rule = _transpile_to_duckdb(rule, shorthands.get_sql_dialect(project, table))
        if rule.limits:
            return set(range(len(rows))) if _violates_limits(compiler, table, rule, rule.limits) else set()
        columns = f"*, 0 AS {quote_identifier(_INDEX_COLUMN)}"
        connection.execute(f"CREATE TABLE {_EXAMPLE_TABLE.sql} AS SELECT {columns} FROM {table.name.sql} LIMIT 0")
        _insert_rows(connection, _EXAMPLE_TABLE, [{**row, _INDEX_COLUMN: str(index)} for index, row in enumerate(rows)])
        backend = DuckDbBackend(Catalog.read(connection))
        sql = shorthands.build_rule_sql(project, table, rule, backend.get_schema)
        if rule.query:  # it must return the table's key, and not the index
            validate_rule(rule, sql, str(table.name), table.get_rule_key(rule), backend)
        query, key = validate_rule(rule, sql, str(_EXAMPLE_TABLE), [_INDEX_COLUMN], backend, bind=not rule.query)
        key_query = KeyQuery(key, condition=RuleCondition(query, key.schema).build_sql())
        return {index for (index,) in connection.execute(key_query.build_sql()).fetchall()}
    finally:
        connection.rollback()


def _violates_limits(compiler: RuleCompiler, table: Table, rule: RuleConfig, limits: RowCount) -> bool:
    """Return whether the example rows of `table`, as one file without a history, violate the `limits` of `rule`."""
    rule = rule.model_copy(update={rule.form: limits.model_copy(update={"per": "table", "max_change": None})})
    table = table.model_copy(update={"source": Source(external=True), "engine": "duckdb", "rules": (rule,)})
    try:
        compiled = RuleCompiler(compiler.project, compiler.connection).compile_rule(table, rule)
    except SqlGuardError as error:
        raise DefinitionError(*(problem.message for problem in error.problems)) from None
    evaluation = RuleEvaluation(compiled, RuleState(), Scope())
    return bool(compute_metric_changes(compiler.connection, [evaluation], {}, CancellationToken())[0].flagged_count)


def _transpile_to_duckdb(rule: RuleConfig, dialect: str) -> RuleConfig:
    """Return `rule` with its SQL in DuckDB's dialect, and its parameters still written as `:name`."""
    fields = {}
    for field, query in parse_user_queries(rule, dialect).items():
        tree = query.tree.transform(
            lambda node: exp.var(f":{node.name}") if isinstance(node, exp.Placeholder) else node
        )
        fields[field] = tree.sql("duckdb").removeprefix(PREDICATE_PREFIX if field in ("broken_when", "where") else "")
    if limits := rule.limits:
        update: dict[str, object] = {"equals": Reference(sql=fields.pop("equals"))} if rule.reference_sql else {}
        if metric := rule.metric:
            sql = fields["metric"]
            update |= {"sql": sql} if metric.sql else {"value": sql.removeprefix("SELECT ")}
        return rule.model_copy(update={**fields, rule.form: limits.model_copy(update=update)})
    return rule.model_copy(update=fields)


def _create_fixture(compiler: RuleCompiler, table: Table, name: TableName, rows: _RowsByTable) -> None:
    """Make `name` an empty table for its `rows`. A `_current` or `_clean` view without `rows` reads its table."""
    connection, owner = compiler.connection, compiler.project.find_owner(name)
    if name in compiler.catalog and name not in rows:
        return
    catalog = Catalog.read(connection)
    schema = DuckDbBackend(catalog).get_schema(owner.name if owner else name)
    if schema and owner and owner.name != name and name not in rows:
        connection.execute(f"CREATE VIEW {name.sql} AS {build_current_rows_query(catalog, owner.name)}")
        return
    if not schema and shorthands.get_remote_connection_name(table):
        schema = compiler.get_backend(table).get_schema(name)
    if not (
        columns := (schema.declared_types or schema.columns) if schema else _infer_columns(owner, rows.get(name, ()))
    ):
        raise DefinitionError(f"the columns of {name} are not known.", hint="Add a row of it under 'given'.")
    types = {column: "VARCHAR" if dtype == UNTYPED else dtype for column, dtype in columns.items()}
    is_view = f"SELECT 1 FROM duckdb_views() WHERE lower(schema_name || '.' || view_name) = {quote_literal(name.id)}"
    connection.execute(f"""
        CREATE SCHEMA IF NOT EXISTS {quote_identifier(name.schema)};
        DROP {"VIEW" if fetch_scalar(connection, is_view) else "TABLE"} IF EXISTS {name.sql};
        CREATE TABLE {name.sql} ({", ".join(f"{quote_identifier(column)} {dtype}" for column, dtype in types.items())})
    """)


def _infer_columns(table: Table | None, rows: Sequence[Row]) -> dict[str, str]:
    """Return the types for a `table` without files or rows: the declared ones, and others inferred from `rows`."""
    values: dict[str, list[object]] = {}
    for name, value in (item for row in rows for item in row.items()):
        values.setdefault(name.lower(), []).append(value)
    # A file's undeclared columns are strings, unless a conformance rule creates them.
    has_only_strings = table and table.source.files and not table.conformance
    columns = {name: "VARCHAR" if has_only_strings else _infer_type(column) for name, column in values.items()}
    if table:
        columns |= {name.lower(): get_duckdb_type(column.type) for name, column in table.source.columns.items()}
        columns |= {} if table.source.external else {RUN_ID.lower(): "BIGINT"}
        columns |= {ACTIVE_FLAG.lower(): "VARCHAR"} if table.keeps_history else {}
    return columns


def _infer_type(values: list[object]) -> str:
    strings = [str(value) for value in values if value is not None]
    types = (dtype for dtype, pattern in _TYPE_PATTERNS.items() if all(re.fullmatch(pattern, item) for item in strings))
    return next(types, "VARCHAR") if strings else "VARCHAR"


def _insert_rows(connection: Connection, name: TableName, rows: Sequence[Row]) -> None:
    types = get_column_types(connection, name)
    for row in rows:
        if unknown := [column for column in row if not find_column_name(column, types)]:
            raise DefinitionError(f"{name} has no column '{unknown[0]}'.", hint=suggest_name(unknown[0], types))
        values = _DEFAULT_VALUES | {column.lower(): value for column, value in row.items()}
        literals = (f"{_build_literal(values.get(column.lower()))}::{dtype}" for column, dtype in types.items())
        connection.execute(f"INSERT INTO {name.sql} SELECT {', '.join(literals)}")


def _build_literal(value: str | Mapping[str, object] | Sequence[object] | None) -> str:
    if value is None or isinstance(value, str):
        return f"({quote_literal(value)})"
    return f"{quote_literal(json.dumps(value))}::JSON"
