"""Validates all of a project's rules without evaluating them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from sqlglot import exp

from etlcraft_dagster.business_rules.backends.base import KeyQuery
from etlcraft_dagster.business_rules.compiler import shorthands
from etlcraft_dagster.business_rules.compiler.lint import find_lint_warnings
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule, RuleCompiler, locate_rule_problem
from etlcraft_dagster.business_rules.compiler.static_checks import parse_reference, parse_user_queries
from etlcraft_dagster.business_rules.flags.clean_view import refresh_clean_view
from etlcraft_dagster.config import Project, RuleConfig, Table
from etlcraft_dagster.errors import DefinitionError, EtlcraftError, Problem
from etlcraft_dagster.sql.execution import Connection

_NESTED_LOOP = re.compile(r"NESTED.LOOP.JOIN|BLOCKWISE.NL.JOIN", re.IGNORECASE)


@dataclass
class ValidationResult:
    """The `problems` that would fail a run, and `warnings` about what may be slow or unintended."""

    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)


def validate_rules(project: Project, dry_run_connection: Connection | None) -> ValidationResult:
    """Validate each rule's SQL, and also its tables and columns if `dry_run_connection` has them."""
    result, parsed_rules = ValidationResult(), []
    for table in project.tables:
        dialect = shorthands.get_sql_dialect(project, table)
        for config in table.active_rules:
            try:
                parse_user_queries(config, dialect, table.get_rule_key(config))
                connection_name = config.reference_connection
                parse_reference(
                    config, shorthands.get_connection_dialect(project, connection_name) if connection_name else dialect
                )
                parsed_rules.append((table, config))
            except DefinitionError as error:
                result.problems += [locate_rule_problem(table, config, problem) for problem in error.problems]
    if dry_run_connection:
        # With statistics, DuckDB would optimize away every join on the dry run's empty tables.
        dry_run_connection.execute("SET disabled_optimizers = 'statistics_propagation'")
        with RuleCompiler(project, dry_run_connection) as compiler:
            for table in project.tables:
                refresh_clean_view(compiler, table)
            _compile_rules(compiler, parsed_rules, result)
    return result


def _compile_rules(compiler: RuleCompiler, configs: list[tuple[Table, RuleConfig]], result: ValidationResult) -> None:
    """Compile `configs`, and append their problems and warnings to `result`."""
    project = compiler.project
    unreachable_connections: set[str | None] = set()
    schema_warnings = []
    for table, config in configs:
        connection_name = shorthands.get_remote_connection_name(table)
        inputs = () if connection_name else (table.name, *shorthands.list_rule_inputs(project, table, config))
        if missing := [name for name in inputs if name not in compiler.catalog and project.find_owner(name)]:
            message = f"the columns of {missing[0]} are not known yet, so rules that read it were checked only in part."
            schema_warnings.append(Problem(message, table.get_location("rules")))
        elif connection_name not in unreachable_connections:
            try:
                warnings = _find_warnings(compiler.connection, compiler.compile_rule(table, config))
                result.warnings += [locate_rule_problem(table, config, warning) for warning in warnings]
            except EtlcraftError as error:
                result.problems += error.problems
                if not isinstance(error, DefinitionError) and not config.reference_connection:
                    unreachable_connections.add(connection_name)
    result.warnings += dict.fromkeys(schema_warnings)


def _find_warnings(connection: Connection, rule: CompiledRule) -> Iterator[Problem]:
    def is_nullable(select: exp.Select, column: exp.Column) -> bool:
        sources = {(table.db.lower(), table.name.lower()) for table in select.find_all(exp.Table)}
        query = "SELECT lower(COLUMNS('^(schema|table|column)_name$')) FROM duckdb_columns() WHERE NOT is_nullable"
        not_null_columns = connection.execute(query).fetchall()
        return not any((*source, column.name.lower()) in not_null_columns for source in sources)

    user_queries = parse_user_queries(rule.config, rule.backend.dialect)
    for field_name, query in user_queries.items():
        yield from find_lint_warnings(
            query.tree, is_nullable, is_correlated=field_name in ("sql", "broken_when", "where")
        )
    has_user_join = rule.config.query or any(query.tables for query in user_queries.values())  # shorthands use equality
    if has_user_join and not shorthands.get_remote_connection_name(rule.table) and not rule.config.is_table_level:
        sql = KeyQuery(rule.key).replace_rule(rule.build_condition()).build_sql()
        if _NESTED_LOOP.search(str(connection.execute(f"EXPLAIN (FORMAT json) {sql}").fetchall())):
            yield Problem(
                "it is planned as a nested loop, whose time grows with the product of the table sizes.",
                hint="Join its tables to t with an equality, and split an OR into a UNION ALL.",
            )
