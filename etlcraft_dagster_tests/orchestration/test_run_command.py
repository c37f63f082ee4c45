import re
import shutil

import dagster as dg
import pytest

from etlcraft_dagster_tests.support.definitions import FAILING_RULE, LARGE_RULE, NEGATIVE_RULE, ORDERS_FIELDS

INSERT_RULE = """INSERT INTO CFG_BUSINESS_RULES (BUSINESS_RULE_NAME, BUSINESS_RULE_SQL, BUSINESS_RULE_TYPE,
    BUSINESS_RULE_KEY_COLUMN, TARGET_TABLE, SEQUENCE_NUMBER)
VALUES ('Very large', 'SELECT 1 WHERE t.amount > 99', 'REJECT', 'id', 'shop.orders', 7)"""


def split_table_cells(output):
    return [re.split(r"\s{2,}", line.strip()) for line in output.splitlines()]


def test_summary_counts_rows_and_flags(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    project.write_input_file("orders/all.csv", "id,amount", "1,-1", "2,-2", "3,-3")
    project.invoke_cli("run")
    project.write_input_file("orders/all.csv", "id,amount", "1,1", "2,2", "3,-3", "4,-4", "5,many")
    output = split_table_cells(project.invoke_cli("run"))
    assert ["shop.orders", "5", "1", "5"] in output
    assert ["shop.orders", "negative", "1", "1", "2", "2"] in output
    assert project.get_run_log() == [(1, "SUCCESS"), (2, "SUCCESS")]


def test_table_argument_runs_only_that_table(project, dagster):
    for name in ("orders", "returns"):
        project.define_table(name, **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
        project.write_input_file(f"{name}/1.csv", "id,amount", "1,-1")
    assert "returns" not in project.invoke_cli("run", "ORDERS")
    assert project.query_column("SELECT target_table FROM audit.flags") == ["shop.orders"]


def test_rejected_file_fails_only_its_table(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    project.define_table("notes")
    project.write_input_file("orders/1.csv", "id,amount", "1,2,3")
    project.write_input_file("notes/1.csv", "id", "1")
    output = project.invoke_cli("run", exit_code=1)
    assert "landing/orders/1.csv" in output
    assert ["shop.orders", "not loaded"] in split_table_cells(output)
    assert ["shop.orders", "negative", "1", "not run"] in split_table_cells(output)
    assert project.query_column("SELECT id FROM shop.notes") == ["1"]
    assert project.get_run_log() == [(1, "FAILED")]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["order"], "Did you mean 'shop.orders'"),
        (["--conf", "region"], "KEY=VALUE"),
        (["--resume"], "no run to resume"),
        (["--resume", "--pipeline-run-id", "0"], "takes no other arguments"),
        (["--rules-only", "--reload"], "cannot be combined"),
        (["--pipeline-run-id", "-1"], "range"),
    ],
)
def test_invalid_arguments_start_no_run(project, dagster, arguments, expected_message):
    project.define_table("orders")
    assert expected_message in project.invoke_cli("run", *arguments, exit_code=2)
    assert dagster.get_runs() == []


def test_resume_keeps_run_id_and_options_and_skips_succeeded_rules(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE, FAILING_RULE, LARGE_RULE])
    project.write_input_file("orders/1.csv", "id,amount,note", "1,-1,abc")
    project.invoke_cli("run", "--force", exit_code=1)
    project.invoke_cli("run", "--resume", exit_code=1)
    project.query_rows("UPDATE shop.orders SET note = '5', amount = 500")
    assert "already evaluated" in project.invoke_cli("run", "--resume")
    assert project.get_open_flags() == [("failing", "1"), ("large", "1"), ("negative", "1")]
    first, second, third = dagster.get_runs()
    assert (third.root_run_id, third.parent_run_id) == (first.run_id, second.run_id)
    assert third.run_config["resources"]["etlcraft"]["config"] == {"force": True}
    assert project.get_run_log() == [(1, "SUCCESS")]
    assert "nothing to resume" in project.invoke_cli("run", "--resume")


