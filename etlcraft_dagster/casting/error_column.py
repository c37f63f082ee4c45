"""Builds `errCol`, each row's list of error structs in Enceladus's schema."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

import polars as pl

from etlcraft_dagster.casting.dtypes import format_type_name
from etlcraft_dagster.casting.series_utils import build_lists, flatten_lists, get_parent_indices
from etlcraft_dagster.casting.string import cast_to_string
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sql.identifiers import find_column_name

_MAPPING_FIELDS = ("mappingTableColumn", "mappedDatasetColumn")
_MAPPINGS = pl.List(pl.Struct(dict.fromkeys(_MAPPING_FIELDS, pl.String)))
_STRING_FIELDS = dict.fromkeys(("errType", "errCode", "errMsg", "errCol"), pl.String)
_ENTRY = pl.Struct({**_STRING_FIELDS, "rawValues": pl.List(pl.String), "mappings": _MAPPINGS})
ERR_COL_TYPE = pl.List(_ENTRY)


class ErrorKind(Enum):
    """An entry's type, code and message. Consumers of Enceladus's output match these exact strings."""

    UNREADABLE = "stdCastError", "E00000", "Standardization Error - Type cast"
    MAPPING_MISS = "confMapError", "E00001", "Conformance Error - Null produced by mapping conformance rule"
    CAST = "confCastError", "E00003", "Conformance Error - Null returned by casting conformance rule"
    NEGATION_OVERFLOW = (
        "confNegError",
        "E00004",
        "Conformance Error - Negation of numeric type with minimum value overflows and remains unchanged",
    )


@dataclass(frozen=True)
class RowErrors:
    """The occurrences of one error in a batch."""

    error_type: ErrorKind
    column: str
    rows: pl.Series
    """The row indices. An index repeats if the row has the error several times."""
    raw_values: Sequence[pl.Series]
    """The invalid values, of any type. Each series is as long as `rows`."""
    mappings: Sequence[tuple[str, str]] = ()
    """For a mapping miss, the mapping column and the source column of each join key."""

    @classmethod
    def from_mask(cls, mask: pl.Series, error_type: ErrorKind, column: str, *values: pl.Series) -> "RowErrors":
        """Return the errors of the rows where `mask` is true. `values` are unfiltered columns."""
        row_indices = mask.arg_true()
        return cls(error_type, column, row_indices, [series[row_indices] for series in values])


def add_errors(frame: pl.DataFrame, row_errors: Iterable[RowErrors] = ()) -> pl.DataFrame:
    """Return `frame` with `errCol` as its last column: the existing entries, then those of `row_errors`."""
    name = find_column_name(ERR_COL, frame.columns)
    error_column = _normalize_error_column(frame[name]) if name else None
    entries = [_build_entries(errors) for errors in row_errors if len(errors.rows)]
    if entries and error_column is not None and len(existing := flatten_lists(error_column)):
        entries.insert(0, pl.DataFrame({"row": get_parent_indices(error_column.list.len()), "entry": existing}))
    if entries or error_column is None:
        error_column = _group_entries_by_row(entries, frame.height)
    return frame.drop(name or ()).hstack([error_column.alias(ERR_COL)])


def _normalize_error_column(column: pl.Series) -> pl.Series | None:
    """Cast a source's own `errCol` to `ERR_COL_TYPE`. Return None if it has another type and no entries."""
    dtype = column.dtype
    if dtype == ERR_COL_TYPE:
        return column.fill_null([]) if column.has_nulls() else column
    if column.null_count() == len(column) or (isinstance(dtype, pl.List) and not len(flatten_lists(column))):
        return None
    if isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.Struct):
        fields = flatten_lists(column).struct.unnest()
        if set(fields.columns) <= set(_ENTRY.to_schema()):
            with suppress(pl.exceptions.PolarsError):
                entries = pl.concat([pl.DataFrame(schema=_ENTRY.to_schema()), fields], how="diagonal_relaxed")
                return build_lists(entries.to_struct().cast(_ENTRY), column.list.len().fill_null(0))
    raise DataError(
        f"the column '{column.name}' ({format_type_name(dtype)}) has a name that is reserved for error entries.",
        hint="Rename the column.",
    )


def _build_entries(errors: RowErrors) -> pl.DataFrame:
    raw_values = [cast_to_string(values) for values in errors.raw_values]
    mappings = [dict(zip(_MAPPING_FIELDS, pair, strict=True)) for pair in errors.mappings]
    constants = zip(_STRING_FIELDS, (*errors.error_type.value, errors.column), strict=True)
    entry = pl.struct(
        [pl.lit(value).alias(field) for field, value in constants],
        rawValues=pl.concat_list(raw_values) if raw_values else pl.lit([], pl.List(pl.String)),
        mappings=pl.lit(pl.Series([mappings], dtype=_MAPPINGS)).first(),
    )
    return errors.rows.cast(pl.UInt32).to_frame("row").with_columns(entry=entry)


def _group_entries_by_row(entries: list[pl.DataFrame], row_count: int) -> pl.Series:
    """Return one list per row. A row without `entries` costs only a list offset."""
    if not entries:
        return _build_empty_lists(2 ** row_count.bit_length()).slice(0, row_count)
    ordered = pl.concat(entries).sort("row", maintain_order=True)
    runs = ordered["row"].rle().struct.unnest()
    return build_lists(ordered["entry"], pl.zeros(row_count, pl.UInt32, eager=True).scatter(runs["value"], runs["len"]))


@lru_cache(maxsize=4)
def _build_empty_lists(row_count: int) -> pl.Series:
    return build_lists(pl.Series(dtype=_ENTRY), pl.zeros(row_count, pl.UInt32, eager=True))
