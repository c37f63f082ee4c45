"""Matches a file's column names with the declared ones, and with those of the table's earlier files."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import polars as pl

from etlcraft_dagster.config import Column, Source
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources.rows import RawRows
from etlcraft_dagster.sql.identifiers import normalize_column_name


def check_column_names(names: Iterable[str]) -> None:
    """Raise `DataError` for a name that repeats, ignoring case, or that Polars would read as a regular expression."""
    seen: dict[str, str] = {}
    for name in names:
        if name.lower() in seen:
            raise DataError(f"it has two columns of one name, '{seen[name.lower()]}' and '{name}'.", hint="Rename one.")
        if name.startswith("^") and name.endswith("$"):
            raise DataError(f"Polars would read the column name '{name}' as a pattern.", hint="Rename the column.")
        seen[name.lower()] = name


def index_declared_names(source: Source) -> dict[str, str]:
    """Return the declared column names of `source`, by each of their normalized names and aliases."""
    columns = source.columns.items()
    return {normalize_column_name(alias): name for name, column in columns for alias in (name, *column.aliases)}


def find_declared_column(name: str, source: Source) -> Column | None:
    """Return the column of `source` that a file's column `name` matches."""
    declared_name = name if name in source.columns else index_declared_names(source).get(normalize_column_name(name))
    return source.columns[declared_name] if declared_name else None


def match_declared_names(file_names: Collection[str], source: Source) -> dict[str, str]:
    """Return the declared name for each of `file_names` that has one. An exact match wins over a normalized one."""
    groups, declared_names, renames = _group_names(file_names), set(map(str.lower, source.columns)), {}
    for name, column in source.columns.items():
        similar = groups.get(normalize_column_name(name), [])
        matches = [item for item in similar if item.lower() == name.lower()]
        matches = matches or [item for item in similar if item.lower() not in declared_names]
        matches += (item for alias in column.aliases for item in groups.get(normalize_column_name(alias), ()))
        if len(matches := list(dict.fromkeys(matches))) > 1:
            raise DataError(f"both '{matches[0]}' and '{matches[1]}' could be the column '{name}'.", hint="Rename one.")
        renames.update(dict.fromkeys(matches, name))
    return renames


def find_column_renames(names: Collection[str], known_names: Collection[str]) -> dict[str, str]:
    """Return the known name for each of `names` that matches exactly one only after normalization."""
    exact = set(map(str.lower, names)).intersection(map(str.lower, known_names))
    groups, known = (
        _group_names(name for name in items if name.lower() not in exact) for items in (names, known_names)
    )
    return {group[0]: known[key][0] for key, group in groups.items() if len(group) == len(known.get(key, ())) == 1}


def apply_known_names(rows: RawRows, known_names: Collection[str]) -> RawRows:
    """Return `rows` with the renames of `find_column_renames`."""
    if not (renames := find_column_renames(rows.schema, known_names)):
        return rows
    schema = pl.Schema({renames.get(name, name): dtype for name, dtype in rows.schema.items()})
    return replace(rows, schema=schema, read_batches=lambda: (batch.rename(renames) for batch in rows.read_batches()))


def _group_names(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(normalize_column_name(name), []).append(name)
    return groups
