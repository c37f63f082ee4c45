import subprocess
import sys

import pytest

from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.pipeline import IncidentLog
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE, ORDERS_FIELDS
from etlcraft_dagster_tests.support.webhook import start_webhook_server

LOCK_SCRIPT = "import duckdb, sys; connection = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"


@pytest.fixture
def webhook(project):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,5")
    with start_webhook_server(project, lock_timeout=1) as server:
        yield server


def get_incident_events(webhook):
    """Return (kind, event) for the incidents of each message."""
    return [
        [(incident["kind"], incident["event"]) for incident in message["stoppages"]] for message in webhook.messages
    ]


def start_lock_owner(project):
    command = [sys.executable, "-c", LOCK_SCRIPT, project.load_config().warehouse_path]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def test_load_incident_is_sent_once_and_its_end_is_sent_with_flags(project, dagster, webhook):
    project.write_input_file("orders/1.csv", "id,amount", "1,private")
    for _ in range(2):
        project.invoke_cli("run", exit_code=1)
    project.write_input_file("orders/1.csv", "id,amount", "1,-5")
    for _ in range(2):
        project.invoke_cli("run")
    assert get_incident_events(webhook) == [[("load", "began")], [("load", "ended")]]
    assert [message["opened"] for message in webhook.messages] == [0, 1]
    assert "The load of shop.orders failed" in webhook.messages[0]["text"]
    assert "private" not in str(webhook.messages)
    assert not IncidentLog.read(project.load_config()).path.exists()


def test_undelivered_incident_is_sent_by_next_run(project, dagster, webhook):
    project.write_input_file("orders/1.csv", "id,amount", "1,x")
    webhook.status_code = 500
    assert "The alert was not delivered" in project.invoke_cli("run", exit_code=1)
    webhook.status_code = 200
    project.invoke_cli("run", exit_code=1)
    assert get_incident_events(webhook) == [[("load", "began")]]


def test_invalid_rule_incident_is_sent_once(project, dagster, webhook):
    project.define_table("orders", **ORDERS_FIELDS, rules=[{"name": "typo", "broken_when": "t.amuont < 0"}])
    for _ in range(2):
        assert not dagster.execute_job("pipeline").success
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    project.invoke_cli("run")
    assert get_incident_events(webhook) == [[("task", "began")], [("task", "ended")]]


def test_invalid_project_incident_is_sent_once_although_dagster_runs_start(project, dagster, webhook):
    project.define_table("orders", **ORDERS_FIELDS, rules=[{"name": "delete", "sql": "DELETE FROM shop.orders"}])
    project.invoke_cli("run", exit_code=2)
    dagster.execute_job("pipeline")
    project.invoke_cli("run", exit_code=2)
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    project.invoke_cli("run")
    assert get_incident_events(webhook) == [
        [("run", "began")],
        [("task", "began")],
        [("run", "ended"), ("task", "ended")],
    ]


def test_invalid_yaml_incident_is_sent_once_by_cli_or_code_location(project, dagster, webhook):
    project.write_file("tables/broken.yaml", "table: [private")
    with pytest.raises(DefinitionError):
        dagster.build_definitions()
    assert get_incident_events(webhook) == [[("run", "began")]]
    project.invoke_cli("run", exit_code=2)
    project.get_path("tables/broken.yaml").unlink()
    project.invoke_cli("run")
    project.write_file("tables/broken.yaml", "table: [private")
    project.invoke_cli("run", exit_code=2)
    assert get_incident_events(webhook) == [[("run", "began")], [("run", "ended")], [("run", "began")]]
    assert "private" not in str(webhook.messages)


def test_conformance_errors_of_table_without_rules_are_sent(project, dagster, webhook):
    project.define_orders()
    project.write_input_file("orders/1.csv", "id,amount", "1,x", "2,2")
    for _ in range(2):
        project.invoke_cli("run")
    assert [message["conformance_errors"] for message in webhook.messages] == [[{"table": "shop.orders", "rows": 1}]]


def test_threshold_incident_is_sent_without_flag_changes(project, dagster, webhook):
    project.write_input_file("orders/1.csv", "id,amount", "1,-5")
    for limit, exit_code in ((1, 0), (0, 1), (0, 1), (1, 0)):
        project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE | {"fail_above": limit}])
        project.invoke_cli("run", exit_code=exit_code)
    assert get_incident_events(webhook) == [[], [("threshold", "began")], [("threshold", "ended")]]


def test_locked_warehouse_is_an_incident(project, dagster, webhook):
    project.invoke_cli("run")
    with start_lock_owner(project) as lock_owner:
        lock_owner.stdout.readline()
        project.invoke_cli("run", exit_code=1)
    project.invoke_cli("run")
    assert get_incident_events(webhook) == [[("run", "began")], [("run", "ended")]]


def test_incident_of_removed_table_is_dropped(project, dagster, webhook):
    project.define_table("absent")
    project.invoke_cli("run", exit_code=1)
    project.get_path("tables/absent.yaml").unlink()
    project.invoke_cli("run")
    assert get_incident_events(webhook) == [[("load", "began")]]
    assert not IncidentLog.read(project.load_config()).active


def test_step_releases_warehouse_before_posting_alert(project, dagster, webhook):
    was_unlocked = []

    def open_warehouse():
        with start_lock_owner(project) as other:
            was_unlocked.append(bool(other.stdout.readline()))

    webhook.on_request = open_warehouse
    project.write_input_file("orders/1.csv", "id,amount", "1,-5")
    project.invoke_cli("run")
    assert was_unlocked == [True]
