"""The models of the conformance rules and of control measures."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from etlcraft_dagster.config.models.base import Model, Name, Names, build_choice_validator
from etlcraft_dagster.config.models.column_types import TypeName
from etlcraft_dagster.config.models.mapping_table import Filter
from etlcraft_dagster.config.yaml.reader import FieldPath
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.identifiers import TableName

ControlType = Literal["count", "distinctCount", "aggregatedTotal", "absAggregatedTotal", "hashCrc32"]


def is_within_path(path: str, outer: str) -> bool:
    """Return whether the column `path` is `outer` or one of its nested fields, ignoring case."""
    return f"{path.lower()}.".startswith(f"{outer.lower()}.")


class _Rule(Model):
    control_measure: bool = False
    """Whether the table's controls are measured after this rule."""

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The table's columns that the rule reads."""
        return ()

    @property
    def output_columns(self) -> tuple[str, ...]:
        """The columns that the rule adds."""
        return ()


class _OutputRule(_Rule):
    output: Name
    """The new column. It must not exist yet."""

    @property
    def output_columns(self) -> tuple[str, ...]:
        return (self.output,)


class _SingleInputRule(_OutputRule):
    input: Name
    """A column, or a path into structs and arrays."""

    @property
    def input_columns(self) -> tuple[str, ...]:
        return (self.input,)


class _MultiInputRule(_OutputRule):
    inputs: Names = Field(min_length=2)
    """Columns, or paths into structs and arrays."""

    @property
    def input_columns(self) -> tuple[str, ...]:
        return self.inputs


class Casting(_SingleInputRule):
    """The input in another type."""

    rule: Literal["casting"]
    to: TypeName
    """The output's type."""
    format: Name | None = None
    """The strftime format of dates or times."""


class Coalesce(_MultiInputRule):
    """The first input that is not null."""

    rule: Literal["coalesce"]


class Concatenation(_MultiInputRule):
    """The inputs as strings, joined. A null input gives null."""

    rule: Literal["concatenation"]
    separator: str = ""
    """The string between the inputs."""


class Drop(_Rule):
    """Removes a column."""

    rule: Literal["drop"]
    column: Name
    """The column or path."""


class Expression(_OutputRule):
    """Evaluates a SQL expression for each row."""

    rule: Literal["expression"]
    sql: Name
    """A row-wise expression, such as `lower(trim(code))`."""

    @property
    def input_columns(self) -> tuple[str, ...]:
        from etlcraft_dagster.sql.row_expressions import list_expression_columns  # sqlglot is slow to import

        return list_expression_columns(self.sql)

    def find_conflicts(self) -> dict[FieldPath, str]:
        try:
            _ = self.input_columns
        except DefinitionError as error:
            return {("sql",): str(error)}
        return {}


class FillNulls(_SingleInputRule):
    """The input, with a value in place of each null."""

    rule: Literal["fill_nulls"]
    value: str
    """The value, read as the input's type."""


class LiteralValue(_OutputRule):
    """One value in every row."""

    rule: Literal["literal"]
    value: str
    """The value, verbatim."""
    type: TypeName = "string"
    """The output's type."""


class AsOf(Model):
    """Selects the mapping row whose half-open range contains the row's date."""

    column: Name
    """The date or timestamp column of the source."""
    start: Name = Field(alias="from")
    """The mapping column at which the range starts."""
    end: Name = Field(alias="to")
    """The mapping column at which the range ends. Null means that it has no end."""


def _parse_version(raw_value: Any) -> Any:
    version = str(raw_value).lower().removeprefix("v")
    if version != "latest" and not version.isdecimal():
        raise ValueError(f"'{raw_value}' must be an integer, or latest.")
    return version


class MappingRule(_Rule):
    """Values looked up in a mapping table."""

    rule: Literal["mapping"]
    table: Name
    """A directory under `mappings/`, or a warehouse table as schema.table."""
    version: Annotated[int | Literal["latest"], BeforeValidator(_parse_version)] | None = None
    """The mapping table's version. A warehouse table takes none."""
    join: dict[Name, Annotated[Names, Field(min_length=1)]]
    """For each source column, the mapping column or columns that must equal it."""
    outputs: dict[Name, Name] = Field(min_length=1)
    """For each new column, the mapping column that provides its value."""
    null_safe: bool = False
    """Whether a null key matches a null key."""
    required: bool = True
    """Whether a row without a match is an error in `errCol`."""
    filter: Filter | None = None
    """The mapping rows to use: an SQL condition, or mapping columns with a value or a list for each."""
    table_filter: bool = True
    """Whether the filter in the mapping table's `v<N>.yaml` applies too."""
    as_of: AsOf | None = None
    """For a mapping that changes by date."""

    @property
    def join_columns(self) -> tuple[tuple[str, str], ...]:
        """Each pair of a source column and a mapping column that must be equal."""
        return tuple((source, column) for source, mapping_columns in self.join.items() for column in mapping_columns)

    @property
    def input_columns(self) -> tuple[str, ...]:
        return (*(source for source, _ in self.join_columns), *([self.as_of.column] if self.as_of else ()))

    @property
    def output_columns(self) -> tuple[str, ...]:
        return tuple(self.outputs)

    @property
    def warehouse_table(self) -> TableName | None:
        """The warehouse table that is looked up, or None for a directory under `mappings/`."""
        return TableName.parse(self.table) if "." in self.table else None

    def find_conflicts(self) -> dict[FieldPath, str]:
        try:
            if self.warehouse_table and self.version is not None:
                return {("version",): f"'{self.table}' is a warehouse table, which has no versions. Remove 'version'."}
        except ValueError as error:
            return {("table",): f"{error} A directory under mappings/ has no dot in its name."}
        return {}


class Negation(_SingleInputRule):
    """The opposite of a number or a boolean."""

    rule: Literal["negation"]


class SingleColumn(_SingleInputRule):
    """A struct whose one field holds the input."""

    rule: Literal["single_column"]
    alias: Name
    """The field's name."""


class SessionConf(_OutputRule):
    """A value from `conf` or from the run's options."""

    rule: Literal["session_conf"]
    key: Name
    """The value's name."""


class Uppercase(_SingleInputRule):
    """The input as an upper-case string."""

    rule: Literal["uppercase"]


def _lowercase_rule_name(raw_value: Any) -> Any:
    if isinstance(raw_value, dict) and "rule" in raw_value:
        return {**raw_value, "rule": str(raw_value["rule"]).lower()}
    return raw_value


ConformanceRule = Annotated[
    Casting
    | Coalesce
    | Concatenation
    | Drop
    | Expression
    | FillNulls
    | LiteralValue
    | MappingRule
    | Negation
    | SingleColumn
    | SessionConf
    | Uppercase,
    Field(discriminator="rule"),
    BeforeValidator(_lowercase_rule_name),
]


class Control(Model):
    """A total that must stay the same from the source to the end of conformance."""

    name: Name
    """Its name in `audit.AUD_CONTROL_MEASURES`."""
    type: Annotated[ControlType, build_choice_validator(ControlType)]
    """What is measured."""
    column: Name = "*"
    """The measured column. A `count` needs none."""

    def find_conflicts(self) -> dict[FieldPath, str]:
        if self.type != "count" and self.column == "*":
            return {("type",): f"{self.type} measures a column. Add 'column'."}
        return {}
