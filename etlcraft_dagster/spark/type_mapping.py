"""Maps Polars types to the types in which Spark stores them. The warehouse view casts them back."""

from typing import Any

import polars as pl
import pyarrow as pa

from etlcraft_dagster.errors import DataError

_SIGNED_TYPES = {"uint8": pa.int16(), "uint16": pa.int32(), "uint32": pa.int64(), "uint64": pa.decimal128(20, 0)}


def build_storage_schema(schema: pl.Schema) -> pa.Schema:
    """Return the storage types of `schema`. Null-typed columns are omitted, because an absent column reads as null."""
    fields = pa.RecordBatchReader.from_stream(pl.DataFrame(schema=schema)).schema
    typed_fields = (field for field in fields if not pa.types.is_null(field.type))
    return pa.schema([(field.name, _get_storage_type(field.type, field.name)) for field in typed_fields])


def convert_to_spark_batches(frame: pl.DataFrame, storage_schema: pa.Schema) -> list[pa.RecordBatch]:
    """Return `frame` as Arrow batches with `storage_schema`."""
    rows = frame.select(storage_schema.names).to_arrow(compat_level=pl.CompatLevel.oldest())
    return list(rows.cast(storage_schema).to_batches())


def _get_storage_type(dtype: Any, column: str) -> pa.DataType:
    types = pa.types
    if types.is_struct(dtype):
        return pa.struct([(field.name, _get_storage_type(field.type, column)) for field in dtype])
    if types.is_map(dtype):
        return pa.map_(_get_storage_type(dtype.key_type, column), _get_storage_type(dtype.item_type, column))
    if types.is_large_list(dtype) or types.is_list(dtype) or types.is_fixed_size_list(dtype):
        return pa.list_(_get_storage_type(dtype.value_type, column))
    if types.is_duration(dtype):
        raise DataError(
            f"Spark cannot store the durations in the column '{column}'.", hint="Drop it, or remove 'engine'."
        )
    if types.is_timestamp(dtype):
        return pa.string() if dtype.unit == "ns" else pa.timestamp("us")
    if types.is_string_view(dtype) or types.is_null(dtype) or types.is_time(dtype) or types.is_dictionary(dtype):
        return pa.string()
    return pa.binary() if types.is_binary_view(dtype) else _SIGNED_TYPES.get(str(dtype), dtype)
