import time

import pytest

from etlcraft_dagster import pipeline
from etlcraft_dagster.pipeline import Incident, IncidentLog
from etlcraft_dagster.pipeline.notifications.dispatcher import alert_killed_runs
from etlcraft_dagster_tests.support.definitions import LARGE_RULE, NEGATIVE_RULE
from etlcraft_dagster_tests.support.webhook import start_webhook_server

LOAD_INCIDENT = Incident("load", "shop.orders")


@pytest.fixture
def other_webhook(project, webhook):
    """Yield a second server. Both receive every alert, until a test replaces the settings."""
    with start_webhook_server(project) as server:
        project.write_settings(alerts=[{"webhook": webhook.url}, {"webhook": server.url}])
        project.define_orders(NEGATIVE_RULE)
        yield server


def notify(project, step_status=None):
    return pipeline.send_notifications(project.load_config(), ["shop.orders"], step_status or {})


def run_and_notify(project, file_name, rows):
    project.write_csv(file_name, f"id,amount / {rows}")
    project.load_and_evaluate()
    return notify(project)


def get_rule_names(webhook):
    return [sorted(rule["rule"] for rule in message["rules"]) for message in webhook.messages]


def get_incident_events(webhook):
    return [(item["kind"], item["event"]) for message in webhook.messages for item in message["stoppages"]]


@pytest.mark.parametrize(
    ("filters", "expected_rules"),
    [
        ([{"owners": "Team:Billing"}], [["negative"]]),
        ([{"owners": ["team:shop"]}], [["large"]]),
        ([{"types": "report"}], [["large"]]),
        ([{"owners": "team:billing", "types": ["REPORT", "INCOMPLETE"]}], []),
        ([{"owners": "team:billing"}, {"types": ["REJECT", "REPORT"]}], [["large", "negative"]]),
    ],
)
def test_webhook_receives_matching_rules_once(project, webhook, filters, expected_rules):
    project.write_settings(alerts=[{"webhook": webhook.url} | item for item in filters])
    rules = NEGATIVE_RULE | {"owners": "team:billing"}, LARGE_RULE | {"type": "REPORT"}
    project.define_orders(*rules, owners="team:shop")
    run_and_notify(project, "1.csv", "1,-1 / 2,100000")
    project.write_settings(alerts={"webhook": webhook.url})
    notify(project)
    assert get_rule_names(webhook) == expected_rules


def test_deleted_rule_is_routed_by_its_last_type(project, webhook, other_webhook):
    project.write_settings(
        alerts=[{"webhook": webhook.url, "types": "REJECT"}, {"webhook": other_webhook.url, "types": "REPORT"}]
    )
    run_and_notify(project, "1.csv", "1,-1")
    project.define_orders()
    run_and_notify(project, "1.csv", "1,-1")
    assert [(message["opened"], message["cleared"]) for message in webhook.messages] == [(1, 0), (0, 1)]
    assert other_webhook.messages == []


def test_incidents_are_routed_by_owner(project, webhook, other_webhook):
    project.write_settings(
        alerts=[{"webhook": webhook.url, "owners": "team:shop"}, {"webhook": other_webhook.url, "owners": "team:rule"}]
    )
    project.define_orders(NEGATIVE_RULE | {"owners": "team:rule", "fail_above": 0}, owners="team:shop")
    threshold = Incident("threshold", "shop.orders", "negative")
    for incident in (LOAD_INCIDENT, threshold, Incident("task", "shop.orders"), pipeline.RUN_INCIDENT):
        notify(project, {incident: True})
    assert [kind for kind, _ in get_incident_events(webhook)] == ["load", "task", "run"]
    assert [kind for kind, _ in get_incident_events(other_webhook)] == ["threshold", "task", "run"]


def test_failing_webhook_neither_loses_nor_repeats_messages_and_no_url_is_stored(project, webhook, other_webhook):
    webhook.status_code = 500
    [warning] = run_and_notify(project, "1.csv", "1,-1")
    assert "etlcraft.yaml:" in warning
    notify(project, {LOAD_INCIDENT: True})
    alert_killed_runs(project.load_config(), [7])
    run_and_notify(project, "2.csv", "2,-1")
    stored_files = (path for path in project.root.glob("*.*") if path.is_file() and path.name != "etlcraft.yaml")
    assert not any(b"secret-path" in path.read_bytes() for path in stored_files)

    webhook.status_code = 200
    project.write_settings(alerts=[{"webhook": other_webhook.url}, {"webhook": f"{webhook.url}-replaced"}])
    assert notify(project) == notify(project) == []
    assert [message["opened"] for message in webhook.messages] == [2]
    assert [message["opened"] for message in other_webhook.messages] == [1, 0, 0, 1]
    for server in (webhook, other_webhook):
        assert sorted(get_incident_events(server)) == [("killed", "began"), ("load", "began")]
    assert set(IncidentLog.read(project.load_config()).active) == {LOAD_INCIDENT}


@pytest.mark.parametrize(
    ("status_code", "retry_after", "expected_delays"),
    [
        (429, "7", [7]),
        (503, "Wed, 21 Oct 2015 07:28:00 GMT", [0]),
        (500, "soon", [1]),
        (429, "3600", []),
        (404, "1", []),
    ],
)
def test_request_is_retried_once_after_bounded_delay(
    project, webhook, monkeypatch, status_code, retry_after, expected_delays
):
    delays = []
    monkeypatch.setattr(time, "sleep", lambda seconds: (delays.append(seconds), setattr(webhook, "status_code", 200)))
    webhook.status_code, webhook.headers = status_code, {"Retry-After": retry_after}
    warnings = pipeline.send_notifications(project.load_config(), (), {pipeline.RUN_INCIDENT: True})
    assert delays == expected_delays
    assert (len(webhook.messages), len(warnings)) == ((1, 0) if expected_delays else (0, 1))


@pytest.mark.parametrize("load", ["append", "overwrite", "scd1", "scd2"])
def test_alert_counts_only_new_rows_with_conformance_errors(project, webhook, load):
    project.define_orders(load=load)
    project.write_csv("0.csv", "id,amount / 8,old / 9,9")
    project.load_and_evaluate()
    run_and_notify(project, "1.csv", "1,private / 2,2 / 3,3")
    run_and_notify(project, "2.csv", "1,private / 4,4" if load.startswith("scd") else "4,4")
    project.load_table(reload=True, run_id=50)
    notify(project)
    assert [message["conformance_errors"] for message in webhook.messages] == [[{"table": "shop.orders", "rows": 1}]]
    assert "shop.orders: new rows with conformance errors: 1" in webhook.messages[0]["text"]
    assert "private" not in str(webhook.messages)


def test_webhooks_in_list_read_environment_and_unknown_owner_is_a_warning(project, monkeypatch):
    monkeypatch.setenv("HOOK", "http://127.0.0.1/secret-path")
    project.write_file("etlcraft.yaml", "alerts:\n- webhook: ${HOOK}\n  owners: team:biling")
    project.define_external_orders(owners="team:billing")
    output = " ".join(project.invoke_cli("validate").split())
    assert "etlcraft.yaml:3: no table or rule has the owner 'team:biling'. Did you mean 'team:billing'?" in output
