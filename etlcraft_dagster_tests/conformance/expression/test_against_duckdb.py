"""Compares generated expressions on generated rows with DuckDB."""

import math
from datetime import date, datetime

import duckdb
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etlcraft_dagster import conform
from etlcraft_dagster_tests.conformance.helpers import CAST, build_rule, get_outputs

LONGS = st.sampled_from([0, 1, -1, 2, -7, 2**31, 2**62, 2**63 - 1, -(2**63)]) | st.integers(-100, 100)
DOUBLES = st.sampled_from([0.5, -2.5, 1.005, 0.1, 0.0]) | st.floats(-1e6, 1e6).map(lambda value: round(value, 9))
STRINGS = st.text("aB ,_%.\t\n\xa0é€😀", max_size=6)
COLUMNS = {
    "i": (pl.Int64, LONGS),
    "j": (pl.Int64, LONGS),
    "x": (pl.Float64, DOUBLES),
    "d": (pl.Decimal(20, 2), st.decimals(-999, 999, places=2)),
    "s": (pl.String, STRINGS),
    "t": (pl.String, STRINGS),
    "b": (pl.Boolean, st.booleans()),
    "born": (pl.Date, st.dates(date(1900, 1, 1), date(2100, 1, 1))),
    "seen": (pl.Datetime("us"), st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1))),
}
ROWS = st.lists(
    st.tuples(*(st.one_of(values, values, st.none()) for _, values in COLUMNS.values())), min_size=1, max_size=6
)
LEAVES = {
    "long": ["i", "j", "3::bigint", "(-2)::bigint"],
    "double": ["x", "25e-1", "1e-1"],
    "decimal": ["d"],
    "string": ["s", "t", "'a'", "''"],
    "boolean": ["b", "true"],
    "date": ["born", "DATE '2024-02-29'"],
    "timestamp": ["seen"],
}
# Each `{type}` stands for an operand of that type. Divisors of `/` are never zero, for which DuckDB returns infinity.
TEMPLATES = {
    "long": [
        *(f"{{long}} {operator} {{long}}" for operator in ("+", "-", "*", "//")),
        *("{long} % 5", "{long} % -3", "-{long}", "abs({long})", "length({string})", "{date} - {date}"),
        *("year({date})", "month({timestamp})", "day({date})", "hour({timestamp})", "extract(minute FROM {timestamp})"),
    ],
    "double": [
        *("{double} + {long}", "{double} - {double}", "{double} * {double}", "{double} * d", "-{double}"),
        *("{double} / 10", "{long} / nullif({long}, 0)", "d / 3", "abs({double})", "floor({double})", "ceil({double})"),
        *("round({double})", "round({double}, 2)"),
    ],
    "decimal": [
        *("{decimal} + {decimal}", "{decimal} - 0.005", "{decimal} * {decimal}", "{decimal} * 3", "-{decimal}"),
        *("abs({decimal})", "round({decimal}, 1)", "round({decimal})", "floor({decimal})", "ceil({decimal})"),
    ],
    "string": [
        *(f"{name}({{string}})" for name in ("lower", "upper", "trim", "ltrim", "rtrim")),
        *("trim({string}, 'a,')", "ltrim({string}, '')", "trim(TRAILING 'a' FROM {string})"),
        *("left({string}, 2)", "right({string}, 2)", "right({string}, 0)"),
        *("substring({string}, 2)", "substr({string}, 2, 3)", "substring({string}, 9, 1)"),
        *(
            "replace({string}, '.', '$0')",
            "replace({string}, '', 'x')",
            "lpad({string}, 4, 'é')",
            "rpad({string}, 3, '0')",
        ),
        *("split_part({string}, ',', 2)", "split_part({string}, 'a', 1)", "split_part({string}, '', 2)"),
        *("{string} || {string}", "{string} || {long}", "concat({string}, {date}, {boolean})"),
        *("concat_ws('-', {string}, {string})", "CAST({long} AS varchar)", "{timestamp}::text"),
    ],
    "boolean": [
        *(
            f"{{{left}}} {operator} {{{right}}}"
            for left, right in [*zip(LEAVES, LEAVES, strict=True), ("long", "double"), ("date", "timestamp")]
            for operator in ("=", "<", ">=")
        ),
        *("{decimal} <> 1", "{long} <= 1.5", "{date} > '2000-01-01'", "{long} BETWEEN {long} AND {long}"),
        *("{boolean} AND {boolean}", "{boolean} OR {boolean}", "NOT {boolean}", "{boolean} IS NOT TRUE"),
        *("{string} IS NULL", "{long} IS DISTINCT FROM {long}", "{string} IS NOT DISTINCT FROM {string}"),
        *("{long} IN (0, 1, {long})", "{string} NOT IN ('a', NULL)", "{string} LIKE '_%.'", "{string} NOT LIKE '%a%'"),
        *(f"{name}({{string}}, {{string}})" for name in ("starts_with", "ends_with", "contains")),
    ],
    "date": ["{date} + 31", "{date} - 366", "1 + {date}", "{timestamp}::date"],
    "timestamp": ["date_trunc('month', {timestamp})", "date_trunc('hour', {timestamp})", "date_trunc('year', {date})"],
}
GENERIC_TEMPLATES = [
    *(f"{name}({{any}}, {{any}})" for name in ("coalesce", "nullif", "greatest", "least")),
    "if({boolean}, {any}, {any})",
    "CASE WHEN {boolean} THEN {any} WHEN {boolean} THEN {any} END",
    "CASE {string} WHEN 'a' THEN {any} ELSE {any} END",
]


