import json
import os
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etlcraft_dagster.cli.junit import JunitCase, format_junit
from etlcraft_dagster.cli.result_document import write_result_document
from etlcraft_dagster_tests.support.definitions import FAILING_RULE, LARGE_RULE, NEGATIVE_RULE
from etlcraft_dagster_tests.support.docs import extract_code_blocks, write_doc_files


def run_json(project, exit_code=0):
    return json.loads(project.invoke_cli("run", "--format", "json", exit_code=exit_code, stdout_only=True))


def get_outcomes(project, command, exit_code=0):
    """Return the name of each test case with the tags of its children."""
    root = ElementTree.fromstring(
        project.invoke_cli(command, "--format", "junit", exit_code=exit_code, stdout_only=True)
    )
    return [(case.get("name"), *(child.tag for child in case)) for case in root.iter("testcase")]


def test_run_json_matches_documentation_and_junit_ignores_waived_flags(project, dagster):
    project.define_orders(NEGATIVE_RULE)
    project.write_csv("1.csv", "id,amount / 1,-1 / 2,2")
    [documented] = extract_code_blocks("continuous-integration.md", "json")
    assert run_json(project) == json.loads(documented.content)
    assert get_outcomes(project, "run") == [("negative", "failure")]
    project.invoke_cli("waive", "orders", "negative", "1", "--reason", "refund")
    assert get_outcomes(project, "run") == [("negative",)]


def test_failed_run_reports_each_rule_status(project, dagster):
    project.define_orders(NEGATIVE_RULE | {"fail_above": 0}, FAILING_RULE, LARGE_RULE)
    project.write_csv("1.csv", "id,amount,note / 1,-1,x")
    result = run_json(project, exit_code=1)
    assert result["status"] == "failed"
    assert [rule["status"] for rule in result["rules"]] == ["threshold_exceeded", "failed", "not_run"]
    assert get_outcomes(project, "run", 1) == [("negative", "failure"), ("failing", "error"), ("large", "skipped")]


def test_failed_load_is_a_junit_error(project, dagster):
    project.define_orders(NEGATIVE_RULE)
    project.write_csv("1.csv", "code / 1")
    assert get_outcomes(project, "run", 1) == [("negative", "skipped"), ("run", "error")]


def test_invalid_project_gives_a_document(project):
    project.write_file("tables/orders.yaml", "table: [")
    result = run_json(project, exit_code=2)
    assert (result["status"], result["tables"], result["rules"]) == ("failed", [], [])
    assert "tables/orders.yaml" in result["errors"][0]
    assert get_outcomes(project, "run", 2) == get_outcomes(project, "test", 2) == [("project", "error")]


def test_test_command_has_a_case_for_each_rule(project):
    examples = {"examples": {"breaks": [{"amount": -1}]}}
    project.define_orders(NEGATIVE_RULE | examples, LARGE_RULE | examples, {"name": "bare", "not_null": "id"})
    assert get_outcomes(project, "test", 1) == [("negative",), ("large", "failure"), ("bare", "skipped")]


def test_strict_validation_fails_only_on_warnings(project):
    project.define_external_orders(NEGATIVE_RULE)
    project.invoke_cli("validate")
    assert "shop.orders" in project.invoke_cli("validate", "--strict", exit_code=2)
    project.replace_orders("VALUES (1, 1)")
    project.invoke_cli("validate", "--strict")


def test_documented_pull_request_check_passes_on_sample_files(project, dagster, monkeypatch):
    write_doc_files(project, "continuous-integration.md")
    project.define_orders(NEGATIVE_RULE)
    project.write_file("samples/landing/orders/1.csv", "id,amount\n1,1\n")
    monkeypatch.setenv("LANDING", "samples")
    workflow = project.get_path(".github/workflows/data-quality.yml").read_text()
    for command in re.findall(r"run: etlcraft ([^>\n]+)", workflow):
        project.invoke_cli(*command.split())
    assert project.get_clean_values() == [1]


def test_document_is_alone_on_stdout_after_native_output_and_interrupt(capfd):
    def run_command():
        with write_result_document("json"):
            os.write(1, b"native output")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_command()
    stdout, stderr = capfd.readouterr()
    assert (json.loads(stdout)["status"], stderr) == ("failed", "native output")


@given(st.text(st.characters(exclude_categories=()) | st.sampled_from("<>&\"']\0\x1b\ud800\uffff")))
def test_junit_is_well_formed_for_any_string(string):
    [case] = ElementTree.fromstring(format_junit([JunitCase(string, string, "failure", string)])).iter("testcase")
    assert case.get("name") == string or not string.isprintable()
