"""Indexes of a mapping table, built once and probed for each batch."""

import operator
from collections.abc import Sequence
from functools import reduce

import polars as pl

from etlcraft_dagster.casting import build_positional_frame, mask_values, recompute_masked

_SLOTS_PER_KEY = 8
_MIN_SLOTS = 2**16


class KeyIndex:
    """A multi-level hash table from distinct keys to their row indices. Null equals null.

    A Polars join would hash the mapping table again for each batch. Each level is a series of slots, and the keys
    that collide in one level go to the next. Dense integer keys are addressed directly.
    """

    def __init__(self, keys: Sequence[pl.Series]) -> None:
        self._keys = build_positional_frame(keys).rechunk()
        self._dense_range = _find_dense_range(keys)
        self._levels: list[pl.Series] = []
        pending = pl.int_range(self._keys.height, dtype=pl.UInt32, eager=True)
        while len(pending) or not self._levels:
            slot_count = _MIN_SLOTS + _SLOTS_PER_KEY * len(pending)
            slots = self._compute_slots(self._keys[pending], len(self._levels), slot_count)
            self._levels.append(pl.repeat(None, slot_count, dtype=pl.UInt32, eager=True).scatter(slots, pending))
            pending = pending.filter(self._levels[-1].gather(slots) != pending)

    def __reduce__(self) -> tuple[object, ...]:
        return KeyIndex, (self._keys.get_columns(),)  # another machine may hash differently

    def find_indices(self, keys: pl.DataFrame, depth: int = 0) -> pl.Series:
        """Return the index of each row of `keys`, or null if it is absent, probing the levels from `depth`."""
        level = self._levels[depth]
        candidates = level.gather(self._compute_slots(keys, depth, len(level)))
        if self._dense_range or not self._keys.height:
            return candidates
        pairs = zip(self._keys, keys, strict=True)
        is_equal = reduce(operator.and_, (stored.gather(candidates).eq_missing(probed) for stored, probed in pairs))
        indices = mask_values(candidates, is_equal)
        if depth + 1 == len(self._levels):
            return indices
        is_collision = candidates.is_not_null() & ~is_equal
        return recompute_masked(
            indices, is_collision, keys.to_struct(), lambda rows: self.find_indices(rows.struct.unnest(), depth + 1)
        )

    def _compute_slots(self, keys: pl.DataFrame, seed: int, slot_count: int) -> pl.Series:
        if self._dense_range:
            key = pl.first().cast(pl.Int64)
            slot: pl.Expr = pl.when(key.is_between(*self._dense_range)).then(key - self._dense_range[0])
        else:
            slot = (pl.struct(pl.all()) if keys.width > 1 else pl.first()).hash(seed) % slot_count
        return keys.select(slot.cast(pl.UInt32)).to_series()


def _find_dense_range(keys: Sequence[pl.Series]) -> tuple[int, int] | None:
    """Return the minimum and maximum of `keys` if it is one integer column whose range fits in one level."""
    key = keys[0]
    if len(keys) > 1 or key.dtype not in (pl.Int8, pl.Int16, pl.Int32, pl.Int64) or key.has_nulls() or not len(key):
        return None
    minimum, maximum = int(key.min()), int(key.max())  # type: ignore[arg-type]
    return (minimum, maximum) if maximum - minimum < _MIN_SLOTS + _SLOTS_PER_KEY * len(key) else None


class RangeIndex:
    """Finds half-open timestamp ranges, which must not overlap and must be sorted by key index and start."""

    def __init__(self, key_indices: pl.Series, starts: pl.Series, ends: pl.Series) -> None:
        self._starts, self._ends = _build_sort_keys(key_indices, starts), _build_sort_keys(key_indices, ends)

    def find_indices(self, key_indices: pl.Series, timestamps: pl.Series) -> pl.Series:
        """Return the index of the range of each of `key_indices` that contains the timestamp, or null."""
        sort_keys = _build_sort_keys(key_indices, timestamps)
        next_indices = self._starts.search_sorted(sort_keys, side="right").cast(pl.Int64)
        candidates = mask_values(next_indices - 1, (next_indices > 0) & sort_keys.is_not_null())
        return mask_values(candidates.cast(pl.UInt32), sort_keys < self._ends.gather(candidates))


def _build_sort_keys(key_indices: pl.Series, timestamps: pl.Series) -> pl.Series:
    """Combine `key_indices` and `timestamps` into 128-bit integers, so that one binary search matches both."""
    return key_indices.cast(pl.Int128) * pl.Series([2**64], dtype=pl.Int128) + timestamps.to_physical().cast(pl.Int128)
