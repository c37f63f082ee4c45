"""Compares casts of generated values with the reference implementation."""

import math
from decimal import Decimal

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etlcraft_dagster.casting import cast_series, cast_to_string, get_polars_type
from etlcraft_dagster_tests.casting import oracle

DECIMAL_TYPES = ["decimal(5,2)", "decimal(2,2)", "decimal(15,4)", "decimal(20,0)", "decimal(38,0)", "decimal(38,18)"]
NUMERIC_TYPES = [*oracle.BITS, "float", "double", *DECIMAL_TYPES]
BOUNDARIES = [1, 100, 1000, 2**7, 2**15, 2**24, 2**31, 2**53, 2**63, 10**38]
BOUNDARY_INTEGERS = [boundary + offset for boundary in BOUNDARIES for offset in (-1, 0, 1)]
MALFORMED_NUMBERS = ["", " ", "-", "1 2", "1,5", "1e", "e1", "--1", "0x1F", "\N{ARABIC-INDIC DIGIT ONE}"]


def choose_from(*values):
    return st.sampled_from(values)


FRACTIONS = st.builds(
    str.format,
    choose_from("", ".0", ".{0}", ".{0}5", ".{0}500", ".995", "." + "{0}" * 6),
    st.text("0123456789", max_size=4),
)
NUMBER_STRINGS = st.builds(
    "{}{}{}{}".format,
    choose_from("", "-", "+", "00"),
    st.sampled_from(BOUNDARY_INTEGERS) | st.integers(0, 999) | st.integers(0, 10**20),
    FRACTIONS,
    choose_from(*[""] * 30, *(f"e{exponent}" for exponent in range(-6, 7)), "E-400", "E-50", "E+39", "E+400"),
)
DATE_STRINGS = st.builds(
    "{:04}-{:02}-{:02}".format, choose_from(2024, 2, 999, 1969, 2023, 9998), st.integers(0, 13), st.integers(0, 32)
)
ISO_STRINGS = st.builds(
    str.format,
    choose_from("{0}", "{0}T{1}:{2}:{3}{4}{5}", "{0} {1}:{2}:{3}{4}{5}", "{0} {1}:{2}", "{0}x"),
    DATE_STRINGS,
    choose_from("00", "09", "23", "24"),
    *[choose_from("00", "59", "60")] * 2,
    choose_from("", ".5", ".250", ".123456", ".123456000", ".1234567"),
    choose_from("", "Z", "+02:00", "-0930"),
)


def build_values(type_name, strings):
    """Return the numbers in `strings` and the boundary values that `type_name` can represent."""
    strings = [*strings, *(f"{sign}{integer}" for integer in BOUNDARY_INTEGERS for sign in ("", "-"))]
    if type_name == "string":
        return [*strings, *(f" {string}\t" for string in strings[:5]), *MALFORMED_NUMBERS]
    values = [oracle.cast_number(string, "string", type_name, spark=True) for string in strings]
    special_values = [math.inf, -math.inf, math.nan, -0.0] if type_name in ("float", "double") else []
    return [value for value in values if value is not None] + special_values


def find_mismatches(values, actual, expected):
    rows = zip(values, actual, expected, strict=True)
    return [row for row in rows if row[1] != row[2] and not (str(row[1]) == str(row[2]) == "nan")][:5]


@pytest.mark.parametrize("spark", [False, True])
@pytest.mark.parametrize("source_type", ["string", *NUMERIC_TYPES])
@settings(max_examples=settings().max_examples // 8)
@given(strings=st.lists(NUMBER_STRINGS, min_size=50, max_size=80))
def test_numeric_cast_matches_oracle(source_type, spark, strings):
    values = build_values(source_type, strings)
    series = pl.Series([*values, None], dtype=get_polars_type(source_type))
    for target_type in NUMERIC_TYPES:
        *actual, null_result = result = cast_series(series, get_polars_type(target_type), spark=spark)
        expected = [oracle.cast_number(value, source_type, target_type, spark) for value in values]
        assert find_mismatches(values, actual, expected) == [], target_type
        assert (null_result, result.dtype) == (None, get_polars_type(target_type))


@pytest.mark.parametrize("type_name", ["float", "double"])
@given(strings=st.lists(NUMBER_STRINGS, min_size=20, max_size=40))
def test_cast_to_string_formats_floats_like_java(type_name, strings):
    values = build_values(type_name, strings)
    actual = cast_to_string(pl.Series(values, dtype=get_polars_type(type_name)))
    assert find_mismatches(values, actual, [oracle.format_like_java(value, type_name) for value in values]) == []


@given(st.lists(st.integers(0, 10**15 - 1).map(lambda unscaled: Decimal(unscaled).scaleb(-7)), min_size=30))
def test_decimal_casts_to_nearest_double(values):
    assert cast_series(pl.Series(values, dtype=pl.Decimal(15, 7)), pl.Float64()).to_list() == list(map(float, values))


@pytest.mark.parametrize("type_name", ["date", "timestamp"])
@given(strings=st.lists(ISO_STRINGS, min_size=20, max_size=40))
def test_iso_parsing_is_independent_of_format_of_first_value(type_name, strings):
    actual = cast_series(pl.Series(strings), get_polars_type(type_name))
    assert find_mismatches(strings, actual, [oracle.parse_iso_string(string, type_name) for string in strings]) == []
