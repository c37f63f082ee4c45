"""The sensor `freshness`, and the metadata that Dagster plots for table-level rules."""

from datetime import datetime, timedelta

import pytest

from etlcraft_dagster import warehouse
from etlcraft_dagster.config.models.table_level_forms import Freshness
from etlcraft_dagster_tests.orchestration.helpers import SensorRunner
from etlcraft_dagster_tests.support.dagster_fixture import get_metadata_values
from etlcraft_dagster_tests.support.dagster_server import start_dagster_server


def define_fresh_orders(project, max_age):
    project.define_orders({"name": "arrives", "freshness": {"max_age": max_age}}, load="append")
    project.write_csv("1.csv", "id,amount / 1,5")


def advance_time(monkeypatch, hours):
    get_oldest_timestamp = Freshness.get_oldest_timestamp

    def get_later_timestamp(self, now: datetime):
        return get_oldest_timestamp(self, now + timedelta(hours=hours))

    monkeypatch.setattr(Freshness, "get_oldest_timestamp", get_later_timestamp)


@pytest.mark.parametrize("was_evaluated", [True, False])
def test_sensor_requests_one_run_without_opening_the_warehouse(project, dagster, monkeypatch, was_evaluated):
    define_fresh_orders(project, "2h")
    dagster.execute_job("pipeline") if was_evaluated else project.load_tables()
    sensor = SensorRunner(dagster, "freshness")
    sensor.loaded_definitions = dagster.build_definitions()
    monkeypatch.setattr(warehouse.connection.duckdb, "connect", None)
    assert sensor.evaluate_tick() == []
    advance_time(monkeypatch, 3)
    [request] = sensor.evaluate_tick()
    assert "arrives" in [key.name for key in request.asset_check_keys]
    assert sensor.evaluate_tick() == []


def test_sensor_requests_no_run_for_a_rule_that_a_run_has_flagged(project, dagster, monkeypatch):
    define_fresh_orders(project, "2h")
    sensor = SensorRunner(dagster, "freshness")
    assert sensor.evaluate_tick() == []
    advance_time(monkeypatch, 3)
    dagster.execute_job("pipeline")
    assert (project.get_flagged_keys(), sensor.evaluate_tick()) == (["*"], [])


@pytest.mark.slow
def test_daemon_launches_one_run_and_one_alert_when_the_limit_passes(project, webhook):
    define_fresh_orders(project, "45s")
    with start_dagster_server(project) as server:
        server.wait_for_finished_runs(2)
        server.wait_for_sensor_ticks(2)
        assert server.get_runs() == [("pipeline", "SUCCESS"), ("business_rules", "SUCCESS")]
    assert project.query_column("SELECT passed FROM audit.metrics ORDER BY measured_at") == [True, False]
    [message] = webhook.messages
    assert "arrives" in str(message)


def test_checks_have_values_and_limits_as_numbers(project, dagster):
    project.define_orders(
        {"name": "volume", "row_count": {"per": "file", "max_change": "50%"}},
        {"name": "total", "metric": {"value": "sum(t.amount)", "max": 9, "group_by": "amount"}},
        load="append",
    )
    for day, rows in enumerate(["1,1 / 2,1", "3,1 / 4,1", "5,1 / 6,1", "7,10"]):
        project.write_csv(f"{day}.csv", f"id,amount / {rows}")
    dagster.execute_job("pipeline")
    metadata = {name: get_metadata_values(check) for name, check in dagster.get_check_evaluations().items()}
    assert {"value": 1, "lower limit": 1, "upper limit": 3, "baseline": 2}.items() <= metadata["volume"].items()
    assert {"value of 1": 6, "value of 10": 10, "open": 1}.items() <= metadata["total"].items()
