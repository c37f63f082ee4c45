import shutil
from pathlib import Path

import dagster as dg
import pytest

from etlcraft_dagster.sources.discovery.filesystem import DirectoryEntry
from etlcraft_dagster_tests.orchestration.helpers import SensorRunner
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE, ORDERS_FIELDS

KNOWN_CUSTOMER_RULE = {"name": "known", "references": {"column": "id", "table": "shop.customers", "to": "id"}}
EXTERNAL_FIELDS = {"source": {"external": True}, "key": "id", "rules": [NEGATIVE_RULE]}


@pytest.fixture
def file_sensor(dagster):
    return SensorRunner(dagster, "new_files")


@pytest.fixture
def run_sensor(dagster):
    return SensorRunner(dagster, "new_pipeline_runs")


def test_file_sensor_loads_stable_file_and_downstream_tables(project, dagster, file_sensor):
    project.define_table("orders", **ORDERS_FIELDS, load="append")
    project.define_table("totals", {"sql": "SELECT sum(amount) AS total FROM shop.orders"})
    project.define_table("notes")
    project.write_input_file("orders/1.csv", "id,amount", "1,1")
    assert file_sensor.run_tick() == 0
    project.write_input_file("orders/1.csv", "id,amount", "1,1", "2,2")
    assert file_sensor.run_ticks(4) == [0, 1, 0, 0]
    assert dagster.get_materializations() == [("shop/orders", None), ("shop/totals", None)]
    assert project.query_column("SELECT total FROM shop.totals") == [3]


def test_file_sensor_ignores_loaded_and_removed_files(project, dagster, file_sensor):
    project.define_table("orders", load="append")
    first = project.write_input_file("orders/1.csv", "id", "1")
    project.write_input_file("orders/2.csv", "id", "2")
    project.invoke_cli("run")
    first.unlink()
    assert file_sensor.run_ticks(3) == [0, 0, 0]


def test_file_sensor_retries_rejected_file_only_after_change(project, file_sensor):
    project.define_table("orders", load="append")
    project.write_input_file("orders/1.csv", "id", "1,2")
    assert file_sensor.run_ticks(4) == [0, 1, 0, 0]
    project.write_input_file("orders/1.csv", "id", "1")
    assert file_sensor.run_ticks(3) == [0, 1, 0]
    assert project.query_column("SELECT id FROM shop.orders") == ["1"]


def test_file_sensor_loads_other_files_after_rejected_file_is_removed(project, file_sensor):
    project.define_table("orders", load="append")
    invalid_file = project.write_input_file("orders/1.csv", "id", "1,2")
    project.write_input_file("orders/2.csv", "id", "2")
    assert file_sensor.run_ticks(2) == [0, 1]
    invalid_file.unlink()
    assert file_sensor.run_ticks(3) == [0, 1, 0]
    assert project.query_column("SELECT id FROM shop.orders") == ["2"]


def test_file_sensor_loads_continuously_arriving_files(project, file_sensor):
    project.define_table("orders", load="append")
    request_counts = [
        project.write_input_file(f"orders/{n}.csv", "id", n) and len(file_sensor.evaluate_tick()) for n in range(8)
    ]
    assert request_counts == [0, 0, 0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("is_removed", [False, True])
def test_file_sensor_finishes_steps_that_failed_run_did_not_reach(project, dagster, file_sensor, is_removed):
    project.define_table("customers", load="append")
    project.define_table("orders", **ORDERS_FIELDS, load="append", rules=[KNOWN_CUSTOMER_RULE])
    project.define_table("totals", {"sql": "SELECT count(*) AS n FROM shop.orders_clean"})
    project.write_input_file("customers/1.csv", "id", "1")
    project.write_input_file("orders/0.csv", "id,amount", "1,0")
    project.invoke_cli("run")
    project.write_input_file("orders/1.csv", "id,amount", "1,1", "3,3")
    invalid_file = project.write_input_file("customers/2.csv", "id", "2,2")
    assert file_sensor.run_ticks(3) == [0, 1, 0]
    assert project.get_open_flags() == []
    invalid_file.unlink() if is_removed else invalid_file.write_text("id\n2\n")
    assert sum(file_sensor.run_ticks(4)) == 1
    assert (project.get_open_flags(), project.query_column("SELECT n FROM shop.totals")) == ([("known", "3")], [2])
    project.write_input_file("customers/3.csv", "id", "4")
    file_sensor.run_ticks(2)
    assert dagster.get_materializations() == [("shop/customers", None), ("flags/shop/orders", "1")]


def test_file_sensor_flags_old_rows_whose_parent_was_deleted(project, dagster, file_sensor):
    project.define_table("customers")
    project.define_table("orders", **ORDERS_FIELDS, rules=[KNOWN_CUSTOMER_RULE])
    project.write_input_file("customers/1.csv", "id", "1", "2")
    assert file_sensor.run_ticks(2) == [0, 1]
    assert dagster.get_runs()[-1].is_success  # orders does not exist yet, so it is not evaluated
    project.write_input_file("orders/1.csv", "id,amount", "1,1", "2,2")
    assert file_sensor.run_ticks(2) == [0, 1]
    project.write_input_file("customers/1.csv", "id", "1")
    assert file_sensor.run_ticks(2) == [0, 1]
    assert project.get_open_flags() == [("known", "2")]


def test_file_sensor_evaluates_rule_that_was_renamed_without_reload(project, dagster, file_sensor):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    file_sensor.loaded_definitions = dagster.build_definitions()
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE | {"name": "refund"}])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1")
    assert file_sensor.run_ticks(3) == [0, 1, 0]
    assert project.get_open_flags() == [("refund", "1")]