def list_templates(type_name):
    return [*TEMPLATES[type_name], *(template.replace("any", type_name) for template in GENERIC_TEMPLATES)]


@st.composite
def draw_expression(draw, templates, depth):
    """Draw one of `templates`, with operands that are nested up to `depth` further levels."""

    class Operands(dict):
        def __missing__(self, type_name):
            if depth and draw(st.booleans()):
                return f"({draw(draw_expression(list_templates(type_name), depth - 1))})"
            return draw(st.sampled_from(LEAVES[type_name]))

    return draw(st.sampled_from(templates)).format_map(Operands())


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("PRAGMA disable_optimizer")  # it rewrites arithmetic, which hides overflows
        yield connection


def assert_matches_duckdb(connection, sql, rows):
    frame = pl.DataFrame(rows, {name: dtype for name, (dtype, _) in COLUMNS.items()}, orient="row")
    result = conform(frame, [build_rule("expression", sql=sql)])
    for index, (actual, error_codes) in enumerate(get_outputs(result)):
        has_error = error_codes == CAST
        connection.register("input_row", frame[index].to_arrow())
        try:
            [(expected,)] = connection.execute(f"SELECT {sql} FROM input_row").fetchall()
        except (duckdb.OutOfRangeException, duckdb.InvalidInputException, duckdb.ConversionException):
            # DuckDB also evaluates operands that cannot affect the result, such as the second one of AND.
            if has_error or not any(word in sql for word in (" AND ", " OR ", " IN ")):
                assert (actual, has_error) == (None, True), (sql, rows[index])
        else:
            if has_error and expected is None:
                continue  # DuckDB skips the other operands of a function when a constant operand is null
            assert not has_error, (sql, rows[index])
            assert actual == expected or (math.isnan(actual) and math.isnan(expected)), (sql, rows[index])


@pytest.mark.parametrize("type_name", TEMPLATES)
@settings(max_examples=settings().max_examples // 10)
@given(rows=ROWS, data=st.data())
def test_each_function_matches_duckdb(connection, type_name, rows, data):
    for template in list_templates(type_name):
        assert_matches_duckdb(connection, data.draw(draw_expression([template], 0)), rows)


@pytest.mark.parametrize("type_name", TEMPLATES)
@given(rows=ROWS, data=st.data())
def test_nested_expression_matches_duckdb(connection, type_name, rows, data):
    assert_matches_duckdb(connection, data.draw(draw_expression(list_templates(type_name), 2)), rows)
