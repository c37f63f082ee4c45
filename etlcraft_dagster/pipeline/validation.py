"""Finds the errors in a project that no single file shows. Nothing here writes."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from etlcraft_dagster import business_rules
from etlcraft_dagster.business_rules.compiler.shorthands import get_connection_dialect
from etlcraft_dagster.config import Project
from etlcraft_dagster.conformance.mapping.versions import resolve_mapping_version
from etlcraft_dagster.engine_db import EngineDb, remove_inserted_rules
from etlcraft_dagster.errors import DefinitionError, Problem, suggest_name
from etlcraft_dagster.pipeline.dependency_graph import DependencyGraph
from etlcraft_dagster.pipeline.effective_project import try_load_effective_project
from etlcraft_dagster.sql.connections import create_engine
from etlcraft_dagster.sql.parser import parse_query


def validate_before_run(project: Project) -> None:
    """Raise the errors that need no input file or table to detect. An invalid inserted rule fails only its own task."""
    with EngineDb(project) as engine_db:
        engine_db.runs.find_run_id("")  # any read rejects a database that another program owns
    project = remove_inserted_rules(project)
    problems: list[Problem | str] = [*_find_static_problems(project)]
    if problems := [*problems, *business_rules.validate_rules(project, None).problems]:
        raise DefinitionError(*_remove_duplicates(problems))


def validate_project(project: Project) -> tuple[list[Problem | str], list[str]]:
    """Return the errors and warnings of a dry run on empty tables, for the YAML and for inserted rules."""
    from etlcraft_dagster.pipeline.dry_run import run_dry_run

    problems: list[Problem | str] = [*_find_static_problems(project), *_find_invalid_connections(project)]
    warnings = list(map(str, _find_unknown_owners(project)))
    project, engine_db_error = try_load_effective_project(project)
    if isinstance(engine_db_error, DefinitionError):
        problems += engine_db_error.problems
    elif engine_db_error:
        warnings.append(f"Inserted rules were not checked. {engine_db_error}")
    connection, load_problems = run_dry_run(project)
    with connection:
        result = business_rules.validate_rules(project, connection)
    problems += [*load_problems, *result.problems]
    for rule_problems in project.inserted_rule_problems.values():
        problems += rule_problems
    return _remove_duplicates(problems), [*warnings, *map(str, result.warnings)]


def _remove_duplicates(problems: list[Problem | str]) -> list[Problem | str]:
    return list({str(problem): problem for problem in problems}.values())


def _find_static_problems(project: Project) -> Iterator[Problem]:
    for table in project.tables:
        if table.source.sql:
            try:
                parse_query(table.source.sql, get_connection_dialect(project, table.source.connection))
            except DefinitionError as error:
                yield from _locate_problems(error, table.get_location("source", "sql"))
        for index, rule in enumerate(table.conformance):
            if rule.rule == "mapping" and not rule.warehouse_table:
                try:
                    resolve_mapping_version(project, rule)
                except DefinitionError as error:
                    yield from _locate_problems(error, table.get_location("conformance", index, "table"))
    yield from DependencyGraph(project).find_cycles()
    for index, target in enumerate(project.settings.alerts):
        if not _is_http_url(target.webhook.get_secret_value()):
            location = project.get_alert_location(index, "webhook")
            yield Problem("'webhook' must be a URL that starts with https:// or http://.", location)


def _find_unknown_owners(project: Project) -> Iterator[Problem]:
    """Yield a problem for each owner in `alerts` that no table or rule has, and that therefore matches nothing."""
    known_owners = sorted({owner.casefold() for table in project.tables for owner in table.all_owners})
    for index, target in enumerate(project.settings.alerts):
        for owner in (owner for owner in target.owners if owner.casefold() not in known_owners):
            location = project.get_alert_location(index, "owners")
            yield Problem(f"no table or rule has the owner '{owner}'.", location, suggest_name(owner, known_owners))


def _locate_problems(error: DefinitionError, location: str) -> list[Problem]:
    return [problem.add_location(location) for problem in error.problems]


def _find_invalid_connections(project: Project) -> Iterator[Problem]:
    for name, url in project.settings.connections.items():
        try:
            create_engine(url.get_secret_value(), project.root, project.get_location("connections", name))
        except DefinitionError as error:
            yield from error.problems


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname)
