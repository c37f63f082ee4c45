"""Series operations that Polars has no single call for."""

from collections.abc import Callable, Iterable

import polars as pl

VALUE = pl.col("value")
"""The input column of the expressions that `evaluate` takes."""

_FALSE = pl.Series([False])


def evaluate_expression(values: pl.Series, expression: pl.Expr) -> pl.Series:
    """Evaluate `expression` with `VALUE` bound to `values`."""
    return values.to_frame("value").select(expression).to_series()


def build_positional_frame(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Return a frame of `columns`, named by index so that their own names cannot collide."""
    return pl.DataFrame({str(index): column for index, column in enumerate(columns)})


def mask_values(values: pl.Series, condition: pl.Series) -> pl.Series:
    """Return `values` with null wherever `condition` is false or null."""
    return values if condition.all(ignore_nulls=False) else pl.select(pl.when(condition).then(values)).to_series()


def recompute_masked(
    result: pl.Series, mask: pl.Series, source_values: pl.Series, compute: Callable[[pl.Series], pl.Series]
) -> pl.Series:
    """Return `result` with the rows where `mask` is true replaced by `compute(source_values)`.

    Polars' casts are fast and correct for almost all values, so a slow exact cast runs only on the others.
    """
    if not mask.any():
        return result
    indices = mask.arg_true()
    return result.clone().scatter(indices, compute(source_values[indices]))


def create_false_mask(length: int) -> pl.Series:
    return _FALSE.new_from_index(0, length)


def find_new_nulls(values: pl.Series, result: pl.Series) -> pl.Series:
    """Return a mask of the rows that are null in `result` only. `result` must be null wherever `values` is."""
    if result.null_count() == values.null_count():
        return create_false_mask(len(values))
    return result.is_null() & values.is_not_null()


def build_lists(elements: pl.Series, lengths: pl.Series) -> pl.Series:
    """Group consecutive `elements` into lists of `lengths`, without copying. A null length gives a null list."""
    import pyarrow as pa  # deferred: slow to import, and most casts do not need it

    offsets = pl.Series([0]).append(lengths.fill_null(0).cast(pl.Int64).cum_sum())
    try:
        arrow_elements = elements.rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
    except pa.ArrowInvalid:  # Arrow has no 128-bit integers
        slices = pl.lit(elements).implode().list.slice(pl.lit(offsets[:-1]), pl.lit(offsets.diff()[1:]))
        return pl.select(pl.when(lengths.is_not_null()).then(slices).alias(lengths.name)).to_series()
    mask = lengths.is_null().rechunk().to_arrow() if lengths.has_nulls() else None
    lists = pa.LargeListArray.from_arrays(offsets.rechunk().to_arrow(), arrow_elements, mask=mask)
    result, dtype = pl.Series(lengths.name, lists), pl.List(elements.dtype)
    return result if result.dtype == dtype else result.cast(dtype)  # Arrow drops an enum's categories


def flatten_lists(lists: pl.Series) -> pl.Series:
    """Concatenate the elements of `lists`. Null and empty lists contribute none."""
    return lists.explode(empty_as_null=False, keep_nulls=False)


def get_parent_indices(lengths: pl.Series) -> pl.Series:
    """Return the index of the list that contains each element, for lists of `lengths`."""
    return flatten_lists(pl.int_range(len(lengths), dtype=pl.UInt32, eager=True).repeat_by(lengths))