def test_step_retry_skips_succeeded_rules(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE, FAILING_RULE])
    project.write_input_file("orders/1.csv", "id,amount,note", "1,-1,abc")
    selection = dg.AssetSelection.assets(["shop", "orders"])
    retrying = dg.define_asset_job("retrying", selection, op_retry_policy=dg.RetryPolicy(max_retries=1))
    job = dg.Definitions.merge(dagster.build_definitions(), dg.Definitions(jobs=[retrying])).resolve_job_def("retrying")
    assert not job.execute_in_process(instance=dagster.instance, raise_on_error=False).success
    assert project.query_column("SELECT rule FROM audit.rule_runs ORDER BY ALL") == ["failing", "failing", "negative"]
    assert project.get_run_log() == [(1, "FAILED")]


def test_inserted_rule_is_evaluated_immediately_and_gets_check_on_reload(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS)
    project.write_input_file("orders/1.csv", "id,amount", "1,500")
    project.invoke_cli("run")
    stale_job = dagster.build_definitions().resolve_job_def("business_rules")
    project.query_engine_db(INSERT_RULE)
    assert stale_job.execute_in_process(instance=dagster.instance).success
    assert project.get_open_flags() == [("Very large", "1")]
    project.invoke_cli("run")
    assert not dagster.get_check_evaluations()["Very_large"].passed


def test_corrupt_engine_db_fails_run_but_not_definitions(project, dagster):
    project.define_table("orders")
    project.write_file("engine.db", "not a database" * 40)
    assert not dagster.execute_job("pipeline").success
    spec = dagster.build_definitions().resolve_assets_def(["shop", "orders"]).get_asset_spec()
    assert "Inserted rules have no asset checks" in spec.metadata["warning"]


def test_run_reports_project_without_tables(project, dagster):
    assert "no tables yet" in project.invoke_cli("run")
    dg.Definitions.validate_loadable(dagster.build_definitions())


def test_summary_of_many_rules_lists_only_those_with_flags(project, dagster):
    project.define_table(
        "orders", **ORDERS_FIELDS, rules=[{"name": f"is_{n}", "broken_when": f"t.amount = {n}"} for n in range(30)]
    )
    project.write_input_file("orders/1.csv", "id,amount", "1,7")
    output = project.invoke_cli("run")
    assert (re.findall(r"is_\d+", output), "not listed: 29." in output) == (["is_7"], True)


@pytest.mark.parametrize("file_name", ["event_log.db", "dagster.yaml"])
@pytest.mark.slow
def test_corrupt_instance_is_reported_and_can_be_deleted(project, file_name):
    project.define_table("orders", {"sql": "SELECT 1 AS id"})
    project.write_file(f".dagster/{file_name}", "{ not what Dagster wrote" * 99)
    assert ".dagster cannot be used" in project.run_cli("run", exit_code=1)
    shutil.rmtree(project.root / ".dagster")
    assert "Done" in project.run_cli("run")


@pytest.mark.slow
def test_resume_works_after_moving_project_to_path_with_special_characters(project, tmp_path):
    project.define_table("orders")
    project.run_cli("run", exit_code=1)
    project.root = project.root.rename(tmp_path / "All [2026] 100%25")
    project.write_input_file("orders/1.csv", "id", "1")
    project.run_cli("run", "--resume")
    assert (project.get_run_log(), list(tmp_path.iterdir())) == ([(1, "SUCCESS")], [project.root])


def test_removing_last_table_retires_its_flags(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1")
    project.invoke_cli("run")
    project.get_path("tables/orders.yaml").unlink()
    assert "retired: 1." in project.invoke_cli("run")
    assert project.query_column("SELECT cleared_reason FROM audit.flags") == ["retired"]


def test_rule_deactivated_after_definitions_loaded_does_not_block_load(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS)
    project.define_table("good", {"sql": "SELECT id FROM shop.orders_clean"})
    project.write_input_file("orders/1.csv", "id,amount", "1,500")
    project.invoke_cli("run")
    project.query_engine_db(INSERT_RULE)
    stale_job = dagster.build_definitions().resolve_job_def("pipeline")
    project.query_engine_db("UPDATE CFG_BUSINESS_RULES SET ACTIVE_FLAG = 'N'")
    assert stale_job.execute_in_process(instance=dagster.instance).success
    assert project.query_column("SELECT id FROM shop.good") == [1]
