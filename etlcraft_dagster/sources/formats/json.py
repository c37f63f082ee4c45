"""Reads JSON and JSON Lines in blocks of records, with a schema that covers the whole file.

Arrow parses a block with the schema of the blocks before it, and rejects any other field or type. Only then is the
block passed to the slower `json_values`, which extends the schema.
"""

import mmap
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain, islice
from typing import Any

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.json as arrow_json

from etlcraft_dagster.casting.dtypes import map_leaf_types
from etlcraft_dagster.config import Source
from etlcraft_dagster.config.yaml.reader import MAX_NESTING_DEPTH
from etlcraft_dagster.errors import DataError, suggest_name
from etlcraft_dagster.sources import limits
from etlcraft_dagster.sources.discovery.finder import SourceFile
from etlcraft_dagster.sources.formats import json_values, streams
from etlcraft_dagster.sources.parsing.column_matching import find_declared_column
from etlcraft_dagster.sources.rows import VALUES_PER_BATCH, RawRows

_SAMPLE_BYTES = 2**14
_ARROW_CHUNK_BYTES = 2**18  # fits the CPU cache; Arrow rejects a much longer record
_CACHE_BYTES = 384 * 2**20  # a file whose parsed rows fit is parsed only once
_VALUES_PER_PART = VALUES_PER_BATCH // 4  # Arrow, Polars and DuckDB each hold a copy
_NARROW_FIELD_COUNT = 16
_FORMAT_HINT = "The file must hold an array of objects, or one object a line."


def read_json(file: SourceFile, source: Source) -> RawRows:
    """Return the records of `file`. A declared column is a string, unless it holds only integers."""
    try:
        dtype, cached_frames = _infer_schema(file, source)
    except RecursionError:
        raise DataError(
            f"it has values nested over the limit of {MAX_NESTING_DEPTH} levels.", hint="Flatten them."
        ) from None
    fields = _resolve_fields(dtype)
    declared = [name for name in fields if find_declared_column(name, source) and fields[name] != pl.Int64]
    dtypes = fields | dict.fromkeys(declared, pl.String())
    schema = pl.Schema({name or f"column_{number}": dtypes[name] for number, name in enumerate(dtypes, 1)})
    # The point in a JSON number is never a thousands separator.
    numeric = [name for name in declared if source.decimal == "," and not _is_declared_string(name, source)]

    def parse_blocks() -> Iterator[pl.DataFrame]:
        parse_with_arrow = _create_arrow_parser(dtype)
        for block in _read_blocks(file, source) if fields else ():
            for part in _split_block(block, dtype):
                frame = parse_with_arrow(part)
                yield json_values.decode_records(part, fields, numeric) if frame is None else frame

    def read_batches() -> Iterator[pl.DataFrame]:
        for frame in cached_frames or parse_blocks():
            frame.columns = schema.names()
            floats = (frame[name].cast(pl.String) for name in numeric if fields[name] == pl.Float64)
            localized = frame.with_columns(values.str.replace(".", ",", literal=True) for values in floats)
            yield localized.with_columns(localized[name].cast(pl.String) for name in declared)

    return RawRows(schema, read_batches, omits_null_fields=True)


def _infer_schema(file: SourceFile, source: Source) -> tuple[pl.Struct, list[pl.DataFrame]]:
    """Return the type of the records, and their frames if all have that type and fit `_CACHE_BYTES`."""
    dtype, has_records = pl.Struct({}), False
    frames: list[pl.DataFrame] = []
    cached_bytes = 0.0

    def extend_type(block: bytes) -> pl.Struct:
        fields = json_values.infer_records_type(block, dtype).to_schema()
        for name, field_type in fields.items():
            # Version 1.10 is not version 1.1.
            is_respelled = field_type == pl.Float64 and _is_declared_string(name, source)
            if is_respelled or (field_type.is_nested() and find_declared_column(name, source)):
                fields[name] = pl.String()
        return pl.Struct(fields)

    checked_blocks = ((block, json_values.has_exact_fractions(block)) for block in _read_blocks(file, source))
    for block_index, (block, is_exact) in enumerate(_prefetch(checked_blocks)):
        try:
            if not has_records and (has_records := not block.isspace()):
                dtype = extend_type(block[: block.find(b"}\n{", _SAMPLE_BYTES) + 1 or None])
            is_valid = is_exact
            for frame in map(_create_arrow_parser(dtype), _split_block(block, dtype)):
                if frame is None:
                    is_valid, cached_bytes = False, _CACHE_BYTES
                    break
                is_valid = is_valid and json_values.is_in_safe_range(frame.to_struct(), dtype)
                # The estimate leaves out the 16-byte view that each string has, even a null one.
                cached_bytes += frame.estimated_size() + 16 * frame.height * json_values.count_fields(dtype)
                frames = [*frames, frame] if cached_bytes < _CACHE_BYTES else []
            if not is_valid:
                previous_fields, dtype = _resolve_fields(dtype), extend_type(block)
                cached_bytes += 0 if _resolve_fields(dtype) == previous_fields else _CACHE_BYTES
        except ValueError as error:
            raise _locate_error(file, source, block_index, error) from None
    if has_records and not dtype.fields:
        raise DataError("its records have no fields.", hint="Request the file again, or remove it.")
    return dtype, frames if cached_bytes < _CACHE_BYTES else []


