"""Reads Parquet files in batches, and converts the types that Polars lacks or that Spark stored in legacy form."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TException, TType
from thrift.transport.TTransport import TMemoryBuffer

from etlcraft_dagster.casting.dtypes import normalize_frame
from etlcraft_dagster.config import Source
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources import limits
from etlcraft_dagster.sources.discovery.finder import SourceFile
from etlcraft_dagster.sources.formats.streams import get_decompressed_path
from etlcraft_dagster.sources.parsing.column_matching import check_column_names
from etlcraft_dagster.sources.rows import BATCH_ROWS, VALUES_PER_BATCH, RawRows

_BATCH_BYTES = 128 * 2**20
_SMALL_FILE_BYTES = 2**18  # below it, Arrow is faster than Polars
_CHECKSUM_FIELD_ID = 4  # in the Thrift struct PageHeader
_MAX_DECIMAL_PRECISION = 38
_UNITS_PER_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6}
_GREGORIAN_START_DAY = (date(1582, 10, 15) - date(1970, 1, 1)).days
_JULIAN_MARCH_OF_YEAR_0 = -719_470  # in days since 1970
_READ_ERRORS = (
    pa.ArrowException,
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
    TException,
    KeyError,
    EOFError,
    OSError,
    ValueError,
)


def read_parquet(file: SourceFile, source: Source) -> RawRows:
    """Return the rows of `file`, with their stored types."""
    with _open_parquet(file) as parquet, _open_parquet(file, "ns") as precise:
        limits.check_column_count(parquet.metadata.num_columns)
        check_column_names(names := parquet.schema_arrow.names)
        is_legacy = _uses_legacy_calendar(parquet.metadata.metadata or {})
        nanosecond_columns = _find_nanosecond_columns(file, parquet)
        fields = [(precise if name in nanosecond_columns else parquet).schema_arrow.field(name) for name in names]
        schema = _convert_batch(pa.record_batch([pa.nulls(0, field.type) for field in fields], names), is_legacy).schema

    def read_batches() -> Iterator[pl.DataFrame]:
        path = get_decompressed_path(file)
        with _open_parquet(file) as parquet, _open_parquet(file, "ns") as precise:
            if not is_legacy and (slices := _plan_slices(parquet)) and _is_readable_by_polars(path, parquet, schema):
                scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
                yield from (normalize_frame(scan.slice(offset, length).collect()) for offset, length in slices)
                return
            # Some writers leave the footer's own row count at 0.
            missing_count = sum(group.num_rows for group in _list_row_groups(parquet))
            precise_frames = (_convert_batch(item, is_legacy) for item in _iterate_batches(precise, nanosecond_columns))
            for batch in _iterate_batches(parquet):
                missing_count -= batch.num_rows
                frame = _convert_batch(batch, is_legacy)
                yield frame.with_columns(next(precise_frames)) if nanosecond_columns else frame
            if missing_count:
                raise ValueError("its pages do not hold the number of rows that it states")

    return RawRows(schema, read_batches)


def _list_row_groups(parquet: Any) -> list[Any]:
    return list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))


def _plan_slices(parquet: Any) -> list[tuple[int, int]]:
    """Return the offset and length of each batch of whole row groups, or none if the file must be streamed."""
    slices: list[tuple[int, int]] = []
    offset, batch_fraction = 0, 0.0
    for group in _list_row_groups(parquet):
        fraction = max(group.num_rows * group.num_columns / VALUES_PER_BATCH, group.total_byte_size / _BATCH_BYTES)
        if fraction > 3:
            return []
        if not slices or batch_fraction + fraction > 1:
            slices.append((offset, 0))
            batch_fraction = 0
        slices[-1] = slices[-1][0], slices[-1][1] + group.num_rows
        offset, batch_fraction = offset + group.num_rows, batch_fraction + fraction
    return slices if offset == parquet.metadata.num_rows else []


def _is_readable_by_polars(path: str, parquet: Any, schema: pl.Schema) -> bool:
    """Return whether to use Polars, which is three times as fast as Arrow, but lacks some types and checksums."""

    def is_supported(dtype: Any) -> bool:
        is_special = isinstance(dtype, pa.BaseExtensionType | pa.Decimal256Type)
        children = (dtype.field(index).type for index in range(dtype.num_fields))
        return not is_special and getattr(dtype, "tz", None) in (None, "UTC") and all(map(is_supported, children))

    has_int96 = any(column.physical_type == "INT96" for column in parquet.schema)
    if Path(path).stat().st_size < _SMALL_FILE_BYTES or has_int96 or not is_supported(pa.struct(parquet.schema_arrow)):
        return False
    with Path(path).open("rb") as stream:
        polars_schema = normalize_frame(pl.DataFrame(schema=pl.read_parquet_schema(stream))).schema
        return polars_schema == schema and not _has_checksums(stream, parquet)


def _has_checksums(stream: BinaryIO, parquet: Any) -> bool:
    """Return whether the first page header has a checksum. A writer gives one to all pages, or to none."""
    stream.seek(next((group.column(0).data_page_offset for group in _list_row_groups(parquet) if group.num_rows), 0))
    header = TCompactProtocol(TMemoryBuffer(stream.read(64)))
    header.readStructBegin()
    while (field := header.readFieldBegin())[1] == TType.I32 and field[2] != _CHECKSUM_FIELD_ID:
        header.readI32()
        header.readFieldEnd()
    return bool(field[2] == _CHECKSUM_FIELD_ID)


@contextmanager
def _open_parquet(file: SourceFile, int96_unit: str = "us") -> Iterator[Any]:
    """Open `file`, and raise the block's Arrow and Polars errors as a `DataError`."""
    path = get_decompressed_path(file)
    try:
        with pa.OSFile(path) as stream:
            yield pq.ParquetFile(
                stream,
                coerce_int96_timestamp_unit=int96_unit,
                binary_type=pa.binary_view(),  # the layout of Polars, which spares a copy
                buffer_size=2**20,
                pre_buffer=False,
                page_checksum_verification=True,
            )
    except _READ_ERRORS as error:
        message = f"it cannot be read as Parquet: {str(error).partition('\n')[0].rstrip('.')}."
        raise DataError(message, hint="Request the file again, complete and with standard types.") from None


