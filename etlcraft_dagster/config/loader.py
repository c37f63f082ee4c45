"""Finds a project, and reads and validates its YAML files."""

import os
from collections.abc import Iterator
from pathlib import Path

from etlcraft_dagster.config.models.settings import Settings, expand_variables
from etlcraft_dagster.config.models.table import Table
from etlcraft_dagster.config.project import SETTINGS_FILE, Project
from etlcraft_dagster.config.publish_targets import find_target_problems
from etlcraft_dagster.config.yaml.reader import SourceMap, read_yaml
from etlcraft_dagster.config.yaml.validation_errors import parse_model
from etlcraft_dagster.errors import DefinitionError, Problem, collect_problems

_YAML_EXTENSIONS = (".yaml", ".yml")


def find_project() -> Path:
    """Return the directory in `ETLCRAFT_PROJECT`, else the current one if it has `etlcraft.yaml`, else `./data`."""
    if directory := os.environ.get("ETLCRAFT_PROJECT"):
        return Path(directory)
    example = Path("data")
    return example if not Path(SETTINGS_FILE).exists() and (example / SETTINGS_FILE).exists() else Path()


def load_project(path: str | Path | None = None) -> Project:
    """Read the project in the directory `path`. Raise one `DefinitionError` with all of its problems."""
    root = _resolve_root(path)
    if not (root / SETTINGS_FILE).is_file():
        hint = "Change to a project directory, set ETLCRAFT_PROJECT, or create a project with `etlcraft init`."
        raise DefinitionError(f"{root} has no {SETTINGS_FILE}.", hint=hint)
    problems: list[Problem] = []
    settings, settings_map = _read_settings(root, problems)
    tables = []
    for file in sorted(_list_table_files(root, problems)) if os.path.lexists(root / "tables") else ():
        with collect_problems(problems):
            raw_table, source_map = read_yaml(file, file.relative_to(root).as_posix())
            tables.append(parse_model(Table, raw_table, source_map).replace_origin(source_map))
    project = Project(root, settings or Settings(), tuple(tables), settings_source_map=settings_map)
    problems += _find_name_conflicts(project)
    problems += _find_unknown_connections(project) if settings else ()
    problems += find_target_problems(project) if not problems else ()
    if problems:
        raise DefinitionError(*problems)
    return project


def load_project_settings(path: str | Path | None = None) -> Project:
    """Return the project in the directory `path` without reading its tables, which may be invalid."""
    problems: list[Problem] = []
    settings, settings_map = _read_settings(root := _resolve_root(path), problems)
    if problems or not settings:
        raise DefinitionError(*problems)
    return Project(root, settings, (), settings_source_map=settings_map)


def _resolve_root(path: str | Path | None) -> Path:
    return Path(path or find_project()).expanduser().resolve()


def _read_settings(root: Path, problems: list[Problem]) -> tuple[Settings | None, SourceMap]:
    settings, source_map = None, SourceMap(SETTINGS_FILE)
    with collect_problems(problems):
        raw_settings, source_map = read_yaml(root / SETTINGS_FILE, SETTINGS_FILE)
        settings = parse_model(Settings, expand_variables(raw_settings, source_map, problems), source_map)
    return settings, source_map


def _list_table_files(root: Path, problems: list[Problem]) -> Iterator[Path]:
    """Yield the YAML files under `tables/`. An unreadable directory is a problem: skipping it would retire flags."""

    def record_error(error: OSError) -> None:
        problems.append(Problem(f"cannot be read: {error.strerror}.", str(Path(error.filename).relative_to(root))))

    visited = set()
    for parent, directories, names in os.walk(root / "tables", onerror=record_error, followlinks=True):
        visited.add(Path(parent).resolve())
        directories[:] = (
            name for name in directories if name[0] != "." and Path(parent, name).resolve() not in visited
        )
        yield from (Path(parent, name) for name in names if name[0] != "." and name.lower().endswith(_YAML_EXTENSIONS))


def _find_name_conflicts(project: Project) -> Iterator[Problem]:
    database = project.database
    first_definitions: dict[str, Table] = {}
    for table in project.tables:
        name, location = table.name, table.get_location("table")
        if (first := first_definitions.setdefault(table.id, table)) is not table:
            yield Problem(f"{name} is also defined in {first.get_location('table')}.", location, "Keep one.")
        if table.source.external and table.source.connection:
            continue
        if (owner := project.find_view_owner(name)) and not table.source.external:
            yield Problem(f"{name} is the name of a generated view of {owner.name}.", location, "Choose another.")
        if name.database and name.database.lower() != database:
            yield Problem(f"the warehouse is called '{database}', not '{name.database}'.", location, f"Write {name}.")
        if name.schema.lower() == database:
            message = f"the schema '{name.schema}' has the warehouse's name, which is ambiguous in DuckDB."
            yield Problem(message, location, "Rename one.")


def _find_unknown_connections(project: Project) -> Iterator[Problem]:
    for table in project.tables:
        if (name := table.source.connection) and name not in project.settings.connections:
            yield Problem(
                project.settings.describe_unknown_connection(name), table.get_location("source", "connection")
            )
        for index, rule in enumerate(table.rules):
            if (name := rule.reference_connection) and name not in project.settings.connections:
                location = table.get_location("rules", index, rule.form, "equals", "connection")
                yield Problem(project.settings.describe_unknown_connection(name), location)
