"""Resolves the versions of mapping tables under `mappings/`. This module does not import Polars."""

import hashlib
import json
import re
from pathlib import Path

from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.config.models.conformance_rule import MappingRule
from etlcraft_dagster.config.models.mapping_table import MAPPINGS_DIRECTORY
from etlcraft_dagster.errors import DefinitionError, suggest_name

_VERSION_FILE = re.compile(r"v([0-9]+)(\.parquet|\.csv|\.ya?ml|)", re.IGNORECASE)


def compute_conformance_fingerprint(table: Table) -> str:
    """Return a hash of the settings of `table` that affect the conformed rows, independent of YAML formatting."""
    rules = [rule.model_dump(exclude_defaults=True, exclude={"control_measure"}) for rule in table.conformance]
    return hashlib.sha256(json.dumps([table.casts, rules]).encode()).hexdigest()[:16]


def list_mapping_versions(project: Project, name: str) -> list[int]:
    """Return the versions of the mapping table `name` that have data, in ascending order."""
    return sorted({version for version, _ in list_version_files(project, name, is_yaml=False)})


def resolve_mapping_version(project: Project, rule: MappingRule) -> int:
    """Return the version that `rule` reads, or raise a `DefinitionError` without a location."""
    versions = list_mapping_versions(project, rule.table)
    if not versions:
        stem = f"v{rule.version if isinstance(rule.version, int) else 1}"
        other_names = [path.name for path in _list_directories(project) if path.name.lower() != rule.table.lower()]
        suggestion = suggest_name(rule.table, other_names) if other_names else ""
        hint = f"Put it in {MAPPINGS_DIRECTORY}/{rule.table}/{stem}.parquet or {stem}.csv. {suggestion}".rstrip()
        raise DefinitionError(f"the mapping table '{rule.table}' has no data.", hint=hint)
    if rule.version == "latest":
        return versions[-1]
    if rule.version is None or rule.version not in versions:
        reason = "needs a 'version'" if rule.version is None else f"has no version {rule.version}"
        hint = f"Choose from: {', '.join(map(str, versions))}, latest."
        raise DefinitionError(f"the mapping table '{rule.table}' {reason}.", hint=hint)
    return rule.version


def list_version_files(project: Project, name: str, *, is_yaml: bool) -> list[tuple[int, Path]]:
    """Return each version of the mapping table `name` with its data path or, if `is_yaml`, its YAML path."""
    directories = (path for path in _list_directories(project) if path.name.lower() == name.lower())
    paths = (path for directory in directories for path in sorted(directory.iterdir()))
    matches = ((_VERSION_FILE.fullmatch(path.name), path) for path in paths)
    return [(int(match[1]), path) for match, path in matches if match and match[2].lower().endswith("ml") == is_yaml]


def _list_directories(project: Project) -> list[Path]:
    return sorted((project.root / MAPPINGS_DIRECTORY).glob("*/"))
