import gzip

import pytest

from etlcraft_dagster_tests.support.file_formats import build_workbook


@pytest.mark.parametrize(
    ("content", "file_name"),
    [
        ('{"id": 1}\n{"id": 2}\n', "part-0000"),
        ('\ufeff[\n  {\n    "id": 1}, {"id": 2}]', "1.txt"),
        (gzip.compress(b'{"id":1}{"id":2}'), "1.gz"),
        (build_workbook(Data=[["id"], [1], [2]]), "1.csv"),
        ("PAR1,id\nx,1\ny,2\n", "1.dat"),
    ],
    ids=["JSON Lines", "JSON array", "compressed JSON", "xlsx", "CSV"],
)
def test_format_is_detected_from_the_content(source, content, file_name):
    assert source.read_columns(content, file_name, columns={"id": "long"})["id"] == [1, 2]


def test_json_in_the_first_field_of_a_headerless_file_is_a_value(source):
    columns = source.read_columns('{"a": 1}\t5\n', "1.tsv", header=False, columns={"body": "string", "id": "long"})
    assert columns == {"body": ['{"a": 1}'], "id": [5]}


@pytest.mark.parametrize("content", ["<!DOCTYPE html>\n<html>\n</html>\n", '\n<?xml version="1.0"?>\n<Error/>\n'])
def test_error_page_is_rejected(source, content):
    assert "HTML or XML" in source.get_read_error(content)
