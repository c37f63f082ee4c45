import gzip
import json
from datetime import date
from decimal import Decimal

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etlcraft_dagster.sources.formats import json as json_reader
from etlcraft_dagster.sources.formats import streams
from etlcraft_dagster_tests.support.source import SourceFixture, get_cast_errors

RECORDS = [{"id": 1, "tags": ["a", "}\n{"], "to": {"zip": "007"}}, {"id": 2, "tags": [], "to": None}]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def build_lines(*values):
    return "".join(f'{{"v": {value}}}\n' for value in values)


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\n" * 200 + LINES + "\n" * 200,
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        LINES.replace("\n", "\r"),
        LINES.replace("\n", ""),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
)
def test_read_json_returns_same_rows_for_every_layout(source, text):
    assert source.read_frame(gzip.compress(text.encode()), "1.json.gz").drop("errCol").to_dicts() == RECORDS


@pytest.mark.usefixtures("tiny_blocks")
def test_read_json_keeps_late_field(source):
    frame = source.read_frame(build_lines(*['{"a": 1}'] * 30, '{"a": 1.5, "b": true}') + '{"late": 12}', "1.jsonl")
    assert frame.drop("errCol").rows()[-2:] == [({"a": 1.5, "b": True}, None), (None, 12)]


@pytest.mark.parametrize(
    ("literals", "expected"),
    [
        (["9007199254740993", "-1"], [9007199254740993, -1]),
        (["0.30000000000000004", "1"], [0.30000000000000004, 1.0]),
        (["9007199254740993", "1.5"], ["9007199254740993", "1.5"]),
        (["[9007199254740993, 9007199254740995]", "[1.5]"], [["9007199254740993", "9007199254740995"], ["1.5"]]),
        (["123456789012345678901234567890"], ["123456789012345678901234567890"]),
        (['{"x": 0.12345678901234567891}', "null"], [{"x": "0.12345678901234567891"}, None]),
        (['"at: 0.12345678901234567891"'], ["at: 0.12345678901234567891"]),
        (["1e400"], ["1e400"]),
        (['"007"', '"2026-03-25"', '""'], ["007", "2026-03-25", ""]),
        (["1", "false", "[2]", '{"a": 1}'], ["1", "false", "[2]", '{"a": 1}']),
        (["{}"], ["{}"]),
        (["{}", '"x"', "null"], ["{}", "x", None]),
        (["1.10", "1e3", '"x"'], ["1.10", "1e3", "x"]),
        (['{"x": [1.10]}', '{"x": ["a", null]}', "null"], [{"x": ["1.10"]}, {"x": ["a", None]}, None]),
        (["1.5", "1e-400"], ["1.5", "1e-400"]),
        (["1.5", "1.2345678901234568e-05", "1e20"], [1.5, 1.2345678901234568e-05, 1e20]),
        (["1.5", "12345678901234567891e-10"], ["1.5", "12345678901234567891e-10"]),
        (["1", "18446744073709551615"], ["1", "18446744073709551615"]),
    ],
)
@pytest.mark.parametrize("block_bytes", [4, 2**20])
def test_read_json_preserves_digits_and_strings(source, monkeypatch, block_bytes, literals, expected):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    assert source.read_columns(build_lines(*literals), "1.jsonl")["v"] == expected


def test_read_json_parses_declared_columns_from_literals(source):
    frame = source.read_frame(
        build_lines("123456789012345678.91", '"1,200.5"', '""', "1.005"), "1.jsonl", columns={"V": "decimal(20,2)"}
    )
    assert frame["V"].to_list() == [Decimal("123456789012345678.91"), Decimal("1200.5"), None, None]
    assert get_cast_errors(frame) == [("V", "1.005")]
    assert source.read_columns(build_lines("1.10"), "2.jsonl", columns={"v": "string"}) == {"v": ["1.10"]}
    assert source.read_columns(build_lines("1.234"), "3.jsonl", columns={"v": "double"}, decimal=",") == {"v": [1.234]}


def test_read_json_returns_no_rows_for_empty_array(source):
    frame = source.read_frame("[ ]", "1.json", columns={"id": "long"})
    assert (frame.height, frame.schema["id"]) == (0, pl.Int64)


def test_read_json_rejects_empty_file(source):
    assert "empty" in source.get_read_error("", "1.jsonl")


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (build_lines(*range(20)) + '\n{"v": 1,}\n', "line 22 is not valid JSON"),
        (build_lines(1) + '{"v": "cut', "line 2 is not valid JSON"),
        (build_lines(1, "NaN"), "line 2 is not valid JSON"),
        (build_lines(1) + "5\n", "line 2 is not valid JSON. Expected `object`"),
        ('[\n{"v": 1},\n{"v": 2}\n', "line 3 is not valid JSON. Input data was truncated"),
        ('[\n{"v": 1},\n{"v":\n x}]', "line 4"),
        ("[1, 2]", "record 1"),
        ("[{}, {}]", "no fields"),
        (build_lines(1, '"\\udc00"'), "line 2 is not valid JSON"),
        ("// today\n" + LINES, "line 1"),
        ('{"v": 1}\n{"V": 2}\n', "two columns of one name"),
    ],
)
def test_read_json_rejects_invalid_file(source, text, expected):
    assert expected in source.get_read_error(text, "1.json")


