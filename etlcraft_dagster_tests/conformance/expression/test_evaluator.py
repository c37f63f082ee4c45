import math
import pickle
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest

from etlcraft_dagster import conform
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster_tests.conformance.helpers import (
    CAST,
    build_rule,
    compile_first_table,
    conform_columns,
    get_definition_error,
    get_outputs,
)

MAX_LONG = 2**63 - 1
FAILED = (None, CAST)


def evaluate_sql(sql, values, **options):
    return conform_columns({"v": values}, build_rule("expression", sql=sql), **options)


@pytest.mark.parametrize(
    ("sql", "valid", "expected", "invalid"),
    [
        ("v * 1000", 2, 2000, MAX_LONG),
        ("v + 1", MAX_LONG - 1, MAX_LONG, MAX_LONG),
        ("v * 2 - v", 1, 1, MAX_LONG),
        ("-v", 1, -1, -MAX_LONG - 1),
        ("abs(v)", -1, 1, -MAX_LONG - 1),
        ("v // -1", 7, -7, -MAX_LONG - 1),
        ("-7 // v", 2, -3, 0),
        ("-7 % v", 2, -1, 0),
        ("1 / v", 4, 0.25, 0),
        ("v * 10", 1.5, 15.0, 1e308),
        ("v * v", Decimal(3), 9, Decimal(10**19)),
        ("v * v", Decimal(3), 9, Decimal(2**64)),
        ("v + v", Decimal(3), 6, Decimal(10**38 - 1)),
        ("v + 1", date(2024, 2, 28), date(2024, 2, 29), date.max),
        ("CAST(v AS integer) + 1", "7", 8, "x"),
        ("v::tinyint", 127, 127, 128),
        ("v::bigint", 2.0, 2, 2.5),
        ("v::decimal(4,1)", "1.5", Decimal("1.5"), "1.55"),
        ("v::date", "2024-02-29", date(2024, 2, 29), "2023-02-29"),
    ],
)
def test_failing_row_gets_null_and_error_while_other_rows_succeed(sql, valid, expected, invalid):
    assert evaluate_sql(sql, [valid, invalid, None]) == [(expected, []), FAILED, (None, [])]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("CASE WHEN v <> 0 THEN 1 / v ELSE -1 END", (-1, [])),
        ("if(v = 0, -1, 1 / v)", (-1, [])),
        ("coalesce(v, 1 // v)", (0, [])),
        ("1 / nullif(v, 0)", (None, [])),
        ("v <> 0 AND 1 / v > 0", (False, [])),
        ("1 / v > 0 OR v = 0", (True, [])),
        ("try_cast('x' || v AS integer)", (None, [])),
        ("try_cast(1 // v AS integer)", FAILED),
        ("coalesce(1 // v, 5)", FAILED),
        ("CASE WHEN 1 / v > 0 THEN 1 ELSE 2 END", FAILED),
        ("1 / v IS NULL", FAILED),
        ("concat('a', 1 // v)", FAILED),
        ("greatest(1, 1 // v)", FAILED),
        ("1 // 0", FAILED),
        ("v + 1 // 0", FAILED),
    ],
)
def test_failure_is_reported_only_if_result_depends_on_it(sql, expected):
    assert evaluate_sql(sql, [0, 0]) == [expected] * 2


@pytest.mark.parametrize(
    ("sql", "values", "expected"),
    [
        ("v + 1", pl.Series([127], dtype=pl.Int8), 128),
        ("v + 1", pl.Series([2**64 - 1], dtype=pl.UInt64), 2**64),
        ("v = 0.1", pl.Series([0.1], dtype=pl.Float32), True),
        ("v * 1.19", [Decimal("19.99")], Decimal("23.7881")),
        ("round(v * 1.19, 2)::decimal(9,2)", [Decimal("1.50")], Decimal("1.79")),
        ("v + 1", [math.inf], math.inf),
        ("upper(v)", pl.Series(["straße"], dtype=pl.Categorical), "STRASSE"),
        ("v >= '2024-01-01'", [date(2024, 1, 1)], True),
        ("hour(v)", pl.Series([datetime(2024, 1, 1, 3, tzinfo=UTC)]).dt.convert_time_zone("Asia/Tokyo"), 3),
        ("day(v)", pl.Series([-1], dtype=pl.Datetime("ns")), 31),
        ("a.b.c.d.e.f + 1", None, 2),
        ("V IS NULL -- a comment", [[1]], False),
        ("coalesce(lower(v), 'none') || coalesce(v * 2, 0) || coalesce(v = v, true)", [None], "none0true"),
    ],
)
def test_expression_accepts_input_type(sql, values, expected):
    columns = {"a": [{"b": {"c": {"d": {"e": {"f": 1}}}}}]} if values is None else {"v": values}
    assert conform_columns(columns, build_rule("expression", sql=sql)) == [(expected, [])]


