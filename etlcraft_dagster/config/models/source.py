"""The `source` of a table definition."""

import codecs
import re
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from etlcraft_dagster.config.models.base import Model, Name, Names, Strings, build_choice_validator, parse_duration
from etlcraft_dagster.config.models.column_types import TypeName
from etlcraft_dagster.config.yaml.reader import FieldPath
from etlcraft_dagster.sql.identifiers import normalize_column_name

ChangedFiles = Literal["refuse", "append", "replace"]
RepeatedFiles = Literal["refuse", "skip", "load"]
TotalsRow = Literal["refuse", "skip", "load"]

NO_QUOTE = "none"

_FIELDS_BY_SOURCE_TYPE = {
    "files": {
        *("columns", "encoding", "separator", "quote", "escape", "decimal", "nulls", "sheet", "records"),
        *("header", "skip_footer", "totals_row", "control_file", "changed_files", "repeated_files", "allow_empty"),
    },
    "sql": {"columns", "connection", "cursor", "lookback"},
    "external": {"columns", "connection"},
}
_LOOKBACK_NUMBER = re.compile(r"[0-9]{1,18}(\.[0-9]+)?")


def _omit_default(default: Any) -> Any:
    """Return a field that is not serialized at `default`, so that adding it changes no stored inputs fingerprint."""
    return Field(default=default, exclude_if=lambda value: value == default)


class Column(Model):
    """A declared column."""

    type: TypeName
    """The type that its values are parsed as."""
    format: Name | None = None
    """The format of its dates or times, in strftime notation."""
    optional: bool = False
    """Whether it may be missing from a file."""
    nulls: Strings | None = None
    """The strings that mean null in this column. Overrides the source's `nulls`."""
    aliases: Names = _omit_default(())
    """Other header names for this column."""


