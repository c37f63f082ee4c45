"""Writes flags as CSV or JSON. In CSV, a string that a spreadsheet would run as a formula is prefixed with `'`."""

from collections.abc import Sequence
from pathlib import Path

from etlcraft_dagster.audit.flags import build_open_flags_query
from etlcraft_dagster.business_rules.backends.table_schema import KEY_ORDER
from etlcraft_dagster.business_rules.flags.queries import FlagQuery
from etlcraft_dagster.business_rules.flags.rows import ROW_PREFIX
from etlcraft_dagster.sql.execution import Connection, fetch_scalar, get_query_columns
from etlcraft_dagster.sql.identifiers import quote_identifier
from etlcraft_dagster.sql.literals import quote_literal

# A string that already has quotes before a formula character gets one more, so that removing one is always correct.
_FORMULA = r"'*(?:[\t\r\n]|\s*[-=+@])"
_NUMERIC_TYPES = {"tinyint", "smallint", "integer", "bigint", "hugeint", "float", "double", "decimal"}
_UNESCAPED_TYPES = _NUMERIC_TYPES | {"boolean", "date", "time", "timestamp"}
_WAIVER_COLUMNS = ("reason", "until")
_EMPTY_QUERY = FlagQuery("", 0, build_open_flags_query(""))


def write_csv(connection: Connection, queries: Sequence[FlagQuery], path: Path) -> None:
    """Write one line to `path` for each flag or error and each of its rows."""
    selects = []
    for query in queries or [_EMPTY_QUERY]:
        types = get_query_columns(connection, query.sql)
        reserved_names = {name.lower() for name in (*types, *_WAIVER_COLUMNS)}
        cells = []
        for name, dtype in types.items():
            header, string = name.removeprefix(ROW_PREFIX), f"{quote_identifier(name)}::VARCHAR"
            header = name if header.lower() in reserved_names or not header[:1].isalnum() else header
            value = string if dtype.id in _UNESCAPED_TYPES else _escape_formula(string)
            cells.append(f"{value} AS {quote_identifier(header)}")
        selects.append(f"(SELECT {', '.join(cells)} FROM {_sort_by_key(query.sql)})")
    _copy_union(connection, selects, path, "FORMAT csv, HEADER")


def write_json(connection: Connection, queries: Sequence[FlagQuery], path: Path) -> None:
    """Write one object to `path` for each flag or error, with its rows under `rows`."""
    selects = []
    for query in queries or [_EMPTY_QUERY]:
        names = connection.sql(query.sql).columns
        columns = ", ".join(quote_identifier(name) for name in names if not name.startswith(ROW_PREFIX))
        row = {name.removeprefix(ROW_PREFIX): quote_identifier(name) for name in names if name.startswith(ROW_PREFIX)}
        fields = ", ".join(f"{quote_literal(name)}: {column}" for name, column in row.items())
        has_row = " OR ".join(f"{column} IS NOT NULL" for column in row.values())
        rows = f"if({has_row}, [to_json({{{fields}}})], [])" if row else "[]::JSON[]"
        select = f"(SELECT {columns}, {rows} AS rows FROM {_sort_by_key(query.sql)})"
        # Grouping doubles the time, and is needed only if a key has several rows.
        if fetch_scalar(connection, f"SELECT count(*) <> {query.total_count} FROM ({query.sql})"):
            select = _sort_by_key(f"SELECT {columns}, flatten(list(rows)) AS rows FROM {select} GROUP BY {columns}")
        selects.append(select)
    _copy_union(connection, selects, path, "FORMAT json, ARRAY true")


def unescape_formula(string: str) -> str:
    """Return SQL that removes the quote that `write_csv` added to the expression `string`."""
    pattern = quote_literal(f"^'({_FORMULA})")
    return rf"if(starts_with({string}, ''''), regexp_replace({string}, {pattern}, '\1'), {string})"


def _escape_formula(string: str) -> str:
    # Most strings start with a letter or a digit, and skip the regular expression.
    is_candidate = f"ascii({string}) < ascii('0') OR ascii({string}) BETWEEN ascii('=') AND ascii('@')"
    is_formula = f"CASE WHEN {is_candidate} THEN regexp_matches({string}, {quote_literal(f'^{_FORMULA}')}) END"
    return f"if({is_formula}, '''' || {string}, {string})"


def _sort_by_key(sql: str) -> str:
    return f"(FROM ({sql}) ORDER BY {KEY_ORDER})"


def _copy_union(connection: Connection, selects: list[str], path: Path, options: str) -> None:
    union = " UNION ALL BY NAME ".join(selects)
    connection.execute(f"COPY ({union}) TO {quote_literal(str(path))} ({options}, PRESERVE_ORDER true)")
