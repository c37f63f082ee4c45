from datetime import date, datetime, time
from decimal import Decimal

import pytest

from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster_tests.support.source import get_cast_errors

MONEY = "decimal(12,3)"


def build_csv(*strings, separator=","):
    return f"id{separator}v\n" + "".join(f'{number}{separator}"{text}"\n' for number, text in enumerate(strings))


@pytest.mark.parametrize(
    ("strings", "separator", "numbers"),
    [
        (["1,234.50", "1,234"], ",", ["1234.5", "1234"]),
        (["1.234,50", "1.234"], ";", ["1234.5", "1234"]),
        (["1.234", "0,5"], "\t", ["1234", "0.5"]),
        (["1.234.567", "1.234"], ";", ["1234567", "1234"]),
        (["1.234", "2.5"], ";", ["1.234", "2.5"]),
        (["1.234"], ",", ["1.234"]),
        (["1.234", "0.125"], "\t", ["1.234", "0.125"]),
        (["1\N{NO-BREAK SPACE}234,5", "1 234"], ";", ["1234.5", "1234"]),
        (["$1,234.50", "-$7.25", "$-1", "($2.50)", "$ (3)", "4 $"], ",", ["1234.5", "-7.25", "-1", "-2.5", "-3", "4"]),
        (["1.234,50\N{NO-BREAK SPACE}€", "-7,25 €", "€1.234", "5 €-"], ";", ["1234.5", "-7.25", "1234", "-5"]),
        (["R$ 1.234,50"], ";", ["1234.5"]),
        (["1'234.5", "12,34,567.5"], ",", ["1234.5", "1234567.5"]),
        (["(1,200.5)", "5-", "\N{MINUS SIGN}3", " +4 ", "1.5E+02"], ",", ["-1200.5", "-5", "-3", "4", "150"]),
    ],
)
def test_numbers_in_locale_formats_are_parsed(source, strings, separator, numbers):
    columns = source.read_columns(build_csv(*strings, separator=separator), columns={"v": MONEY})
    assert columns["v"] == list(map(Decimal, numbers))


def test_comma_in_integer_is_a_thousands_separator(source):
    assert source.read_columns(build_csv("1,234", "12.0"), columns={"v": "long"})["v"] == [1234, 12]
    assert source.read_columns(build_csv("1,234", "12"), columns={"v": "long"})["v"] == [1234, 12]


def test_decimal_separator_is_inferred_from_another_column(source):
    assert source.read_columns("a;b\n1.234;2,5\n", columns={"a": "long", "b": "double"}) == {"a": [1234], "b": [2.5]}


@pytest.mark.parametrize(
    ("content", "decimal", "last"),
    [
        (build_csv("1,234"), ",", "1.234"),
        (build_csv("1,234"), ".", "1234"),
        (build_csv("1.234", separator=";"), ",", "1234"),
        (build_csv("5", "1.234", separator="\t"), ",", "1234"),
        (build_csv("1.234", separator="|"), ".", "1.234"),
        (build_csv("2.5", "2.5", "2,5", "1.234", separator=";"), ".", "1.234"),
        ('w,v\n"2,5",1\n1,1.234\n1,1.234\n', ".", "1.234"),
    ],
)
def test_ambiguous_number_is_rejected_until_decimal_is_set(source, content, decimal, last):
    columns = {"v": MONEY, "w": {"type": MONEY, "optional": True}}
    assert "column 'v'" in (message := source.get_read_error(content, columns=columns))
    assert 'decimal: ","' in message
    assert source.read_frame(content, columns=columns, decimal=decimal)["v"][-1] == Decimal(last)


@pytest.mark.usefixtures("tiny_blocks")
def test_format_is_inferred_from_the_last_batch(source):
    numbers = source.read_columns(build_csv(*["1.234"] * 50, "0,5", separator=";"), columns={"v": "double"})
    assert numbers["v"] == [1234] * 50 + [0.5]
    dates = source.read_columns(build_csv(*["03/04/2026"] * 50, "04/13/2026"), columns={"v": "date"})
    assert dates["v"] == [date(2026, 3, 4)] * 50 + [date(2026, 4, 13)]


@pytest.mark.usefixtures("tiny_blocks")
def test_late_decimal_comma_rejects_batches_parsed_with_a_point(source):
    assert "decimal:" in source.get_read_error(build_csv(*["1.234"] * 50, "0,5"), columns={"v": "double"})


@pytest.mark.parametrize(
    "invalid", ["five", "1,23", "1,2,3", "12 34", "1.2345", "10²", "$5€", "5$5", "$", "-", "--5", "1e99"]
)
def test_invalid_number_keeps_its_row_and_raw_value(source, invalid):
    frame = source.read_frame(build_csv("1.5", invalid, "2.5", " "), columns={"v": MONEY})
    assert frame["v"].to_list() == [Decimal("1.5"), None, Decimal("2.5"), None]
    assert get_cast_errors(frame) == [("v", invalid)]
    assert frame["errCol"][1][0]["errCode"] == "E00000"


