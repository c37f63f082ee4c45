"""Compiles a project's rules, each for the backend of its table."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property

from sqlglot import exp

from etlcraft_dagster.audit.flags import RuleId
from etlcraft_dagster.business_rules.backends.base import RuleBackend
from etlcraft_dagster.business_rules.backends.conditions import (
    SCOPE_PARAMETER,
    Parameters,
    RuleCondition,
    is_bare_predicate,
)
from etlcraft_dagster.business_rules.backends.duckdb import DuckDbBackend
from etlcraft_dagster.business_rules.backends.table_schema import RowKey, TableSchema
from etlcraft_dagster.business_rules.compiler import metric_queries, shorthands
from etlcraft_dagster.business_rules.compiler.fingerprint import normalize_tokens
from etlcraft_dagster.business_rules.compiler.metric_validation import validate_table_level_rule
from etlcraft_dagster.business_rules.compiler.validation import prefix_problem, require_schema, validate_rule
from etlcraft_dagster.business_rules.results import SqlGuardError
from etlcraft_dagster.config import DefinitionOrigin, Project, RuleConfig, Table
from etlcraft_dagster.config.audit_columns import CLEAN_SUFFIX, CURRENT_SUFFIX, RUN_ID
from etlcraft_dagster.errors import DefinitionError, EtlcraftError, Problem
from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.sql.identifiers import TableName
from etlcraft_dagster.sql.parser import Query, parse_query
from etlcraft_dagster.warehouse import Catalog

TABLE_LEVEL_MARKER = "*"
"""Precedes the key columns of a table-level rule, so that its flags are never taken for those of rows."""


@dataclass(frozen=True, eq=False)
class CompiledRule:
    """A rule that has passed the SQL guard. `query` is its parsed `sql`."""

    table: Table
    config: RuleConfig
    sql: str
    query: Query
    key: RowKey
    backend: RuleBackend
    normalized_tokens: tuple[str, ...]
    reads_table_through_view: bool = field(default=False, kw_only=True)
    """Whether `query` reads the rule's own table through a view, and so may depend on any of its columns."""

    @property
    def name(self) -> str:
        return self.config.name

    @cached_property
    def id(self) -> RuleId:
        return self.table.id, self.name

    @property
    def schema(self) -> TableSchema:
        return self.key.schema

    @property
    def key_columns(self) -> list[str]:
        return [column.lower() for column in self.key.columns]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that invalidates earlier results. It ignores whitespace, comments and case."""
        return self._hash_definition(self.config.type)

    @property
    def reads_only_evaluated_row(self) -> bool:
        tree = self.query.tree
        return is_bare_predicate(tree) and not tree.args["where"].find(exp.Query)

    @property
    def depends_on_scope(self) -> bool:
        """Whether the rule reads `$$rows_in_scope`, so that evaluating a key again may not reproduce its result."""
        return f":{SCOPE_PARAMETER}" in self.sql

    @property
    def tracks_loads(self) -> bool:
        """Whether the ledger records in which loads a key violates this rule."""
        return can_span_loads(self.table, self.schema, self.key_columns)

    def build_condition(self, parameters: Parameters | None = None) -> RuleCondition:
        return RuleCondition(self.query, self.schema, parameters or {})

    def _hash_definition(self, settings: object) -> str:
        definition = json.dumps([self.normalized_tokens, settings, [self.key_columns, self.key.types]])
        return hashlib.sha256(definition.encode()).hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class TableLevelRule(CompiledRule):
    """A `metric`, `row_count` or `freshness` rule. `sql` measures its value, and `key` has its group's columns."""

    reference_backend: RuleBackend
    """Runs the query of `equals`."""

    @property
    def key_columns(self) -> list[str]:
        return [TABLE_LEVEL_MARKER, *super().key_columns]

    @cached_property
    def measure_fingerprint(self) -> str:
        """A hash of what is measured. Unlike `fingerprint`, it survives an edit of the limits."""
        return self._hash_definition(self.config.form)

    @cached_property
    def fingerprint(self) -> str:
        form = getattr(self.config, self.config.form)
        return self._hash_definition(
            [self.config.type, form.model_dump(exclude_defaults=True, exclude={"value", "sql"})]
        )

    @property
    def reads_only_evaluated_row(self) -> bool:
        return False

    @property
    def tracks_loads(self) -> bool:
        return self.config.is_per_file and self.table.is_appended


