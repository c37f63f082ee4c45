"""Infers and decodes JSON column by column, from each value's literal text, so that no digit or spelling is lost."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import chain
from typing import Any

import msgspec
import polars as pl

from etlcraft_dagster.casting import mask_values
from etlcraft_dagster.casting.series_utils import build_lists, get_parent_indices
from etlcraft_dagster.config.yaml.reader import MAX_NESTING_DEPTH
from etlcraft_dagster.sources import limits
from etlcraft_dagster.sources.parsing.column_matching import check_column_names

LARGE_INTEGER = pl.Int128()
"""The inferred type of `Int64` values that a double would round."""

_MAX_SAFE_INTEGER = 2**53 - 1
# A double holds any 15 digits. These searches are fast, and one matches each longer or underflowing fraction.
_LONG_FRACTION_HINTS = (rb"\.(?:[0-9]{8}|(?<=[0-9]{8}\.))", rb"-(?<=[0-9][eE]-)")
_FRACTION = r"[:,\[]\s*-?[0-9]+[.eE][0-9eE+-]+"
_TYPES_BY_PREFIX = {"{": pl.Struct, "[": pl.List, '"': pl.String, "t": pl.Boolean, "f": pl.Boolean}
_OBJECT_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
ARRAY_DECODER = msgspec.json.Decoder(list[msgspec.Raw])

compact: Callable[[Any], Any] = partial(msgspec.json.format, indent=-1)
"""Returns a JSON text without whitespace, and with its literals unchanged."""


def infer_records_type(block: bytes, known_type: pl.Struct) -> pl.Struct:
    """Return `known_type`, extended for the records in `block`. Raise `ValueError` if one is invalid."""
    records = _split_records(block)
    if not records.str.starts_with("{").all(ignore_nulls=False):
        raise ValueError("A record is not an object")
    dtype: pl.Struct = _infer_type(records, known_type, 1)
    limits.check_column_count(count_fields(dtype))
    return dtype


def decode_records(block: bytes, fields: Mapping[str, Any], comma_fields: Collection[str]) -> pl.DataFrame:
    """Return the records in `block` with the types of `fields`. Numbers in `comma_fields` get a decimal comma."""
    return _decode_objects(_split_records(block), fields, comma_fields)


def check_record(line: bytes) -> None:
    """Raise `ValueError` unless `line` is blank, or holds valid objects with distinct field names."""
    for record in msgspec.json.Decoder(msgspec.Raw).decode_lines(line):
        _OBJECT_DECODER.decode(record)
        _check_duplicate_names(bytes(record))


def has_exact_fractions(block: bytes) -> bool:
    """Return True only if a double represents each number with a fraction or negative exponent in `block`."""
    if not any(re.search(pattern, block) for pattern in _LONG_FRACTION_HINTS):
        return True
    matches = pl.Series([block.decode()]).str.extract_all(_FRACTION)[0]
    return _is_exact_as_double(matches.str.strip_chars_start(":,[ \t\r\n"))


def count_fields(dtype: Any) -> int:
    """Return the number of leaf fields in `dtype`."""
    if isinstance(dtype, pl.Struct):
        return sum(count_fields(field.dtype) for field in dtype.fields)
    return count_fields(dtype.inner) if isinstance(dtype, pl.List) else 1


def is_in_safe_range(values: pl.Series, dtype: Any) -> bool:
    """Return whether the `Int64` and `Float64` fields of `dtype` are in the range where a double is exact."""
    if isinstance(dtype, pl.Struct):
        return all(map(is_in_safe_range, values.struct.unnest(), dtype.to_schema().values()))
    if isinstance(dtype, pl.List):
        return is_in_safe_range(values.explode(), dtype.inner)
    return dtype not in (pl.Int64, pl.Float64) or values.is_between(-_MAX_SAFE_INTEGER, _MAX_SAFE_INTEGER).all()


def _is_exact_as_double(numbers: pl.Series) -> bool:
    def get_significant_digits(literals: pl.Series) -> pl.Series:
        return literals.str.replace_all(r"[eE].*|[^0-9]", "").str.strip_chars("0")

    doubles = numbers.cast(pl.Float64, strict=False).cast(pl.String)
    return (get_significant_digits(numbers) == get_significant_digits(doubles)).all()


def _infer_type(literals: pl.Series, known_type: Any, depth: int) -> Any:
    """Return the type that holds the values of `known_type` and `literals`. Mixed types give `String`."""
    if (literals := literals.drop_nulls()).is_empty():
        return known_type
    types = {_TYPES_BY_PREFIX.get(prefix, pl.Float64) for prefix in literals.str.head(1).unique()}
    if known_type != pl.Null:
        types.add(pl.Float64 if known_type.is_numeric() else known_type.base_type())
    if len(types) > 1 or pl.String in types:
        return pl.String()
    if pl.Boolean in types:
        return pl.Boolean()
    if pl.Float64 in types:
        return _infer_number_type(literals, known_type)
    if depth > MAX_NESTING_DEPTH:
        raise RecursionError
    if pl.List in types:
        return pl.List(_infer_type(_split_arrays(literals)[1], getattr(known_type, "inner", pl.Null()), depth + 1))
    fields = {} if known_type == pl.Null else known_type.to_schema()
    for name, members in _split_objects(literals).items():
        fields[name] = _infer_type(members["literal"], fields.get(name, pl.Null()), depth + 1)
    check_column_names(fields)
    return pl.Struct(fields)


def _infer_number_type(literals: pl.Series, known_type: Any) -> pl.DataType:
    is_fraction = literals.str.contains("[.eE]")
    integers = literals.filter(~is_fraction).cast(pl.Int64, strict=False)
    is_large = known_type == LARGE_INTEGER or not is_in_safe_range(integers, pl.Int64)
    if not integers.has_nulls() and known_type != pl.Float64 and not is_fraction.any():
        return LARGE_INTEGER if is_large else pl.Int64()
    is_exact = not integers.has_nulls() and not is_large and _is_exact_as_double(literals)
    return pl.Float64() if is_exact else pl.String()


def _decode_values(literals: pl.Series, dtype: Any) -> pl.Series:
    if isinstance(dtype, pl.Struct):
        return mask_values(_decode_objects(literals, dtype.to_schema()).to_struct(), literals.is_not_null())
    if isinstance(dtype, pl.List):
        lengths, elements = _split_arrays(literals)
        return build_lists(_decode_values(elements, dtype.inner), mask_values(lengths, literals.is_not_null()))
    if dtype != pl.String:
        return literals == "true" if dtype == pl.Boolean else literals.cast(dtype)
    is_string = literals.str.starts_with('"')
    strings = msgspec.json.Decoder().decode_lines(_join_lines(mask_values(literals, is_string), "null"))
    if (is_nested := literals.str.contains(r"^[\[{]")).any():
        formatted = map(partial(msgspec.json.format, indent=0), literals.filter(is_nested))
        literals = literals.clone().scatter(is_nested.arg_true(), list(formatted))
    return pl.Series(strings, dtype=pl.String).fill_null(literals)


def _decode_objects(literals: pl.Series, fields: Mapping[str, Any], comma_fields: Collection[str] = ()) -> pl.DataFrame:
    members, columns = _split_objects(literals), {}
    for name, dtype in fields.items():
        values = pl.Series(dtype=pl.String).clear(len(literals))
        if name in members:
            values = values.scatter(members[name]["index"], members[name]["literal"])
        if name in comma_fields and dtype == pl.String:
            values = values.str.replace(r"^(-?[0-9]+)\.", "$1,")
        columns[name] = _decode_values(values, dtype) if values.count() else pl.Series(dtype=dtype).clear(len(values))
    return pl.DataFrame(columns)


def _split_records(block: bytes) -> pl.Series:
    block.decode()  # raises `UnicodeError`, as msgspec does not validate raw values
    records = msgspec.json.Decoder(msgspec.Raw).decode_lines(block)
    return _to_literals(list(map(compact, records)))


def _split_arrays(literals: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the lengths and the elements of the arrays `literals`."""
    arrays = ARRAY_DECODER.decode_lines(_join_lines(literals, "[]"))
    return pl.Series(list(map(len, arrays))), _to_literals(list(map(bytes, chain.from_iterable(arrays))))


