import math
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest

from etlcraft_dagster import conform
from etlcraft_dagster_tests.conformance.helpers import CAST, OVERFLOW, build_rule, conform_columns


def test_failed_cast_keeps_row_and_raw_value():
    result = conform(pl.DataFrame({"v": ["1", "x", None]}), [build_rule("casting", to="byte")])
    assert result["out"].to_list() == [1, None, None]
    assert result["errCol"].to_list()[1] == [
        {
            "errType": "confCastError",
            "errCode": "E00003",
            "errMsg": "Conformance Error - Null returned by casting conformance rule",
            "errCol": "out",
            "rawValues": ["x"],
            "mappings": [],
        }
    ]
    assert result["errCol"].list.len().to_list() == [0, 1, 0]


def test_casting_formats_date_as_string():
    assert conform_columns({"v": [date(2024, 5, 1)]}, build_rule("casting", to="string", format="%d.%m.%Y")) == [
        ("01.05.2024", [])
    ]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (["", None, None], ["x", "y", None], ["", "y", None]),
        (pl.Series([1, None], dtype=pl.Int8), [2**40, 2**40], [1, 2**40]),
        ([Decimal("1.25"), None], [7, 2**62], [Decimal("1.25"), 2**62]),
        ([1.0, None], ["x", "y"], ["1.0", "y"]),
        ([date(2024, 1, 1), None], [datetime(2024, 1, 2, 3)] * 2, [datetime(2024, 1, 1), datetime(2024, 1, 2, 3)]),
        ([None, None], [{"x": 1}, None], [{"x": 1}, None]),
        ([[1], None], [[2], []], [[1], []]),
    ],
)
def test_coalesce_returns_supertype(a, b, expected):
    assert conform_columns({"a": a, "b": b}, build_rule("coalesce", inputs=["a", "b"])) == [
        (item, []) for item in expected
    ]


def test_coalesce_reports_value_unrepresentable_in_supertype():
    assert conform_columns({"a": [2**53 + 1], "b": [0.5]}, build_rule("coalesce", inputs=["a", "b"])) == [(None, CAST)]


def test_concatenation_uses_spark_formatting_and_propagates_null():
    columns = {"a": [1e7, None], "b": [True, True], "c": [datetime(2024, 5, 1, 10)] * 2}
    result = conform_columns(columns, build_rule("concatenation", inputs=["a", "b", "c"], separator="|"))
    assert result == [("1.0E7|true|2024-05-01 10:00:00", []), (None, [])]


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        (pl.String, "007", "007"),
        (pl.Int32, "007", 7),
        (pl.UInt8, 7, 7),
        (pl.Boolean, False, False),
        (pl.Date, date(1900, 5, 5), date(1900, 5, 5)),
        (pl.Decimal(5, 2), "1.5", Decimal("1.50")),
        (pl.Datetime("ns", "UTC"), "2024-01-01 10:00:00", datetime(2024, 1, 1, 10, tzinfo=UTC)),
        (pl.Categorical, "x", "x"),
        (pl.Null, "x", "x"),
    ],
)
def test_fill_nulls_parses_value_as_input_type(dtype, value, expected):
    assert conform_columns({"v": pl.Series([None], dtype=dtype)}, build_rule("fill_nulls", value=value)) == [
        (expected, [])
    ]


@pytest.mark.parametrize(("fields", "expected"), [({}, "007"), ({"type": "integer"}, 7)])
def test_literal_defaults_to_string(fields, expected):
    assert conform_columns({"v": [1, 2]}, build_rule("literal", value="007", **fields)) == [(expected, [])] * 2


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_negation_overflows_only_on_minimum_integer(bits):
    minimum = -(2 ** (bits - 1))
    values = pl.Series([minimum, minimum + 1, 0, None], dtype=getattr(pl, f"Int{bits}"))
    assert conform_columns({"v": values}, build_rule("negation")) == [
        (None, OVERFLOW),
        (-minimum - 1, []),
        (0, []),
        (None, []),
    ]


def test_negation_promotes_unsigned_to_signed():
    assert conform_columns({"v": pl.Series([2**64 - 1], dtype=pl.UInt64)}, build_rule("negation")) == [(1 - 2**64, [])]


@pytest.mark.parametrize("dtype", [pl.Float16, pl.Int128, pl.Decimal(5, 2)])
def test_negation_supports_float16_int128_and_decimal(dtype):
    assert conform_columns({"v": pl.Series([3]).cast(dtype)}, build_rule("negation")) == [(-3, [])]


def test_negation_gives_no_negative_zero():
    negated = conform(pl.DataFrame({"v": [0.0, -0.0, None]}), [build_rule("negation")])["out"]
    assert [math.copysign(1, zero) for zero in negated[:2]] + [negated[2]] == [1, 1, None]


@pytest.mark.parametrize(("casts", "expected"), [("strict", "121"), ("spark", 121)])
def test_session_conf_infers_type_only_with_spark_casts(casts, expected):
    assert conform_columns({"v": [1]}, build_rule("session_conf", key="k"), conf={"k": "121"}, casts=casts) == [
        (expected, [])
    ]


def test_single_column_wraps_null():
    assert conform_columns({"v": [1, None]}, build_rule("single_column", alias="id")) == [
        ({"id": 1}, []),
        ({"id": None}, []),
    ]


@pytest.mark.parametrize(("value", "expected"), [("straße", "STRASSE"), (False, "FALSE"), (b"ab", "AB"), (None, None)])
def test_uppercase_formats_input_as_string(value, expected):
    assert conform_columns({"v": [value]}, build_rule("uppercase")) == [(expected, [])]


def test_column_resolution_ignores_case_and_prefers_dotted_name():
    columns = {"a.b": ["flat"], "A": [{"B": "nested", "c": "other"}]}
    result = conform(
        pl.DataFrame(columns),
        [build_rule("uppercase", input="A.b"), build_rule("uppercase", input="a.C", output="a.d")],
    )
    assert result.drop("errCol").row(0) == ("flat", {"B": "nested", "c": "other", "d": "OTHER"}, "FLAT")


@pytest.mark.parametrize("name", ["*", "^a.*$", "two words", "x.y", "value", "row", ""])
def test_column_names_are_not_treated_as_patterns(name):
    frame = pl.DataFrame({name: ["x"], "abc": ["y"]})
    rules = [
        build_rule("casting", input=name or "abc", to="long"),
        build_rule("single_column", input="abc", output="s", alias="*"),
    ]
    result = conform(frame, rules)
    assert result.columns == [name, "abc", "out", "s", "errCol"]
    assert result["errCol"][0][0]["rawValues"] == ["x" if name else "y"]


def test_dropping_every_column_keeps_the_rows():
    result = conform(pl.DataFrame({"v": [1, 2]}), [{"rule": "drop", "column": "v"}, build_rule("literal", value="x")])
    assert result["out"].to_list() == ["x", "x"]
