"""Imports the datasets and mapping tables that Menas exported."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from etlcraft_dagster.config import Project
from etlcraft_dagster.config.models.mapping_table import MAPPINGS_DIRECTORY
from etlcraft_dagster.config.yaml.writer import BlockMapping, dump_yaml, sanitize_file_name, write_new_files
from etlcraft_dagster.conformance.mapping.versions import list_mapping_versions
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.importers.menas.expressions import build_filter_sql, parse_default_value
from etlcraft_dagster.importers.menas.models import Dataset, Exports, MappingTable, read_exports
from etlcraft_dagster.importers.menas.rules import RuleTranslator, sanitize_directory_name, sanitize_mapping_name
from etlcraft_dagster.sql.identifiers import TableName

_SCHEMA = "menas"

type _MappingVersions = list[tuple[str, int]]


class _OutputFile(NamedTuple):
    path: str
    definition: dict[str, Any]
    heading: str
    warnings: list[str]
    """The differences from Menas, which are also written into the file as comments."""


def import_menas(project: Project, directory: Path) -> tuple[list[str], list[str]]:
    """Import the exports in `directory`, and return the written paths and the warnings.

    If any output file exists with different content, no file is written.
    """
    exports = read_exports(directory)
    files = [_build_table_file(project, dataset, exports) for dataset in exports.datasets.values()]
    rules = [rule for file in files for rule in file.definition["conformance"]]
    used_versions = list(dict.fromkeys((rule["table"], rule["version"]) for rule in rules if rule["rule"] == "mapping"))
    files += [file for table in exports.mapping_tables.values() for file in _build_mapping_files(table, used_versions)]
    contents: dict[str, str] = {}
    for file in files:
        if file.path in contents:
            raise DefinitionError(f"Two exports would both be written to {file.path}.", hint="Rename one of them.")
        contents[file.path] = dump_yaml(file.definition, "\n".join([file.heading, *file.warnings]))
    write_new_files(project.root, contents)
    warnings = [f"{file}: skipped, because it is not a Menas export." for file in exports.skipped_files]
    warnings += [f"{file.path}: {warning}" for file in files for warning in file.warnings]
    return list(contents), [*warnings, *_list_manual_steps(project, exports, rules, used_versions)]


def _build_table_file(project: Project, dataset: Dataset, exports: Exports) -> _OutputFile:
    name, path = TableName(_SCHEMA, dataset.name), f"tables/{_SCHEMA}/{sanitize_file_name(dataset.name)}.yaml"
    if (existing := project.find_owner(name)) and not existing.get_location().startswith(f"{path}:"):
        message = f"{name} already exists, so nothing was written."
        raise DefinitionError(message, location=existing.get_location("table"), hint="Rename or remove that table.")
    schema = exports.schemas.get(dataset.schema_name.lower())
    translator = RuleTranslator(schema)
    rules, warnings = translator.translate_rules(dataset.conformance), translator.warnings
    if not schema and any(rule["rule"] == "drop" for rule in rules):
        warnings.append(f"The schema '{dataset.schema_name}' was not exported, so no drop rule was checked.")
    if properties := ", ".join(f"{key}={value}" for key, value in dataset.properties.items()):
        warnings.append(f"Skipped the dataset's properties: {properties}.")
    definition = {
        "table": str(name),
        "description": dataset.description or None,
        "source": BlockMapping(files=_build_files_pattern(dataset)),
        "casts": "spark",
        "conformance": rules,
    }
    heading = f"From the Menas dataset {dataset.name} ({dataset.hdfs_path}, published to {dataset.hdfs_publish_path})."
    return _OutputFile(path, definition, heading, warnings)


def _build_files_pattern(dataset: Dataset) -> str:
    return f"landing/{sanitize_directory_name(dataset.name)}/*.parquet"


def _build_mapping_files(table: MappingTable, used_versions: _MappingVersions) -> Iterator[_OutputFile]:
    name, warnings, defaults, condition = sanitize_mapping_name(table.name), [], BlockMapping(), None
    for default in table.default_mapping_value:
        try:
            defaults[default.column_name] = parse_default_value(default.value)
        except DefinitionError as error:
            warnings.append(f"Skipped the default for '{default.column_name}': {error}. Add its value to 'defaults'.")
    try:
        condition = table.filter and build_filter_sql(table.filter)
    except DefinitionError as error:
        warnings.append(f"Skipped the table's filter: {error}. Add it as 'filter'.")
    if not table.filter:
        warnings.append("Menas does not export a mapping table's own filter. If this one has one, add it as 'filter'.")
    versions = sorted({version for used_name, version in used_versions if used_name.lower() == name.lower()}) or [1]
    if len(versions) > 1:
        warnings.append("An export has no version, so each version that a rule names has the same defaults.")
    definition = {"description": table.description or table.name, "defaults": defaults, "filter": condition}
    heading = f"From the Menas mapping table {table.name} ({table.hdfs_path})."
    for version in versions:
        yield _OutputFile(f"{MAPPINGS_DIRECTORY}/{name}/v{version}.yaml", definition, heading, warnings)


def _list_manual_steps(
    project: Project, exports: Exports, rules: list[Any], used_versions: _MappingVersions
) -> Iterator[str]:
    exported_names = {sanitize_mapping_name(name) for name in exports.mapping_tables}
    for name, version in used_versions:
        if name.lower() not in exported_names:
            yield f"The mapping table '{name}' was not exported, so it has no defaults. Export it, and import again."
        if version not in list_mapping_versions(project, name):
            yield f"Copy the data of the mapping table '{name}' to {MAPPINGS_DIRECTORY}/{name}/v{version}.parquet."
    for key in dict.fromkeys(rule["key"] for rule in rules if rule["rule"] == "session_conf"):
        if key not in project.settings.conf:
            yield f"Give '{key}' a value under 'conf' in etlcraft.yaml."
    for dataset in exports.datasets.values():
        yield f"{_SCHEMA}.{dataset.name} reads standardized rows from {_build_files_pattern(dataset)}."
