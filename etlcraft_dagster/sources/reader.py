"""Reads a file, or a query's result, with the names and types that a table declares."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from etlcraft_dagster.casting import cast_series, cast_to_string
from etlcraft_dagster.casting.dtypes import normalize_frame
from etlcraft_dagster.config import Source, Table
from etlcraft_dagster.errors import DataError, add_error_location
from etlcraft_dagster.sources.discovery.finder import SourceFile
from etlcraft_dagster.sources.formats.registry import read_raw_rows
from etlcraft_dagster.sources.parsing.column_matching import apply_known_names
from etlcraft_dagster.sources.parsing.type_coercion import GetLocation, TypedRows
from etlcraft_dagster.sources.rows import RawRows, ReadOptions, ReadReport
from etlcraft_dagster.sql.identifiers import find_column_name, normalize_column_name


class FileReader:
    """One read of an input file of `table`. Creating it reads the file's schema."""

    def __init__(self, table: Table, file: SourceFile, options: ReadOptions | None = None) -> None:
        self._file, self._source = file, table.source
        with locate_read_errors(file.name, table.source):
            rows = read_raw_rows(file, _remove_path_columns(table.source, file))
            rows = apply_known_names(rows, options.known_columns if options else ())
            if options and options.rule_inputs and rows.omits_null_fields:
                rows = _add_rule_inputs(rows, options.rule_inputs, table.source)
            self._file_columns = rows.schema.names()
            self._raw_rows = _add_path_columns(rows, file.fields) if file.fields else rows
            self._rows = TypedRows(self._raw_rows, table.source, partial(table.get_location, "source"))
        self.schema = self._rows.schema

    def read_batches(self) -> Iterator[pl.DataFrame]:
        """Yield at least one batch of `schema`. A `DataError` may be raised even after the last."""
        with locate_read_errors(self._file.name, self._source):
            self._file.download()
            yield from self._rows.read_batches()

    def build_report(self) -> ReadReport:
        """Return the report of this read. `read_batches` must be exhausted."""
        other_names = set(map(normalize_column_name, (*self._file_columns, *self._source.columns)))
        partition_columns = [name for name in self._file.partitions if normalize_column_name(name) not in other_names]
        rows, symbols, names = self._raw_rows, self._rows.currency_symbols, self.schema.names()
        return ReadReport(rows.get_skipped_rows(), symbols, names, partition_columns, rows.omits_null_fields)


def read_file(table: Table, file: SourceFile, options: ReadOptions | None = None) -> Iterator[pl.DataFrame]:
    """Yield the batches of `FileReader`."""
    file.download()
    yield from FileReader(table, file, options).read_batches()


def read_file_schema(table: Table, file: SourceFile, options: ReadOptions | None = None) -> pl.Schema:
    """Return the schema of the batches of `read_file`."""
    return FileReader(table, file, options).schema


def read_local_file(path: Path, source: Source, get_location: GetLocation, display_name: str) -> pl.DataFrame:
    """Return all rows of a file that belongs to no table's source, such as a mapping table."""
    with locate_read_errors(display_name, source):
        rows = read_raw_rows(SourceFile.from_path(path, display_name), source)
        return pl.concat(TypedRows(rows, source, get_location).read_batches())


def apply_declared_types(table: Table, batches: Iterable[pl.DataFrame], display_name: str) -> Iterator[pl.DataFrame]:
    """Yield a query's `batches`, of which there must be at least one, with the declared names and types."""
    normalized = map(normalize_frame, batches)
    first_batch = next(normalized)
    rows = RawRows(first_batch.schema, lambda: chain([first_batch], normalized), is_single_pass=True)
    with locate_read_errors(display_name, table.source):
        yield from TypedRows(rows, table.source, partial(table.get_location, "source")).read_batches()


@contextmanager
def locate_read_errors(display_name: str, source: Source) -> Iterator[None]:
    """Set `display_name` as the location of the block's errors, and report a decoding failure as a `DataError`."""
    with add_error_location(display_name):
        try:
            yield
        except UnicodeError:
            hint = "Set 'encoding' in the source, such as cp1252 for a Windows file or utf-16 for Excel's Unicode text."
            raise DataError(f"it is not {source.encoding} text.", hint=hint) from None


def _remove_path_columns(source: Source, file: SourceFile) -> Source:
    """Return `source` with only the columns that are fields of `file`, if it has no header."""
    if source.header is not False:
        return source
    path_names = set(map(normalize_column_name, file.fields))
    columns = {name: item for name, item in source.columns.items() if normalize_column_name(name) not in path_names}
    return source.model_copy(update={"columns": columns})


def _add_rule_inputs(rows: RawRows, rule_inputs: pl.Struct, source: Source) -> RawRows:
    """Add the fields of `rule_inputs` that `rows` omits, as JSON may for null values."""

    def fill_type(dtype: Any, default: Any) -> Any:
        if isinstance(dtype, pl.List) and isinstance(default, pl.List):
            return pl.List(fill_type(dtype.inner, default.inner))
        if not (isinstance(dtype, pl.Struct) and isinstance(default, pl.Struct)):
            return default if dtype == pl.Null else dtype
        fields = dict(dtype.to_schema())
        for field in default.fields:
            name = find_column_name(field.name, fields) or field.name
            fields[name] = fill_type(fields.get(name, pl.Null()), field.dtype)
        return pl.Struct(fields)

    # A file without records lacks the declared columns too.
    file_type = pl.Struct(rows.schema or dict.fromkeys(source.columns, pl.Null))
    empty = pl.DataFrame(schema=fill_type(file_type, rule_inputs).to_schema())

    def read_batches() -> Iterator[pl.DataFrame]:
        return (pl.concat([empty, batch], how="diagonal_relaxed") for batch in rows.read_batches())

    return replace(rows, schema=empty.schema, read_batches=read_batches)


def _add_path_columns(rows: RawRows, fields: Mapping[str, str | None]) -> RawRows:
    """Add the columns from the file's path. Partitioned exports often have them inside the file as well."""
    file_columns = {normalize_column_name(name): name for name in rows.schema}
    added = {name: value for name, value in fields.items() if normalize_column_name(name) not in file_columns}

    def read_batches() -> Iterator[pl.DataFrame]:
        for batch in rows.read_batches():
            for name in fields.keys() - added.keys():
                _check_path_value(batch[file_columns[normalize_column_name(name)]], fields[name])
            yield batch.with_columns(pl.lit(value, pl.String).alias(name) for name, value in added.items())

    schema = pl.Schema({**rows.schema, **dict.fromkeys(added, pl.String())})
    return replace(rows, schema=schema, read_batches=read_batches)


def _check_path_value(values: pl.Series, path_value: str | None) -> None:
    """Raise `DataError` if a non-null value differs from `path_value`, both as a string and in its own type."""
    expected = pl.Series([path_value], dtype=pl.String)
    differing = values.filter(cast_to_string(values).ne_missing(path_value or "")).drop_nulls()
    if len(differing) and (values.dtype.is_nested() or differing.ne_missing(cast_series(expected, values.dtype)).any()):
        raise DataError(
            f"its path says that '{values.name}' is '{path_value}', but its column of that name holds other values.",
            hint="Move the file, or in 'files' capture that part of the path under another {name}.",
        )
