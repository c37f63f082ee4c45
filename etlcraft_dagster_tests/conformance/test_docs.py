"""Runs the examples in docs/conformance.md and docs/from-menas.md."""

import json
import re
from itertools import takewhile
from typing import get_args

import polars as pl
import pytest

from etlcraft_dagster.casting import cast_series, cast_to_string, get_polars_type
from etlcraft_dagster.config.models.conformance_rule import ConformanceRule
from etlcraft_dagster.config.models.mapping_table import MappingSettings
from etlcraft_dagster.conformance import ControlMeasurements, read_control_file
from etlcraft_dagster.importers.menas.importer import import_menas
from etlcraft_dagster_tests.conformance.helpers import compile_first_table
from etlcraft_dagster_tests.support.docs import extract_code_blocks, read_doc_page, write_doc_files

PAGE = "conformance.md"
EXAMPLES = [
    block
    for block in extract_code_blocks(PAGE, "yaml")
    if block.content.startswith("- ") and block.text_after.lstrip().startswith("|")
]


def parse_column(heading, cells):
    name, _, type_name = heading.removesuffix(")").partition(" (")
    if type_name == "JSON":
        return pl.Series(name, map(json.loads, cells))
    strings = pl.Series(name, [None if cell == "null" else cell for cell in cells], pl.String)
    return cast_series(strings, get_polars_type(type_name or "string"))


def format_cells(values):
    if values.name == "errCol":
        return [" ".join(entry["errCode"] for entry in entries) for entries in values.to_list()]
    if values.dtype.is_nested():
        return list(map(json.dumps, values.to_list()))
    return cast_to_string(values).fill_null("null").to_list()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.content[:30])
def test_rule_example_produces_documented_table(project, example):
    write_doc_files(project, PAGE)
    project.write_file("tables/t.yaml", f"table: shop.t\nsource: {{files: x}}\nconformance:\n{example.content}")
    lines = takewhile(bool, example.text_after.strip().splitlines())
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    cells = {"errCol": [""] * len(rows), **dict(zip(headings, map(list, zip(*rows, strict=True)), strict=True))}
    expected = {name.strip("*"): cells.pop(name) for name in list(cells) if name.startswith(("*", "errCol"))}
    frame = pl.DataFrame([parse_column(heading, values) for heading, values in cells.items()])
    result = compile_first_table(project, frame).apply(frame)
    assert {name: format_cells(result[name]) for name in expected} == expected


def test_docs_have_example_for_every_rule_and_name_every_field():
    models, page = get_args(get_args(ConformanceRule)[0]), read_doc_page(PAGE)
    assert len({name for example in EXAMPLES for name in re.findall(r"rule: (\w+)", example.content)}) == len(models)
    assert [name for model in (*models, MappingSettings) for name in model.model_fields if f"`{name}" not in page] == []


def test_control_file_example_passes_verification():
    (content,) = (block.content for block in extract_code_blocks(PAGE) if block.path == "landing/_INFO")
    measurements = ControlMeasurements((), read_control_file(content.encode(), "_INFO"))
    measurements.measure_batch("Source", pl.DataFrame({"amount": ["12.50", "7"]}))
    measurements.verify_totals()
    assert [measure.value for measure in measurements.list_measures()] == ["2", "19.5"]


def test_python_example_returns_documented_columns():
    exec(extract_code_blocks(PAGE, "python")[0].content, namespace := {})
    assert namespace["result"].columns == ["country", "code", "name", "errCol"]


def test_menas_example_produces_documented_yaml(project):
    export, table = (block for block in extract_code_blocks("from-menas.md") if block.path)
    import_menas(project.load_config(), project.write_file(export.path, export.content).parent)
    assert project.get_path(table.path).read_text() == table.content