def test_placeholder_in_nearly_empty_column_is_a_row_error(source):
    frame = source.read_frame("id,v\n1,\n2,tbd\n3,\n", columns={"v": "date"})
    assert (frame["v"].to_list(), frame["errCol"].list.len().to_list()) == ([None] * 3, [0, 1, 0])


def test_mostly_invalid_column_is_rejected(source):
    assert get_cast_errors(source.read_frame(build_csv("1", "x", "", ""), columns={"v": "long"})) == [("v", "x")]
    assert "2 of the 3 values in column 'v'" in source.get_read_error(
        build_csv("1", "x", "y", ""), columns={"v": "long"}
    )


@pytest.mark.parametrize(
    "content",
    [
        *("2026-03-25", "2026/3/25", "20260325", "25.03.2026", "3/25/2026", "25-3-2026", "2026-03-25 00:00:00"),
        *("25 Mar 2026", "25-MAR-2026", "March 25th, 2026", "25Mar2026", " 25/03/2026 00:00 "),
    ],
)
def test_dates_in_locale_formats_are_parsed(source, content):
    assert source.read_columns(build_csv(content), columns={"v": "date"})["v"] == [date(2026, 3, 25)]


@pytest.mark.parametrize(
    ("content", "type_name", "value"),
    [
        ("3/25/2026 2:30 PM", "timestamp", datetime(2026, 3, 25, 14, 30)),
        ("Mar 25, 2026, 12:05:09 a.m.", "timestamp", datetime(2026, 3, 25, 0, 5, 9)),
        ("25.03.2026 14:30:00+02:00", "timestamp", datetime(2026, 3, 25, 12, 30)),
        ("2026/03/25T14:30:00Z", "timestamp", datetime(2026, 3, 25, 14, 30)),
        ("12:30 pm", "time", time(12, 30)),
        ("04/04/2026", "date", date(2026, 4, 4)),
        ("Yes", "boolean", True),
        ("0", "boolean", False),
    ],
)
def test_times_and_booleans_are_parsed(source, content, type_name, value):
    assert source.read_columns(build_csv(content), columns={"v": type_name})["v"] == [value]


@pytest.mark.parametrize(
    "strings", [["03/04/2026"], ["03.04.2026", "2026-04-25"], ["25/03/2026", "03/25/2026"], ["25/03/26"]]
)
def test_ambiguous_date_order_is_rejected(source, strings):
    message = source.get_read_error(build_csv(*strings), columns={"v": "date"})
    assert "column 'v'" in message
    assert "'format'" in message


def test_format_is_applied_strictly(source):
    frame = source.read_frame(
        build_csv("03/04/2026", "2026-04-03"), columns={"v": {"type": "date", "format": "%d/%m/%Y"}}
    )
    assert frame["v"].to_list() == [date(2026, 4, 3), None]


def test_invalid_format_is_a_definition_error(source):
    with pytest.raises(DefinitionError, match=r"tables/t.yaml:\d+: 'dd/MM/yyyy' is not a valid format"):
        source.read_frame(build_csv("x"), columns={"v": {"type": "date", "format": "dd/MM/yyyy"}})


def test_integer_shortened_by_excel_is_an_error(source):
    frame = source.read_frame(build_csv("1.23457E+15", "1234567890123456", "1.5E+02", ""), columns={"v": "long"})
    assert frame["v"].to_list() == [None, 1234567890123456, 150, None]
    assert get_cast_errors(frame) == [("v", "1.23457E+15")]


@pytest.mark.usefixtures("tiny_blocks")
def test_column_with_two_currency_symbols_is_rejected(source):
    message = source.get_read_error(build_csv(*["$1.50"] * 50, "2.50", "€3.50"), columns={"v": MONEY})
    assert "column 'v' has amounts in two currencies, $ and €" in message


def test_two_digit_year_is_between_1970_and_2069(source):
    columns = {"v": {"type": "date", "format": "%d/%m/%y"}}
    dates = source.read_columns(build_csv("01/01/69", "01/01/70"), columns=columns)["v"]
    assert [value.year for value in dates] == [2069, 1970]


def test_currency_code_is_accepted_like_a_symbol(source):
    assert source.read_columns("id;v\n1;5,25 EUR\n2;EUR -6,50\n", columns={"v": "double"})["v"] == [5.25, -6.5]
    assert "two currencies" in source.get_read_error("v\n5 EUR\n6 USD\n", columns={"v": "double"})


@pytest.mark.parametrize("string", ["20260325143005", "20260325T143005Z", "2026-03-25-14.30.05.000000"])
def test_compact_and_db2_timestamps_are_parsed(source, string):
    assert source.read_columns(f"v\n{string}\n", columns={"v": "timestamp"})["v"] == [datetime(2026, 3, 25, 14, 30, 5)]
