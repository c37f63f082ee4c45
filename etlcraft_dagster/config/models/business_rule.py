"""The model of a business rule."""

import re
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PrivateAttr

from etlcraft_dagster.config.dagster_names import build_dagster_identifier
from etlcraft_dagster.config.models.base import Cell, DefinitionOrigin, Model, Name, Names, build_choice_validator
from etlcraft_dagster.config.models.rule_forms import AcceptedValues, Pattern, QualifiedName, Range, References
from etlcraft_dagster.config.models.table_level_forms import Freshness, Metric, RowCount
from etlcraft_dagster.config.yaml.reader import FieldPath

RuleType = Literal["REJECT", "INCOMPLETE", "REPORT"]
Scope = Literal["run", "flagged", "table"]
Row = dict[str, Cell]

PREDICATE_PREFIX = "SELECT 1 WHERE "
ROWS_IN_SCOPE = "etlcraft_rows_in_scope"
"""The name of the CTE that `$$rows_in_scope` stands for."""

_FORMS = (
    *("sql", "broken_when", "query", "not_null", "unique", "accepted_values", "range", "pattern", "references"),
    *("metric", "row_count", "freshness"),
)
_ROWS_IN_SCOPE_TOKEN = re.compile(r"""(?is)(?P<skipped>'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/)|\$\$rows_in_scope\b""")


def matches_rule_name(rule_name: str, user_input: str) -> bool:
    """Return whether `user_input` is `rule_name` or the name of its check, ignoring case."""
    return user_input.lower() in (rule_name.lower(), build_dagster_identifier(rule_name).lower())


def _parse_threshold(raw_value: str) -> str:
    limit = raw_value.replace(" ", "")
    if not re.fullmatch(r"[0-9]{1,18}|([0-9]{1,2}|[0-9]{0,2}\.[0-9]+|100)%", limit):
        raise ValueError("it must be a count of flags, such as 0, or a percentage, such as 2%.")
    return limit


def rename_rows_in_scope(sql: str) -> str:
    """Return `sql` with the identifier `ROWS_IN_SCOPE` for each `$$rows_in_scope` outside of quotes and comments."""
    return _ROWS_IN_SCOPE_TOKEN.sub(lambda match: match["skipped"] or ROWS_IN_SCOPE, sql)


class Examples(Model):
    """Rows on which `etlcraft test` evaluates the rule. A column that a row omits is null."""

    breaks: tuple[Row, ...] = ()
    """Rows that must be flagged."""
    passes: tuple[Row, ...] = ()
    """Rows that must not be flagged."""
    given: dict[QualifiedName, tuple[Row, ...]] = Field(default_factory=dict)
    """Rows of the tables that the rule reads."""


