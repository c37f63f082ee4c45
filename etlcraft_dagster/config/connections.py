"""Opens the databases that the setting `connections` names."""

from contextlib import AbstractContextManager

import sqlalchemy

from etlcraft_dagster.config.project import Project
from etlcraft_dagster.sql.connections import open_engine


def open_database(project: Project, name: str) -> AbstractContextManager[sqlalchemy.Engine]:
    """Return a context manager for an engine on the project's connection `name`."""
    return open_engine(project.settings.connections[name].get_secret_value(), project.root, f"connection '{name}'")
