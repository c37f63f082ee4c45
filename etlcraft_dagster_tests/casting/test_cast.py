from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import product

import polars as pl
import pytest

from etlcraft_dagster.casting import (
    can_cast,
    cast_series,
    cast_to_string,
    get_format_error,
    get_polars_type,
    infer_constant_type,
)

SAMPLES = {
    "string": "1",
    "binary": b"1",
    "boolean": True,
    "byte": 1,
    "long": 1,
    "float": 1.0,
    "double": 1.0,
    "decimal(5,2)": Decimal(1),
    "date": date(2024, 5, 1),
    "time": time(10),
    "timestamp": datetime(2024, 5, 1, 10),
}


def cast_value(value, to, **options):
    series = value if isinstance(value, pl.Series) else pl.Series([value])
    return cast_series(series, get_polars_type(to), **options).item()


def test_can_cast_matches_specification():
    floating = {"float", "double", "decimal(5,2)"}
    numeric = {"byte", "long", *floating}
    table = {
        **dict.fromkeys(["boolean", "byte", "long"], numeric),
        **dict.fromkeys(floating, floating),
        "string": {*numeric, "boolean", "date", "time", "timestamp"},
        "date": {"timestamp"},
        "timestamp": {"date"},
    }
    for source in SAMPLES:
        allowed = {target for target in SAMPLES if can_cast(get_polars_type(source), get_polars_type(target))}
        assert allowed == {source, "string", *table.get(source, ())}


@pytest.mark.parametrize("spark", [False, True])
def test_cast_series_returns_target_type_and_keeps_nulls(spark):
    for (source, value), target in product(SAMPLES.items(), SAMPLES):
        result = cast_series(
            pl.Series("a", [value, None], get_polars_type(source)), get_polars_type(target), spark=spark
        )
        assert (result.name, result.dtype, result[1]) == ("a", get_polars_type(target), None)


@pytest.mark.parametrize(
    ("value", "to", "strict", "spark"),
    [
        (" TRUE ", "boolean", True, True),
        ("yes", "boolean", None, True),
        ("0", "boolean", None, False),
        ("1.9", "integer", None, 1),
        (".", "integer", None, None),
        ("1.5d", "double", None, 1.5),
        ("-Infinity", "double", float("-inf"), float("-inf")),
        ("12.345", "decimal(5,2)", None, Decimal("12.35")),
        (12.345, "decimal(5,2)", Decimal("12.35"), Decimal("12.35")),
        (True, "decimal(2,2)", None, None),
        (2**53 + 1, "double", None, 2.0**53),
        ("2019-7-5", "date", date(2019, 7, 5), date(2019, 7, 5)),
        ("19-07-05", "date", None, None),
        ("2019", "date", None, date(2019, 1, 1)),
        ("2019-07-05 23:00:00-05:00", "date", None, date(2019, 7, 5)),
        ("2019-07-05 10", "timestamp", None, datetime(2019, 7, 5, 10)),
        ("9:05", "time", time(9, 5), time(9, 5)),
        ("24:00", "time", None, None),
        (b"a\xff", "string", None, "a\N{REPLACEMENT CHARACTER}"),
        (datetime(1969, 12, 31, 23, 59), "date", date(1969, 12, 31), date(1969, 12, 31)),
    ],
)
def test_cast_series_in_strict_and_spark_modes(value, to, strict, spark):
    assert (cast_value(value, to), cast_value(value, to, spark=True)) == (strict, spark)


@pytest.mark.parametrize(
    ("value", "to", "expected"),
    [
        (datetime(1969, 12, 31, 23, 59, 59, 500000), "long", -1),
        (datetime(1970, 1, 1, 0, 0, 1, 500000), "double", 1.5),
        (datetime(2040, 1, 1), "integer", None),
        (1.5, "timestamp", datetime(1970, 1, 1, 0, 0, 1, 500000)),
        (2**62, "timestamp", None),
        (date(2024, 5, 1), "integer", None),
        (-3, "boolean", True),
        (Decimal("0.0"), "boolean", False),
        (300, "byte", None),
        (pl.Series([-2], dtype=pl.Int16), "binary", b"\xff\xfe"),
        (258, "binary", b"\0\0\0\0\0\0\1\2"),
    ],
)
def test_cast_series_supports_spark_only_casts(value, to, expected):
    assert cast_value(value, to, spark=True) == expected


