import dagster as dg
import pytest
import yaml

from etlcraft_dagster_tests.support.dagster_fixture import get_metadata_values
from etlcraft_dagster_tests.support.definitions import LARGE_RULE, NEGATIVE_RULE, ORDERS_FIELDS

RULE = {"table": "shop.orders", "rule": "negative"}
WAIVER = {**RULE, "keys": ["1"], "reason": "refund", "by": "billing"}
OP_NAMES = {"waive": "waive_flags", "list_flags": "read_flags", "key_history": "read_key_history"}


def execute_job(dagster, job, **config):
    return dagster.execute_job(job, run_config={"ops": {OP_NAMES[job]: {"config": config}}})


def get_output_metadata(dagster):
    [output] = dagster.get_event_data(dg.DagsterEventType.STEP_OUTPUT)
    return get_metadata_values(output)


def get_failure_message(dagster):
    [failure] = dagster.get_event_data(dg.DagsterEventType.STEP_FAILURE)
    return failure.user_failure_data.description


def load_negative_orders(project, row_count, exit_code=0, **rule_fields):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE | rule_fields, LARGE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", *(f"{n},-{n}" for n in range(1, row_count + 1)))
    project.invoke_cli("run", exit_code=exit_code)


def test_waive_job_updates_checks_after_grant_and_revocation(project, dagster):
    load_negative_orders(project, 1)
    for revoke in (False, True):
        assert execute_job(dagster, "waive", **WAIVER, revoke=revoke).success
        passed = {name: check.passed for name, check in dagster.get_check_evaluations().items()}
        assert passed == dict.fromkeys(["negative", "1", "all_waves"], not revoke)
    assert project.query_rows("SELECT key, waived_by, reason FROM audit.waivers") == [("1", "billing", "refund")]


def test_waive_job_succeeds_while_threshold_is_still_exceeded(project, dagster):
    load_negative_orders(project, 2, exit_code=1, fail_above=0)
    assert execute_job(dagster, "waive", **WAIVER).success
    assert dagster.get_check_evaluations()["negative"].severity == dg.AssetCheckSeverity.ERROR
    assert execute_job(dagster, "waive", **WAIVER | {"keys": ["2"]}).success
    assert dagster.get_check_evaluations()["negative"].passed


def test_waive_job_rejects_invalid_config(project, dagster):
    load_negative_orders(project, 1)
    for name, value in {"by": "  ", "keys": [], "reason": "", "until": "soon", "rule": "negativ", "table": ""}.items():
        assert not execute_job(dagster, "waive", **WAIVER | {name: value}).success
        assert name in get_failure_message(dagster)
    assert not dagster.execute_job("waive").success
    assert project.query_rows("FROM audit.waivers") == []


def test_check_lists_100_unwaived_flags_and_each_waiver(project, dagster):
    load_negative_orders(project, 103)
    assert execute_job(dagster, "waive", **WAIVER, until="2099-12-31").success
    metadata = get_metadata_values(dagster.get_check_evaluations()["negative"])
    assert [row["key"] for row in metadata["unwaived flags"]] == [f'"{n}"' for n in range(2, 102)]
    assert metadata["waived flags"] == [
        {"key": '"1"', "waived by": "billing", "reason": "refund", "until": "2099-12-31"}
    ]


@pytest.mark.parametrize("key", ["id", ["id", "amount"]])
def test_waive_job_accepts_keys_as_check_shows_them(project, dagster, key):
    project.define_table("orders", {"columns": {"id": "string", "amount": "integer"}}, key=key, rules=[NEGATIVE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "007,-1", ",-1", "null,-1", '"a ""b"", \\é",-1')
    project.invoke_cli("run")
    rows = get_metadata_values(dagster.get_check_evaluations()["negative"])["unwaived flags"]
    keys = yaml.safe_load(f"[{', '.join(row['key'] for row in rows)}]")
    assert execute_job(dagster, "waive", **WAIVER | {"keys": keys}).success
    assert project.query_column("SELECT waived FROM audit.open_flags") == [True] * 4


def test_list_job_reaches_every_flag(project, dagster):
    load_negative_orders(project, 1002)
    keys = []
    for page in (1, 2):
        assert execute_job(dagster, "list_flags", **RULE, page=page).success
        assert get_output_metadata(dagster)["page"] == f"{page} of 2"
        keys += [row["key"] for row in get_output_metadata(dagster)["unwaived flags"]]
    assert keys == [f'"{n}"' for n in range(1, 1003)]
    assert not execute_job(dagster, "list_flags", **RULE, page=3).success
    assert "from 1 to 2" in get_failure_message(dagster)


def test_history_job_lists_flags_and_waivers_of_key(project, dagster):
    load_negative_orders(project, 2)
    execute_job(dagster, "waive", **WAIVER)
    project.write_input_file("orders/1.csv", "id,amount", "1,500")
    project.invoke_cli("run")
    assert execute_job(dagster, "key_history", table="orders", key="1").success
    metadata = get_output_metadata(dagster)
    assert [(row["rule"], row["status"], row["values"]) for row in metadata["flags"]] == [
        ("negative", "mended", "amount = -1"),
        ("large", "open", "amount = 500"),
    ]
    assert [(row["waived by"], row["reason"]) for row in metadata["waivers"]] == [("billing", "refund")]
