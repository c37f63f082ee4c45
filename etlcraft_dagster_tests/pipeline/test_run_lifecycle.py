from datetime import timedelta

import pytest

from etlcraft_dagster import pipeline
from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.processes import wait_until


def test_start_run_renews_lease(project, monkeypatch):
    monkeypatch.setattr("etlcraft_dagster.pipeline.run_lifecycle.LEASE_DURATION", timedelta(seconds=0.1))
    lease_query = "SELECT LEASE_EXPIRES_AT FROM AUD_PIPELINES_RUN_LOG"
    with EngineDb(project.load_config()) as engine_db:
        pipeline.start_run(project.load_config(), engine_db, run_key="long")
        first_expiry = project.query_engine_db(lease_query)
        wait_until(lambda: project.query_engine_db(lease_query) > first_expiry)
        pipeline.finish_run(engine_db, "long", "CANCELLED")
    assert project.query_engine_db("SELECT STATUS FROM AUD_PIPELINES_RUN_LOG") == [("CANCELLED",)]


def test_prepare_engine_db_skips_ids_used_in_warehouse(project):
    project.define_external_orders(NEGATIVE_RULE)
    project.replace_orders("VALUES (1, -1)")
    project.evaluate_all_tasks()
    project.get_path("engine.db").unlink()
    with EngineDb(project.load_config()) as engine_db:
        pipeline.prepare_engine_db(project.load_config(), engine_db)
        project.query_engine_db("INSERT INTO AUD_PIPELINES_RUN_LOG (STATUS) VALUES ('QUEUED')")
        assert [run.id for run in engine_db.runs.list_pending_runs()] == [2]


@pytest.mark.parametrize("run_id", [-1, 2**63 - 1])
def test_start_run_rejects_out_of_range_id(project, run_id):
    with EngineDb(project.load_config()) as engine_db, pytest.raises(DefinitionError, match="pipeline_run_id"):
        pipeline.start_run(project.load_config(), engine_db, run_key="a", pipeline_run_id=run_id)
