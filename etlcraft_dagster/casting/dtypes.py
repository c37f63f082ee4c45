"""Polars dtypes: their names in YAML and messages, their normal forms and their supertypes."""

from collections.abc import Callable
from typing import Any

import polars as pl

TIMESTAMP = pl.Datetime("us")
NANOSECONDS = pl.Datetime("ns")

_DTYPES_BY_NAME: dict[str, pl.DataType] = {
    "string": pl.String(),
    "binary": pl.Binary(),
    "boolean": pl.Boolean(),
    "byte": pl.Int8(),
    "short": pl.Int16(),
    "integer": pl.Int32(),
    "long": pl.Int64(),
    "float": pl.Float32(),
    "double": pl.Float64(),
    "date": pl.Date(),
    "time": pl.Time(),
    "timestamp": TIMESTAMP,
}
_STRING_TYPES = (pl.String, pl.Categorical, pl.Enum)
_NAMES_BY_TYPE = {dtype.base_type(): name for name, dtype in _DTYPES_BY_NAME.items()}


def get_polars_type(type_name: str) -> pl.DataType:
    """Return the dtype for the normalized `type_name`, such as `long` or `decimal(12,2)`."""
    if type_name in _DTYPES_BY_NAME:
        return _DTYPES_BY_NAME[type_name]
    precision, scale = type_name.removeprefix("decimal(").removesuffix(")").split(",")
    return pl.Decimal(int(precision), int(scale))


def format_type_name(dtype: pl.DataType | type[pl.DataType]) -> str:
    """Return the name of `dtype` in YAML and in messages."""
    if isinstance(dtype, pl.Decimal):
        return f"decimal({dtype.precision},{dtype.scale})"
    if isinstance(dtype, pl.List | pl.Array):
        return f"array of {format_type_name(dtype.inner)}"  # type: ignore[arg-type]
    base_type = dtype.base_type()
    return "string" if base_type in _STRING_TYPES else _NAMES_BY_TYPE.get(base_type, base_type.__name__.lower())


def map_leaf_types(dtype: Any, convert: Callable[[Any], Any]) -> Any:
    """Return `dtype` with `convert` applied to each non-nested type in it. Fixed-size arrays become lists."""
    match dtype:
        case pl.List() | pl.Array():
            return pl.List(map_leaf_types(dtype.inner, convert))
        case pl.Struct() if dtype.fields:
            return pl.Struct({field.name: map_leaf_types(field.dtype, convert) for field in dtype.fields})
        case _:
            return convert(dtype)


def normalize_dtype(dtype: pl.DataType, *, keep_nanoseconds: bool = False) -> pl.DataType:
    """Return `String` for categories, `Float32` for `Float16`, a naive UTC type for timestamps, or else `dtype`."""
    if isinstance(dtype, pl.Datetime):
        return NANOSECONDS if keep_nanoseconds and dtype.time_unit == "ns" else TIMESTAMP
    if dtype == pl.Float16:
        return pl.Float32()
    return pl.String() if dtype.base_type() in _STRING_TYPES else dtype


def normalize_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with extension types unwrapped and dtypes normalized at every depth, keeping nanoseconds."""
    columns = []
    for column in frame:
        values = column.ext.storage() if isinstance(column.dtype, pl.BaseExtension) else column
        dtype = map_leaf_types(values.dtype, lambda leaf: normalize_dtype(leaf, keep_nanoseconds=True))
        columns.append(values if dtype == values.dtype else values.cast(dtype))
    return pl.DataFrame(columns)


def find_supertype(*dtypes: pl.DataType) -> pl.DataType | None:
    """Return the dtype that represents the values of all `dtypes`, or None if there is none."""
    distinct_types = set(dtypes) - {pl.Null()} or {pl.Null()}
    if len(distinct_types) > 1:
        distinct_types = set(map(normalize_dtype, distinct_types))
    if len(distinct_types) == 1:
        return distinct_types.pop()
    if all(dtype.is_numeric() for dtype in distinct_types):
        return pl.concat([pl.DataFrame(schema={"": dtype}) for dtype in dtypes], how="vertical_relaxed").dtypes[0]
    if distinct_types == {pl.Date(), TIMESTAMP}:
        return TIMESTAMP
    has_nested_type = any(dtype.is_nested() for dtype in distinct_types)
    return pl.String() if pl.String() in distinct_types and not has_nested_type else None


def merge_dtypes(left: Any, right: Any) -> Any:
    """Return the union of two inferred dtypes: all struct fields, each with its supertype or else `String`."""
    if isinstance(left, pl.Struct) and isinstance(right, pl.Struct):
        fields = left.to_schema(), right.to_schema()
        names = (*fields[0], *fields[1])
        return pl.Struct({name: merge_dtypes(*(side.get(name, pl.Null()) for side in fields)) for name in names})
    if isinstance(left, pl.List) and isinstance(right, pl.List):
        return pl.List(merge_dtypes(left.inner, right.inner))
    supertype = find_supertype(*pl.Schema({"left": left, "right": right}).dtypes())  # instantiates dtype classes
    return pl.String() if supertype is None else supertype
