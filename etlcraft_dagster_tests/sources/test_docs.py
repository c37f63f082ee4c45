"""The examples of docs/sources.md."""

import re
from datetime import datetime
from decimal import Decimal

import pytest

from etlcraft_dagster.config import Column, Source
from etlcraft_dagster.sources import find_files, read_database, read_file
from etlcraft_dagster_tests.support.docs import extract_code_blocks, read_doc_page, write_doc_files
from etlcraft_dagster_tests.support.postgres import execute_sql

PAGE = read_doc_page("sources.md")


@pytest.fixture
def config(project):
    write_doc_files(project, "sources.md")
    return project.load_config()


def test_example_file_gives_the_documented_rows(project, config):
    block = extract_code_blocks("sources.md", language="csv")[0]
    project.write_file(re.findall(r"`(landing/\S+)`", block.text_before)[-1], block.content)
    table = config.get_table("orders")
    [file] = find_files(config, table)
    [frame] = read_file(table, file)
    lines = [frame.columns]
    for *values, errors in frame.rows():
        error_cell = "".join(f"{error['errCode']} {error['errCol']}: {error['rawValues'][0]}" for error in errors)
        lines.append([*("" if value is None else str(value) for value in values), error_cell])
    assert [line for line in lines if f"| {' | '.join(line)} |".replace("  ", " ") not in PAGE] == []


def test_database_example_is_read(project, config):
    query = "SELECT 1 AS id, 2.5 AS amount, '2026-03-25 10:00' AS paid_at"
    execute_sql(f"sqlite:///{project.root}/shop.db", f"CREATE TABLE payments AS {query}")
    [frame] = read_database(config, config.get_table("payments"), "2026-03-25 10:00:00")
    assert frame.rows() == [(1, Decimal("2.5"), datetime(2026, 3, 25, 10), [])]


def test_every_source_field_is_documented():
    assert [name for name in (*Source.model_fields, *Column.model_fields) if f"`{name}`" not in PAGE] == []
