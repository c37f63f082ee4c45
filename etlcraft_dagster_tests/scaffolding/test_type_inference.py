import csv
import io
from datetime import date, datetime
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etlcraft_dagster.scaffolding.type_inference import ColumnProfile
from etlcraft_dagster_tests.scaffolding.helpers import InitFixture


@pytest.mark.parametrize(
    ("strings", "expected_type", "expected_format"),
    [
        (["1", "-20", ""], "long", None),
        (["0", "1"], "long", None),
        (["01234", "99501"], "string", None),
        (["-007"], "string", None),
        (["+4722334455"], "string", None),
        (["12E3"], "string", None),
        (["1e-999"], "string", None),
        (["1" * 19], "string", None),
        (["-" + "1" * 19], "string", None),
        (["2.5", "1,200.125"], "decimal(18,3)", None),
        (["2000", "-98.765"], "decimal(18,3)", None),
        (["5", "(98.765)"], "decimal(18,3)", None),
        (["5", "98.765-"], "decimal(18,3)", None),
        (["+12.50", "-3.25"], "decimal(18,2)", None),
        (["$5", "-$1,200.50"], "decimal(18,2)", None),
        (["$5"], "decimal(18,2)", None),
        (["$5", "€6"], "string", None),
        (["1.234,5"], "decimal(18,2)", None),
        (["1.234"], "decimal(18,3)", None),
        (["1,234"], "long", None),
        (["0.12345678901", "1e-3"], "double", None),
        (["0.30000000000000004"], "double", None),
        (["0.30000000000000005"], "decimal(38,17)", None),
        (["0.12345678901234567891"], "decimal(38,20)", None),
        (["TRUE", "false"], "boolean", None),
        (["2026-03-25"], "date", None),
        (["2026-03-25", "2026-03-25T10:00:00Z"], "timestamp", None),
        (["2026-03-25 10:00:00.123456789"], "string", None),
        (["2026-03-25 00:00:00"], "timestamp", None),
        (["14:30"], "time", None),
        (["03.04.2026", "25.04.2026"], "date", "%d.%m.%Y"),
        (["3/25/2026 14:30"], "timestamp", "%m/%d/%Y %H:%M"),
        (["3/25/2026 2:30 PM"], "timestamp", "%m/%d/%Y %I:%M %p"),
        (["25 Mar 2026"], "date", None),
        (["03/04/2026"], "string", None),
        (["25/03/26"], "string", None),
        ([*map(str, range(500)), "five"], "string", None),
        ([""], "string", None),
    ],
)
def test_type_is_inferred_from_all_values(init, strings, expected_type, expected_format):
    init.run_on_file("t.csv", "id,v\n" + "".join(f'{index},"{string}"\n' for index, string in enumerate(strings)))
    column = init.get_table().source.columns["v"]
    assert (column.type, column.format) == (expected_type, expected_format)
    assert len(init.read_rows()) == len(strings)


def test_ambiguous_columns_stay_strings_with_a_note(init):
    output = init.run_on_file("t.csv", "id;day;sum\n1;03/04/2026;1.234\n")
    assert "'day' stays a string" in output
    assert "'sum' stays a string" in output
    assert init.read_rows() == [(1, "03/04/2026", "1.234")]


def test_decimal_option_resolves_ambiguous_numbers(init):
    init.run_on_file("t.csv", "id;sum\n1;1.234\n", "--decimal", ",")
    assert init.read_rows() == [(1, 1234)]


def test_na_is_null_only_in_typed_columns(init):
    init.run_on_file("t.csv", "country,people\nNA,3\nAQ,NA\n")
    assert init.read_rows() == [("NA", 3), ("AQ", None)]


def test_ids_with_a_separator_stay_strings(init):
    init.run_on_file("t.csv", "section_id,qty\n1.1,5\n1.10,6\n")
    assert init.read_rows() == [("1.1", 5), ("1.10", 6)]


def test_ids_saved_as_floats_are_integers(init):
    init.run_on_file("t.csv", "id,qty\n1.0,5\n2.0,6\n")
    assert init.get_table().source.columns["id"].type == "long"
    assert init.read_rows() == [(1, 5), (2, 6)]


def test_value_that_rules_out_a_type_is_reported(init):
    output = init.run_on_file("t.csv", "id,qty,name\n1,5,a\n2,#DIV/0!,b\n3,7,9\n")
    assert "'qty' stays a string: '#DIV/0!'" in output
    assert "'name'" not in output


