"""Builds the conditions of the shorthands that compare one column with literals."""

import re
from datetime import datetime, time
from decimal import Decimal
from fractions import Fraction

from sqlglot import exp

from etlcraft_dagster.business_rules.backends.table_schema import UNTYPED, TableSchema
from etlcraft_dagster.config.models.rule_forms import AcceptedValues, Pattern, Range, parse_scalar
from etlcraft_dagster.errors import DefinitionError

EXACT_NUMBER_TYPE = re.compile(r"\w*INT(?:EGER)?|DECIMAL\(\d+, ?(?P<scale>\d+)\)")
_FLOAT_TYPES = ("FLOAT", "DOUBLE")
_POSTGRES_ESCAPES = {r"\b": r"\y", r"\B": r"\Y", r"\z": r"\Z"}


def build_accepted_values_condition(schema: TableSchema, accepted: AcceptedValues) -> str:
    """Return the condition that the value is not listed. A value that the column cannot hold matches nothing."""
    column, dtype = schema.qualify_column(accepted.column), schema.get_type(accepted.column) or ""
    values = [_quote_string(value, schema) for value in accepted.values if not _is_rounded_by_cast(value, dtype)]
    return f"{column} NOT IN ({', '.join(values)})" if values else f"{column} IS NOT NULL"


def build_range_condition(schema: TableSchema, bounds: Range) -> str:
    """Return the condition that the value is outside `bounds`, or is a string that is not of their type."""
    column, dtype = schema.qualify_column(bounds.column), schema.get_type(bounds.column) or ""
    limits = {operator: bound for operator, bound in (("<", bounds.min), (">", bounds.max)) if bound}
    scalar, value, conditions = parse_scalar(first_bound := next(iter(limits.values()))), column, []
    if (EXACT_NUMBER_TYPE.fullmatch(dtype) or dtype in _FLOAT_TYPES) and not isinstance(scalar, Decimal):
        message = f"'{bounds.column}' holds numbers, but the bound '{first_bound}' is not a number."
        raise DefinitionError(message, hint="Write it as in 1000.5.")
    if dtype in ("VARCHAR", UNTYPED) and not isinstance(scalar, str):
        if schema.dialect == "sqlite":  # its casts never fail, and it has no date type
            value = f"CAST({column} AS NUMERIC)" if isinstance(scalar, Decimal) else f"julianday({column})"
            conditions += [f"{value} <> {column}"] if isinstance(scalar, Decimal) else []
        else:
            target = exp.DataType.build("double" if isinstance(scalar, Decimal) else "timestamp")
            value = exp.TryCast(this=exp.var(column), to=target).sql(schema.dialect)
        conditions.append(f"({value} IS NULL AND {column} IS NOT NULL)")
    comparisons = (f"{value} {operator} {_build_bound(bound, dtype, schema)}" for operator, bound in limits.items())
    return " OR ".join([*comparisons, *conditions])


def build_pattern_condition(schema: TableSchema, pattern: Pattern) -> str:
    """Return the condition that the whole value, as a string, does not match `pattern.regex`."""
    value = schema.cast_to_string(schema.qualify_column(pattern.column))
    if schema.dialect == "duckdb":
        return f"NOT regexp_full_match({value}, {_quote_string(pattern.regex, schema)})"
    body = re.sub(r"^\(\?[ims]+\)", "", pattern.regex)  # other engines accept flags only at the start
    flags = pattern.regex.removesuffix(body)
    if schema.dialect == "sqlite":  # SQLAlchemy implements REGEXP with Python's `re`, where `$` allows a final newline
        return f"{value} NOT REGEXP {_quote_string(rf'(?a){flags}\A(?:{body})\Z', schema)}"
    if schema.dialect == "postgres":
        body = re.sub(r"\\.", lambda escape: _POSTGRES_ESCAPES.get(escape[0], escape[0]), body)
    match = exp.RegexpLike(this=exp.var(value), expression=exp.Literal.string(f"{flags}^(?:{body})$"))
    return f"NOT ({match.sql(schema.dialect)})"


def _build_bound(bound: str, dtype: str, schema: TableSchema) -> str:
    """Return `bound` as a literal that is not rounded to the column type `dtype`."""
    scalar = parse_scalar(bound)
    if isinstance(scalar, Decimal):
        # A string takes the column's own precision, so that a 32-bit 0.1 equals the bound 0.1.
        return _quote_string(str(scalar), schema) if dtype in _FLOAT_TYPES else f"{scalar:f}"
    if isinstance(scalar, str):
        return _quote_string(bound, schema)
    if schema.dialect == "sqlite":
        return f"julianday('{scalar}')"
    if dtype == "TIMESTAMP_NS":  # `scalar` has only microseconds
        return _quote_string(bound, schema)
    return exp.cast(exp.Literal.string(str(scalar)), "timestamp").sql(schema.dialect)


def _is_rounded_by_cast(value: str, dtype: str) -> bool:
    """Return whether a cast to `dtype` turns `value` into another value, as it turns '1.5' into the integer 2."""
    scalar = parse_scalar(value)
    if isinstance(scalar, Decimal) and (match := EXACT_NUMBER_TYPE.fullmatch(dtype)):
        return (Fraction(scalar) * Fraction(10) ** int(match["scale"] or 0)).denominator != 1
    if isinstance(scalar, datetime) and dtype == "DATE":
        return datetime.fromisoformat(value).time() != time()
    microseconds = {"TIMESTAMP_S": 1_000_000, "TIMESTAMP_MS": 1000}.get(dtype, 1)
    return isinstance(scalar, datetime) and scalar.microsecond % microseconds != 0


def _quote_string(value: str, schema: TableSchema) -> str:
    return exp.Literal.string(value).sql(schema.dialect)
