"""The resources `etlcraft`, whose config is a run's options, and `etlcraft_warehouse`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dagster as dg
from dagster_duckdb import DuckDBResource
from pydantic import Field

from etlcraft_dagster import warehouse
from etlcraft_dagster.config import Project
from etlcraft_dagster.orchestration.run_context import RunContext
from etlcraft_dagster.orchestration.translator import DagsterTranslator
from etlcraft_dagster.pipeline.steps import RunOptions
from etlcraft_dagster.sql.execution import Connection

# DuckDB's defaults, which the host project's code expects. `warehouse.connect` disables both for each new connection.
_HOST_SETTINGS = "SET python_enable_replacements = true; SET GLOBAL preserve_insertion_order = true"


class WarehouseResource(DuckDBResource):
    """The project's warehouse. A connection waits for the file lock, and releases it even after an error."""

    project: dg.ResourceDependency[Project]

    @contextmanager
    def get_connection(self) -> Iterator[Connection]:
        with warehouse.connect(self.project, on_wait=dg.get_dagster_logger().info) as connection:
            connection.execute(_HOST_SETTINGS)
            yield connection


class RunResource(dg.ConfigurableResource[RunContext]):
    """The options of one run."""

    force: bool = Field(default=False, description="Evaluate every row, and clear each flag that no longer applies.")
    pipeline_run_id: int | None = Field(
        default=None, description="Run under this id. In external tables, only the rows with this id are evaluated."
    )
    conf: dict[str, str] = Field(default={}, description="Values for session_conf rules. They override etlcraft.yaml.")
    reload: bool = Field(default=False, description="Rebuild the selected tables from their sources.")
    translator: dg.ResourceDependency[DagsterTranslator]

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[RunContext]:
        with ExitStack() as cleanup:
            options = RunOptions(self.force, self.pipeline_run_id, self.conf, self.reload)
            yield RunContext(self.translator, options, cleanup)


def build_resources(translator: DagsterTranslator) -> dict[str, Any]:
    """Return both resources by resource key."""
    project = translator.project
    warehouse_resource = WarehouseResource(database=str(project.warehouse_path), project=project)
    return {
        translator.run_resource_key: RunResource(translator=translator),
        # It has no config, so that run config cannot select another database.
        translator.warehouse_resource_key: dg.ResourceDefinition(lambda _: warehouse_resource, config_schema={}),
    }
