"""The models of a business rule's table-level forms: `metric`, `row_count` and `freshness`."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import islice, takewhile
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator

from etlcraft_dagster.config.models.base import Model, Name, Names, build_choice_validator, parse_duration
from etlcraft_dagster.config.models.rule_forms import parse_scalar
from etlcraft_dagster.config.yaml.reader import FieldPath
from etlcraft_dagster.errors import suggest_name

Granularity = Literal["table", "file"]


def _validate_number(value: str) -> str:
    if not isinstance(parse_scalar(value), Decimal):
        raise ValueError("it must be a number, such as 1000.5.")
    return value


def _validate_margin(value: str) -> str:
    if not isinstance(number := parse_scalar(value.removesuffix("%")), Decimal) or number < 0:
        raise ValueError("it must be a non-negative number, such as 0.01, or a percentage, such as 50%.")
    return value


def _validate_duration(value: str) -> str:
    if not timedelta(0) < (parse_duration(value) or timedelta(0)) < timedelta(days=36_500):
        raise ValueError("it must be a positive duration below 100 years, such as 90s, 15m, 26h or 2d.")
    return value


def _find_earlier_deadline(cron: str, now: datetime) -> datetime:
    """Return an occurrence of `cron` that at least two more follow before `now`."""
    return next(islice(CronSim(cron, now.replace(microsecond=0), reverse=True), 3, None))


def _validate_cron(value: str) -> str:
    with suppress(CronSimError, StopIteration):
        _find_earlier_deadline(value, datetime.now(UTC))
        return value
    raise ValueError('it must be a cron expression, such as "0 7 * * 1-5" for 07:00 on weekdays.')


def _validate_timezone(value: str) -> str:
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(value).key
    names = sorted(available_timezones())
    raise ValueError(f"the time zone '{value}' is not known. {suggest_name(value, names)}")


def _expand_reference(value: Any) -> Any:
    return value if isinstance(value, dict | Reference) else {"value": value}


Number = Annotated[str, AfterValidator(_validate_number)]
Margin = Annotated[str, AfterValidator(_validate_margin)]


class Reference(Model):
    """The value that a metric must equal."""

    value: Number | None = None
    """A constant. `equals: 5` is short for it."""
    sql: Name | None = None
    """A SELECT of one number. With `group_by`, each row has the group's columns and then its number."""
    connection: Name | None = None
    """The connection on which `sql` runs. The default is the table's own database."""

    def find_conflicts(self) -> dict[FieldPath, str]:
        if bool(self.value) == bool(self.sql) or (self.connection and not self.sql):
            return {(): "'equals' must be a number, or have 'sql' and optionally 'connection'."}
        return {}


class RowCount(Model):
    """Limits on the number of rows."""

    min: Number | None = None
    """The least value that passes."""
    max: Number | None = None
    """The greatest value that passes."""
    equals: Annotated[
        Reference | None, BeforeValidator(_expand_reference, json_schema_input_type=Reference | str | None)
    ] = None
    """The expected value: a number, or a query."""
    tolerance: Margin | None = None
    """The greatest difference from `equals` that passes: a number, or a percentage of `equals`."""
    max_change: Margin | None = None
    """The greatest difference from the baseline that passes: a percentage of the baseline, or a number."""
    group_by: Names = ()
    """The columns whose values divide the rows into groups, each with its own value and flag."""
    per: Annotated[Granularity, build_choice_validator(Granularity)] = "table"
    """With `file`, each source file has its own value and flag."""

    def find_conflicts(self) -> dict[FieldPath, str]:
        if not (self.min or self.max or self.equals or self.max_change):
            return {(): "the rule has no limit. Add 'min', 'max', 'equals' or 'max_change'."}
        if self.min and self.max and Decimal(self.min) > Decimal(self.max):
            return {("min",): f"'min' ({self.min}) is above 'max' ({self.max}), so no value would pass. Swap them."}
        if self.tolerance and not self.equals:
            return {("tolerance",): "'tolerance' applies to 'equals'. Add 'equals', or remove 'tolerance'."}
        if self.per == "file" and self.group_by:
            return {("per",): "'per: file' and 'group_by' cannot be combined. Remove one."}
        return {}


class Metric(RowCount):
    """Limits on a number that is computed from the table. A null violates them."""

    value: Name | None = None
    """An SQL aggregate over `t`, such as avg(t.amount)."""
    sql: Name | None = None
    """A SELECT of one number. It may read `$$rows_in_scope`."""

    def find_conflicts(self) -> dict[FieldPath, str]:
        if bool(self.value) == bool(self.sql):
            return {(): "'metric' needs exactly one of 'value', such as avg(t.amount), and 'sql'."}
        if self.sql and (self.group_by or self.per == "file"):
            return {("sql",): "'sql' gives one number. With 'group_by' or 'per: file', use 'value'."}
        return super().find_conflicts()


class Freshness(Model):
    """A limit on the age of the last load that read rows, or of a column's greatest value."""

    max_age: Annotated[str, AfterValidator(_validate_duration)] | None = None
    """The greatest age that passes, such as 90s, 15m, 26h or 2d."""
    deadline: Annotated[str, AfterValidator(_validate_cron)] | None = None
    """A cron expression. Data must arrive between each two consecutive deadlines."""
    timezone: Annotated[str, AfterValidator(_validate_timezone)] = "UTC"
    """The time zone of `deadline`."""
    column: Name | None = None
    """A date or timestamp column to measure instead of the time of the last load."""
    group_by: Names = ()
    """With `column`: the columns whose values divide the rows into groups, each of which must be fresh."""

    def find_conflicts(self) -> dict[FieldPath, str]:
        if not self.max_age and not self.deadline:
            return {(): "'freshness' has no limit. Add 'max_age', such as 26h, or 'deadline'."}
        if self.group_by and not self.column:
            return {("group_by",): "'group_by' needs a timestamp for each row. Add 'column'."}
        return {}

    def get_oldest_timestamp(self, now: datetime) -> datetime:
        """Return the oldest timestamp that passes at the aware time `now`, in UTC."""
        limits = [now - max_age] if (max_age := parse_duration(self.max_age or "")) else []
        if self.deadline:
            # In reverse, CronSim omits a deadline at `now`, or in the first pass of a repeated hour.
            start = _find_earlier_deadline(self.deadline, now.astimezone(ZoneInfo(self.timezone)))
            deadlines = (deadline.astimezone(UTC) for deadline in CronSim(self.deadline, start))
            limits.append(list(takewhile(lambda deadline: deadline <= now, deadlines))[-2])
        return max(limits)