def test_file_sensor_keeps_file_pending_while_project_is_invalid(project, dagster, file_sensor, webhook):
    project.define_table("orders")
    file_sensor.loaded_definitions = dagster.build_definitions()
    project.define_table("orders", laod="append")
    project.write_input_file("orders/1.csv", "id", "1")
    assert file_sensor.run_ticks(3) == [0, 0, 0]
    assert [incident["kind"] for message in webhook.messages for incident in message["stoppages"]] == ["run"]
    project.define_table("orders")
    assert file_sensor.run_ticks(2) == [1, 0]


def test_file_sensor_retries_crashed_run_twice(project, file_sensor):
    project.define_table("orders")
    project.write_input_file("orders/1.csv", "id", "1")
    assert [file_sensor.crash_tick() for _ in range(6)] == [0, 1, 1, 1, 0, 0]


def test_file_sensor_loads_file_that_returns_to_earlier_version(project, file_sensor, monkeypatch):
    def get_etag(entry):  # like that of an S3 object, this version depends only on the content
        return Path(entry.location).stat().st_size, Path(entry.location).read_text()

    monkeypatch.setattr(DirectoryEntry, "get_version", get_etag)
    project.define_table("orders")
    for value in "121":
        project.write_input_file("orders/1.csv", "id", value)
        assert file_sensor.run_ticks(2) == [0, 1]
        assert project.query_column("SELECT id FROM shop.orders") == [value]


def test_file_sensor_needs_no_file_in_instance_directory(project, file_sensor):
    project.define_table("orders")
    project.write_input_file("orders/1.csv", "id", "1")
    project.invoke_cli("run")
    shutil.rmtree(project.root / ".dagster/etlcraft")
    assert file_sensor.run_ticks(2) == [0, 0]


def test_run_sensor_tick_changes_nothing(project, dagster, run_sensor):
    project.define_table("orders")
    assert [request.job_name for request in run_sensor.evaluate_tick()] == ["reconcile_runs"]
    assert not project.get_path("engine.db").exists()
    project.prepare_engine_db()
    project.query_engine_db(
        "INSERT INTO AUD_PIPELINES_RUN_LOG (STATUS, ETLCRAFT_RUN_KEY, LEASE_EXPIRES_AT) "
        "VALUES ('IN-PROGRESS', 'killed', '2020-01-01')"
    )
    run = dagster.instance.add_run(dg.DagsterRun("pipeline", status=dg.DagsterRunStatus.STARTED))
    project.write_file(f".dagster/etlcraft/running/{run.run_id}", "")
    SensorRunner(dagster, "new_pipeline_runs").evaluate_tick()
    assert (project.get_run_log(), dagster.get_runs()[0].is_finished) == ([(1, "IN-PROGRESS")], False)
    assert run_sensor.run_ticks(2) == [1, 0]
    assert (project.get_run_log(), dagster.get_runs()[0].is_failure) == ([(1, "FAILED")], True)


