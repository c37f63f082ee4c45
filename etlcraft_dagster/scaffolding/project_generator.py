"""Creates a project, or adds tables to one. No file is ever overwritten."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etlcraft_dagster.config import Project, Settings, Source, Table, load_project
from etlcraft_dagster.config.project import GITIGNORE, SETTINGS_FILE
from etlcraft_dagster.config.yaml.reader import SourceMap
from etlcraft_dagster.config.yaml.validation_errors import parse_model
from etlcraft_dagster.config.yaml.writer import write_new_files
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.scaffolding.file_patterns import SampleGroup, group_samples
from etlcraft_dagster.scaffolding.json_schemas import add_schema_reference, build_missing_schemas
from etlcraft_dagster.sources import SourceFile, find_files
from etlcraft_dagster.sources.discovery import filesystem
from etlcraft_dagster.sources.discovery.patterns import escape_pattern

# A wheel contains a copy of the repository's data/ directory.
_PACKAGED_EXAMPLE = Path(__file__).with_name("example_project")
_REPOSITORY_EXAMPLE = Path(__file__).parents[2] / "data"
_EXAMPLE_GLOBS = ("*.yaml", "*.md", *(f"{name}/**/*.*" for name in ("tables", "mappings", "landing", "friday")))
_DEFAULT_SETTINGS = "# Every setting has a default. ${NAME} reads the environment.\nwarehouse: warehouse.duckdb\n"
_OPTIONAL_FILES = (".gitignore", "README.md")  # a repository usually has its own


def write_example(root: Path) -> list[str]:
    """Write the example project to `root`, or only an existing project's missing schemas. Return the messages."""
    if (root / SETTINGS_FILE).exists():
        return [*_write_files(root, {}), "This is a project already. To add tables, name their sample files."]
    example = _PACKAGED_EXAMPLE if _PACKAGED_EXAMPLE.is_dir() else _REPOSITORY_EXAMPLE
    files = {file.relative_to(example).as_posix(): file for glob in _EXAMPLE_GLOBS for file in example.glob(glob)}
    # Following the example's README copies friday/ into landing/.
    paths = sorted(files.keys() - {f"landing/{file.name}" for file in (example / "friday").iterdir()})
    return _write_files(root, {path: files[path].read_bytes().decode() for path in paths})


def write_tables(root: Path, samples: Sequence[Path], settings: Mapping[str, Any]) -> list[str]:
    """Write a table for each group of `samples`, with the source `settings`. Return the messages for the user."""
    from etlcraft_dagster.scaffolding.table_generator import generate_table  # imports Polars

    parse_model(Source, {"files": "*", **settings}, SourceMap("the command's options"))
    is_new = not (root / SETTINGS_FILE).exists()
    project = Project(root, Settings(), ()) if is_new else load_project(root)
    landing = (root / Path(project.settings.landing).expanduser()).resolve()
    locations = {table.id: table.get_location("table") for table in project.tables}
    contents = {SETTINGS_FILE: _DEFAULT_SETTINGS} if is_new else {}
    messages: list[str] = []
    for group in group_samples(samples, landing):
        name, path = f"raw.{group.table_name}", f"tables/{group.table_name}.yaml"
        if name in locations:
            message = f"{name} exists already, so nothing was written."
            raise DefinitionError(message, location=locations[name], hint=f"Rename the table, or {group.paths[0]}.")
        locations[name] = str(group.paths[0])
        directory = group.directory.relative_to(landing) if group.directory.is_relative_to(landing) else group.directory
        prefix = "" if filesystem.is_remote(project.settings.landing) else escape_pattern(directory.as_posix())
        pattern = Path(prefix, group.pattern).as_posix()
        files, other_files = _find_group_files(root, group)
        contents[path], notes = generate_table(name, files, {"files": pattern, **settings})
        if len(files) > 1:
            notes.append(f"Merged {len(files)} samples into the one table {name}: {_format_names(files)}.")
        if other_files:
            notes.append(f"{pattern} also matches {_format_names(other_files)}, which a run will load too.")
        messages += (f"{path}: {note}" for note in notes)
    return _write_files(root, contents) + messages


def _find_group_files(root: Path, group: SampleGroup) -> tuple[list[SourceFile], list[SourceFile]]:
    """Return the samples of `group` as a run lists them, and the other files that its pattern matches."""
    pattern = f"{escape_pattern(group.directory.as_posix())}/{group.pattern}"
    table = Table.model_validate({"table": "raw.samples", "source": {"files": pattern}})
    files = {os.path.realpath(file.location): file for file in find_files(Project(root, Settings(), ()), table)}
    for path in group.paths:
        if os.path.realpath(path) not in files:
            message = "a run would ignore it as a hidden, temporary or project file."
            raise DefinitionError(message, location=str(path), hint="Rename it.")
    return [files.pop(os.path.realpath(path)) for path in group.paths], list(files.values())


def _format_names(files: Sequence[SourceFile], limit: int = 5) -> str:
    return ", ".join(file.name for file in files[:limit]) + (f" and {len(files) - limit} more" if files[limit:] else "")


def _write_files(root: Path, contents: Mapping[str, str]) -> list[str]:
    """Write `contents` and the missing schemas, and return a message for each file."""
    files = {path: add_schema_reference(path, content) for path, content in contents.items()}
    files |= build_missing_schemas(root) | ({".gitignore": GITIGNORE} if SETTINGS_FILE in files else {})
    files = {path: files[path] for path in files if path not in _OPTIONAL_FILES or not (root / path).exists()}
    write_new_files(root, files)
    return [f"Wrote {path}" for path in files]