def test_cast_follows_casts_setting():
    assert evaluate_sql("v::integer", [2.9], casts="spark") == [(2, [])]


def test_expression_inside_array_reads_outer_column_and_reports_raw_values():
    frame = pl.DataFrame({"total": [6, 1], "legs": [[{"n": 2}, {"n": 0}], None]})
    result = conform(frame, [build_rule("expression", sql="total // legs.n", output="legs.share")])
    assert result["legs"].to_list() == [[{"n": 2, "share": 3}, {"n": 0, "share": None}], None]
    errors = [[(entry["errCol"], entry["rawValues"]) for entry in row] for row in result["errCol"].to_list()]
    assert errors == [[("legs.share", ["6", "0"])], []]


def test_expression_streams_on_lazy_frame():
    frame, rules = pl.DataFrame({"v": [1, MAX_LONG]}), [build_rule("expression", sql="v * 2")]
    assert get_outputs(conform(frame.lazy(), rules).collect(engine="streaming")) == [(2, []), FAILED]


def test_expression_plan_can_be_pickled(project):
    frame = pl.DataFrame({"v": [" A "]})
    project.define_table("orders", conformance=[build_rule("expression", sql="lower(trim(v))")])
    plan = pickle.loads(pickle.dumps(compile_first_table(project, frame)))
    assert get_outputs(plan.apply(frame)) == [("a", [])]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("n / sum(n)", "SUM(n) is an aggregate"),
        ("lag(n) OVER ()", "is a window function"),
        ("md5(v)", "MD5(v) is not supported in an expression. Supported: + - *"),
        ("random()", "is not supported"),
        ("current_date", "is not supported"),
        ("(SELECT 1)", "is not supported"),
        ("n IN (SELECT 1)", "is not supported"),
        ("v LIKE 'a' ESCAPE '!'", "is not supported"),
        ("n AS total", "is not supported"),
        ("v.lower()", "is not supported"),
        ("*", "is not supported"),
        ("n, v", "must be one expression"),
        ("n FROM t", "must be one expression"),
        ("n +", "cannot be parsed"),
        (" + ".join(["n"] * 200), "levels deep"),
        ("lower(vv)", "no column 'vv'. Did you mean 'v'?"),
        ("legs.n + 1", "as in 'legs.out'"),
        ("1 + v * 2", "v * 2 expects numbers, but got string and long. Declare"),
        ("lower(n)", "LOWER(n) expects string, but got long"),
        ("v = n", "expects values of one type"),
        ("legs = legs", "not arrays or structs"),
        ("legs || 'a'", "expects string"),
        ("n = 'x'", "'x' is not a valid long"),
        ("if(n, 1, 2)", "expects boolean"),
        ("1.5 % n", "expects integers"),
        ("1 - DATE '2024-01-01'", "expects date + integer"),
        ("substring(v, n)", "needs an integer literal from 1"),
        ("round(n, -1)", "needs an integer literal from 0 to 18"),
        ("replace(v, v, 'a')", "needs a string literal"),
        ("lpad(v, 3, 'ab')", "needs one fill character"),
        ("date_trunc('week', DATE '2024-01-01')", "Choose from: year"),
        ("v::uuid", "unknown type"),
        ("n::date", "cannot cast long to date"),
        ("n::decimal(38,20) * n::decimal(38,20)", "40 decimal places"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_expression_is_rejected_at_its_sql(sql, message):
    error = get_definition_error({"v": ["a"], "n": [1], "legs": [[{"n": 1}]]}, build_rule("expression", sql=sql))
    assert error.startswith("rules[0]['sql']: ")
    assert message in error


def test_unsupported_function_is_rejected_with_line_number_before_any_file_is_read(project):
    definition = "table: shop.t\nsource: {files: x}\nconformance:\n- rule: expression\n  output: a\n  sql: md5(v)\n"
    project.write_file("tables/t.yaml", definition)
    with pytest.raises(DefinitionError, match=r"^tables/t.yaml:6: .*MD5\(v\) is not supported"):
        project.load_config()