class RuleCompiler(ExitStack):
    """Compiles the rules of `project`. It keeps connections to other databases open until its block ends."""

    def __init__(self, project: Project, connection: Connection) -> None:
        super().__init__()
        self.project = project
        self.connection = connection
        self.catalog = Catalog.read(connection)
        self._backends: dict[tuple[str, str | None], RuleBackend] = {("duckdb", None): DuckDbBackend(self.catalog)}

    def get_backend(self, table: Table) -> RuleBackend:
        return self._get_backend(table.engine, shorthands.get_remote_connection_name(table))

    def _get_backend(self, engine: str, connection_name: str | None) -> RuleBackend:
        backend_key = engine, connection_name
        if backend_key not in self._backends and connection_name:
            from etlcraft_dagster.business_rules.backends.sqlalchemy import SqlAlchemyBackend

            dialect = shorthands.get_connection_dialect(self.project, connection_name)
            backend = SqlAlchemyBackend(self.project, connection_name, dialect)
            self._backends[backend_key] = self.enter_context(closing(backend))
        elif backend_key not in self._backends:
            from etlcraft_dagster.business_rules.backends.spark import SparkBackend

            self._backends[backend_key] = SparkBackend(self.catalog, self.project)
        return self._backends[backend_key]

    def get_warehouse_schema(self, table: Table) -> TableSchema | None:
        """Return the schema of `table`, or None if it is in another database or has not been loaded."""
        return None if shorthands.get_remote_connection_name(table) else self.get_backend(table).get_schema(table.name)

    def is_loaded(self, table: Table) -> bool:
        return table.source.external or table.name in self.catalog

    def can_evaluate(self, table: Table, config: RuleConfig) -> bool:
        """Return whether `config` has a result. An incremental table does not exist until its first input arrives."""
        counts_missing_table = (config.row_count or config.freshness) and not metric_queries.list_key_columns(config)
        return table.is_overwritten or self.is_loaded(table) or bool(counts_missing_table)

    def compile_rule(self, table: Table, config: RuleConfig, *, bind: bool = True) -> CompiledRule:
        """Raise `SqlGuardError` if `config` is invalid, or another `EtlcraftError` if its database is unreachable."""
        try:
            backend = self.get_backend(table)
            sql = shorthands.build_rule_sql(self.project, table, config, backend.get_schema)
            if config.is_table_level:
                return self._compile_table_level_rule(table, config, sql, bind=bind)
            query, key = validate_rule(config, sql, str(table.name), table.get_rule_key(config), backend, bind=bind)
        except DefinitionError as error:
            raise SqlGuardError(*(locate_rule_problem(table, config, problem) for problem in error.problems)) from None
        return self.create_rule(table, config, sql, query, key)

    def create_rule(self, table: Table, config: RuleConfig, sql: str, query: Query, key: RowKey) -> CompiledRule:
        """Return the row-level rule for `query`, the parsed and validated `sql`."""
        backend, is_remote = self.get_backend(table), shorthands.get_remote_connection_name(table)
        lookups = [name for name in query.tables if not is_remote and not _is_own_name(table, name)]
        tokens = normalize_tokens(query, key.schema, backend)
        is_indirect = table.name in self.catalog.expand_views(lookups)
        return CompiledRule(table, config, sql, query, key, backend, tokens, reads_table_through_view=is_indirect)

    def _compile_table_level_rule(self, table: Table, config: RuleConfig, sql: str, *, bind: bool) -> TableLevelRule:
        backend = reference_backend = self.get_backend(table)
        if config.reference_connection:
            reference_backend = self._get_backend("duckdb", config.reference_connection)
        is_missing = not self.is_loaded(table) and not config.metric
        schema = TableSchema(table.name, table.name.sql, {}) if is_missing else require_schema(str(table.name), backend)
        key = validate_table_level_rule(config, schema, backend, reference_backend, bind=bind)
        query = parse_query(sql, backend.dialect)
        tokens = normalize_tokens(query, schema, backend)
        return TableLevelRule(table, config, sql, query, key, backend, tokens, reference_backend)

    def compile_rules(
        self, tables: Iterable[Table], configs: Iterable[tuple[Table, RuleConfig]]
    ) -> tuple[dict[RuleId, CompiledRule], dict[RuleId, str]]:
        """Return the compiled `configs`, and the error message of each one whose database is unreachable.

        Raise one `SqlGuardError` with the problems of all `configs` and of the Engine DB rules of `tables`.
        """
        problems = [problem for table in tables for problem in self.project.inserted_rule_problems.get(table.id, ())]
        rules, connection_errors = {}, {}
        outages: dict[str | None, str] = {}
        for table, config in configs:
            if (connection_name := shorthands.get_remote_connection_name(table)) not in outages:
                try:
                    rules[table.id, config.name] = self.compile_rule(table, config)
                except SqlGuardError as error:
                    problems += error.problems
                except EtlcraftError as error:
                    connection_errors[table.id, config.name] = str(error)
                    if not config.reference_connection:  # which may be the one that is unreachable
                        outages[connection_name] = str(error)
            if connection_name in outages:
                connection_errors[table.id, config.name] = outages[connection_name]
        if problems:
            raise SqlGuardError(*problems)
        return rules, connection_errors


def _is_own_name(table: Table, name: TableName) -> bool:
    return name in map(table.name.with_suffix, ("", CURRENT_SUFFIX, CLEAN_SUFFIX))


def is_table_level(key_columns: list[str]) -> bool:
    """Return whether the logged `key_columns` are those of a table-level rule."""
    return key_columns[:1] == [TABLE_LEVEL_MARKER]


def can_span_loads(table: Table, schema: TableSchema, key_columns: Iterable[str]) -> bool:
    """Return whether the warehouse's `table` can have current rows from several loads with equal `key_columns`."""
    if table.source.external:
        return not shorthands.get_remote_connection_name(table) and bool(schema.find_column(RUN_ID))
    return table.is_appended or (table.is_merged and not set(key_columns) >= {name.lower() for name in table.key})


def locate_rule_problem(table: Table, config: RuleConfig, problem: Problem) -> Problem:
    """Return `problem` with the name of the rule `config` and the location of its definition."""
    if config.origin is DefinitionOrigin.ENGINE_DB:
        return prefix_problem(f"rule '{config.name}' on {table.name}", problem, "CFG_BUSINESS_RULES")
    index = [rule.name for rule in table.rules].index(config.name)
    location = table.get_location("rules", index, "where" if problem.location == "where" else config.form)
    return prefix_problem(f"rule '{config.name}'", problem, location)