def _split_objects(literals: pl.Series) -> dict[str, pl.DataFrame]:
    """Return, by field name, the `index` of each object in `literals` that has the field, and the field's `literal`."""
    lines = _join_lines(literals, "{}")
    objects = _OBJECT_DECODER.decode_lines(lines)
    if len(msgspec.json.Encoder().encode_lines(objects)) <= len(lines):  # a name is repeated, or has an escape
        _check_duplicate_names(b"[%b]" % lines.replace(b"\n", b","))
    names = pl.Series("name", list(chain.from_iterable(objects)), dtype=pl.String)
    limits.check_column_count(names.n_unique())
    indices = get_parent_indices(pl.Series(list(map(len, objects)), dtype=pl.UInt32)).alias("index")
    values = _to_literals(list(map(bytes, chain.from_iterable(map(dict.values, objects))))).alias("literal")
    groups = pl.DataFrame([names, indices, values]).partition_by("name", as_dict=True)
    return {str(name): members for (name,), members in groups.items()}


def _check_duplicate_names(text: bytes) -> None:
    def check_pairs(pairs: list[tuple[str, object]]) -> None:
        if len(dict(pairs)) < len(pairs):
            [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
            raise ValueError(f"has the field '{name}' twice in one object")

    json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=check_pairs)


def _to_literals(values: list[Any]) -> pl.Series:
    """Return the serialized JSON `values` as strings, with null for `null`."""
    literals = pl.Series(values, dtype=pl.Binary).cast(pl.String)
    return mask_values(literals, literals != "null")


def _join_lines(literals: pl.Series, null_literal: str) -> bytes:
    return bytes(literals.fill_null(null_literal).str.join("\n").cast(pl.Binary).item())
