"""A reference implementation of the casts in plain Python, one value at a time."""

import math
import re
import struct
from datetime import UTC, date, datetime
from decimal import ROUND_HALF_UP, Context, Decimal, InvalidOperation
from fractions import Fraction

BITS = {"byte": 8, "short": 16, "integer": 32, "long": 64}
WIDE_CONTEXT = Context(prec=2000)


def round_to_float32(number):
    """Return the 32-bit float nearest to `number`."""
    try:
        return struct.unpack("f", struct.pack("f", float(number)))[0]
    except OverflowError:
        return math.copysign(math.inf, number)


def get_shortest_decimal(number, type_name):
    """Return the shortest decimal that parses to the float `number`."""
    if type_name == "double":
        return Decimal(repr(number))
    return next(
        Decimal(string) for digits in range(9) if round_to_float32(float(string := f"{number:.{digits}e}")) == number
    )


def format_like_java(number, type_name):
    if not math.isfinite(number):
        return str(Decimal(number))
    digits = get_shortest_decimal(number, type_name).normalize()
    is_fixed_point = number == 0 or Decimal("0.001") <= abs(digits) < 10**7
    mantissa, _, exponent = f"{digits:f}".partition("e") if is_fixed_point else f"{digits:e}".partition("e")
    return mantissa + ("" if "." in mantissa else ".0") + (f"E{int(exponent)}" if exponent else "")


def parse_number(string):
    try:
        return Decimal(string) if re.fullmatch(r"\s*[-+0-9.eE]+\s*", string) else None
    except InvalidOperation:
        return None


def cast_number(value, source, target, spark):
    """Cast `value` from `source` (numeric or string) to the numeric `target`, or return None if unrepresentable."""
    is_float = source in ("float", "double")
    if source == "string":
        if spark and target in BITS and "e" in value.lower():
            return None
        if (exact := parse_number(value)) is None:
            return None
    elif is_float and not math.isfinite(value):
        return value if target in ("float", "double") else None
    else:
        exact = Decimal(value)

    if target in BITS:
        is_valid = (spark or exact == int(exact)) and -(2 ** (BITS[target] - 1)) <= int(exact) < 2 ** (BITS[target] - 1)
        return int(exact) if is_valid else None
    if target.startswith("decimal"):
        precision, scale = map(int, re.findall(r"\d+", target))
        unrounded = get_shortest_decimal(value, source) if is_float else exact
        rounded = unrounded.quantize(Decimal(1).scaleb(-scale), ROUND_HALF_UP, WIDE_CONTEXT)
        is_valid = (spark or is_float or rounded == unrounded) and abs(Fraction(rounded)) < 10 ** (precision - scale)
        return rounded if is_valid else None

    nearest = round_to_float32(exact) if target == "float" else float(exact)
    if math.isinf(nearest):
        return None
    if spark:
        return nearest
    if source.startswith("decimal"):
        return nearest if cast_number(nearest, target, source, spark) == exact else None
    is_integer = source in BITS or (source == "string" and re.fullmatch(r"\s*[-+]?\d+\s*", value))
    return nearest if (Decimal(nearest) == exact if is_integer else (nearest == 0) == (exact == 0)) else None


def parse_iso_string(string, target):
    """Parse the fixed-width ISO `string` as `target` (date or timestamp), or return None if it is invalid."""
    try:
        timestamp = datetime.fromisoformat(string.strip())
    except ValueError:
        return None
    if re.search(r"\.\d{6}0*[1-9]|[T ]24:", string):  # nanoseconds, or hour 24, which only Python accepts
        return None
    timestamp = timestamp.astimezone(UTC).replace(tzinfo=None) if timestamp.tzinfo else timestamp
    if target == "timestamp":
        return timestamp
    return date(timestamp.year, timestamp.month, timestamp.day) if timestamp.time() == datetime.min.time() else None
