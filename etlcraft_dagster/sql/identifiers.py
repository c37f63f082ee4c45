"""Parses, quotes and compares table and column names."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache

_PART = r'"((?:[^"\x00]|"")+)"|([^".\x00]+)'
_QUALIFIED_NAME = re.compile(rf"(?:(?:{_PART})\.){{1,2}}(?:{_PART})")


def quote_identifier(identifier: str) -> str:
    """Return `identifier` in double quotes, with its own quotes escaped."""
    return '"' + identifier.replace('"', '""') + '"'


@dataclass(frozen=True, eq=False)
class TableName:
    """`schema.table`. Equality ignores case and `database`."""

    schema: str
    table: str
    database: str | None = field(default=None, kw_only=True)

    @classmethod
    def parse(cls, name: str) -> "TableName":
        """Parse `[database.]schema.table`, whose parts may be quoted. Raise `ValueError` if `name` is invalid."""
        if not _QUALIFIED_NAME.fullmatch(name):
            raise ValueError(f"'{name}' must be schema.table, as in sales.orders.")
        *database, schema, table = (
            quoted.replace('""', '"') or bare.strip() for quoted, bare in re.findall(_PART, name)
        )
        return cls(schema, table, database=next(iter(database), None))

    @property
    def id(self) -> str:
        """The lower-case name that identifies this table in the audit tables."""
        return str(self).lower()

    @property
    def sql(self) -> str:
        return f"{quote_identifier(self.schema)}.{quote_identifier(self.table)}"

    def with_suffix(self, suffix: str) -> "TableName":
        return TableName(self.schema, self.table + suffix)

    def __str__(self) -> str:
        parts = (self.schema, self.table)
        return ".".join(quote_identifier(part) if "." in part or '"' in part else part for part in parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TableName) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)


def find_column_name(name: str, column_names: Collection[str]) -> str | None:
    """Return the item of `column_names` that equals `name`, ignoring case if none matches exactly."""
    if name in column_names:
        return name
    lowercase_name = name.lower()
    return next((column_name for column_name in column_names if column_name.lower() == lowercase_name), None)


@lru_cache(maxsize=20_000)
def normalize_column_name(name: str) -> str:
    """Return `name` without the case, spaces, hyphens and underscores that vary between files."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold() or name
