"""Casts, string formatting and `errCol` entries, shared by sources and conformance."""

from etlcraft_dagster.casting.cast import can_cast, cast_series, infer_constant_type, parse_constant
from etlcraft_dagster.casting.dtypes import (
    TIMESTAMP,
    find_supertype,
    format_type_name,
    get_polars_type,
    normalize_dtype,
)
from etlcraft_dagster.casting.error_column import ERR_COL_TYPE, ErrorKind, RowErrors, add_errors
from etlcraft_dagster.casting.series_utils import (
    build_lists,
    build_positional_frame,
    find_new_nulls,
    flatten_lists,
    get_parent_indices,
    mask_values,
    recompute_masked,
)
from etlcraft_dagster.casting.string import cast_to_string
from etlcraft_dagster.casting.temporal import get_format_error

__all__ = [
    "ERR_COL_TYPE",
    "TIMESTAMP",
    "ErrorKind",
    "RowErrors",
    "add_errors",
    "build_lists",
    "build_positional_frame",
    "can_cast",
    "cast_series",
    "cast_to_string",
    "find_new_nulls",
    "find_supertype",
    "flatten_lists",
    "format_type_name",
    "get_format_error",
    "get_parent_indices",
    "get_polars_type",
    "infer_constant_type",
    "mask_values",
    "normalize_dtype",
    "parse_constant",
    "recompute_masked",
]
