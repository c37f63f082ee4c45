"""The exact types of a query's columns: PostgreSQL's declared types, and elsewhere those of the values."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import polars as pl
import sqlalchemy

from etlcraft_dagster.casting import ErrorKind, RowErrors, add_errors, cast_series, get_polars_type, recompute_masked
from etlcraft_dagster.casting.dtypes import merge_dtypes
from etlcraft_dagster.casting.series_utils import find_new_nulls
from etlcraft_dagster.config.models.column_types import MAX_PRECISION

_TYPES_LOADED_BY_PSYCOPG = {
    **{"bool": "boolean", "bytea": "binary", "float4": "float", "float8": "double"},
    **{"int2": "short", "int4": "integer", "int8": "long", "oid": "long"},
}
_TEMPORAL_TYPES = {"date": "date", "time": "time", "timestamp": "timestamp", "timestamptz": "timestamp"}
_NATIVE_TYPES = {bool, int, float, str, bytes, date, datetime, time, timedelta, list}
_MIN_SCALE = 10  # so that the next run's values are likely to fit the same type
_INFINITY = {pl.Date: 2**31 - 1, pl.Datetime: 2**63 - 1}  # as DuckDB stores it


@dataclass
class ResultColumn:
    """A column whose type the database declares, or else is inferred from all its values."""

    name: str
    declared_dtype: pl.DataType | None = None
    is_decimal: bool = False
    inferred_dtype: pl.DataType = field(default_factory=pl.Null)
    integer_digits: int = 0
    scale: int = 0
    has_long_integers: bool = False

    def convert_values(self, values: Sequence[Any]) -> pl.Series:
        """Return `values` in their own type if they share one, else as strings, and update the inferred type."""
        types = set(map(type, values)) - {type(None)}
        series = _build_native_series(values) if len(types) <= 1 and types <= _NATIVE_TYPES else None
        if series is None:
            series = pl.Series([value if value is None else _format_value(value) for value in values], dtype=pl.String)
            self.is_decimal |= types <= {int, Decimal} and self.inferred_dtype != pl.String
        if self.is_decimal and not self.declared_dtype:
            digits = series.cast(pl.String).str.extract_groups(r"^-?0*([0-9]*)\.?([0-9]*?)0*$").struct.unnest()
            integer_digits, scale = digits.select(pl.all().str.len_bytes().max().fill_null(0)).row(0)
            self.integer_digits, self.scale = max(self.integer_digits, integer_digits), max(self.scale, scale)
        if int in types:
            self.has_long_integers |= bool((series.cast(pl.Int128, strict=False).abs() > 2**53).any())
        self.inferred_dtype = merge_dtypes(self.inferred_dtype, pl.Float64() if types == {int, float} else series.dtype)
        return series.alias(self.name)

    @property
    def dtype(self) -> pl.DataType:
        if self.inferred_dtype == pl.Float64 and self.has_long_integers:
            return pl.String()  # a double would round them
        if self.declared_dtype or not self.is_decimal:
            return self.declared_dtype or self.inferred_dtype
        if self.scale > (max_scale := MAX_PRECISION - self.integer_digits):
            return pl.String()
        return pl.Decimal(MAX_PRECISION, max(self.scale, min(_MIN_SCALE, max_scale)))


def load_as_strings(connection: Any) -> None:
    """Make psycopg return most types as text. Its objects round JSON, turn months into days and lack 'infinity'."""
    from psycopg.types.string import TextLoader

    for type_info in connection.adapters.types:
        if type_info.name not in _TYPES_LOADED_BY_PSYCOPG:
            connection.adapters.register_loader(type_info.oid, TextLoader)


def describe_result(result: sqlalchemy.CursorResult[Any]) -> list[ResultColumn]:
    """Return the columns of `result`."""
    if result.dialect.driver == "psycopg":
        return list(map(_describe_postgres_column, result.cursor.description))
    return list(map(ResultColumn, result.keys()))


def cast_frame(frame: pl.DataFrame, columns: Sequence[ResultColumn]) -> pl.DataFrame:
    """Return `frame` in the types of `columns`. A value that does not fit, such as a decimal NaN, goes to errCol."""
    typed = [_cast_values(frame[column.name], column.dtype) for column in columns]
    errors = [
        RowErrors.from_mask(find_new_nulls(raw, values), ErrorKind.UNREADABLE, raw.name, raw)
        for raw, values in zip(frame, typed, strict=True)
        if values.null_count() > raw.null_count()
    ]
    return add_errors(pl.DataFrame(typed), errors)


def _describe_postgres_column(column: Any) -> ResultColumn:
    from psycopg.postgres import types

    type_info = types.get(column.type_code)
    if type_info and type_info.array_oid == column.type_code:
        return ResultColumn(column.name)
    if (name := type_info.name if type_info else "") != "numeric":
        return ResultColumn(
            column.name, get_polars_type((_TYPES_LOADED_BY_PSYCOPG | _TEMPORAL_TYPES).get(name, "string"))
        )
    if column.precision and 0 <= column.scale <= column.precision <= MAX_PRECISION:
        return ResultColumn(column.name, pl.Decimal(column.precision, column.scale))
    return ResultColumn(column.name, is_decimal=True)


def _build_native_series(values: Sequence[Any]) -> pl.Series | None:
    try:
        series = pl.Series(values)
    except (TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):
        return None
    if isinstance(series.dtype, pl.Datetime):
        return series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return None if series.dtype in (pl.Object, pl.Int128, pl.UInt64, pl.UInt128) else series


def _format_value(value: Any) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, default=str, ensure_ascii=False)
    if isinstance(value, bytes | memoryview):
        return bytes(value).decode(errors="backslashreplace")
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


def _cast_values(raw: pl.Series, dtype: pl.DataType) -> pl.Series:
    if dtype.is_nested() or (raw.dtype.is_float() and dtype.is_float()):
        return raw.cast(dtype)
    typed = cast_series(raw, dtype)
    if raw.dtype == pl.String and (infinity := _INFINITY.get(dtype.base_type())):
        bounds = {"infinity": infinity, "-infinity": -infinity}
        is_infinite = raw.is_in(list(bounds)).fill_null(False)
        typed = recompute_masked(typed, is_infinite, raw, lambda values: values.replace_strict(bounds).cast(dtype))
    return typed.alias(raw.name)
