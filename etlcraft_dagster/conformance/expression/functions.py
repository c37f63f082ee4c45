"""The SQL operators and functions that return null for a null operand. Any other null result is a failure."""

import operator
from collections.abc import Callable
from functools import partial

import polars as pl
from sqlglot import exp

from etlcraft_dagster.casting import TIMESTAMP, cast_to_string, mask_values
from etlcraft_dagster.casting.dtypes import NANOSECONDS
from etlcraft_dagster.conformance.expression import arithmetic
from etlcraft_dagster.conformance.expression.operands import OperandError, require_type, select_series

type Function = Callable[..., pl.Series]

# Unicode's space separators, which DuckDB trims. Tabs and line breaks are not among them.
_SPACES = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_MAX_LENGTH_ARGUMENT = 10_000
_MAX_ROUND_SCALE = 18
_INTERVALS = {"year": "1y", "month": "1mo", "day": "1d", "hour": "1h", "minute": "1m"}
_OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_STRING_PREDICATES: dict[str, Callable[[pl.Expr, pl.Expr], pl.Expr]] = {
    "startswith": lambda string, prefix: string.str.starts_with(prefix),
    "endswith": lambda string, suffix: string.str.ends_with(suffix),
    "contains": lambda string, substring: string.str.contains(substring, literal=True),
}


def resolve_function(node: exp.Expr) -> tuple[Function, list[exp.Expr]]:
    """Return the function that computes `node`, and the nodes of its operands."""
    unary, binary = [node.this], [node.this, node.expression]
    match node:
        case exp.Add() | exp.Sub() | exp.Mul() | exp.Div():
            return partial(arithmetic.apply_operator, _OPERATORS[node.key]), binary
        case exp.IntDiv() | exp.Mod():
            return partial(arithmetic.divide_integers, is_remainder=isinstance(node, exp.Mod)), binary
        case exp.Neg() | exp.Abs():
            return partial(arithmetic.negate_numbers, is_absolute=isinstance(node, exp.Abs)), unary
        case exp.Floor() | exp.Ceil():
            return partial(arithmetic.round_to_integers, is_ceiling=isinstance(node, exp.Ceil)), unary
        case exp.Round():
            scale = _get_integer(node.args["decimals"], 0, _MAX_ROUND_SCALE) if node.args.get("decimals") else 0
            return partial(arithmetic.round_numbers, scale=scale), unary
        case exp.Not():
            return lambda operand: ~require_type(operand, pl.Boolean()), unary
        case exp.DPipe():
            return lambda *operands: select_series(operator.add, *map(format_operand, operands)), binary
        case exp.Year() | exp.Month() | exp.Day() | exp.Hour() | exp.Minute():
            return partial(_extract_date_part, node.key), unary
        case exp.Extract():
            return partial(_extract_date_part, _get_date_part(node.this)), [node.expression]
        case exp.TimestampTrunc() | exp.DateTrunc():
            return partial(_truncate_timestamps, _get_date_part(node.args["unit"])), unary
        case exp.Trim():
            return partial(_trim_strings, node), unary
        case exp.StartsWith() | exp.EndsWith() | exp.Contains():
            return partial(_apply_to_strings, _STRING_PREDICATES[node.key]), binary
        case _:
            return partial(_apply_to_strings, partial(_build_string_expression, node)), unary


def format_operand(operand: pl.Series) -> pl.Series:
    """Return `operand` as strings to concatenate."""
    if operand.dtype.is_nested() or operand.dtype == pl.Binary:
        return require_type(operand, pl.String())  # SQL would concatenate lists or bytes instead
    return cast_to_string(operand)


def get_string(node: exp.Expr | None) -> str:
    """Return the value of `node`, which must be a string literal."""
    if node is None or not node.is_string:
        actual = f"instead of {node.sql('duckdb')}" if node else "as another argument"
        raise OperandError(f"needs a string literal {actual}.")
    return node.name