def test_verification_discards_a_type_that_gives_an_error_entry(init, monkeypatch):
    monkeypatch.setattr(ColumnProfile, "get_number_type", lambda *_: "long")
    assert "'amount' stays a string" in init.run_on_file("t.csv", "id,amount\n1,5\n2,-98.76\n3,7\n")
    assert init.read_rows() == [(1, "5"), (2, "-98.76"), (3, "7")]


def test_currency_symbols_are_reported(init):
    init.project.write_file("t_1.csv", "id,fee,price\n1,$5,$1\n")
    output = init.run_on_file("t_2.csv", "id,fee,price\n2,$6,€2\n", "t_1.csv")
    assert "'fee' holds amounts in $" in output
    assert "several currencies ($, €)" in output
    assert init.read_rows() == [(1, 5, "$1"), (2, 6, "€2")]


def test_verification_keeps_a_string_where_a_load_would_reject_one_sample(init):
    init.project.write_file("t_1.csv", "id,day\n1,25/03/2026\n2,2026-03-26\n")
    assert "'day' stays a string" in init.run_on_file("t_2.csv", "id,day\n3,03/04/2026\n", "t_1.csv")
    assert init.read_rows() == [(1, "25/03/2026"), (2, "2026-03-26"), (3, "03/04/2026")]


def test_field_with_a_number_in_another_sample_is_not_a_date(init):
    init.project.write_file("t_1.jsonl", '{"id": 1, "day": "2026-03-25"}\n')
    init.run_on_file("t_2.jsonl", '{"id": 2, "day": 5}\n', "t_1.jsonl")
    assert "day" not in init.get_table().source.columns


def format_number(number, style):
    digits = format(abs(number), style["grouping"] + "f").translate(str.maketrans(".,", style["separators"]))
    return (style["negative"] if number < 0 else "{}").format(style["currency"] + digits)


@st.composite
def columns(draw, separators):
    """Return three (string, value) pairs, in one format."""
    style = {
        "separators": separators,
        "grouping": draw(st.sampled_from(["", ","])),
        "negative": draw(st.sampled_from(["-{}", "({})", "{}-"])),
        "currency": draw(st.sampled_from(["", "$"])),
    }
    date_format = draw(st.sampled_from(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y"]))
    # A scale of 3 is excluded: 1,234 alone is ambiguous, and has tests of its own.
    scales = st.sampled_from([0, 1, 2, 4, 9, 17])
    numbers = st.builds(lambda digits, scale: Decimal(digits).scaleb(-scale), st.integers(-(10**20), 10**20), scales)
    pairs = [
        numbers.map(lambda number: (format_number(number, style), number)),
        st.floats(-1e30, 1e30).map(lambda number: (repr(number).replace(".", separators[0]), Decimal(repr(number)))),
        st.dates(date(1900, 1, 1)).map(lambda day: (day.strftime(date_format), day)),
        st.datetimes(datetime(1900, 1, 1)).map(lambda timestamp: (timestamp.isoformat(), timestamp)),
        st.from_regex(r"0[0-9]{1,6}|[a-z][a-z ,;'\"]{0,5}x", fullmatch=True).map(lambda string: (string, string)),
    ]
    return draw(st.lists(draw(st.sampled_from(pairs)), min_size=3, max_size=3))


@settings(max_examples=30)
@given(data=st.data(), separators=st.sampled_from([".,", ",."]))
def test_generated_yaml_loads_every_value_unchanged(create_project, data, separators):
    sample = data.draw(st.lists(columns(separators), min_size=1, max_size=4))
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter="," if separators == ".," else ";")
    writer.writerow(["id", *(f"c{index}" for index in range(len(sample)))])
    writer.writerows([index, *(string for string, _ in row)] for index, row in enumerate(zip(*sample, strict=True)))
    init = InitFixture(create_project())
    output = init.run_on_file("t.csv", buffer.getvalue())
    _, *loaded = zip(*init.read_rows(), strict=True)
    for index, (pairs, actual) in enumerate(zip(sample, loaded, strict=True)):
        strings, values = zip(*pairs, strict=True)
        actual = tuple(Decimal(repr(value)) if isinstance(value, float) else value for value in actual)
        assert actual == (strings if f"'c{index}' stays a string" in output else values)
