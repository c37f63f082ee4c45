"""Whichever way a file is split into blocks, and whichever parser takes each, the result is that of `csv.reader`."""

import csv
import io
import re
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etlcraft_dagster.config import Source
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources import SourceFile
from etlcraft_dagster.sources.formats import streams
from etlcraft_dagster.sources.formats.csv import read_csv

FRAGMENTS = ["a", "é", "12", " ", ",", '"', "\n", "\r\n"]
HEADER = ["p", "q", "r"]


@st.composite
def csv_files(draw):
    """Draw a header, valid rows, and a body that has up to two corruptions below those rows."""
    names, output = HEADER[: draw(st.integers(1, 3))], io.StringIO()
    cells = st.lists(st.sampled_from(draw(st.sampled_from([FRAGMENTS, FRAGMENTS[:4]]))), max_size=3).map("".join)
    writer = csv.writer(output, lineterminator=draw(st.sampled_from(["\n", "\r\n", "\r"])))
    writer.writerows(draw(st.lists(st.tuples(*[cells] * len(names)), max_size=30)))
    body = output.getvalue()
    for corruption in draw(st.lists(st.sampled_from(['"', ",", "\n", "\r", ""]), max_size=2)):
        index = draw(st.integers(0, len(body)))
        body = body[:index] + corruption + body[index + draw(st.integers(0, 1)) :]
    # The valid rows outnumber the corrupted ones, which therefore cannot pass for a trailing separator.
    return names, "".join(f"{','.join(row)}\n" for row in [names, *["xyz"[: len(names)]] * 35]) + body


def parse_with_standard_library(content, width):
    """Return the rows and the blank row count, or the number of the first invalid line."""
    reader = csv.reader(io.StringIO(content, newline=""), strict=True)
    rows, blank_count, line_number = [], 0, 1
    try:
        for row in reader:
            if not "".join(row).strip():
                blank_count += 1
            elif len(row) != width:
                return line_number
            else:
                rows.append(tuple(cell or None for cell in row))
            line_number = reader.line_num + 1
    except csv.Error:
        return line_number
    return rows[1:], blank_count


@settings(max_examples=max(300, settings().max_examples))
@given(csv_file=csv_files(), block_bytes=st.sampled_from([16, 64, 2**16]))
def test_reader_agrees_with_the_standard_library(tmp_path_factory, csv_file, block_bytes):
    names, content = csv_file
    path = tmp_path_factory.getbasetemp() / "random.csv"
    path.write_bytes(content.encode())
    source = Source(files=path.name, separator=",", quote='"', header=1, totals_row="load")
    with patch.object(streams, "BLOCK_BYTES", block_bytes):
        try:
            rows = read_csv(SourceFile.from_path(path, path.name), source)
            actual = [row for batch in rows.read_batches() for row in batch.rows()], rows.get_skipped_rows().row_count
        except DataError as error:
            actual = int(re.match(r"line (\d+)", str(error))[1])
    assert actual == parse_with_standard_library(content, len(names))


def test_large_file_is_read_in_batches_of_about_a_row_group(source):
    assert [batch.height for batch in source.read_batches("id\n" + "7\n" * 360_000)] == [120_000] * 3


@pytest.mark.usefixtures("tiny_blocks")
def test_footer_and_padding_may_span_blocks(source):
    content = "id,v\n" + "1,a\n" * 50 + ('a "long footer line, with, commas\n\n' * 5) + "\0" * 200
    assert source.read_columns(content, skip_footer=5)["id"] == ["1"] * 50


@pytest.mark.usefixtures("tiny_blocks")
def test_short_row_is_reported_before_an_error_in_a_later_block(source):
    assert "line 32 has 1 field" in source.get_read_error("id,v\n" + "1,a\n" * 30 + f"2\n3,{'b' * 70},c\n")
