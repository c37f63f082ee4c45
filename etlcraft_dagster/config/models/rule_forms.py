"""The models of a business rule's row-level shorthands."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from etlcraft_dagster.config.models.base import Model, Name, Names, Strings
from etlcraft_dagster.config.yaml.reader import FieldPath, NullWord
from etlcraft_dagster.sql.identifiers import TableName


def parse_scalar(value: str) -> Decimal | datetime | str:
    """Return `value` as a number, or as a naive UTC timestamp if it is an ISO date, or else unchanged."""
    if re.fullmatch(r"\s*[-+]?([0-9](_?[0-9])*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?\s*", value):
        return Decimal(value)
    with suppress(ValueError, OverflowError):
        timestamp = datetime.fromisoformat(value)
        return timestamp.astimezone(UTC).replace(tzinfo=None) if timestamp.tzinfo else timestamp
    return value


def _parse_table_name(raw_value: Any) -> TableName:
    if not isinstance(raw_value, str | TableName):
        raise ValueError("it must be schema.table, as in sales.orders.")
    return TableName.parse(raw_value) if isinstance(raw_value, str) else raw_value


def _remove_nulls(values: Any) -> Any:
    """Remove nulls from `values`. A null always passes, and listing one must not accept the string 'null'."""
    return [value for value in values if not isinstance(value, NullWord)] if isinstance(values, list) else values


QualifiedName = Annotated[TableName, PlainValidator(_parse_table_name, json_schema_input_type=str)]


class AcceptedValues(Model):
    """A column whose values must come from a list. A null passes."""

    column: Name
    """The column."""
    values: Annotated[Strings, BeforeValidator(_remove_nulls)] = Field(min_length=1)
    """The values that pass."""


class Range(Model):
    """A column whose values must lie between two inclusive bounds. A null passes."""

    column: Name
    """The column."""
    min: Name | None = None
    """The least value that passes: a number, an ISO date or timestamp, or a string."""
    max: Name | None = None
    """The greatest value that passes."""

    def find_conflicts(self) -> dict[FieldPath, str]:
        if not self.min or not self.max:
            return {} if self.min or self.max else {(): "'range' has no bound. Add 'min', 'max' or both."}
        lower: Any = parse_scalar(self.min)
        upper: Any = parse_scalar(self.max)
        if type(lower) is not type(upper):
            message = f"'min' ({self.min}) and 'max' ({self.max}) have different types."
            return {("max",): f"{message} Write two numbers, such as 1000.5, or two dates, such as 2026-01-31."}
        # The order of strings such as '9:00' and '17:00' depends on the column's type.
        if lower > upper and not (isinstance(lower, str) and lower[0].isdigit()):
            return {("min",): f"'min' ({self.min}) is above 'max' ({self.max}), so no value would pass. Swap them."}
        return {}


class Pattern(Model):
    """A column whose values must match a regular expression. A null passes."""

    column: Name
    """The column."""
    regex: Name
    """The regular expression, in RE2 syntax, that the whole value must match."""


class References(Model):
    """Columns whose values must be in one current row of another table. A row with a null among them passes."""

    column: Names = Field(min_length=1)
    """The column of this table, or a list of columns."""
    table: QualifiedName
    """The referenced table."""
    to: Names = Field(min_length=1)
    """The referenced column for each item of `column`."""

    def find_conflicts(self) -> dict[FieldPath, str]:
        if len(self.column) != len(self.to):
            message = f"'column' has {len(self.column)} names and 'to' has {len(self.to)}."
            return {("to",): f"{message} List one referenced column for each, in the same order."}
        return {}