class RuleConfig(Model):
    """A business rule: `sql`, or one shorthand that compiles to it."""

    name: Name
    """Unique in its table. It also names the rule's asset check."""
    description: str | None = None
    """What the rule is for, shown in Dagster and in the report."""
    renamed_from: Name | None = None
    """The rule's former name, whose flags and waivers it keeps."""
    sql: Name | None = None
    """A SELECT that returns a row if the evaluated row, `t`, violates the rule."""
    broken_when: Name | None = None
    """An SQL condition on `t` that is true for a violating row."""
    query: Name | None = None
    """A complete SELECT that returns the key columns of the violating rows. It may read `$$rows_in_scope`."""
    not_null: Names = ()
    """Columns that must all have a value."""
    unique: Names = ()
    """Columns whose values, together, no two current rows may share. A row with a null among them passes."""
    accepted_values: AcceptedValues | None = None
    """A column and the values that it may hold."""
    range: Range | None = None
    """A column and the least and greatest value that it may hold."""
    pattern: Pattern | None = None
    """A column and the regular expression that its values must match."""
    references: References | None = None
    """Columns and the table in which their values must exist."""
    metric: Metric | None = None
    """An aggregate of the table, of each group or of each file, and its limits."""
    row_count: RowCount | None = None
    """Limits on the number of rows of the table, of each group or of each file."""
    freshness: Freshness | None = None
    """A limit on the age of the table's data."""
    where: Name | None = None
    """An SQL condition on `t` that limits the rule to some rows."""
    key: Names = ()
    """The columns that identify a flagged row. The default is the table's key."""
    type: Annotated[RuleType, build_choice_validator(RuleType)] = "REJECT"
    """The label on its flags. Only REJECT keeps rows out of the clean view."""
    wave: int = Field(default=1, gt=-(2**63), lt=2**63)
    """Its sequence number. The rules of a wave run in parallel, after all lower waves."""
    scope: Annotated[Scope, build_choice_validator(Scope)] | None = None
    """The rows that a run evaluates: new rows (`run`), new and `flagged` rows, or the whole `table`."""
    fail_above: Annotated[str, AfterValidator(_parse_threshold)] | None = None
    """The count of open, unwaived flags, or their percentage of a load's keys, above which the run fails."""
    owners: Names = ()
    """Who is alerted of its flags: e-mail addresses, or team:NAME. The default is the table's owners."""
    active: bool = True
    """An inactive rule does not run, and its flags are cleared as retired."""
    examples: Examples | None = None
    """Rows on which `etlcraft test` evaluates the rule."""

    _origin: DefinitionOrigin = PrivateAttr(default=DefinitionOrigin.YAML)

    @property
    def origin(self) -> DefinitionOrigin:
        return self._origin

    def replace_origin(self, origin: DefinitionOrigin) -> "RuleConfig":
        """Return a copy of this rule that is defined in `origin`."""
        rule = self.model_copy()
        rule._origin = origin
        return rule

    def find_conflicts(self) -> dict[FieldPath, str]:
        if sum(bool(getattr(self, field)) for field in _FORMS) != 1:
            return {(): f"rule '{self.name}' needs exactly one of: {', '.join(_FORMS)}."}
        if self.query and self.where:
            return {("where",): "'where' does not apply to 'query'. Move the condition into the query."}
        if self.where and self.metric and self.metric.sql:
            return {("where",): "'where' does not apply to a metric's 'sql'. Move the condition into the query."}
        if self.where and self.freshness and not self.freshness.column:
            return {("where",): "'where' needs a timestamp for each row. Add 'column' to 'freshness'."}
        for field in ("key", "scope") if self.is_table_level else ():
            if getattr(self, field):
                return {(field,): f"'{field}' does not apply to '{self.form}'. Remove it."}
        needs_history = self.limits and not (self.limits.min or self.limits.max or self.limits.equals)
        if self.examples and (self.freshness or needs_history or self.reference_connection):
            return {("examples",): "examples have no clock, history or connection to compare with. Remove them."}
        if self.is_table_level and self.threshold_fraction is not None:
            return {("fail_above",): f"a percentage does not apply to '{self.form}'. Write a count, such as 0."}
        return {}

    @property
    def is_table_level(self) -> bool:
        return bool(self.limits or self.freshness)

    @property
    def limits(self) -> RowCount | None:
        """The settings that `metric` and `row_count` share."""
        return self.metric or self.row_count

    @property
    def is_per_file(self) -> bool:
        return self.limits is not None and self.limits.per == "file"

    @property
    def reads_load_log(self) -> bool:
        """Whether the rule's value comes from `audit.AUD_LOADS`, and not from the table's rows."""
        return bool(
            (self.freshness and not self.freshness.column) or (self.row_count and self.is_per_file and not self.where)
        )

    @property
    def reference_sql(self) -> str | None:
        return self.limits.equals.sql if self.limits and self.limits.equals else None

    @property
    def reference_connection(self) -> str | None:
        return self.limits.equals.connection if self.limits and self.limits.equals else None

    @property
    def hides_rows(self) -> bool:
        """Whether the rule's flags keep rows out of the clean view."""
        return self.type == "REJECT" and (self.is_per_file or not self.is_table_level)

    @property
    def group_columns(self) -> tuple[str, ...]:
        return form.group_by if (form := self.limits or self.freshness) else ()

    @property
    def form(self) -> str:
        """The name of the field that defines a violation."""
        return next((field for field in _FORMS if getattr(self, field)), "sql")

    @property
    def user_queries(self) -> dict[str, str]:
        """Each field that holds SQL, as a SELECT."""
        queries = {
            "sql": self.sql,
            "broken_when": self.broken_when and PREDICATE_PREFIX + self.broken_when,
            "query": self.query and rename_rows_in_scope(self.query),
            "where": self.where and PREDICATE_PREFIX + self.where,
            "metric": rename_rows_in_scope(self.metric.sql or f"SELECT {self.metric.value}") if self.metric else None,
            "equals": None if self.reference_connection else self.reference_sql,
        }
        return {field: sql for field, sql in queries.items() if sql is not None}

    @property
    def shorthand_columns(self) -> tuple[str, ...]:
        """The columns of the evaluated row that a shorthand names."""
        single_columns = (form.column for form in (self.accepted_values, self.range, self.pattern) if form)
        measured = *self.group_columns, *filter(None, [self.freshness.column if self.freshness else None])
        return (
            *self.not_null,
            *self.unique,
            *single_columns,
            *measured,
            *(self.references.column if self.references else ()),
        )

    @property
    def reads_rows_in_scope(self) -> bool:
        return any(ROWS_IN_SCOPE in sql for sql in self.user_queries.values())

    @property
    def effective_scope(self) -> Scope:
        return self.scope or ("table" if self.unique or self.references else "run")

    @property
    def check_name(self) -> str:
        return build_dagster_identifier(self.name)

    @property
    def threshold_fraction(self) -> Decimal | None:
        """`fail_above` as a fraction, if it is a percentage."""
        return Decimal(self.fail_above[:-1]) / 100 if self.fail_above and self.fail_above.endswith("%") else None
