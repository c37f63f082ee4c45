import socket
import subprocess
import sys

STATUS_QUERY = "SELECT PIPELINE_RUN_ID, STATUS FROM AUD_PIPELINES_RUN_LOG ORDER BY 1"
INSERT = "INSERT INTO AUD_PIPELINES_RUN_LOG"


def test_retried_run_keeps_its_id(engine_db, external_client):
    assert [engine_db.runs.start_run("a"), engine_db.runs.start_run("b")] == [1, 2]
    engine_db.runs.finish_run("a", "FAILED")
    assert external_client(STATUS_QUERY) == [(1, "FAILED"), (2, "IN-PROGRESS")]
    assert engine_db.runs.start_run("a") == 1
    assert external_client("SELECT STATUS, END_DATE FROM aud_pipelines_run_log") == [("IN-PROGRESS", None)] * 2


def test_run_ids_are_never_reused(engine_db, external_client):
    external_client(f"{INSERT} (PIPELINE_RUN_ID, STATUS) VALUES (1, 'FAILED'), (7, 'FAILED')")
    external_client(f"{INSERT} (STATUS) VALUES ('FAILED')")
    assert engine_db.runs.start_run("a") == 9
    assert engine_db.runs.start_run("b", last_used_id=20) == 21
    external_client("DELETE FROM AUD_PIPELINES_RUN_LOG")
    assert engine_db.runs.start_run("c", last_used_id=5) == 22
    engine_db.runs.skip_ids(30)
    external_client(f"{INSERT} (STATUS) VALUES ('QUEUED')")
    assert external_client(STATUS_QUERY) == [(22, "IN-PROGRESS"), (31, "QUEUED")]


def test_queued_row_is_started_and_can_be_queued_again(engine_db, external_client):
    external_client(f"{INSERT} (STATUS) VALUES ('QUEUED')")
    [first] = engine_db.runs.list_pending_runs()
    assert (first.id, first.is_queued) == (1, True)
    assert engine_db.runs.start_run("a", 1) == 1
    engine_db.runs.finish_run("a", "SUCCESS")
    assert (external_client(STATUS_QUERY), engine_db.runs.list_pending_runs()) == ([(1, "SUCCESS")], [])
    external_client("UPDATE AUD_PIPELINES_RUN_LOG SET STATUS = 'QUEUED'")
    [second] = engine_db.runs.list_pending_runs()
    assert second.request_key != first.request_key
    engine_db.runs.end_queued_run(1)
    assert external_client(STATUS_QUERY) == [(1, "FAILED")]


def test_external_runs_become_pending_when_they_succeed(engine_db, external_client):
    external_client(f"{INSERT} (STATUS) VALUES ('IN-PROGRESS'), ('SUCCESS'), ('FAILED')")
    engine_db.runs.start_run("managed")
    engine_db.runs.finish_run("managed", "SUCCESS")
    assert [(run.id, run.is_queued) for run in engine_db.runs.list_pending_runs()] == [(2, False)]
    engine_db.runs.acknowledge_runs([2])
    external_client("UPDATE AUD_PIPELINES_RUN_LOG SET STATUS = 'SUCCESS' WHERE PIPELINE_RUN_ID = 1")
    assert [run.id for run in engine_db.runs.list_pending_runs()] == [1]


def test_run_with_external_id_leaves_that_row_unchanged(engine_db, external_client):
    external_client(f"{INSERT} (PIPELINE_RUN_ID, STATUS) VALUES (5, 'SUCCESS')")
    assert engine_db.runs.start_run("a", 5) == 5
    engine_db.runs.finish_run("a", "FAILED")
    assert external_client(STATUS_QUERY) == [(5, "SUCCESS")]


def test_only_managed_abandoned_runs_are_failed(engine_db, external_client):
    with subprocess.Popen([sys.executable, "-c", ""]) as exited_process:
        pass
    for key in ("running", "killed", "other_host", "expired"):
        engine_db.runs.start_run(key)
    external_client(f"{INSERT} (STATUS, LEASE_EXPIRES_AT) VALUES ('IN-PROGRESS', '2020-01-01')")
    build_update = "UPDATE AUD_PIPELINES_RUN_LOG SET {} WHERE PIPELINE_RUN_ID = {}".format
    external_client(build_update(f"OWNER_ID = '{socket.gethostname()}:{exited_process.pid}'", 2))
    external_client(build_update(f"OWNER_ID = 'another-machine:{exited_process.pid}'", 3))
    external_client(build_update("OWNER_ID = 'another-machine:1', LEASE_EXPIRES_AT = '2020-01-01'", 4))
    engine_db.runs.fail_abandoned_runs()
    assert [run_id for run_id, status in external_client(STATUS_QUERY) if status == "FAILED"] == [2, 4]
