"""Finds the DuckDB type that holds the values of two other types."""

from typing import NamedTuple

import duckdb
from duckdb.sqltypes import DOUBLE, TIMESTAMP_NS, DuckDBPyType

from etlcraft_dagster.config.models.column_types import MAX_PRECISION
from etlcraft_dagster.sql.identifiers import find_column_name

# For each integer type, the bit length of its maximum and whether it is signed.
_INTEGER_TYPES = {
    "tinyint": (7, True),
    "utinyint": (8, False),
    "smallint": (15, True),
    "usmallint": (16, False),
    "integer": (31, True),
    "uinteger": (32, False),
    "bigint": (63, True),
    "ubigint": (64, False),
}
_FLOAT_TYPES = ("float", "double")
_DATETIME_TYPES = ("date", "timestamp_s", "timestamp_ms", "timestamp")
_MAX_EXACT_DOUBLE_DIGITS = 15


class Promotion(NamedTuple):
    type: DuckDBPyType
    is_lossless: bool = True
    """False if a loss depends on the values, as from BIGINT to DOUBLE."""


def promote_type(old_type: DuckDBPyType, new_type: DuckDBPyType) -> Promotion | None:
    """Return the narrowest supertype of `old_type` and `new_type`, or None if they have none."""
    type_ids = {old_type.id, new_type.id}
    if old_type == new_type or new_type.id == "null":
        return Promotion(old_type)
    if old_type.id == "null":
        return Promotion(new_type)
    if type_ids <= {"list", "array"}:
        element = promote_type(_get_child_types(old_type)["child"], _get_child_types(new_type)["child"])
        return element and Promotion(duckdb.list_type(element.type), element.is_lossless)
    if type_ids == {"struct"}:
        return _promote_struct(old_type, new_type)
    if "timestamp_ns" in type_ids and type_ids <= {"timestamp_ns", *_DATETIME_TYPES}:
        return Promotion(TIMESTAMP_NS, is_lossless=False)  # its range ends in the year 2262
    for ordered_ids in (_FLOAT_TYPES, _DATETIME_TYPES):
        if type_ids <= set(ordered_ids):
            return Promotion(max(old_type, new_type, key=lambda dtype: ordered_ids.index(dtype.id)))
    return _promote_number(old_type, new_type) if type_ids <= {*_INTEGER_TYPES, *_FLOAT_TYPES, "decimal"} else None


def _get_child_types(nested_type: DuckDBPyType) -> dict[str, DuckDBPyType]:
    return {name: child for name, child in nested_type.children if isinstance(child, DuckDBPyType)}


def _promote_struct(old_type: DuckDBPyType, new_type: DuckDBPyType) -> Promotion | None:
    fields, is_lossless = _get_child_types(old_type), True
    for new_name, field_type in _get_child_types(new_type).items():
        name = find_column_name(new_name, fields) or new_name
        if not (promotion := promote_type(fields.get(name, field_type), field_type)):
            return None
        fields[name], is_lossless = promotion.type, is_lossless and promotion.is_lossless
    return Promotion(duckdb.struct_type(fields), is_lossless)


def _promote_number(old_type: DuckDBPyType, new_type: DuckDBPyType) -> Promotion:
    digit_counts = [_count_digits(dtype) for dtype in (old_type, new_type) if dtype.id not in _FLOAT_TYPES]
    if len(digit_counts) == 1:
        [(integer_digits, scale)] = digit_counts
        return Promotion(DOUBLE, integer_digits <= _MAX_EXACT_DOUBLE_DIGITS and not scale)
    if old_type.id in _INTEGER_TYPES and new_type.id in _INTEGER_TYPES:
        min_bit_length, needs_sign = map(max, _INTEGER_TYPES[old_type.id], _INTEGER_TYPES[new_type.id])
        for name, (bit_length, is_signed) in _INTEGER_TYPES.items():
            if bit_length >= min_bit_length and is_signed >= needs_sign:
                return Promotion(duckdb.sqltype(name))
    integer_digits, scale = map(max, *digit_counts)
    precision = integer_digits + scale
    return Promotion(duckdb.decimal_type(min(precision, MAX_PRECISION), scale), precision <= MAX_PRECISION)


def _count_digits(number_type: DuckDBPyType) -> tuple[int, int]:
    """Return the digit counts of an integer or decimal `number_type` before and after the decimal point."""
    if number_type.id in _INTEGER_TYPES:
        return len(str(2 ** _INTEGER_TYPES[number_type.id][0])), 0
    precision, scale = (int(str(value)) for _, value in number_type.children)
    return precision - scale, scale
