"""The SQL guard: validates a rule's SQL and key against its table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sqlglot import exp

from etlcraft_dagster.business_rules.backends.base import KeyQuery, RuleBackend
from etlcraft_dagster.business_rules.backends.conditions import RuleCondition, references_evaluated_row
from etlcraft_dagster.business_rules.backends.duckdb import DuckDbBackend
from etlcraft_dagster.business_rules.backends.table_schema import RowKey, TableSchema
from etlcraft_dagster.business_rules.compiler.shorthands import add_rows_in_scope
from etlcraft_dagster.business_rules.compiler.static_checks import describe_missing_key, parse_user_queries
from etlcraft_dagster.business_rules.results import SqlGuardError
from etlcraft_dagster.config import RuleConfig
from etlcraft_dagster.errors import DefinitionError, Problem, add_error_location, collect_problems, suggest_name
from etlcraft_dagster.sql.identifiers import TableName
from etlcraft_dagster.sql.parser import Query, parse_query
from etlcraft_dagster.warehouse import Catalog


@dataclass(frozen=True)
class BusinessRule:
    """The input of `check_rule`. `table` is `schema.table`."""

    table: str
    name: str
    sql: str
    key: str | Sequence[str]
    type: str = "REJECT"


def check_rule(rule: BusinessRule, catalog: Catalog) -> None:
    """Raise `SqlGuardError` with all problems of `rule`, unless it can run in the warehouse of `catalog`."""
    key_columns = [rule.key] if isinstance(rule.key, str) else rule.key
    try:
        config = RuleConfig.model_construct(name=rule.name, sql=rule.sql)
        validate_rule(config, rule.sql, rule.table, key_columns, DuckDbBackend(catalog))
    except DefinitionError as error:
        raise SqlGuardError(*(prefix_problem(f"rule '{rule.name}'", problem) for problem in error.problems)) from None


def prefix_problem(subject: str, problem: Problem, location: str = "") -> Problem:
    """Return `problem` as a problem of `subject` at `location`."""
    return Problem(f"{subject}: {replace(problem, hint='')}", location, problem.hint)


def validate_rule(
    config: RuleConfig,
    sql: str,
    table_name: str,
    key_columns: Sequence[str],
    backend: RuleBackend,
    *,
    bind: bool = True,
) -> tuple[Query, RowKey]:
    """Return the parsed `sql` of `config` and the key, or raise `DefinitionError`. With `bind`, `backend` checks it."""
    problems: list[Problem] = []
    query = key = None
    with collect_problems(problems):
        user_queries = parse_user_queries(config, backend.dialect)
        query = parse_query(sql, backend.dialect)
        problems += [describe_unknown_table(name, backend) for name in query.tables if not backend.is_readable(name)]
    with collect_problems(problems):
        key = resolve_key(require_schema(table_name, backend), key_columns)
    if problems or not query or not key:
        raise DefinitionError(*dict.fromkeys(problems))
    if bind:
        if config.where:
            with add_error_location("where"):
                _bind_condition(user_queries["where"], key, backend)
        if config.query:
            _bind_complete_query(user_queries["query"], key, backend)
        _bind_condition(query, key, backend)
        if config.sql or config.broken_when:
            _require_correlation(user_queries[config.form], key.schema, backend)
    return query, key


def _bind_condition(query: Query, key: RowKey, backend: RuleBackend) -> None:
    try:
        backend.bind_query(KeyQuery(key, "1 = 0", condition=RuleCondition(query, key.schema).build_sql()).build_sql())
    except DefinitionError as error:
        problems = dict.fromkeys(find_unknown_columns(query.tree, key.schema, backend))
        raise DefinitionError(*problems or error.problems) from None


def _bind_complete_query(query: Query, key: RowKey, backend: RuleBackend) -> None:
    """Raise unless `query` is valid without the evaluated row, and returns the columns of `key`."""
    schema = key.schema
    query = parse_query(add_rows_in_scope(schema, query.sql), backend.dialect)
    rows = f"FROM ({RuleCondition(query, replace(schema, columns={})).substitute_parameters()}) returned WHERE 1 = 0"
    backend.bind_query(f"SELECT 1 {rows}")
    for column in key.columns:
        if not _is_valid_query(f"SELECT {schema.qualify_column(column, 'returned')} {rows}", backend):
            raise DefinitionError(describe_missing_key(column))


def _require_correlation(query: Query, schema: TableSchema, backend: RuleBackend) -> None:
    """Raise if `query` reads a table, and `backend` resolves all of its names without the evaluated row."""
    if not query.tables or references_evaluated_row(query.tree):
        return
    quoted_names = (column.name for column in query.tree.find_all(exp.Column) if column.this.args.get("quoted"))
    if backend.dialect == "sqlite" and any(map(schema.find_column, quoted_names)):
        return  # SQLite reads an unresolved name in double quotes as a string
    if _is_valid_query(f"SELECT 1 WHERE 1 = 0 AND {RuleCondition(query, schema).build_sql()}", backend):
        raise DefinitionError(
            "it reads no column of the evaluated row 't', so it would flag every row or none.",
            hint="Compare a column with one of 't', use 'query' for a SELECT that returns the violating keys, "
            "or use 'metric' to check the table as a whole.",
        )


def _is_valid_query(sql: str, backend: RuleBackend) -> bool:
    try:
        backend.bind_query(sql)
    except DefinitionError:
        return False
    return True


def resolve_key(schema: TableSchema, columns: Sequence[str]) -> RowKey:
    """Return the key that consists of `columns`, or raise `DefinitionError` if `schema` lacks one of them."""
    if problems := [
        Problem(f"the key '{name}' is not a column of {schema.name}.", hint=suggest_name(name, schema.columns))
        for name in columns
        if not schema.find_column(name)
    ]:
        raise DefinitionError(*problems)
    if not columns:
        raise DefinitionError("it has no key to flag.", hint="Set 'key' to a column.")
    return RowKey(schema, tuple(schema.find_column(name) or name for name in columns))


def require_schema(table_name: str, backend: RuleBackend) -> TableSchema:
    try:
        name = TableName.parse(table_name)
    except ValueError as error:
        raise DefinitionError(f"the table {error}") from None
    if not (schema := backend.get_schema(name)):
        raise DefinitionError(describe_unknown_table(name, backend))
    return schema


def find_unknown_columns(tree: exp.Expr, evaluated_schema: TableSchema, backend: RuleBackend) -> Iterator[Problem]:
    """Yield all unknown columns. A database reports only the first, and in a subquery DuckDB reports the alias."""
    aliases = [alias.name.lower() for alias in tree.find_all(exp.TableAlias)]
    schemas: dict[str, TableSchema | None] = {"t": evaluated_schema}
    for table in tree.find_all(exp.Table):
        if table.db and aliases.count(table.alias.lower()) == 1 and not table.alias_column_names:
            schemas[table.alias.lower()] = backend.get_schema(TableName(table.db, table.name))
    for column in tree.find_all(exp.Column):
        schema = None if column.db or column.is_star else schemas.get(column.table.lower())
        if schema and not schema.find_column(name := column.name):
            yield Problem(f"{schema.name} has no column '{name}'.", hint=suggest_name(name, schema.columns))


def describe_unknown_table(name: TableName, backend: RuleBackend) -> Problem:
    display_name = name.table if name.schema == "main" else ".".join(filter(None, (name.database, str(name))))
    hint = suggest_name(display_name, (str(table) for table in backend.list_tables() if table.table[:4] != "AUD_"))
    return Problem(f"there is no table '{display_name}', or it has not been loaded yet.", hint=hint)
