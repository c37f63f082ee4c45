"""Loads mapping tables from a version under `mappings/` or from the warehouse."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from etlcraft_dagster.casting import flatten_lists, format_type_name
from etlcraft_dagster.config import Project, Source
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.config.models.conformance_rule import MappingRule
from etlcraft_dagster.config.models.mapping_table import Filter, MappingSettings
from etlcraft_dagster.config.models.source import Column
from etlcraft_dagster.config.yaml.reader import SourceMap, read_yaml
from etlcraft_dagster.config.yaml.validation_errors import parse_model
from etlcraft_dagster.conformance.mapping.versions import list_version_files, resolve_mapping_version
from etlcraft_dagster.conformance.steps import GetLocation
from etlcraft_dagster.errors import AmbiguousFormatError, DataError, DefinitionError
from etlcraft_dagster.sql.identifiers import TableName

type ReadTable = Callable[[TableName], pl.DataFrame]
type ReadFile = Callable[[Path, Source, GetLocation, str], pl.DataFrame]


@dataclass(frozen=True)
class MappingTable:
    """A mapping table's rows, with the settings of its `v<N>.yaml`."""

    rows: pl.DataFrame
    defaults: Mapping[str, Any] = field(default_factory=dict)
    filter: Filter | None = None
    get_location: GetLocation = field(default=lambda *_: "the mapping table", kw_only=True)
    read_typed: Callable[[list[str], pl.DataType], pl.DataFrame | None] = field(default=lambda *_: None, kw_only=True)
    """Reads a CSV file again with the given columns declared as the given type. Returns None if that fails."""


class MappingTableLoader:
    """Loads and caches the mapping tables of a project."""

    def __init__(self, project: Project, read_table: ReadTable, read_file: ReadFile) -> None:
        self._project, self._read_table, self._read_file = project, read_table, read_file
        self._cache: dict[tuple[str, int] | TableName, MappingTable] = {}

    def load_table(self, rule: MappingRule) -> MappingTable:
        key = rule.warehouse_table or (rule.table.lower(), resolve_mapping_version(self._project, rule))
        if key not in self._cache:
            table = MappingTable(self._read_table(key)) if isinstance(key, TableName) else self._load_version(*key)
            self._cache[key] = table
        return self._cache[key]

    def _load_version(self, name: str, version: int) -> MappingTable:
        path, yaml_path = (self._find_version_file(name, version, is_yaml) for is_yaml in (False, True))
        assert path
        display_name = self._format_path(path)
        config, origin = (
            read_yaml(yaml_path, self._format_path(yaml_path)) if yaml_path else ({}, SourceMap(display_name))
        )
        settings, get_location = parse_model(MappingSettings, config, origin), origin.get_location
        try:
            parts = [self._read_part(file, path, settings, get_location) for file in self._list_data_files(path)]
            rows = pl.concat(parts, how="diagonal")
        except DataError as error:
            raise DefinitionError(*error.problems) from None
        except pl.exceptions.SchemaError:
            hint = f"Declare the type under 'columns' in v{version}.yaml."
            raise DefinitionError("a column's type differs between files.", location=display_name, hint=hint) from None
        read_typed = partial(self._read_typed, path, settings, get_location)
        return MappingTable(rows, settings.defaults, settings.filter, get_location=get_location, read_typed=read_typed)

    def _read_typed(
        self, path: Path, settings: MappingSettings, get_location: GetLocation, names: list[str], dtype: pl.DataType
    ) -> pl.DataFrame | None:
        if path.suffix.lower() != ".csv":
            return None
        columns = dict.fromkeys(names, Column(type=format_type_name(dtype))) | settings.columns
        source = settings.build_source(self._format_path(path)).model_copy(update={"columns": columns})
        try:
            return self._read_file(path, source, get_location, self._format_path(path))
        except AmbiguousFormatError as error:
            problem = error.problems[0]
            hint = f"{problem.hint} A mapping table's settings go in {path.stem}.yaml, in the same directory.".lstrip()
            raise DefinitionError(problem.message, location=problem.location, hint=hint) from None
        except DataError:
            return None  # most keys are not of `dtype`, so they match nothing

    def _find_version_file(self, name: str, version: int, is_yaml: bool) -> Path | None:
        paths = [path for number, path in list_version_files(self._project, name, is_yaml=is_yaml) if number == version]
        if len(paths) > 1:
            names = " and ".join(map(self._format_path, paths))
            raise DefinitionError(f"{names} are both version {version}.", hint="Keep one.")
        return next(iter(paths), None)

    def _list_data_files(self, path: Path) -> list[Path]:
        if not path.is_dir():
            return [path]
        matches = (file.relative_to(path) for file in sorted(path.rglob("*")) if file.suffix.lower() == ".parquet")
        if files := [path / file for file in matches if not any(part.startswith(("_", ".")) for part in file.parts)]:
            return files
        raise DefinitionError("the directory has no Parquet file.", location=self._format_path(path), hint="Add one.")

    def _read_part(self, file: Path, root: Path, settings: MappingSettings, get_location: GetLocation) -> pl.DataFrame:
        display_name = self._format_path(file)
        rows = self._read_file(file, settings.build_source(display_name), get_location, display_name)
        # An invalid value would become a null in every row that matches it, so reject the file.
        errors = flatten_lists(rows[ERR_COL]).struct.unnest().filter(pl.col("errCol").is_in(list(settings.columns)))
        if errors.height:
            column, value = errors["errCol"][0], errors["rawValues"][0][0]
            message = f"'{value}' in the column '{column}' is not a valid {settings.columns[column].type}."
            hint = f"Fix the file, or the type at {get_location('columns', column)}."
            raise DefinitionError(message, location=display_name, hint=hint)
        partitions = (directory.partition("=") for directory in file.relative_to(root).parts[:-1])
        return rows.drop(ERR_COL).with_columns(
            pl.lit(unquote(value)).alias(name) for name, equals, value in partitions if equals and name not in rows
        )

    def _format_path(self, path: Path) -> str:
        return path.relative_to(self._project.root).as_posix()
