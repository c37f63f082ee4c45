"""Compares the imported rules with `dbt test`, on a dbt-duckdb project with and without invalid rows."""

import json
import shutil
from pathlib import Path

import duckdb
import pytest

from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT, require_program

pytestmark = pytest.mark.slow

DATA_ERRORS = {
    "none": "",
    "nulls": """
        INSERT INTO orders VALUES (5, NULL, 'lost', 0, NULL, 2, 'A'), (NULL, 1, 'lost', 11, NULL, 9, 'z');
        INSERT INTO lines VALUES (1, NULL, 'a'), (1, NULL, 'b');
        INSERT INTO customers VALUES (NULL, NULL), (4, ' ');
        INSERT INTO events VALUES (1, NULL);
        UPDATE prices SET price = NULL WHERE active_flag = 'N';
    """,
    "duplicates": """
        INSERT INTO orders VALUES (3, 9, 'paid', NULL, true, 1, 'd'), (7, 2, 'null', 101, true, 1, 'e'),
            (8, 8, 'void', 51, true, 1, 'f'), (9, 1, 'paid', 10, true, 3, 'g');
        INSERT INTO lines VALUES (99, 1, 'a');
        INSERT INTO customers VALUES (1, 'b@example.com');
        INSERT INTO events VALUES (1, 'scroll');
        INSERT INTO prices VALUES (1, 4, 'N');
    """,
}


def run_dbt(project, command, exit_code=0):
    dbt = require_program(REPOSITORY_ROOT / ".tools/dbt/bin/dbt")
    project.run_program(dbt, command, exit_code=exit_code, DO_NOT_TRACK="1", DBT_SEND_ANONYMOUS_USAGE_STATS="false")


@pytest.fixture(scope="module")
def imported_project(create_project):
    project = create_project()
    shutil.copytree(Path(__file__).with_name("dbt_project"), project.root, dirs_exist_ok=True)
    shutil.move(project.root / "dbt_utils", project.get_path("dbt_packages/dbt_utils"))
    run_dbt(project, "build")
    project.write_settings(warehouse="dwh.duckdb")
    assert "Skipped" not in project.invoke_cli("import", "dbt", project.root / "target/manifest.json")
    return project


def test_imported_project_is_valid(imported_project):
    imported_project.invoke_cli("validate", "--strict")
    tables = imported_project.load_config().tables
    assert {table.name.table: (table.key, {rule.form for rule in table.rules}) for table in tables} == {
        "customers": (("id",), {"unique", "not_null", "broken_when", "references"}),
        "events": ((), {"metric"}),
        "lines": (("order_id", "line"), {"query", "references"}),
        "orders": (
            ("id",),
            {"unique", "not_null", "references", "accepted_values", "range", "broken_when", "query", "metric"},
        ),
        "prices": (("id",), {"metric"}),
    }


@pytest.mark.parametrize("error_name", DATA_ERRORS)
def test_rules_fail_and_warn_as_in_dbt(imported_project, create_project, error_name):
    project, exit_code = create_project(), int(error_name != "none")
    shutil.copytree(imported_project.root, project.root, dirs_exist_ok=True)
    with duckdb.connect(project.root / "dwh.duckdb") as connection:
        connection.execute(DATA_ERRORS[error_name])
    if exit_code:
        run_dbt(project, "test", exit_code)
    results = json.loads(project.get_path("target/run_results.json").read_text())["results"]
    expected = {item["unique_id"].split(".")[2]: item["status"] for item in results if item["unique_id"][:4] == "test"}

    output = project.invoke_cli("run", "--format", "json", exit_code=exit_code)
    outcomes = json.JSONDecoder().raw_decode(output[output.index("{") :])[0]["rules"]
    thresholds = {rule.name: rule.fail_above for table in project.load_config().tables for rule in table.rules}

    def get_status(outcome):
        threshold = thresholds[outcome["rule"]]
        return "pass" if outcome["open"] <= int(threshold or 0) else "fail" if threshold else "warn"

    assert {outcome["rule"]: get_status(outcome) for outcome in outcomes} == expected
