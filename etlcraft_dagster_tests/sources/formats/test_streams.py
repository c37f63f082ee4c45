import bz2
import gzip
import io
import zipfile

import polars as pl
import pyarrow as pa
import pytest

from etlcraft_dagster_tests.support.file_formats import build_parquet, build_workbook

CSV = b"id\n" + b"1\n" * 1000
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "zst": lambda data: pa.compress(data, "zstd", asbytes=True)}


def build_zip(members):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return output.getvalue()


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_concatenated_compressed_streams_are_read(source, extension):
    content = COMPRESSORS[extension](b'{"id": 1}\n') + COMPRESSORS[extension](b'{"id": 2}\n')
    assert source.read_columns(content, f"1.jsonl.{extension}") == {"id": [1, 2]}


@pytest.mark.parametrize("extension", [*COMPRESSORS, "zip"])
def test_truncated_compressed_file_is_rejected(source, extension):
    content = build_zip({"1.csv": CSV}) if extension == "zip" else COMPRESSORS[extension](CSV)
    assert source.read_frame(content, f"1.csv.{extension}").height == 1000
    assert "corrupt or truncated" in source.get_read_error(content[:-5], f"1.csv.{extension}")


@pytest.mark.parametrize(
    ("name", "build_content"),
    [
        ("export/a.TSV", lambda: "id\n1\n"),
        ("a.json", lambda: '[{"id": 1}]'),
        ("a.parquet", lambda: build_parquet(pl.DataFrame({"id": [1]}))),
        ("a.xlsx", lambda: build_workbook(Data=[["id"], [1]])),
    ],
)
def test_zip_is_read_in_the_format_of_its_data_file(source, name, build_content):
    members = {"export/": "", "__MACOSX/._a.csv": "x", ".DS_Store": "x", "README.txt": "x", name: build_content()}
    assert source.read_columns(build_zip(members), "1.zip", columns={"id": "long"}) == {"id": [1]}


@pytest.mark.parametrize("names", [[], ["a.csv", "b.csv"]])
def test_zip_without_exactly_one_data_file_is_rejected(source, names):
    assert "one data file" in source.get_read_error(build_zip(dict.fromkeys(names, CSV)), "1.zip")
