"""Describes a table's definition in its load records, and compares those with the current definition."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import TypedDict

from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.models.conformance_rule import MappingRule
from etlcraft_dagster.config.models.mapping_table import MAPPINGS_DIRECTORY
from etlcraft_dagster.conformance.mapping.versions import compute_conformance_fingerprint, resolve_mapping_version
from etlcraft_dagster.errors import DataError, DefinitionError
from etlcraft_dagster.loading.models import LoadContext
from etlcraft_dagster.sources.discovery.finder import SourceFile


class Definition(TypedDict):
    """The fields of `LoadRecord` that come from the table's YAML."""

    load_mode: str
    merge_key: str | None
    engine: str
    cursor_column: str | None
    conformance_fingerprint: str
    mapping_versions: str | None


def describe_definition(context: LoadContext, merges_by_key: bool) -> Definition:
    """Return the current definition of the table of `context`."""
    table, versions = context.table, {}
    for rule in _list_file_mappings(table):
        if rule.version == "latest":
            with suppress(DefinitionError):  # compiling the rule reports this, with its location
                versions[rule.table] = resolve_mapping_version(context.project, rule)
        elif rule.version:  # stored records omit a pinned version 0, which the conformance fingerprint covers
            versions[rule.table] = rule.version
    return Definition(
        load_mode=table.load,
        merge_key=", ".join(sorted(map(str.lower, table.key))) if merges_by_key else None,
        engine=table.engine,
        cursor_column=table.source.cursor and table.source.cursor.lower(),
        conformance_fingerprint=compute_conformance_fingerprint(table),
        mapping_versions=json.dumps(versions) if versions else None,
    )


def require_compatible_definition(table: Table, definition: Definition, load: LoadRecord, is_incremental: bool) -> None:
    """Raise a `DataError` if rows loaded under `definition` could not be combined with those of `load`."""
    settings = {"load": (load.load_mode, table.load), "key": (load.merge_key, definition["merge_key"])}
    if is_incremental:
        settings["engine"] = load.engine, table.engine
        settings["source"] = "files" if load.source_file else "sql", "files" if table.source.files else "sql"
        settings["source.cursor"] = load.cursor_column, definition["cursor_column"]
    for setting, (previous, current) in settings.items():
        if previous != current:
            path = setting.split(".")
            raise DataError(
                f"'{path[-1]}' is now {current or 'not set'}, but {table.name} was loaded with {previous or 'none'}.",
                location=table.get_location(*path),
                hint=f"Undo the edit, or rebuild the table with `etlcraft run --reload {table.name}`.",
            )


def find_stale_loads(table: Table, definition: Definition, loads: Sequence[LoadRecord]) -> Iterator[str]:
    """Yield a warning if any of `loads` used other conformance rules or mapping versions than `definition`."""
    current = definition["conformance_fingerprint"], definition["mapping_versions"]
    if count := sum(
        (load.conformance_fingerprint, load.mapping_versions) != current for load in loads if load.rows_read
    ):
        yield (
            f"{count:,} of the {len(loads):,} loads of {table.name} were conformed with other rules or mapping "
            f"versions than the current ones. `etlcraft run --reload {table.name}` conforms them again."
        )


def compute_inputs_fingerprint(context: LoadContext, source_files: Sequence[SourceFile]) -> str:
    """Return a hash of everything that determines an overwrite's rows, except the content of `source_files`."""
    table, mapping_names = context.table, {rule.table.lower() for rule in _list_file_mappings(context.table)}
    directories = (context.project.root / MAPPINGS_DIRECTORY).glob("*")
    paths = (
        path for directory in directories if directory.name.lower() in mapping_names for path in directory.rglob("*")
    )
    mapping_files = [(path.name, path.stat()) for path in sorted(paths) if path.is_file()]
    inputs = [
        version("etlcraft-dagster"),
        table.model_dump_json(include={"source", "conformance", "casts", "controls", "engine"}),
        [context.conf.get(rule.key) for rule in table.conformance if rule.rule == "session_conf"],
        [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in mapping_files],
        [file.control and file.control.version_token for file in source_files],
    ]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]


def _list_file_mappings(table: Table) -> list[MappingRule]:
    return [rule for rule in table.conformance if rule.rule == "mapping" and rule.version is not None]
