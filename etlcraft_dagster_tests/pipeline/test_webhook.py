import json
from contextlib import suppress

import pytest

from etlcraft_dagster.business_rules import TaskFailedError
from etlcraft_dagster.pipeline import send_notifications
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.docs import extract_code_blocks
from etlcraft_dagster_tests.support.postgres import execute_sql
from etlcraft_dagster_tests.support.processes import find_free_port


@pytest.fixture
def webhook(project, webhook):
    project.define_external_orders(NEGATIVE_RULE)
    return webhook


def evaluate_and_notify(project, values):
    project.replace_orders(values)
    with suppress(TaskFailedError):
        project.evaluate_all_tasks()
    return send_notifications(project.load_config(), ["shop.orders"], {})


def test_alert_reports_only_changes_as_counts(project, webhook):
    for values in ("('private', 1)", "('private', -1), ('b', -1)", "('private', -1), ('b', -1)", "('b', -1)"):
        assert evaluate_and_notify(project, f"VALUES {values}") == []
    rule = {"table": "shop.orders", "rule": "negative", "event": None}
    assert [message["rules"] for message in webhook.messages] == [
        [rule | {"opened": 2, "cleared": 0, "open": 2}],
        [rule | {"opened": 0, "cleared": 1, "open": 1}],
    ]
    assert "shop.orders, negative: 2 opened, 0 cleared, 2 open" in webhook.messages[0]["text"]
    assert "private" not in str(webhook.messages)


def test_alert_reports_rule_failure_and_recovery_once_without_row_data(project, webhook):
    project.define_external_orders({"name": "numbered", "broken_when": "CAST(t.id AS INTEGER) < 0"})
    for key in ("private", "private", "1", "1"):
        evaluate_and_notify(project, f"VALUES ('{key}', 1)")
    assert [message["rules"][0]["event"] for message in webhook.messages] == ["failed", "recovered"]
    assert "private" not in str(webhook.messages)


@pytest.mark.parametrize("status_code", [500, 302])
def test_failed_delivery_is_included_in_next_alert(project, webhook, status_code):
    webhook.status_code = status_code
    [warning] = evaluate_and_notify(project, "VALUES (1, -1), (2, -1)")
    assert str(status_code) in warning
    webhook.status_code = 200
    evaluate_and_notify(project, "VALUES (2, -1)")
    assert [(message["opened"], message["cleared"]) for message in webhook.messages] == [(2, 1)]


def test_unreachable_webhook_gives_warning_without_url(project, webhook):
    project.write_settings(alerts={"webhook": f"http://127.0.0.1:{find_free_port()}/secret-path"})
    [warning] = evaluate_and_notify(project, "VALUES (1, -1)")
    assert "could not be reached" in warning
    assert "secret-path" not in warning


def test_alert_omits_history_from_before_webhook_was_configured(project, webhook):
    project.replace_orders("VALUES (1, -1)")
    project.evaluate_all_tasks()
    evaluate_and_notify(project, "VALUES (1, -1), (2, -1)")
    assert [message["opened"] for message in webhook.messages] == [1]


def test_alert_escapes_slack_mentions_in_rule_names(project, webhook):
    project.define_external_orders(NEGATIVE_RULE | {"name": "<!channel>"})
    evaluate_and_notify(project, "VALUES (1, -1)")
    assert "&lt;!channel&gt;" in webhook.messages[0]["text"]


def test_alert_payload_matches_documentation(project, webhook):
    evaluate_and_notify(project, "VALUES (1, -1), (2, -1)")
    [documented] = extract_code_blocks("report-and-alerts.md", "json")
    assert json.loads(json.dumps(webhook.messages).replace(project.root.name, "shop")) == [
        json.loads(documented.content)
    ]


def test_failed_dagster_run_sends_alert_and_publishes(project, webhook, postgres_url):
    alerts = {"webhook": webhook.url}
    project.write_settings(alerts=alerts, engine_db=postgres_url, connections={"p": postgres_url}, publish_flags="p")
    project.define_external_orders(NEGATIVE_RULE | {"fail_above": 0})
    project.replace_orders("VALUES (1, -1)")
    project.run_cli("run", exit_code=1)
    assert [message["opened"] for message in webhook.messages] == [1]
    assert execute_sql(postgres_url, "SELECT BUSINESS_RULE_KEY FROM AUD_BUSINESS_RULES_RESULTS") == [("1",)]
    assert execute_sql(postgres_url, "SELECT STATUS FROM AUD_PIPELINES_RUN_LOG") == [("FAILED",)]


def test_warehouse_is_unlocked_during_request_and_concurrent_changes_go_in_next_alert(project, webhook):
    project.write_settings(alerts={"webhook": webhook.url}, lock_timeout=0)

    def evaluate_during_request():
        webhook.on_request = lambda: None
        [warning] = evaluate_and_notify(project, "VALUES (1, -1), (2, -1), (3, -1)")
        webhook.messages.append(warning)

    webhook.on_request = evaluate_during_request
    assert (
        evaluate_and_notify(project, "VALUES (1, -1)")
        == send_notifications(project.load_config(), ["shop.orders"], {})
        == []
    )
    warning, *messages = webhook.messages
    assert "Another run" in warning
    assert [message["opened"] for message in messages] == [1, 2]
