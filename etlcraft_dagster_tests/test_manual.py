"""Checks that the manual documents each field and option, that its links resolve, and that its backup script works."""

import re

import pytest

from etlcraft_dagster.cli import main
from etlcraft_dagster.config import RuleConfig, Settings, Source, Table
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.docs import extract_code_blocks, read_doc_page
from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def list_documented_fields(page, heading):
    """Return the names in the first column of the tables under `heading` in `page`."""
    section = read_doc_page(page).split(f"\n## {heading}")[1].split("\n## ")[0]
    tables = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()[2:]]
    return {name for cell in cells for name in re.findall(r"`(\w+)[`:]", cell)}


@pytest.mark.parametrize(
    ("model", "page", "heading"),
    [
        (Settings, "projects.md", "Settings"),
        (Table, "projects.md", "Tables"),
        (Source, "sources.md", "Fields"),
        (RuleConfig, "business-rules.md", "Fields"),
    ],
)
def test_each_field_has_a_row_in_its_reference_table(model, page, heading):
    fields = {field.alias or name for name, field in model.model_fields.items()}
    assert fields - list_documented_fields(page, heading) == set()


def test_each_cli_option_is_documented():
    commands = [main.get_command(None, name) for name in main.list_commands(None)]
    commands += [subcommand for command in commands for subcommand in getattr(command, "commands", {}).values()]
    options = {option for command in commands for parameter in command.params for option in parameter.opts}
    documented_options = {option for page in PAGES for option in re.findall(r"--[\w-]+", page.read_text())}
    assert {option for option in options if option.startswith("--")} - documented_options == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_backup_script_replaces_previous_backup_and_restores_tables_and_ledger(project, monkeypatch):
    monkeypatch.chdir(project.root)
    project.define_orders(NEGATIVE_RULE, load="append")
    for file_name, content in (("1.csv", "id,amount / 1,-1 / 2,2"), ("2.csv", "id,amount / 4,-4")):
        project.write_csv(file_name, content)
        project.load_and_evaluate()
        exec(extract_code_blocks("operations.md", "python")[0].content, {})
    project.get_path("backup.duckdb").replace(project.get_path("warehouse.duckdb"))
    assert project.get_flagged_keys() == ["1", "4"]

    project.write_csv("3.csv", "id,amount / 1,1 / 3,-3")
    project.load_and_evaluate()
    assert project.get_flag_history() == [("1", "mended"), ("3", None), ("4", None)]
    assert project.get_clean_values() == [1, 2]
    flag_ids = project.query_column("SELECT DISTINCT BUSINESS_RULE_RESULT_ID FROM audit.AUD_BUSINESS_RULES_RESULTS")
    assert len(flag_ids) == 3
    example_query = extract_code_blocks("audit-tables.md", "sql")[0].content
    assert [row[:2] for row in project.query_rows(example_query)] == [("negative", 1)]
