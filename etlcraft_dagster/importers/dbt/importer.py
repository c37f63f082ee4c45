"""Imports the data tests of a dbt manifest as rules on external tables."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Any

from etlcraft_dagster import warehouse
from etlcraft_dagster.business_rules.compiler.shorthands import get_connection_dialect
from etlcraft_dagster.business_rules.compiler.static_checks import parse_user_queries
from etlcraft_dagster.config import Project, RuleConfig
from etlcraft_dagster.config.audit_columns import ACTIVE_FLAG
from etlcraft_dagster.config.yaml.reader import SourceMap
from etlcraft_dagster.config.yaml.validation_errors import parse_model
from etlcraft_dagster.config.yaml.writer import BlockMapping
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.importers.dbt.manifest import Manifest, Node, read_manifest
from etlcraft_dagster.importers.dbt.shorthands import build_shorthand, format_relation, get_unique_columns
from etlcraft_dagster.importers.subqueries import wrap_query
from etlcraft_dagster.importers.table_files import ImportResult, reserve_rule_name, write_tables
from etlcraft_dagster.sql.identifiers import TableName, find_column_name


def import_dbt(project: Project, manifest_path: Path, connection_name: str | None = None) -> ImportResult:
    """Import the tests in `manifest_path`. `connection_name` holds their tables; None stands for the warehouse."""
    dialect, manifest = get_connection_dialect(project, connection_name, "--connection"), read_manifest(manifest_path)
    if not connection_name and (adapter := manifest.metadata.adapter_type) not in (None, "duckdb"):
        hint = "Add that database to 'connections' in etlcraft.yaml, and pass its name as --connection."
        raise DefinitionError(f"its SQL is compiled for {adapter}.", location=str(manifest_path), hint=hint)
    columns = {} if connection_name else _read_warehouse_columns(project)
    databases = [node.database for node in manifest.relations.values() if not node.is_file]
    built_databases = [node.database for node in manifest.relations.values() if not node.source_name]
    database = next(
        (name for name in databases if not connection_name and str(name).lower() == project.database),
        mode(built_databases or databases or [None]),
    )
    history_tables = {
        node.table_name
        for node in manifest.relations.values()
        if find_column_name(ACTIVE_FLAG, [*node.columns, *columns.get(node.table_name, ())])
    }
    converter = _TestConverter(manifest, dialect, database, history_tables, [])
    nodes = {node.table_name: node for node in reversed(manifest.relations.values()) if not node.is_ephemeral}
    definitions = {}
    for name, tests in converter.group_tests().items():
        key = _select_key([test for test in tests if not converter.find_tested_node(test).is_ephemeral])
        if rules := list(converter.build_rules(tests, key)):
            definitions[name] = {
                "table": str(name),
                "key": key[0] if len(key) == 1 else key,
                # In one task, an exceeded threshold does not block the rules of the other tables.
                "task": manifest.metadata.project_name or "dbt",
                "source": {"external": True, "connection": connection_name},
                # A source on a generated view has the asset key of the table that owns the view.
                "asset_key": None
                if project.find_view_owner(name) and nodes[name].source_name
                else nodes[name].asset_key,
                "rules": rules,
            }
    warnings = [*converter.warnings, *_list_unsupported_checks(manifest)]
    if not connection_name and (missing := [name for name in definitions if name not in columns]):
        warnings.append(
            f"To fix: the warehouse lacks {len(missing):,} of the tested tables, such as {missing[0]}. "
            "Set 'warehouse' in etlcraft.yaml to dbt's database file, and run `dbt build`."
        )
    return write_tables(project, definitions, warnings)


@dataclass(frozen=True)
class _TestConverter:
    manifest: Manifest
    dialect: str
    database: str | None
    """The one database that the rules can read."""
    history_tables: set[TableName]
    """The tables with an ACTIVE_FLAG column. A shorthand would skip their inactive rows, which dbt tests."""
    warnings: list[str]

    def find_tested_node(self, test: Node) -> Node:
        if not (node := self.manifest.find_tested_node(test)):
            raise DefinitionError("it reads no model, seed, snapshot or source.")
        return node

    def group_tests(self) -> dict[TableName, list[Node]]:
        """Return the tests of each table. Those of an ephemeral model belong to the first table that it reads."""
        groups: dict[TableName, list[Node]] = {}
        for test in (node for node in self.manifest.nodes.values() if node.resource_type == "test"):
            try:
                groups.setdefault(self._find_table(test), []).append(test)
            except DefinitionError as error:
                self.warnings.append(f"Skipped the test '{test.name}': {error}")
        return groups

    def build_rules(self, tests: list[Node], key: list[str]) -> Iterator[BlockMapping]:
        """Yield a rule for each of one table's `tests` that the SQL guard accepts."""
        check_names: set[str] = set()
        for test in tests:
            try:
                rule = self._build_rule(test, key)
            except DefinitionError as error:
                reason = " ".join(problem.message for problem in error.problems)
                self.warnings.append(f"Skipped the test '{test.name}': {reason}")
                continue
            if (name := reserve_rule_name(test.name, check_names)) != test.name:
                self.warnings.append(f"Renamed the test '{test.name}' to '{name}': its table already has that name.")
            yield BlockMapping(rule, name=name)

    def _find_table(self, test: Node) -> TableName:
        if not test.config.enabled:
            raise DefinitionError("it is disabled.")
        inputs = self._list_inputs(test)
        for node in inputs:
            if node.is_file:
                raise DefinitionError(f"the source '{node.name}' is a file. Load it as a table of this project.")
            if node.database != self.database:
                raise DefinitionError(f"'{node.name}' is in the database '{node.database}', not '{self.database}'.")
        if not inputs:
            raise DefinitionError("it reads no table.")
        return inputs[0].table_name

    def _list_inputs(self, test: Node) -> list[Node]:
        return list(self.manifest.list_inputs(self.find_tested_node(test), *self.manifest.list_parents(test)))

    def _build_rule(self, test: Node, key: list[str]) -> dict[str, Any]:
        node, inputs = self.find_tested_node(test), self._list_inputs(test)
        if key and not node.is_ephemeral and self.history_tables.isdisjoint(item.table_name for item in inputs):
            with suppress(DefinitionError):
                if shorthand := build_shorthand(self.manifest, test, node, key, self.dialect):
                    return self._validate_rule(test, shorthand, test.config.max_failures)
        return self._validate_rule(test, {"metric": self._build_metric(test, inputs)}, fail_above=0)

    def _build_metric(self, test: Node, inputs: list[Node]) -> dict[str, Any]:
        """Return the metric that is violated if dbt's `fail_calc` on the compiled SQL of `test` meets its condition."""
        if not (sql := test.compiled_code):
            raise DefinitionError("the manifest lacks its compiled SQL. Run `dbt compile`, and import again.")
        for node in inputs:
            sql = sql.replace(node.relation_name, format_relation(node, self.dialect)) if node.relation_name else sql
        config = test.config
        sql += "" if config.limit is None else f"\nlimit {config.limit}"
        if config.max_failures is not None:
            return {"sql": wrap_query("count(*)", sql), "max": config.max_failures}
        has_failed = f"CASE WHEN {config.fail_calc} {config.failure_condition} THEN 1 ELSE 0 END AS has_failed"
        return {"sql": wrap_query(has_failed, sql), "max": 0}

    def _validate_rule(self, test: Node, form: dict[str, Any], fail_above: int | None) -> dict[str, Any]:
        """Return the rule for `test` with the fields in `form`, or raise `DefinitionError` if it is invalid."""
        severity = {"type": "REPORT"} if test.config.is_warning else {"fail_above": fail_above}
        rule = {"name": test.name, "description": test.description or None, **form, **severity}
        parse_user_queries(parse_model(RuleConfig, rule, SourceMap("")), self.dialect)
        return rule