def _expand_column_shorthand(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


def _validate_encoding(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is not a text encoding. Common ones are utf-8, cp1252 and utf-16.") from None
    return name


def _parse_separator(value: str) -> str:
    separator = "\t" if value.lower() in ("tab", r"\t") else value
    if len(separator) != 1 or separator in '"\r\n\x00':
        raise ValueError('it must be one character, such as ";", or the word tab.')
    return separator


def _validate_punctuation(value: str) -> str:
    if not re.fullmatch(r"[^\w\s\x00]", value):
        raise ValueError("""it must be one punctuation character, as in quote: "'" or escape: '\\'.""")
    return value


def _parse_quote(value: str) -> str:
    return NO_QUOTE if value.lower() == NO_QUOTE else _validate_punctuation(value)


def _parse_header(value: Any) -> Any:
    if str(value).lower() == "false":
        return False
    if not re.fullmatch(r"[1-9][0-9]{0,5}", str(value)):
        raise ValueError("it must be the header's line number, from 1, or false if the file has no header.")
    return int(value)


def _validate_lookback(value: str) -> str:
    if not _LOOKBACK_NUMBER.fullmatch(value) and parse_duration(value) is None:
        raise ValueError("it must be a duration, such as 90s, 15m, 26h or 2d, or a number.")
    return value


Columns = dict[Name, Annotated[Column, BeforeValidator(_expand_column_shorthand, json_schema_input_type=str | Column)]]
Encoding = Annotated[Name, AfterValidator(_validate_encoding)]
Separator = Annotated[str, AfterValidator(_parse_separator)]
Quote = Annotated[str, AfterValidator(_parse_quote)]
Escape = Annotated[str, AfterValidator(_validate_punctuation)]
HeaderLine = Annotated[Literal[False] | int, BeforeValidator(_parse_header)]
LineCount = Annotated[int, Field(ge=0)]


class Source(Model):
    """The origin of a table's rows: one of `files`, `sql` and `external`."""

    files: Name | None = None
    """A glob under `landing`. Each `{name}` in it becomes a column."""
    sql: Name | None = None
    """A SELECT over other warehouse tables, or over the database of `connection`."""
    external: bool = False
    """True if another program writes the table, so that only its rules are evaluated."""
    connection: Name | None = None
    """The name of another database, from `connections`."""
    cursor: Name | None = None
    """An increasing column, by which `sql` fetches only new rows."""
    columns: Columns = Field(default_factory=dict)
    """Types by column name. An undeclared column of a CSV file or workbook is a string."""
    encoding: Encoding = "utf-8"
    """The encoding of text files."""
    separator: Separator | None = None
    """The character between a CSV file's fields. Detected by default."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator. By default it is inferred from each file's values."""
    sheet: Name | None = None
    """The workbook's sheet."""
    nulls: Strings = ("",)
    """The strings that mean null."""
    totals_row: Annotated[TotalsRow, build_choice_validator(TotalsRow)] = "refuse"
    """The action for rows of totals and footnotes in a CSV file or sheet."""
    control_file: Name | None = None
    """The name of each data file's control file, as in "{stem}.ctl"."""
    changed_files: Annotated[ChangedFiles, build_choice_validator(ChangedFiles)] = "refuse"
    """What `append` does with a loaded file whose content changed."""
    repeated_files: Annotated[RepeatedFiles, build_choice_validator(RepeatedFiles)] = "refuse"
    """What a load does with a file that repeats the rows of another file."""
    header: HeaderLine | None = _omit_default(None)
    """The header's line number, from 1. Detected by default. With false, `columns` names the fields in order."""
    skip_footer: LineCount = _omit_default(0)
    """The number of non-blank lines at the end that are not data."""
    quote: Quote | None = _omit_default(None)
    """A CSV file's quote character, or none. The default is a double quote."""
    escape: Escape | None = _omit_default(None)
    """The character that escapes a quote in a CSV file. By default a quote is doubled."""
    records: Name | None = _omit_default(None)
    """The dotted path to the array of records in a JSON document, as in "result.items"."""
    allow_empty: bool = _omit_default(False)
    """Whether `overwrite` may replace a non-empty table with zero rows."""
    lookback: Annotated[str, AfterValidator(_validate_lookback)] | None = _omit_default(None)
    """A duration (90s, 15m, 26h, 2d) or a number to fetch again below the cursor."""

    @property
    def lookback_distance(self) -> timedelta | Decimal | None:
        """The parsed value of `lookback`."""
        lookback = self.lookback or ""
        return Decimal(lookback) if _LOOKBACK_NUMBER.fullmatch(lookback) else parse_duration(lookback)

    def find_conflicts(self) -> dict[FieldPath, str]:
        source_types = [name for name in _FIELDS_BY_SOURCE_TYPE if getattr(self, name)]
        if len(source_types) != 1:
            return {(): "a source needs exactly one of 'files', 'sql' and 'external: true'."}
        [source_type] = source_types
        misplaced = self.model_fields_set - _FIELDS_BY_SOURCE_TYPE[source_type] - _FIELDS_BY_SOURCE_TYPE.keys()
        if misplaced:
            message = f"does not apply to a '{source_type}' source. Remove it."
            return {(name,): f"'{name}' {message}" for name in sorted(misplaced)}
        if self.lookback and not self.cursor:
            return {("lookback",): "'lookback' needs a 'cursor'. Add one, or remove 'lookback'."}
        if self.header is False and not self.columns:
            return {("header",): "with 'header: false', 'columns' must name the fields in order."}
        if self.separator and self.separator in (self.quote, self.escape):
            return {("separator",): "'separator' must differ from 'quote' and 'escape'."}
        return _find_column_conflicts(self.columns)


def _find_column_conflicts(columns: dict[str, Column]) -> dict[FieldPath, str]:
    last_names = {name.lower(): name for name in columns}
    owners = {normalize_column_name(name): name for name in columns}
    for name, column in columns.items():
        if last_names[name.lower()] != name:
            return {("columns", name): f"the column '{name}' is declared twice. Keep one."}
        for alias in column.aliases:
            if (owner := owners.setdefault(normalize_column_name(alias), name)) != name:
                return {("columns", name, "aliases"): f"the alias '{alias}' also names the column '{owner}'."}
    return {}