def _iterate_batches(parquet: Any, columns: list[str] | None = None) -> Iterator[Any]:
    batch_size = min(BATCH_ROWS, VALUES_PER_BATCH // max(1, parquet.metadata.num_columns))
    yield from parquet.iter_batches(batch_size, columns=columns)


def _uses_legacy_calendar(metadata: Mapping[bytes, bytes]) -> bool:
    """Return whether Spark wrote dates in the Julian calendar, as it did by default before version 3."""
    is_old_version = metadata.get(b"org.apache.spark.version", b"").startswith((b"1.", b"2."))
    return is_old_version or b"org.apache.spark.legacyDateTime" in metadata


def _find_nanosecond_columns(file: SourceFile, parquet: Any) -> list[str]:
    """Return the INT96 columns that need nanoseconds. Raise `DataError` for one that no unit can represent."""
    names = set()
    for column in (column for column in parquet.schema if column.physical_type == "INT96"):
        has_nanoseconds, max_milliseconds = False, 0
        # Milliseconds never overflow. Nanoseconds wrap around, but their difference from milliseconds is still exact.
        with _open_parquet(file, "ms") as coarse, _open_parquet(file, "ns") as precise:
            for batches in zip(*(_iterate_batches(side, [column.path]) for side in (coarse, precise)), strict=True):
                milliseconds, nanoseconds = (_flatten_timestamps(batch.column(0)) for batch in batches)
                has_nanoseconds |= ((nanoseconds - milliseconds * 10**6) % 1000 != 0).any()
                max_milliseconds = max(max_milliseconds, milliseconds.abs().max() or 0)  # type: ignore[assignment]
        if max_milliseconds >= 2**63 // (10**6 if has_nanoseconds else 10**3):
            reason = "nanoseconds as well as years outside 1678 to 2261" if has_nanoseconds else "a value out of range"
            raise DataError(f"the timestamp column '{column.path}' has {reason}.", hint="Export it in microseconds.")
        if has_nanoseconds:
            names.add(batches[0].schema.names[0])
    return sorted(names)


def _flatten_timestamps(array: Any) -> pl.Series:
    """Return the values of the only timestamp field in the possibly nested `array`, as integers."""
    if pa.types.is_struct(array.type):
        return _flatten_timestamps(next(child for child in array.flatten() if "timestamp" in str(child.type)))
    return _flatten_timestamps(array.values) if array.type.num_fields else pl.Series(array.view(pa.int64()))


def _convert_batch(batch: Any, is_legacy: bool) -> pl.DataFrame:
    batch.validate(full=True)  # Polars trusts its input
    arrays = [_convert_array(array, is_legacy=is_legacy) for array in batch.columns]
    return normalize_frame(pl.DataFrame(pa.record_batch(arrays, names=batch.schema.names)))


def _convert_array(array: Any, *, is_legacy: bool) -> Any:
    """Return `array` with naive UTC timestamps, Gregorian dates, and strings for UUIDs and very wide decimals."""
    dtype = array.type
    if isinstance(dtype, pa.UuidType):
        digits = pl.Series(array.storage).bin.encode("hex")
        return digits.str.replace("(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-").to_arrow()
    if isinstance(dtype, pa.BaseExtensionType):
        return _convert_array(array.storage, is_legacy=is_legacy)
    if pa.types.is_struct(dtype):
        children = [_convert_array(child, is_legacy=is_legacy) for child in array.flatten()]
        return pa.StructArray.from_arrays(children, [field.name for field in dtype], mask=array.is_null())
    if pa.types.is_map(dtype):
        keys, items = (_convert_array(child, is_legacy=is_legacy) for child in (array.keys, array.items))
        return pa.MapArray.from_arrays(array.offsets, keys, items, mask=array.is_null())
    if dtype.num_fields:
        lists = array.cast(pa.large_list(dtype.value_field))
        values = _convert_array(lists.values, is_legacy=is_legacy)
        return pa.LargeListArray.from_arrays(lists.offsets, values, mask=lists.is_null())
    if pa.types.is_decimal(dtype):
        is_supported = dtype.precision <= _MAX_DECIMAL_PRECISION
        return array.cast(pa.decimal128(dtype.precision, dtype.scale)) if is_supported else _format_decimals(array)
    if pa.types.is_timestamp(dtype):
        array = array.view(pa.timestamp(dtype.unit))
        if is_legacy and dtype.unit in _UNITS_PER_DAY:
            return _rebase_julian_days(array.view(pa.int64()), _UNITS_PER_DAY[dtype.unit]).view(array.type)
    return _rebase_julian_days(array.view(pa.int32()), 1).view(dtype) if is_legacy and dtype == pa.date32() else array


def _format_decimals(array: Any) -> Any:
    """Return the decimal256 `array` as strings. Arrow's own cast gives small values an exponent."""
    unscaled = pl.Series(array.view(pa.decimal256(array.type.precision, 0)).cast(pa.string()))
    if scale := array.type.scale:
        padded = unscaled.str.zfill(unscaled.str.starts_with("-").cast(pl.UInt32) + scale + 1)
        return (padded.str.head(-scale) + "." + padded.str.tail(scale)).to_arrow()
    return unscaled.to_arrow()


def _rebase_julian_days(integers: Any, units_per_day: int) -> Any:
    """Return `integers`, moved to the Gregorian day that has the same year, month and day as their Julian day."""
    values = pl.Series(integers).cast(pl.Int64)
    days = values // units_per_day
    # The calendars agree in the third century, and drift apart by the three leap days in 400 years.
    centuries = (days - _JULIAN_MARCH_OF_YEAR_0) // 36_525
    shift = (2 - centuries + centuries // 4) * (days < _GREGORIAN_START_DAY).cast(pl.Int64)
    return (values + shift * units_per_day).to_arrow().cast(integers.type)
