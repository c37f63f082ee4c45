import gzip
import io
import json
import zipfile

import polars as pl
import pytest

from etlcraft_dagster.sources import limits
from etlcraft_dagster_tests.support.file_formats import build_parquet, build_workbook

NAMES = [f"c{number}" for number in range(limits.MAX_COLUMNS + 1)]


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("1.csv.gz", b""),
        ("1.csv.gz", b"a\n" * 99_999),
        ("1.jsonl.gz", b'{"a": 1}\n{"a": "'),
    ],
    ids=["header", "row", "JSON line"],
)
def test_oversized_line_is_rejected(source, name, start):
    content = gzip.compress(start) + gzip.compress(b"x" * 2**20) * 1024
    assert "limit of 16 MiB" in source.get_read_error(content, name)


def test_long_value_within_limit_is_read(source):
    assert source.read_columns("a,b\n1," + "x" * 2**22 + "\n")["b"] == ["x" * 2**22]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("1.csv", lambda: ",".join(NAMES)),
        ("1.jsonl", lambda: "".join(json.dumps({"by_id": {f"k{number}": 1}}) + "\n" for number in range(50_000))),
        ("1.parquet", lambda: build_parquet(pl.DataFrame(schema=dict.fromkeys(NAMES, pl.Int8)))),
        ("1.xlsx", lambda: build_workbook(Data=[NAMES])),
    ],
)
def test_too_many_columns_are_rejected(source, name, content):
    assert "limit of 5,000 columns" in source.get_read_error(content(), name)


@pytest.mark.parametrize("template", ["{}\n", "[{}]"])
def test_json_nesting_is_limited(source, template):
    def build_nested(depth):
        return template.format('{"a":' * depth + '"' + "[" * 99 + '"' + "}" * depth)

    assert source.read_frame(build_nested(50), "1.json").height == 1
    for depth in (51, 200_000):
        assert "limit of 50 levels" in source.get_read_error(build_nested(depth), "1.json")


def test_oversized_workbook_is_rejected(source, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", 2**20)
    content = io.BytesIO(build_workbook(Data=[["a"]]))
    with zipfile.ZipFile(content, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", b" " * 2**21)
    assert "decompressed, it exceeds the limit of 1 MiB" in source.get_read_error(content.getvalue(), "1.xlsx")


def test_oversized_json_record_is_rejected(source, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 2**20)
    content = json.dumps({"data": [{"a": "x" * 2**19}] * 3})
    assert "set 'records'" in source.get_read_error(content, "1.json")
    assert source.read_frame(content, "1.json", records="data").height == 3
