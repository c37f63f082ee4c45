import sqlite3
import subprocess
import sys
from contextlib import closing

import duckdb
import pytest

from etlcraft_dagster import warehouse
from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.pipeline import Incident, IncidentLog
from etlcraft_dagster.pipeline.runner import StepRunner
from etlcraft_dagster.pipeline.steps import RunOptions, Step, StepResult, build_evaluation_step, build_load_step
from etlcraft_dagster.warehouse.wait_queue import has_waiting_process
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.processes import wait_until

WRITE_SCRIPT = """
from etlcraft_dagster import load_project, warehouse
with warehouse.connect(load_project()) as connection:
    connection.execute("CREATE TABLE other_process AS SELECT 1 AS id")
"""
LOAD_INCIDENT = Incident("load", "shop.orders")


@pytest.fixture
def runner(project):
    project.define_orders(NEGATIVE_RULE | {"fail_above": 0})
    config = project.load_config()
    with EngineDb(config) as engine_db, closing(StepRunner(config, engine_db, "key", RunOptions())) as runner:
        yield runner


def load_orders(runner):
    return runner.execute(build_load_step(runner.project.get_table("orders")), print)


def collect_connections(runner, step_count):
    connections = []

    def record_connection(context):
        connections.append(context.connection)
        return StepResult()

    for _ in range(step_count):
        runner.execute(Step(record_connection), print).raise_for_error()
    return connections


def test_steps_return_counts_outcomes_and_errors(project, runner):
    project.write_csv("1.csv", "id,amount / 1,-1 / 2,5")
    loaded = load_orders(runner)
    assert (loaded.run_id, loaded.load.rows_loaded, loaded.status) == (1, 2, {LOAD_INCIDENT: False})
    evaluated = runner.execute(build_evaluation_step({"shop.orders": None}), print)
    assert [outcome.flagged for outcome in evaluated.outcomes["shop.orders"]] == [1]
    assert "fail_above" in str(evaluated.error)
    assert list(IncidentLog.read(runner.project).active) == [Incident("threshold", "shop.orders", "negative")]


def test_failure_while_listing_files_is_an_incident(project, runner):
    project.get_path("landing/orders/1.csv").symlink_to("missing.csv")
    assert isinstance(load_orders(runner).error, DataError)
    assert list(IncidentLog.read(runner.project).active) == [LOAD_INCIDENT]


def test_unexpected_exception_is_raised_and_is_an_incident(runner):
    with pytest.raises(duckdb.ParserException):
        runner.execute(Step(lambda context: context.connection.execute("not SQL"), LOAD_INCIDENT), print)
    assert list(IncidentLog.read(runner.project).active) == [LOAD_INCIDENT]


@pytest.mark.parametrize(("reuse_connection", "expected_count"), [(True, 1), (False, 5)])
def test_steps_share_connection_only_if_reuse_is_enabled(runner, reuse_connection, expected_count):
    runner.reuse_connection = reuse_connection
    assert len(set(collect_connections(runner, 5))) == expected_count


def test_waiting_process_gets_warehouse_between_two_steps(project, runner):
    collect_connections(runner, 1)
    with subprocess.Popen([sys.executable, "-c", WRITE_SCRIPT], cwd=project.root) as process:
        try:
            wait_until(lambda: has_waiting_process(runner.project.warehouse_path))
            _, connection = collect_connections(runner, 2)
            assert connection.execute("FROM other_process").fetchall() == [(1,)]
        finally:
            process.kill()


def test_unload_command_evaluates_table_and_ends_threshold_incident(project):
    project.define_orders(NEGATIVE_RULE | {"fail_above": 0}, load="append")
    project.write_csv("1.csv", "id,amount / 1,5")
    project.write_csv("2.csv", "id,amount / 2,-1")
    project.invoke_cli("run", exit_code=1)
    assert IncidentLog.read(project.load_config()).active
    output = project.invoke_cli("unload", "orders", "landing/orders/2.csv", "--reason", "wrong")
    assert ("Rows left: 1." in output, "Flags cleared: 1." in output) == (True, True)
    assert not IncidentLog.read(project.load_config()).active
    project.invoke_cli("unload", "orders", "landing/orders/3.csv", "--reason", "wrong", exit_code=2)
    assert project.get_run_log() == [(1, "FAILED"), (2, "SUCCESS"), (3, "FAILED")]


def test_engine_db_failure_at_start_releases_warehouse(project, runner):
    with warehouse.connect(runner.project):
        pass
    project.prepare_engine_db()
    with closing(sqlite3.connect(project.root / "engine.db")) as engine_db:
        engine_db.execute(
            "CREATE TRIGGER reject BEFORE INSERT ON AUD_PIPELINES_RUN_LOG BEGIN SELECT raise(ABORT, 'no'); END"
        )
    assert "'engine_db'" in str(load_orders(runner).error)
    with duckdb.connect(runner.project.warehouse_path, read_only=True) as connection:  # fails beside a writer
        assert connection.execute("SELECT count(*) FROM audit.rule_runs").fetchall() == [(0,)]
