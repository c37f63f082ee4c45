"""Two projects with the same table names on one Dagster instance."""

import dagster as dg
import pytest

from etlcraft_dagster_tests.orchestration.helpers import SensorRunner
from etlcraft_dagster_tests.support.dagster_fixture import DagsterFixture


@pytest.fixture
def other_dagster(project, dagster, create_project):
    other = create_project()
    shared_file = project.write_input_file("orders/1.csv", "id", "1")
    for fixture in (project, other):
        fixture.define_table("orders", {"files": str(shared_file)})
        fixture.prepare_engine_db()
    return DagsterFixture(other, dagster.instance)


def test_load_does_not_mark_file_as_seen_for_other_project(dagster, other_dagster):
    assert dagster.execute_job("pipeline").success
    assert SensorRunner(other_dagster, "new_files").run_ticks(3) == [0, 1, 0]
    assert SensorRunner(dagster, "new_files").run_ticks(2) == [0, 0]


def test_queued_rows_with_same_id_each_get_a_run(dagster, other_dagster):
    for fixture in (dagster, other_dagster):
        fixture.project.query_engine_db("INSERT INTO AUD_PIPELINES_RUN_LOG (STATUS) VALUES ('QUEUED')")
        assert SensorRunner(fixture, "new_pipeline_runs").run_ticks(2) == [1, 0]
        assert fixture.project.get_run_log() == [(1, "SUCCESS")]


def test_retry_of_other_projects_run_changes_nothing(project, dagster, other_dagster):
    assert dagster.materialize_assets("shop/orders").success
    result = other_dagster.execute_job("pipeline", tags=dagster.get_runs()[0].tags)
    [failure] = dagster.get_event_data(dg.DagsterEventType.STEP_FAILURE)
    assert (result.success, "was launched for" in failure.user_failure_data.description) == (False, True)
    assert (other_dagster.project.get_run_log(), other_dagster.project.get_path("warehouse.duckdb").exists()) == (
        [],
        False,
    )


def test_run_command_disables_automatic_retries(project, dagster):
    project.define_table("orders")
    project.invoke_cli("run", "--reload", exit_code=1)
    assert dagster.get_runs()[0].tags["dagster/max_retries"] == "0"
