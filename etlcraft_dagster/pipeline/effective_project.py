"""The policy for the effective project, which is the YAML project plus the rules inserted into the Engine DB.

A step calls `EngineDb.load_effective_project` and fails on an error. Code that only describes the project uses this.
"""

from etlcraft_dagster.config import Project
from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.errors import EtlcraftError


def try_load_effective_project(project: Project) -> tuple[Project, EtlcraftError | None]:
    """Return the effective project, or `project` and the error, which the caller must report."""
    try:
        with EngineDb(project) as engine_db:
            return engine_db.load_effective_project(project), None
    except EtlcraftError as error:
        return project, error