def _get_integer(node: exp.Expr | None, minimum: int, maximum: int = _MAX_LENGTH_ARGUMENT) -> int:
    if not isinstance(node, exp.Literal) or not node.is_int or not minimum <= int(node.name) <= maximum:
        actual = f" instead of {node.sql('duckdb')}" if node else ""
        raise OperandError(f"needs an integer literal from {minimum} to {maximum}{actual}.")
    return int(node.name)


def _get_date_part(node: exp.Expr) -> str:
    if isinstance(node, exp.Column) or node.name.lower() not in _INTERVALS:
        raise OperandError(
            f"has an unsupported date part '{node.name}'.", hint=f"Choose from: {', '.join(_INTERVALS)}."
        )
    return node.name.lower()


def _apply_to_strings(build_expression: Callable[..., pl.Expr], *operands: pl.Series) -> pl.Series:
    return select_series(build_expression, *(require_type(operand, pl.String()) for operand in operands))


def _trim_strings(node: exp.Trim, operand: pl.Series) -> pl.Series:
    strings = require_type(operand, pl.String()).str
    if node.expression:
        characters = get_string(node.expression)
    else:  # stripping one character is much faster than stripping a set, and suffices for ASCII
        characters = " " if (strings.len_bytes() == strings.len_chars()).all() else _SPACES
    strip_by_side = {"LEADING": strings.strip_chars_start, "TRAILING": strings.strip_chars_end}
    return strip_by_side.get(str(node.args.get("position")), strings.strip_chars)(characters)


def _build_string_expression(node: exp.Expr, string: pl.Expr) -> pl.Expr:
    """Return the expression for the function `node` of `string`. Its other arguments must be literals."""
    match node:
        case exp.Lower():
            return string.str.to_lowercase()
        case exp.Upper():
            return string.str.to_uppercase()
        case exp.Length():
            return string.str.len_chars().cast(pl.Int64)
        case exp.Left():
            return string.str.head(_get_integer(node.expression, 0))
        case exp.Right():
            return string.str.tail(_get_integer(node.expression, 0))
        case exp.Substring():
            length = _get_integer(node.args["length"], 0) if node.args.get("length") else None
            return string.str.slice(_get_integer(node.args.get("start"), 1) - 1, length)
        case exp.Replace():
            search, replacement = get_string(node.expression), get_string(node.args.get("replacement"))
            return string.str.replace_all(search, replacement, literal=True) if search else string
        case exp.Pad():
            length, fill = _get_integer(node.expression, 0), get_string(node.args.get("fill_pattern"))
            if len(fill) != 1:
                raise OperandError(f"needs one fill character instead of '{fill}'.")
            truncated = string.str.head(length).str
            return (truncated.pad_start if node.args["is_left"] else truncated.pad_end)(length, fill)
        case exp.SplitPart():
            parts = string.str.split(get_string(node.args.get("delimiter")))
            part = parts.list.get(_get_integer(node.args.get("part_index"), 1) - 1, null_on_oob=True)
            return pl.when(string.is_not_null()).then(part.fill_null(""))
        case _:
            assert isinstance(node, exp.Like)
            wildcards = {"%": ".*", "_": "."}
            pattern = "".join(wildcards.get(char) or pl.escape_regex(char) for char in get_string(node.expression))
            is_match = string.str.contains(f"(?s)^{pattern}$")
            return ~is_match if node.args.get("negate") else is_match


def _cast_to_finite_timestamps(operand: pl.Series) -> pl.Series:
    timestamps = require_type(operand, TIMESTAMP, NANOSECONDS, pl.Date()).cast(TIMESTAMP, strict=False)
    return mask_values(timestamps, timestamps.dt.year().is_not_null())  # a database's infinity has no year


def _extract_date_part(part: str, operand: pl.Series) -> pl.Series:
    is_time = operand.dtype == pl.Time and part in ("hour", "minute")
    values: pl.Series = getattr((operand if is_time else _cast_to_finite_timestamps(operand)).dt, part)()
    return values.cast(pl.Int64)


def _truncate_timestamps(part: str, operand: pl.Series) -> pl.Series:
    return _cast_to_finite_timestamps(operand).dt.truncate(_INTERVALS[part])
