"""A project as a Dagster Component, which `dg` lists and scaffolds."""

import warnings
from typing import Any

import dagster as dg
from pydantic import Field

from etlcraft_dagster.config.project import GITIGNORE, SETTINGS_FILE
from etlcraft_dagster.orchestration import build_definitions

_PROJECT_DIRECTORY = "project"


class _Scaffolder(dg.Scaffolder[Any]):
    def scaffold(self, request: dg.ScaffoldRequest[Any]) -> None:
        dg.scaffold_component(request, {"path": _PROJECT_DIRECTORY})
        root = (request.target_path.parent if request.append else request.target_path) / _PROJECT_DIRECTORY
        (root / "tables").mkdir(parents=True, exist_ok=True)
        (root / SETTINGS_FILE).touch()
        if not (root / ".gitignore").exists():
            (root / ".gitignore").write_text(GITIGNORE)


@dg.scaffold_with(_Scaffolder)
class EtlcraftProject(dg.Component, dg.Model, dg.Resolvable):
    """An etlcraft project: tables that are loaded into DuckDB, conformed, and checked with business rules."""

    path: str = Field(description="The directory that contains etlcraft.yaml, relative to this file.")
    name: str | None = Field(default=None, description="A prefix for every name, to distinguish two projects.")
    pool: str | None = Field(default=None, description="The concurrency pool of each step that uses the warehouse.")
    wave_partitions: bool = Field(default=True, description="Whether to define the partitioned flags assets.")

    def get_asset_spec(self, spec: dg.AssetSpec) -> dg.AssetSpec:
        """Return `spec`. A subclass can override this method to change any attribute except the key."""
        return spec

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        definitions = build_definitions(
            context.path / self.path, name=self.name, pool=self.pool, wave_partitions=self.wave_partitions
        )
        with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
            return definitions.map_asset_specs(func=self.get_asset_spec)
