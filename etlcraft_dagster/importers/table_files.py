"""Names the imported rules, and writes their tables to new files."""

from collections.abc import Container, Mapping
from itertools import count
from typing import Any, NamedTuple

from etlcraft_dagster.config import Project
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.config.dagster_names import build_dagster_identifier
from etlcraft_dagster.config.yaml.writer import dump_yaml, sanitize_file_name, write_new_files
from etlcraft_dagster.sql.identifiers import TableName

type TableDefinitions = Mapping[TableName, dict[str, Any]]


class ImportResult(NamedTuple):
    files: list[str]
    rule_count: int
    warnings: list[str]
    """What was renamed or skipped, and what must be fixed before a run."""
    flag_count: int = 0


def reserve_rule_name(name: str, check_names: set[str], *suffixes: object) -> str:
    """Append `suffixes`, then `_2`, to `name` until its check name is not in `check_names`, and add it to that set."""
    remaining_suffixes = iter(suffixes)
    while (check_name := build_dagster_identifier(name).lower()) in check_names or check_name == ERR_COL.lower():
        name = f"{name}_{next(remaining_suffixes, 2)}"
    check_names.add(check_name)
    return name


def write_tables(project: Project, definitions: TableDefinitions, warnings: list[str]) -> ImportResult:
    """Write a file for each of `definitions` that `project` lacks, and append the other tables' rules to `warnings`."""
    contents: dict[str, str] = {}
    rule_count = 0
    for name, definition in definitions.items():
        if (existing := project.find_owner(name)) and existing.name == name:
            known_names = {rule.name for rule in existing.rules}
            names = (rule["name"] for rule in definition["rules"] if rule["name"] not in known_names)
            if missing := ", ".join(f"'{rule_name}'" for rule_name in names):
                location = existing.get_location("table")
                warnings.append(f"Skipped {missing}: {location} already defines {name}. Add the rules there.")
            continue
        contents[_find_unused_path(project, name, contents)] = dump_yaml(definition)
        rule_count += len(definition["rules"])
    write_new_files(project.root, contents)
    return ImportResult(list(contents), rule_count, warnings)


def _find_unused_path(project: Project, name: TableName, reserved_paths: Container[str]) -> str:
    stem = f"tables/{sanitize_file_name(name.schema)}/{sanitize_file_name(name.table)}"
    paths = (f"{stem}{f'_{number}' if number > 1 else ''}.yaml" for number in count(1))
    return next(path for path in paths if path not in reserved_paths and not (project.root / path).exists())
