"""The settings of a mapping table version, from `v<N>.yaml`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from etlcraft_dagster.config.models.base import Cell, Model, Name, Strings
from etlcraft_dagster.config.models.source import (
    Columns,
    Encoding,
    Escape,
    HeaderLine,
    LineCount,
    Quote,
    Separator,
    Source,
)
from etlcraft_dagster.config.yaml.reader import FieldPath

MAPPINGS_DIRECTORY = "mappings"
WILDCARD_COLUMN = "*"


def _validate_filter(value: Any) -> Any:
    if not value or not isinstance(value, str | dict):
        raise ValueError("give an SQL condition, or columns and their values, as in '{region: [EU, UK]}'.")
    return value


Filter = Annotated[str | dict[str, Cell], BeforeValidator(_validate_filter)]


class MappingSettings(Model):
    """The settings of one version of a mapping table."""

    description: str | None = None
    """What the table holds."""
    columns: Columns = Field(default_factory=dict)
    """Types by column name. An undeclared column of a CSV file is a string."""
    defaults: dict[Name, Cell] = Field(default_factory=dict)
    """The values for a failed lookup, by mapping table column. `*` stands for every other column."""
    filter: Filter | None = None
    """The rows to use: an SQL condition, or a value or list of values by column."""
    encoding: Encoding = "utf-8"
    """The encoding of a CSV file."""
    separator: Separator | None = None
    """The character between a CSV file's fields. Detected by default."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator. By default it is inferred from the file's values."""
    nulls: Strings = ("",)
    """The strings that mean null."""
    header: HeaderLine | None = None
    """The header's line number, from 1. Detected by default. With false, `columns` names the fields in order."""
    skip_footer: LineCount = 0
    """The number of non-blank lines at the end that are not data."""
    quote: Quote | None = None
    """A CSV file's quote character, or none. The default is a double quote."""
    escape: Escape | None = None
    """The character that escapes a quote in a CSV file. By default a quote is doubled."""
    records: Name | None = None
    """The dotted path to the array of records in a JSON document."""

    def build_source(self, file: str) -> Source:
        """Return the `Source` that reads `file` with these settings."""
        settings = {name: getattr(self, name) for name in self.model_fields_set.intersection(Source.model_fields)}
        return Source.model_construct(files=file, totals_row="load", **settings)

    def find_conflicts(self) -> dict[FieldPath, str]:
        return self.build_source(MAPPINGS_DIRECTORY).find_conflicts()
