"""The checks of a rule's definition that need no table."""

import re
from collections.abc import Sequence
from functools import cache

import duckdb
from sqlglot import exp

from etlcraft_dagster.business_rules.backends.conditions import DEFAULT_PARAMETERS, get_clause_names, is_bare_predicate
from etlcraft_dagster.business_rules.compiler.lint import find_lint_errors, is_aggregate
from etlcraft_dagster.config import RuleConfig
from etlcraft_dagster.config.models.business_rule import ROWS_IN_SCOPE, rename_rows_in_scope
from etlcraft_dagster.config.models.table_level_forms import Metric
from etlcraft_dagster.errors import DefinitionError, Problem, add_error_location, suggest_name
from etlcraft_dagster.sql.identifiers import find_column_name
from etlcraft_dagster.sql.parser import Query, parse_query

AGGREGATE_HINT = "Write one, such as avg(t.amount), or use 'sql' for a complete SELECT."


def parse_user_queries(config: RuleConfig, dialect: str, key_columns: Sequence[str] = ()) -> dict[str, Query]:
    """Return the parsed `config.user_queries`, or raise `DefinitionError` if `config` is invalid."""
    if config.pattern:
        _validate_regex(config.pattern.regex, dialect)
    if config.scope == "flagged" and config.reads_rows_in_scope and dialect != "duckdb":
        message = "in another database, $$rows_in_scope cannot include the rows of flagged keys."
        raise DefinitionError(message, hint="Set 'scope' to run or table.")
    queries = {}
    for field, sql in config.user_queries.items():
        with add_error_location("" if field == config.form else field):
            query = queries[field] = _parse_field(field, sql, dialect)
            if config.where and field in ("where", "broken_when") and not is_bare_predicate(query.tree):
                raise DefinitionError("it must be a single condition.", hint="Remove the clauses that follow it.")
    if config.metric:
        _validate_metric(config.metric, queries["metric"].tree, dialect)
    selects = tree.selects if config.query and isinstance(tree := queries["query"].tree, exp.Query) else []
    if selects and all(isinstance(item, exp.Alias | exp.Column) and not item.is_star for item in selects):
        names = [item.output_name for item in selects]
        if missing := [column for column in key_columns if not find_column_name(column, names)]:
            raise DefinitionError(*map(describe_missing_key, missing))
    return queries


def parse_reference(config: RuleConfig, dialect: str) -> Query | None:
    """Return the parsed query of `equals`, if `config` has one, or raise `DefinitionError`."""
    if not config.reference_sql:
        return None
    with add_error_location("equals"):
        query = _parse_field("equals", config.reference_sql, dialect)
        key_count = 1 if config.is_per_file else len(config.group_columns)
        if count_columns(query.tree) not in (None, 1, key_count + 1):
            expected = "one number, or the group's columns and then a number" if key_count else "one number"
            raise DefinitionError(f"it returns {count_columns(query.tree)} columns.", hint=f"Select {expected}.")
        return query


def count_columns(tree: exp.Expr) -> int | None:
    """Return the number of columns that the query `tree` selects, or None if that depends on a table."""
    return len(tree.selects) if isinstance(tree, exp.Query) and not tree.is_star else None


def _validate_metric(metric: Metric, tree: exp.Expr, dialect: str) -> None:
    if count_columns(tree) not in (None, 1):
        raise DefinitionError("it must give one number.", hint="Write a rule for each value.")
    if metric.sql:
        return
    if get_clause_names(tree) != {"expressions"} or isinstance(tree.expressions[0], exp.Alias):
        raise DefinitionError("'value' must be a single expression.", hint=AGGREGATE_HINT)
    if any(table.name == ROWS_IN_SCOPE for table in tree.find_all(exp.Table)):
        raise DefinitionError("'value' cannot read $$rows_in_scope.", hint="Use 'sql', with a complete SELECT.")
    calls = (node for node in tree.find_all(exp.Func) if not isinstance(node.parent, exp.Window))
    # Only another database knows its own aggregate functions.
    if not any(is_aggregate(call) or (isinstance(call, exp.Anonymous) and dialect != "duckdb") for call in calls):
        raise DefinitionError(f"'value' ({metric.value}) is not an aggregate.", hint=AGGREGATE_HINT)


def describe_missing_key(column: str) -> Problem:
    return Problem(f"'query' does not return the key column '{column}'.", hint="Select it, under that name.")


@cache
def _parse_field(field: str, sql: str, dialect: str) -> Query:
    if re.match(r"\s*(where\s|t\.)", sql, re.IGNORECASE):
        raise DefinitionError("the SQL must be a SELECT.", hint="Write 'SELECT 1 WHERE …', or use 'broken_when'.")
    if rename_rows_in_scope(sql) != sql:
        raise DefinitionError(f"'{field}' cannot read $$rows_in_scope.", hint="Use 'query' or 'metric'.")
    query = parse_query(sql, dialect)
    problems = [] if field in ("query", "metric", "equals") else list(dict.fromkeys(find_lint_errors(query.tree)))
    for name in (parameter.name for parameter in query.tree.find_all(exp.Placeholder)):
        if name.lower() not in DEFAULT_PARAMETERS:
            problems.append(Problem(f"the parameter '{name}' is unknown.", hint=suggest_name(name, DEFAULT_PARAMETERS)))
    if problems:
        raise DefinitionError(*problems)
    return query


@cache
def _validate_regex(regex: str, dialect: str) -> None:
    if dialect == "sqlite" and re.search(r"\[:\w+:\]|\\[pPQ]", regex):
        raise DefinitionError("SQLite has no named character classes in 'regex'.", hint="List them, as in [A-Za-z].")
    try:
        with duckdb.connect() as connection:
            connection.execute("SELECT regexp_full_match('', ?)", [regex])
    except duckdb.Error as error:
        message = f"'regex' is not a valid regular expression: {str(error).partition('Error: ')[2]}."
        hint = "Write a backslash before a literal bracket, '*' or '+'. RE2 has no lookarounds or backreferences."
        raise DefinitionError(message, hint=hint) from None
