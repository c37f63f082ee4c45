"""Normalizes the names of column types."""

import re
from typing import Annotated

from pydantic import AfterValidator

from etlcraft_dagster.errors import suggest_name

MAX_PRECISION = 38

_TYPE_ALIASES = {
    "string": ("text", "varchar", "char", "nvarchar", "character varying", "str"),
    "binary": ("blob", "bytea", "varbinary", "bytes"),
    "boolean": ("bool",),
    "byte": ("tinyint",),
    "short": ("smallint", "int2"),
    "integer": ("int", "int4"),
    "long": ("bigint", "int8"),
    "float": ("real", "float4"),
    "double": ("double precision", "float8"),
    "date": (),
    "time": (),
    "timestamp": ("datetime", "timestamptz", "timestamp with time zone", "timestamp without time zone"),
}
_CANONICAL_NAMES = {alias: name for name, aliases in _TYPE_ALIASES.items() for alias in (name, *aliases)}
_SIZED_TYPE = re.compile(r"([a-z ]+?) ?\( ?(\d{1,9}) ?(?:, ?(\d{1,9}) ?)?\)")


def normalize_type_name(raw_name: str) -> str:
    """Return the canonical form of `raw_name`, such as `long` for `BIGINT` or `decimal(12,2)` for `NUMERIC(12, 2)`."""
    name = " ".join(raw_name.lower().split())
    sized_type = _SIZED_TYPE.fullmatch(name)
    if name.startswith(("decimal", "numeric")):
        if not sized_type:
            raise ValueError('a decimal needs a precision and a scale, and quotes inside { }, as in "decimal(12,2)".')
        precision, scale = int(sized_type[2]), int(sized_type[3] or 0)
        if not 1 <= precision <= MAX_PRECISION or scale > precision:
            raise ValueError(f"in decimal(p,s), p is from 1 to {MAX_PRECISION} and s is at most p.")
        return f"decimal({precision},{scale})"
    if sized_type and _CANONICAL_NAMES.get(sized_type[1]) in ("string", "binary", "timestamp"):
        name = sized_type[1]
    if name not in _CANONICAL_NAMES:
        raise ValueError(f"unknown type '{raw_name}'. {suggest_name(raw_name, [*_TYPE_ALIASES, 'decimal(p,s)'])}")
    return _CANONICAL_NAMES[name]


def get_duckdb_type(type_name: str) -> str:
    """Return DuckDB's name for the normalized `type_name`. DuckDB accepts all of them except `byte`."""
    return "TINYINT" if type_name == "byte" else type_name


TypeName = Annotated[str, AfterValidator(normalize_type_name)]