@pytest.mark.parametrize(
    ("string", "format", "to", "expected"),
    [
        ("1/2/2024", "%d/%m/%Y", "date", date(2024, 2, 1)),
        ("1/2/24", "%d/%m/%Y", "date", None),
        ("1/2/24", "%d/%m/%y", "date", date(2024, 2, 1)),
        ("01/01/0001", "%d/%m/%Y", "date", date(1, 1, 1)),
        ("Feb 2024", "%b %Y", "date", date(2024, 2, 1)),
        ("2024020113", "%Y%m%d%H", "timestamp", datetime(2024, 2, 1, 13)),
        ("1.2.2024 10:00:01.5", "%d.%m.%Y %H:%M:%S.%f", "timestamp", datetime(2024, 2, 1, 10, 0, 1, 500000)),
        ("1.2.2024 10:00 +0200", "%d.%m.%Y %H:%M %z", "timestamp", datetime(2024, 2, 1, 8)),
        ("1.2.2024 10:00 EST", "%d.%m.%Y %H:%M %Z", "timestamp", None),
        ("3:05 PM", "%I:%M %p", "time", time(15, 5)),
    ],
)
def test_cast_series_parses_with_format(string, format, to, expected):
    assert get_format_error(format, get_polars_type(to)) is None
    assert cast_value(string, to, format=format) == expected


@pytest.mark.parametrize(("format", "to"), [("dd/MM/yyyy", "date"), ("%Q", "date"), ("%H:%M", "date"), ("%Y", "long")])
def test_get_format_error_reports_invalid_format(format, to):
    assert to in get_format_error(format, get_polars_type(to))


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        (pl.Series([datetime(2018, 2, 10, 12, 10)]), "2018-02-10 12:10:00"),
        (pl.Series([datetime(2018, 2, 10, 12, 10, 0, 120000)]), "2018-02-10 12:10:00.12"),
        (pl.Series([datetime(2018, 2, 10, 12, tzinfo=UTC)]).dt.convert_time_zone("Asia/Tokyo"), "2018-02-10 12:00:00"),
        (pl.Series([time(1, 2, 3, 5000)]), "01:02:03.005"),
        (pl.Series([Decimal("1.50")]), "1.50"),
        (pl.Series([False]), "false"),
        (pl.Series([b"\xc3\xa9\xe2\x82!"]), "é\N{REPLACEMENT CHARACTER}!"),
        (pl.Series([[{"a": 1e7, "b": None}, None]]), "[{1.0E7, null}, null]"),
        (pl.Series([{"a": 1}], dtype=pl.Map(pl.String, pl.Int32)), "{a -> 1}"),
        (pl.Series([2**31 - 1]).cast(pl.Date), "infinity"),
        (pl.Series([-(2**62)]).cast(pl.Datetime("ms")), "-infinity"),
    ],
)
def test_cast_to_string_matches_spark(series, expected):
    assert cast_to_string(series.extend_constant(None, 1)).to_list() == [expected, None]


def test_cast_to_string_formats_narrow_date_range():
    days = [date(1969, 12, 31), None, date(1970, 1, 2)] * 10
    assert cast_to_string(pl.Series(days)).to_list() == [day and day.isoformat() for day in days]


def test_infer_constant_type_matches_enceladus():
    expected = {
        "integer": ["121", "-5", "0"],
        "long": ["2147483648"],
        "double": ["1.5", "1.0E10", "NaN"],
        "boolean": ["TRUE", "false"],
        "string": ["007", "1.50", "-0", "+1", "1e5", "9223372036854775808", ""],
    }
    assert {
        type_name: [string for string in strings if infer_constant_type(string) == type_name]
        for type_name, strings in expected.items()
    } == expected


def test_cast_to_string_keeps_nanoseconds():
    timestamps = pl.Series([1_000_000_001, 0]).cast(pl.Datetime("ns"))
    assert cast_series(timestamps, pl.String()).to_list() == ["1970-01-01 00:00:01.000000001", "1970-01-01 00:00:00"]