@pytest.mark.parametrize("record", ['{"a": 1, "a": 2}', '{"a": 1, "legs": [{"a": 1}, {"a": "x", "b": [1], "a": 2}]}'])
def test_read_json_rejects_duplicate_field(source, record):
    text = '{"a": 0, "legs": [{"a": "\\"a\\": 1"}]}\n' * 2
    assert "line 3 has the field 'a' twice" in source.get_read_error(text + record, "1.jsonl")


NUMBER_LITERALS = st.from_regex(r"-?(0|[1-9][0-9]{0,21})(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,3})?", fullmatch=True)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abé"), inner, max_size=3),
    max_leaves=6,
)


def read_values(project, literals, block_bytes):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
        return SourceFixture(project).read_columns(build_lines(*literals), "1.jsonl")["v"]


def is_equivalent(actual, expected):
    """Return whether `actual` is `expected`, with null for absent fields and JSON text for mixed types."""
    if isinstance(actual, dict):
        return actual.keys() >= expected.keys() and all(is_equivalent(actual[key], expected.get(key)) for key in actual)
    if isinstance(actual, list):
        return len(actual) == len(expected) and all(map(is_equivalent, actual, expected))
    return (json.loads(actual) if isinstance(actual, str) and not isinstance(expected, str) else actual) == expected


@given(literals=st.lists(NUMBER_LITERALS, min_size=1, max_size=4), block_bytes=st.sampled_from([4, 2**20]))
def test_read_json_preserves_any_number(create_project, literals, block_bytes):
    values = read_values(create_project(), literals, block_bytes)
    assert [Decimal(str(value)) for value in values] == list(map(Decimal, literals))


@given(values=st.lists(VALUES, min_size=1, max_size=4), block_bytes=st.sampled_from([4, 2**20]))
def test_read_json_preserves_any_value(create_project, values, block_bytes):
    assert is_equivalent(read_values(create_project(), map(json.dumps, values), block_bytes), values)


def test_declared_string_does_not_affect_nested_field_of_same_name(source):
    columns = source.read_columns('{"v": 1.10, "app": {"v": 2.5}}\n', "1.jsonl", columns={"v": "string"})
    assert columns == {"v": ["1.10"], "app": [{"v": 2.5}]}


def test_decimal_comma_applies_only_to_strings(source):
    columns = source.read_columns(build_lines("1.234", '"1.234,5"'), "1.jsonl", columns={"v": "double"}, decimal=",")
    assert columns == {"v": [1.234, 1234.5]}


@pytest.mark.parametrize(("indent", "page_count"), [(None, 1), (2, 1), (None, 2)])
def test_records_selects_nested_array(source, indent, page_count):
    text = (json.dumps({"status": "ok", "result": {"items": RECORDS}}, indent=indent) + "\n") * page_count
    assert source.read_frame(text, "1.json", records="result.items").drop("errCol").to_dicts() == RECORDS * page_count


@pytest.mark.parametrize(
    ("text", "expected"),
    [('{"date": []}', "Did you mean 'date'?"), ('{"data": null}', "not an array"), ("[]", "no field 'data'")],
)
def test_records_rejects_path_without_array(source, text, expected):
    assert expected in source.get_read_error(text, "1.json", records="data")


def test_read_json_bounds_batches_of_sparse_fields(source, monkeypatch):
    monkeypatch.setattr(json_reader, "_VALUES_PER_PART", 1000)
    batches = source.read_batches(build_lines(*(f'{{"k{index % 50}": {index}}}' for index in range(200))), "1.jsonl")
    assert max(batch.height for batch in batches) == 20
    assert pl.concat(batches)["v"].struct.unnest().sum_horizontal().to_list() == list(range(200))


@pytest.mark.usefixtures("tiny_blocks")
def test_read_json_parses_again_when_rows_exceed_cache(source, monkeypatch):
    monkeypatch.setattr(json_reader, "_CACHE_BYTES", 500)
    assert source.read_columns(build_lines(*range(100)), "1.jsonl") == {"v": list(range(100))}


@pytest.mark.parametrize("template", ["{}\n", "[{}]"])
def test_read_json_applies_encoding(source, template):
    content = template.format('{"v": "é"}').encode("cp1252")
    assert "encoding" in source.get_read_error(content, "1.json")
    assert source.read_columns(content, "1.json", encoding="cp1252") == {"v": ["é"]}


@pytest.mark.parametrize(
    ("document", "path"),
    [
        ([{"data": RECORDS}] * 2, "data"),
        ({"pages": [{"data": RECORDS}, {"data": []}, {"data": RECORDS}]}, "pages.data"),
    ],
)
def test_records_path_passes_through_an_array_of_pages(source, document, path):
    assert source.read_frame(json.dumps(document), "1.json", records=path).drop("errCol").to_dicts() == RECORDS * 2


@pytest.mark.parametrize("value", [2, {}])
def test_field_with_empty_name_is_named_by_its_index(source, value):
    columns = source.read_columns(json.dumps({"v": value, "": 1}), "1.json")
    assert (list(columns), columns["column_2"]) == (["v", "column_2"], [1])


def test_integers_are_parsed_as_declared_booleans_and_dates(source):
    content = '{"paid": 1, "day": 20260325}\n{"paid": 0, "day": null}\n'
    columns = source.read_columns(content, "1.jsonl", columns={"paid": "boolean", "day": "date"})
    assert columns == {"paid": [True, False], "day": [date(2026, 3, 25), None]}
