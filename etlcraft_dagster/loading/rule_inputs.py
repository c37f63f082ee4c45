"""Finds the types of the undeclared fields that conformance rules read, since a JSON file may omit them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import polars as pl

from etlcraft_dagster.casting.dtypes import merge_dtypes
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.models.conformance_rule import is_within_path
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.loading.models import LoadContext
from etlcraft_dagster.loading.storage.table_writer import Columns
from etlcraft_dagster.sources import SourceFile, read_file_schema
from etlcraft_dagster.sources.discovery.finder import JSON_EXTENSIONS
from etlcraft_dagster.sql.identifiers import quote_identifier

_MAX_SAMPLED_FILES = 50


def find_rule_inputs(context: LoadContext, stored_columns: Columns, files: Sequence[SourceFile]) -> pl.Struct | None:
    """Return those fields with the types of `stored_columns`, or of the last `files` that have them.

    Files are read only for a field that is new or dropped. A misspelled field is in neither, so it stays an error.
    """
    json_files = [file for file in files if file.extension in (*JSON_EXTENSIONS, ".zip")]
    if not json_files or not (paths := list(_list_input_paths(context.table))):
        return None

    def read_schemas() -> Iterator[pl.Schema]:
        if stored_columns:
            nulls = (f"NULL::{dtype} AS {quote_identifier(name)}" for name, dtype in stored_columns.items())
            yield context.connection.sql(f"SELECT {', '.join(nulls)}").pl().schema
        for file in reversed(json_files[-_MAX_SAMPLED_FILES:] if len(json_files) > 1 else []):
            with suppress(DataError):  # reported when that file is loaded
                yield read_file_schema(context.table, file)

    fields: dict[str, Any] = dict.fromkeys(paths)
    for schema in read_schemas():
        fields = {path: field or _select_field(pl.Struct(schema), path) for path, field in fields.items()}
        if all(fields.values()):
            break
    return reduce(merge_dtypes, filter(None, fields.values()), pl.Struct({}))


def _list_input_paths(table: Table) -> Iterator[str]:
    defined = list(table.source.columns)
    for rule in table.conformance:
        paths = (rule.column,) if rule.rule == "drop" else rule.input_columns
        yield from (path for path in paths if not any(is_within_path(path, name) for name in defined))
        defined += rule.output_columns


def _select_field(dtype: Any, path: str) -> Any:
    """Return `dtype` with only the field at `path`, or None if that is absent or null-typed."""
    if isinstance(dtype, pl.List):
        return (inner := _select_field(dtype.inner, path)) and pl.List(inner)
    for field in dtype.fields if isinstance(dtype, pl.Struct) else ():
        if is_within_path(path, field.name):
            remainder = path[len(field.name) + 1 :]
            if (inner := _select_field(field.dtype, remainder) if remainder else field.dtype) not in (None, pl.Null):
                return pl.Struct({field.name: inner})
    return None
