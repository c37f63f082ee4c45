"""Runs the examples of docs/dagster.md."""

import re
import runpy

import pytest
import yaml

from etlcraft_dagster_tests.support.docs import read_doc_page, write_doc_files


@pytest.fixture
def documented_files(project):
    write_doc_files(project, "dagster.md")
    project.write_input_file("orders/1.csv", "id,amount", "1,-1", "2,2")
    project.query_rows("CREATE SCHEMA shop; CREATE TABLE shop.payments AS SELECT 1 id, 1 amount, 7 PIPELINE_RUN_ID")
    project.query_rows("CREATE TABLE shop.refunds AS FROM shop.payments")


def test_documented_run_commands_succeed(project, dagster, documented_files):
    calls = re.findall(r"^\| `etlcraft run(.*?)` \|", read_doc_page("dagster.md"), re.MULTILINE)
    for call in calls:
        project.invoke_cli("run", *call.split())
    assert (len(calls), project.get_open_flags()) == (9, [("negative", "1")])


def test_jobs_accept_documented_configs(project, dagster, documented_files):
    for job, file in (
        ("pipeline", "options.yaml"),
        ("waive", "waiver.yaml"),
        ("list_flags", "flags.yaml"),
        ("key_history", "history.yaml"),
    ):
        assert dagster.execute_job(job, run_config=yaml.safe_load(project.get_path(file).read_text())).success
    assert (project.get_run_log(), project.query_column("SELECT waived FROM audit.open_flags")) == (
        [(7, "SUCCESS"), (8, "SUCCESS")],
        [True],
    )


def test_documented_asset_reads_clean_view(project, dagster, documented_files, monkeypatch):
    monkeypatch.chdir(project.root)
    definitions = runpy.run_path("definitions.py")["defs"]
    assert dagster.materialize_assets("shop/orders", "order_count", definitions=definitions).success
    assert dagster.get_asset_metadata("order_count") == {"orders": 1}


def test_documented_upstream_asset_gets_checks(project, dagster, documented_files, monkeypatch):
    monkeypatch.chdir(project.root)
    assert dagster.materialize_assets("refunds", definitions=runpy.run_path("upstream.py")["defs"]).success
    assert project.query_rows("SELECT target_table, key FROM audit.open_flags") == [("shop.refunds", "2")]