def test_run_sensor_retries_crashed_evaluation_of_external_run(project, run_sensor):
    project.define_table("orders", **EXTERNAL_FIELDS)
    project.query_rows("CREATE SCHEMA shop; CREATE TABLE shop.orders AS SELECT 1 id, -1 amount, 7 PIPELINE_RUN_ID")
    project.prepare_engine_db()
    project.query_engine_db("INSERT INTO AUD_PIPELINES_RUN_LOG (PIPELINE_RUN_ID, STATUS) VALUES (7, 'SUCCESS')")
    assert [run_sensor.crash_tick(), *run_sensor.run_ticks(2)] == [1, 1, 0]
    assert project.get_open_flags() == [("negative", "1")]
    assert project.query_engine_db("SELECT count(ACKNOWLEDGED_AT) FROM AUD_PIPELINES_RUN_LOG") == [(1,)]


def test_run_sensor_runs_pipeline_under_id_of_queued_row(project, run_sensor):
    project.define_table("orders")
    project.write_input_file("orders/1.csv", "id", "1")
    assert run_sensor.run_ticks(2) == [1, 0]  # creates the Engine DB
    project.query_engine_db("INSERT INTO AUD_PIPELINES_RUN_LOG (PIPELINE_RUN_ID, STATUS) VALUES (41, 'QUEUED')")
    assert run_sensor.run_ticks(3) == [1, 0, 0]
    assert project.get_run_log() == [(41, "SUCCESS")]
    assert project.query_column("SELECT PIPELINE_RUN_ID FROM shop.orders") == [41]


def test_run_sensor_fails_queued_row_if_run_never_started(project, dagster, run_sensor):
    project.define_table("orders")
    run_sensor.run_tick()
    project.query_engine_db("INSERT INTO AUD_PIPELINES_RUN_LOG (PIPELINE_RUN_ID, STATUS) VALUES (41, 'QUEUED')")
    assert run_sensor.crash_tick() == 1
    assert run_sensor.run_ticks(2) == [1, 0]
    assert project.get_run_log() == [(41, "FAILED")]


def test_run_sensor_evaluates_external_runs_in_completion_order(project, dagster, run_sensor):
    project.define_table("orders", **EXTERNAL_FIELDS)
    project.query_rows("CREATE SCHEMA shop; CREATE TABLE shop.orders (id INT, amount INT, PIPELINE_RUN_ID INT)")
    project.invoke_cli("run")
    project.query_rows("INSERT INTO shop.orders VALUES (1, -1, 7), (2, -2, 8)")
    project.query_engine_db(
        "INSERT INTO AUD_PIPELINES_RUN_LOG (PIPELINE_RUN_ID, STATUS) VALUES (7, 'IN-PROGRESS'), (8, 'SUCCESS')"
    )
    assert run_sensor.run_ticks(2) == [1, 0]
    assert project.get_open_flags() == [("negative", "2")]
    project.query_engine_db("UPDATE AUD_PIPELINES_RUN_LOG SET STATUS = 'SUCCESS' WHERE PIPELINE_RUN_ID = 7")
    assert run_sensor.run_ticks(3) == [1, 0, 0]
    assert project.get_open_flags() == [("negative", "1"), ("negative", "2")]


def test_run_sensor_evaluates_asset_materialized_without_checks(project, dagster, run_sensor):
    project.define_table("orders", **EXTERNAL_FIELDS, asset_key="model")

    @dg.asset
    def model():
        project.query_rows(
            "CREATE SCHEMA IF NOT EXISTS shop; CREATE OR REPLACE TABLE shop.orders AS SELECT 1 id, -1 amount"
        )

    project.prepare_engine_db()
    dg.materialize([model], instance=dagster.instance)
    assert run_sensor.run_ticks(2) == [1, 0]
    assert project.get_open_flags() == [("negative", "1")]
    with_checks = dg.Definitions.merge(dagster.build_definitions(), dg.Definitions([model]))
    assert dagster.materialize_assets("model", definitions=with_checks).success
    assert run_sensor.run_tick() == 0


def test_sensors_do_not_open_warehouse(project, dagster, file_sensor, run_sensor):
    project.define_table("orders")
    project.write_input_file("orders/1.csv", "id", "1")
    project.invoke_cli("run")
    project.write_file("warehouse.duckdb", "Opening this would fail.")
    project.write_input_file("orders/2.csv", "id", "2")
    assert [len(file_sensor.evaluate_tick()), len(file_sensor.evaluate_tick()), len(run_sensor.evaluate_tick())] == [
        0,
        1,
        0,
    ]