def _prefetch[T](items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, computing the next one in a thread while Arrow has released the GIL."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


def _is_declared_string(name: str, source: Source) -> bool:
    return (column := find_declared_column(name, source)) is not None and column.type == "string"


def _resolve_fields(dtype: pl.Struct) -> dict[str, Any]:
    """Return the fields of the inferred `dtype` as they are stored. An object that never has a field is a string."""

    def resolve_type(leaf: Any) -> Any:
        return pl.String() if leaf.is_nested() else pl.Int64() if leaf == json_values.LARGE_INTEGER else leaf

    return {field.name: map_leaf_types(field.dtype, resolve_type) for field in dtype.fields}


def _create_arrow_parser(dtype: pl.Struct) -> Callable[[bytes], pl.DataFrame | None]:
    """Return a function that returns the rows of a block, or None if it is invalid or does not match `dtype`."""
    parsed_type = map_leaf_types(dtype, lambda leaf: pl.Int64() if leaf == json_values.LARGE_INTEGER else leaf)
    if dict(parsed_type.to_schema()) != _resolve_fields(dtype):
        return lambda _: None  # Arrow cannot read an empty object as a string
    schema = pa.schema(pl.Series(dtype=parsed_type).to_arrow(compat_level=pl.CompatLevel.newest()).type)
    options = arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")

    def parse_block(block: bytes) -> pl.DataFrame | None:
        try:
            table = arrow_json.read_json(
                pa.BufferReader(block), arrow_json.ReadOptions(block_size=_ARROW_CHUNK_BYTES), options
            )
        except pa.ArrowException:
            return None
        return pl.DataFrame(table.combine_chunks())

    return parse_block


def _split_block(block: bytes, dtype: pl.Struct) -> Iterator[bytes]:
    """Yield `block` in parts of at most `_VALUES_PER_PART` values, since an absent field takes memory too."""
    # Counting the lines of a narrow block would cost more than it can save.
    if (field_count := json_values.count_fields(dtype)) <= _NARROW_FIELD_COUNT:
        return iter([block])
    return map(b"\n".join, batched(block.splitlines(), _VALUES_PER_PART // field_count, strict=False))


def _is_json_lines(file: SourceFile, source: Source) -> bool:
    start = next(streams.read_utf8_chunks(file, source.encoding, 2**20)).lstrip()
    if not start:
        raise DataError("it is empty.", hint="Request the file again, or remove it. A file with no records holds [].")
    return not source.records and re.match(rb"\{[^\r\n]*\}[ \t\r]*\n", start) is not None


def _read_blocks(file: SourceFile, source: Source) -> Iterator[bytes]:
    """Yield the records of `file` as blocks of JSON Lines."""
    if _is_json_lines(file, source):
        yield from streams.read_line_blocks(file, source.encoding)
        return
    with tempfile.TemporaryFile() as copy:
        copy.writelines(streams.read_utf8_chunks(file, source.encoding, streams.BLOCK_BYTES))
        copy.flush()
        content = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    records = _flatten_arrays(documents := _split_documents(content))
    for name in source.records.split(".") if source.records else ():
        values = [_get_field(record, name, source) for record in records or documents]
        records, documents = _flatten_arrays(values), []
    if source.records and not all(map(_is_array, values)):
        raise DataError(f"'{source.records}' is not an array.", hint="Check 'records' in the source.")
    if max(map(len, records), default=0) > limits.MAX_LINE_BYTES:
        raise limits.build_length_error("a record", hint="If it holds the array of records, set 'records'.")
    for batch in batched(records, 1 + streams.BLOCK_BYTES * len(records) // len(content), strict=False):
        yield b"\n".join(map(json_values.compact, batch))


def _is_array(value: msgspec.Raw) -> bool:
    return memoryview(value)[0] == ord("[")


def _flatten_arrays(values: list[msgspec.Raw]) -> list[msgspec.Raw]:
    """Return the elements of `values` if they are all arrays, such as the pages of a response, or else `values`."""
    is_nested = all(map(_is_array, values))
    return list(chain.from_iterable(map(json_values.ARRAY_DECODER.decode, values))) if is_nested else values


def _get_field(document: msgspec.Raw, name: str, source: Source) -> msgspec.Raw:
    is_object = memoryview(document)[0] == ord("{")
    fields = msgspec.json.decode(document, type=dict[str, msgspec.Raw]) if is_object else {}
    if name not in fields:
        message = f"'records' is '{source.records}', but there is no field '{name}'."
        raise DataError(message, hint=suggest_name(name, list(fields)) if fields else "Fix 'records', or remove it.")
    return fields[name]


def _split_documents(content: mmap.mmap) -> list[msgspec.Raw]:
    """Return the top-level values of `content`, as views of it."""
    try:
        return msgspec.json.Decoder(msgspec.Raw).decode_lines(content)
    except msgspec.DecodeError as error:
        reason, _, offset = str(error).removesuffix(")").partition(" (byte ")
        line_number = content[: int(offset or len(content) - 1)].count(b"\n") + 1
        raise DataError(f"line {line_number} is not valid JSON. {reason}.", hint=_FORMAT_HINT) from None


def _locate_error(file: SourceFile, source: Source, block_index: int, error: Exception) -> DataError:
    """Return the `DataError` for the first invalid record in the block at `block_index`, which raised `error`."""
    unit, blocks = "line" if _is_json_lines(file, source) else "record", _read_blocks(file, source)
    first_number = 1 + sum(len(block.splitlines()) for block in islice(blocks, block_index))
    for number, line in enumerate(next(blocks).splitlines(), first_number):
        line.decode()  # an invalid byte is an encoding error
        try:
            json_values.check_record(line)
        except msgspec.DecodeError as syntax_error:
            reason = str(syntax_error).partition(" (byte ")[0]
            return DataError(f"{unit} {number} is not valid JSON. {reason}.", hint=_FORMAT_HINT)
        except ValueError as record_error:
            return DataError(f"{unit} {number} {record_error}.", hint="Fix that record.")
    return DataError(f"it is not valid JSON. {error}.", hint=_FORMAT_HINT)
