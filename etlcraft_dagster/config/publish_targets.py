"""Validates the targets of the setting `publish` against the rest of the project."""

from collections.abc import Iterator
from dataclasses import replace

from etlcraft_dagster.config.audit_columns import AUDIT_SCHEMA
from etlcraft_dagster.config.dagster_names import build_dagster_identifier
from etlcraft_dagster.config.models.settings import PublishTarget
from etlcraft_dagster.config.project import Project
from etlcraft_dagster.errors import DefinitionError, Problem


def find_target_problems(project: Project) -> Iterator[Problem]:
    """Yield the problems of each entry of `publish`."""
    targets = project.settings.publish
    for index, target in enumerate(targets):
        earlier_project = replace(project, settings=project.settings.model_copy(update={"publish": targets[:index]}))
        try:
            problems = list(_find_problems(earlier_project, target))
        except DefinitionError as error:
            problems = list(error.problems)
        yield from (problem.add_location(project.get_location("publish", index)) for problem in problems)


def _find_problems(project: Project, target: PublishTarget) -> Iterator[Problem]:
    """Yield the problems of adding `target` to the targets of `project`."""
    settings, tables = project.settings, project.get_target_tables(target)
    if target.connection and target.connection not in settings.connections:
        yield Problem(settings.describe_unknown_connection(target.connection))
    elif "://" in (target.path or ""):
        yield Problem("'path' must be a local file.", hint="For a database, give a connection's name as 'connection'.")
    elif build_dagster_identifier(target.name) in (build_dagster_identifier(item.name) for item in settings.publish):
        yield Problem(f"'{target.name}' is listed twice.", hint="List all of its tables in one entry.")
    elif target.connection:
        if not settings.connections[target.connection].get_secret_value().startswith("postgres"):
            yield Problem(f"the connection '{target.connection}' is not PostgreSQL.", hint="For a file, give 'path'.")
    elif (path := project.get_target_path(target)) in project.managed_paths:
        yield Problem(f"etlcraft already writes to {target.path}.", hint="Choose another 'path'.")
    elif (database := path.name.partition(".")[0].lower()) in {AUDIT_SCHEMA, *(t.name.schema.lower() for t in tables)}:
        message = f"the file has the name of the schema '{database}', which is ambiguous in DuckDB."
        yield Problem(message, hint="Choose another 'path'.")
    for table in tables:
        if table.source.external and table.source.connection:
            message = f"{table.name} is in another database, so it has no clean view."
            yield Problem(message, hint="Remove it from 'tables'.")
