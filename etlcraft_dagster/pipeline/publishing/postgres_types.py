"""Converts DuckDB columns to PostgreSQL's types and input formats."""

from typing import NamedTuple

from duckdb.sqltypes import DuckDBPyType

from etlcraft_dagster.pipeline.publishing.snapshot import NESTED_TYPE_IDS
from etlcraft_dagster.pipeline.publishing.transfer import replace_nul

# The values are the names that PostgreSQL's catalog reports.
_TIME, _TIMESTAMP = "time without time zone", "timestamp without time zone"
_TIME_TZ, _TIMESTAMP_TZ = "time with time zone", "timestamp with time zone"
# Both databases agree on which values of these types are equal.
_COMPARABLE_TYPES = {
    **{name: name for name in ("boolean", "date", "uuid", _TIMESTAMP_TZ)},
    **dict.fromkeys(("tinyint", "utinyint", "smallint"), "smallint"),
    **dict.fromkeys(("usmallint", "integer"), "integer"),
    **dict.fromkeys(("uinteger", "bigint"), "bigint"),
    **dict.fromkeys(("ubigint", "hugeint", "uhugeint", "bignum"), "numeric"),
    **dict.fromkeys(("timestamp", "timestamp_s", "timestamp_ms"), _TIMESTAMP),
    "time": _TIME,
}
_OTHER_TYPES = {"float": "real", "double": "double precision", "interval": "interval", _TIME_TZ: _TIME_TZ}
_NANOSECOND_TYPES = {"TIMESTAMP_NS": _TIMESTAMP, "TIMESTAMPTZ_NS": _TIMESTAMP_TZ, "TIME_NS": _TIME}
_JSON_STRING_OR_NON_FINITE = r'("(?:[^"\\]|\\.)*")|(NaN|-?Infinity)'


class PostgresColumn(NamedTuple):
    type: str
    value: str
    """The DuckDB expression whose string format PostgreSQL parses."""
    is_comparable: bool = False
    loss_condition: str = "false"
    """The DuckDB condition that PostgreSQL cannot store the exact value."""


def convert_column(column: str, dtype: DuckDBPyType) -> PostgresColumn:
    """Return how the DuckDB expression `column` of type `dtype` is stored in PostgreSQL."""
    type_name = str(dtype)
    if dtype.id in (*NESTED_TYPE_IDS, "variant") or type_name == "JSON":
        return _convert_to_jsonb(column, dtype)
    if dtype.id == "decimal" or dtype.id in _COMPARABLE_TYPES:
        return PostgresColumn(_COMPARABLE_TYPES.get(dtype.id, type_name.replace("DECIMAL", "numeric")), column, True)
    if dtype.id in _OTHER_TYPES:
        return PostgresColumn(_OTHER_TYPES[dtype.id], column)
    if type_name in _NANOSECOND_TYPES:
        return PostgresColumn(_NANOSECOND_TYPES[type_name], column, False, rf"{column}::VARCHAR ~ '.*\.\d{{7}}.*'")
    if dtype.id == "blob":
        return PostgresColumn("bytea", rf"'\x' || hex({column})")
    return PostgresColumn("text", replace_nul(f"{column}::VARCHAR"), True, f"contains({column}::VARCHAR, chr(0))")


def _convert_to_jsonb(column: str, dtype: DuckDBPyType) -> PostgresColumn:
    """`jsonb` has no NUL, NaN or infinity. Control characters serve as markers, because JSON text escapes them."""
    masked = rf"replace(to_json({column})::VARCHAR, '\\', chr(1))"
    value = rf"replace(replace({masked}, '\u0000', '\ufffd'), chr(1), '\\')"
    value = rf"regexp_replace({value}, '{_JSON_STRING_OR_NON_FINITE}', '\1' || chr(1) || '\2' || chr(1), 'g')"
    value = f"""replace(replace({value}, chr(1) || chr(1), ''), chr(1), '"')"""
    is_empty = f"len({column}) = 0" if dtype.id == "list" else "false"  # as in every `errCol`
    return PostgresColumn(
        "jsonb", f"if({is_empty}, '[]', {value})", False, rf"if({is_empty}, false, contains({masked}, '\u0000'))"
    )