def _select_key(tests: list[Node]) -> list[str]:
    """Return the columns of the strictest uniqueness test among `tests` that covers all rows, or an empty list."""
    generic_tests = [test.test_metadata for test in tests if test.test_metadata and not test.config.where]
    not_null_columns = {
        str(test.arguments.get("column_name")).strip('"') for test in generic_tests if test.name == "not_null"
    }

    def rank_test(test: Node) -> tuple[bool, bool, int]:
        columns = get_unique_columns(test)
        return test.config.is_warning or test.config.max_failures != 0, not not_null_columns >= {*columns}, len(columns)

    candidates = [test for test in tests if get_unique_columns(test) and not test.config.where]
    return get_unique_columns(min(candidates, key=rank_test)) if candidates else []


def _read_warehouse_columns(project: Project) -> dict[TableName, list[str]]:
    if not project.warehouse_path.exists():
        return {}
    with warehouse.connect(project, read_only=True, needs_audit=False) as connection:
        query = "SELECT schema_name, table_name, list(column_name) FROM duckdb_columns() GROUP BY ALL"
        return {TableName(schema, table): names for schema, table, names in connection.execute(query).fetchall()}


def _list_unsupported_checks(manifest: Manifest) -> Iterator[str]:
    for unique_id in manifest.unit_tests:
        yield f"Skipped the unit test '{unique_id.rpartition('.')[2]}': it tests a model's SQL, not its rows."
    for source in manifest.sources.values():
        if any(isinstance(limit, dict) and limit.get("count") for limit in (source.freshness or {}).values()):
            yield f"Skipped the freshness of the source '{source.source_name}.{source.name}': add a 'freshness' rule."
