"""Translates a project's tables and rules into Dagster keys, names and selections."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import dagster as dg

from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.config.dagster_names import build_dagster_identifier
from etlcraft_dagster.config.models.settings import PublishTarget
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.orchestration import names
from etlcraft_dagster.pipeline.dependency_graph import DependencyGraph, list_thresholds
from etlcraft_dagster.pipeline.effective_project import try_load_effective_project

PIPELINE = "pipeline"
BUSINESS_RULES = "business_rules"
ALL_WAVES = "all_waves"
RECONCILE_RUNS = "reconcile_runs"
COMPLETE_TASKS_TAG = "etlcraft/complete_tasks"
"""A JSON list of the tasks whose rules a run evaluates even if their checks are not selected."""


@dataclass(frozen=True)
class DagsterTranslator:
    project: Project
    graph: DependencyGraph
    name: str | None = None
    pool: str | None = None
    wave_partitions: bool = True
    has_host: bool = False
    """Whether the definitions may be merged with those of a host project."""
    warning: str | None = None
    """Why the inserted rules have no checks."""

    @classmethod
    def from_project(cls, project: Project, *, name: str | None = None, **options: Any) -> Self:
        """Return the translator of the effective project, or raise `DefinitionError` if the YAML is invalid in Dagster.

        An error in the Engine DB becomes `warning`. It fails the runs that need the Engine DB, not the code location.
        """
        if name and name != build_dagster_identifier(name):
            raise DefinitionError(f"The name '{name}' may contain only letters, digits and '_'.")
        effective_project, engine_db_error = try_load_effective_project(project)
        try:
            graph = _build_valid_graph(effective_project)
        except DefinitionError as error:
            effective_project, graph, engine_db_error = project, _build_valid_graph(project), error
        if warning := engine_db_error and f"Inserted rules have no asset checks. {engine_db_error}":
            logging.getLogger(__name__).warning(warning)
        return cls(effective_project, graph, name, warning=warning or None, **options)

    def add_prefix(self, name: str) -> str:
        """Return the `name` of a job, step, sensor or resource with the project's prefix."""
        return f"{self.name}_{name}" if self.name else name

    @property
    def run_resource_key(self) -> str:
        return self.add_prefix("etlcraft")

    @property
    def warehouse_resource_key(self) -> str:
        return self.add_prefix("etlcraft_warehouse")

    @property
    def resource_keys(self) -> set[str]:
        return {self.run_resource_key, self.warehouse_resource_key}

    def get_asset_key(self, table: Table) -> dg.AssetKey:
        host_path = names.get_host_key_path(table)
        return dg.AssetKey(host_path) if host_path else self._build_key(*names.get_default_key_path(table))

    def get_asset_keys(self, table_ids: Iterable[str]) -> list[dg.AssetKey]:
        return [self.get_asset_key(self.project.get_table(table_id)) for table_id in sorted(table_ids)]

    def get_flags_key(self, table: Table) -> dg.AssetKey:
        return self._build_key(names.FLAGS, *names.get_default_key_path(table))

    def get_mapping_key(self, mapping: str) -> dg.AssetKey:
        return self._build_key(names.MAPPINGS, build_dagster_identifier(mapping.lower()))

    def get_target_key(self, target: PublishTarget) -> dg.AssetKey:
        return self._build_key(names.PUBLISH, build_dagster_identifier(target.name))

    @property
    def target_keys(self) -> list[dg.AssetKey]:
        return list(map(self.get_target_key, self.project.settings.publish))

    def get_check_key(self, table: Table, check_name: str) -> dg.AssetCheckKey:
        return dg.AssetCheckKey(self.get_asset_key(table), check_name)

    def get_check_keys(self, tables: Iterable[Table]) -> list[dg.AssetCheckKey]:
        return [self.get_check_key(table, name) for table in tables for name in names.list_check_names(table)]

    def build_selection(
        self, tables_to_load: Iterable[Table], tables_to_evaluate: Iterable[Table]
    ) -> tuple[list[dg.AssetKey], list[dg.AssetCheckKey]]:
        """Return the assets and checks of a run, including the thresholds directly upstream of `tables_to_load`."""
        tables = [table for table in tables_to_load if not table.source.external]
        upstream_ids = {table_id for table in tables for table_id in self.graph.get_upstream_tables(table)}
        thresholds = [
            self.get_check_key(table, rule.check_name)
            for table in map(self.project.get_table, upstream_ids)
            for rule, _ in list_thresholds(table)
        ]
        checks = dict.fromkeys(self.get_check_keys(tables_to_evaluate) + thresholds)
        return [*map(self.get_asset_key, tables), *self.target_keys], list(checks)

    def _build_key(self, *path: str) -> dg.AssetKey:
        return dg.AssetKey([self.name, *path] if self.name else path)


def _build_valid_graph(project: Project) -> DependencyGraph:
    graph = DependencyGraph(project)
    if problems := [*names.find_name_problems(project), *graph.find_cycles()]:
        raise DefinitionError(*problems)
    return graph
