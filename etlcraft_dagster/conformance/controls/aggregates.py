"""The aggregates of Atum's control types. They are exact, so batch sizes and batch order do not affect them."""

import math
import zlib
from dataclasses import dataclass
from decimal import Context, Decimal, InvalidOperation
from fractions import Fraction

import polars as pl

from etlcraft_dagster.casting import cast_series, cast_to_string

_STRING_SUM_TYPE = pl.Decimal(38, 18)
_EXACT_CONTEXT = Context(prec=1500)  # enough digits for any sum of doubles
_CRC_MASK = 2**32 - 1
_CRC_TABLE = pl.Series([zlib.crc32(bytes([byte]), _CRC_MASK) ^ _CRC_MASK for byte in range(256)], dtype=pl.UInt32)
_MAX_VECTORIZED_CRC_BYTES = 128


@dataclass(frozen=True)
class Sum:
    finite_sum: Fraction
    addend_count: int
    is_hash: bool = False
    float_magnitude: float | None = None
    """The sum of the absolute values, if the addends are floats."""
    non_finite_sum: float = 0.0

    def __add__(self, other: "Sum") -> "Sum":
        magnitudes = [value for value in (self.float_magnitude, other.float_magnitude) if value is not None]
        return Sum(
            self.finite_sum + other.finite_sum,
            self.addend_count + other.addend_count,
            self.is_hash,
            sum(magnitudes) if magnitudes else None,
            self.non_finite_sum + other.non_finite_sum,
        )

    def __str__(self) -> str:
        if not self.addend_count:
            return "" if self.is_hash else "0"
        if self.float_magnitude is not None:
            return str(cast_to_string(pl.Series([float(self)]))[0])
        return f"{self._to_decimal().normalize(_EXACT_CONTEXT):f}"

    def __float__(self) -> float:
        return float(self._to_decimal()) + self.non_finite_sum

    def matches_expected(self, expected: str) -> bool:
        if not expected.strip():
            return not self.addend_count
        try:
            number = Decimal(expected)
            if self.float_magnitude is None:
                return number == self._to_decimal()
            # The producer added the floats in an unknown order, and each addition may have rounded.
            tolerance = min(self.float_magnitude, 1e308) * 2.0**-53 * (self.addend_count + 1)
            return expected == str(self) or math.isclose(float(number), float(self), rel_tol=0, abs_tol=tolerance)
        except (InvalidOperation, ValueError):
            return False

    def _to_decimal(self) -> Decimal:
        return _EXACT_CONTEXT.divide(self.finite_sum.numerator, self.finite_sum.denominator)


@dataclass(frozen=True)
class DistinctCount:
    parts: tuple[pl.Series, ...]
    """No part contains duplicates, but two parts may share values."""

    def __add__(self, other: "DistinctCount") -> "DistinctCount":
        result = DistinctCount(self.parts + other.parts)
        # Merging only when the other parts together are as long as the first keeps the total work linear.
        needs_merge = sum(map(len, result.parts[1:])) >= len(result.parts[0])
        return DistinctCount((result._merge_parts(),)) if needs_merge else result

    def __str__(self) -> str:
        return str(len(self._merge_parts()))

    def matches_expected(self, expected: str) -> bool:
        return Sum(Fraction(str(self)), 1).matches_expected(expected)

    def _merge_parts(self) -> pl.Series:
        has_mixed_types = len({part.dtype for part in self.parts}) > 1
        return pl.concat(map(cast_to_string, self.parts) if has_mixed_types else self.parts).unique()


Aggregate = Sum | DistinctCount


def compute_aggregate(control_type: str, values: pl.Series) -> Aggregate:
    """Return the aggregate of `values` for `control_type`, which is any type except `count`."""
    if control_type == "distinctCount":
        return DistinctCount((values.unique(),))
    if control_type == "hashCrc32":
        values = values if values.dtype == pl.Binary else cast_to_string(values).cast(pl.Binary)
        return Sum(Fraction(_sum_crc32(values.drop_nulls())), values.count(), is_hash=True)
    numbers = (values if values.dtype.is_numeric() else cast_series(values, _STRING_SUM_TYPE, spark=True)).drop_nulls()
    is_absolute = control_type == "absAggregatedTotal"
    if numbers.dtype.is_float():
        return _sum_floats((numbers.abs() if is_absolute else numbers).cast(pl.Float64))
    unscaled = numbers.to_physical().cast(pl.Int128)
    scale = numbers.dtype.scale if isinstance(numbers.dtype, pl.Decimal) else 0
    return Sum(Fraction(_sum_integers(unscaled.abs() if is_absolute else unscaled), 10**scale), len(numbers))


def _sum_integers(integers: pl.Series) -> int:
    if not len(integers) or max(-integers.min(), integers.max()) * len(integers) < 2**127:  # type: ignore[operator,type-var]
        return int(integers.sum())
    divisor = pl.Series([2**64], dtype=pl.Int128)
    return int((integers // divisor).sum()) * 2**64 + int((integers % divisor).sum())


def _sum_floats(floats: pl.Series) -> Sum:
    """Sum `floats` exactly, by adding up the integer mantissas for each binary exponent."""
    finite = floats.filter(floats.is_finite())
    bits = pl.col("value").abs().reinterpret(dtype=pl.Int64)
    exponent = bits // 2**52
    mantissa = (bits % 2**52 + exponent.sign() * 2**52) * pl.col("value").sign().cast(pl.Int64)
    sums = finite.to_frame("value").group_by(power=exponent.clip(1) - 1075).agg(mantissa.cast(pl.Int128).sum())
    total = sum((mantissa_sum * Fraction(2) ** power for power, mantissa_sum in sums.iter_rows()), Fraction())
    return Sum(total, len(floats), False, float(finite.abs().sum()), float(floats.filter(~floats.is_finite()).sum()))


def _sum_crc32(values: pl.Series) -> int:
    """Sum the CRC-32 of `values`. Polars has no CRC-32, so process one byte index of all values at a time."""
    is_long = values.bin.size() > _MAX_VECTORIZED_CRC_BYTES
    total = sum(map(zlib.crc32, values.filter(is_long)))  # one call per value is faster for long values
    values = values.filter(~is_long)
    state = pl.repeat(_CRC_MASK, len(values), dtype=pl.UInt32, eager=True)
    byte_index = 0
    while len(values):
        byte = values.bin.get(byte_index, null_on_oob=True).cast(pl.UInt32)
        if byte.has_nulls():
            has_byte = byte.is_not_null()
            total += int((state.filter(~has_byte) ^ _CRC_MASK).cast(pl.Int64).sum())
            values, state, byte = values.filter(has_byte), state.filter(has_byte), byte.drop_nulls()
        state = _CRC_TABLE.gather((state ^ byte) & 255) ^ (state // 256)
        byte_index += 1
    return total
