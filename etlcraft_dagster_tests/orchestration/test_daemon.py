import socket

import pytest

from etlcraft_dagster_tests.support.dagster_server import start_dagster_server
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE, ORDERS_FIELDS

INSERT_RUN = "INSERT INTO AUD_PIPELINES_RUN_LOG (PIPELINE_RUN_ID, STATUS) VALUES "


@pytest.mark.slow
def test_daemon_launches_one_run_per_event_across_restart(project):
    project.define_table("orders", **ORDERS_FIELDS, load="append", rules=[NEGATIVE_RULE])
    project.define_table("returns", {"external": True}, key="id", rules=[{**NEGATIVE_RULE, "name": "refund"}])
    project.query_rows("CREATE SCHEMA shop; CREATE TABLE shop.returns (id INT, amount INT, PIPELINE_RUN_ID INT)")
    with start_dagster_server(project) as server:
        project.query_engine_db(INSERT_RUN + "(10, 'QUEUED')")
        server.wait_for_finished_runs(1)
        project.query_rows("INSERT INTO shop.returns VALUES (1, -1, 20), (2, -1, 21)")
        project.query_engine_db(INSERT_RUN + "(20, 'SUCCESS'), (21, 'FAILED')")
        server.wait_for_finished_runs(2)
        project.write_input_file("orders/1.csv", "id,amount", "3,-1")
        server.wait_for_finished_runs(3)
    with start_dagster_server(project) as server:
        server.wait_for_sensor_ticks(2)
        assert server.get_runs() == [("pipeline", "SUCCESS"), ("business_rules", "SUCCESS"), ("pipeline", "SUCCESS")]
    assert project.get_open_flags() == [("negative", "3"), ("refund", "1")]
    assert project.get_run_log() == [(10, "SUCCESS"), (20, "SUCCESS"), (21, "FAILED"), (22, "SUCCESS")]
    assert "Traceback" not in project.get_path("ui.log").read_text()


def test_ui_reports_port_in_use(project):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "--port" in project.run_cli("ui", "--port", str(listener.getsockname()[1]), exit_code=2)
