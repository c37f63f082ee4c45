import subprocess
import sys

import pytest

from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.errors import DefinitionError, EtlcraftError
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.postgres import POSTGRES_PASSWORD, execute_sql
from etlcraft_dagster_tests.support.processes import find_free_port

START_RUN_SCRIPT = """
import sys
from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.config import load_project
import alembic.command
engine_db = EngineDb(load_project(sys.argv[1]))
print("ready", flush=True)
print(engine_db.runs.start_run(input()))
"""


def test_reading_creates_no_files(project):
    with EngineDb(project.load_config()) as engine_db:
        assert (engine_db.get_rule_ids(), engine_db.runs.list_pending_runs()) == ({}, [])
    assert [file.name for file in project.root.iterdir()] == ["etlcraft.yaml"]


@pytest.mark.slow
def test_concurrent_first_runs_get_distinct_ids(project, url):
    command = [sys.executable, "-c", START_RUN_SCRIPT, project.root]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
    for process in processes:
        print(process.pid, file=process.stdin, flush=True)
    assert sorted(int(process.communicate()[0]) for process in processes) == [1, 2, 3, 4]


def test_engine_db_rejects_foreign_table_and_creates_nothing(project, external_client):
    external_client("CREATE TABLE cfg_business_rules (id INTEGER)")
    with (
        EngineDb(project.load_config()) as engine_db,
        pytest.raises(DefinitionError, match="another program's CFG_BUS"),
    ):
        engine_db.runs.start_run("a")
    external_client("CREATE TABLE AUD_PIPELINES_RUN_LOG (id INTEGER)")


def test_engine_db_rejects_newer_format(project, engine_db, external_client):
    external_client("UPDATE etlcraft_version SET version_num = '9999'")
    with EngineDb(project.load_config()) as reopened, pytest.raises(DefinitionError, match="Upgrade"):
        reopened.get_rule_ids()


def test_lost_engine_db_reuses_no_id_and_clears_no_flag(project, external_client):
    project.define_external_orders(NEGATIVE_RULE)
    project.replace_orders("VALUES (1, -1)")
    assert [project.evaluate_all_tasks(), project.evaluate_all_tasks()] == [1, 2]
    external_client("DROP TABLE CFG_BUSINESS_RULES")
    external_client("DROP TABLE AUD_PIPELINES_RUN_LOG")
    assert project.evaluate_all_tasks() == 3
    assert project.query_rows("SELECT key, cleared_at FROM audit.flags") == [("1", None)]


def test_engine_db_recreates_deleted_file(project):
    with EngineDb(project.load_config()) as engine_db:
        engine_db.runs.start_run("a")
        project.get_path("engine.db").unlink()
        assert engine_db.runs.start_run("b", last_used_id=1) == 2


@pytest.mark.parametrize("invalid_url", ["sqlite://", "sqlite:///:memory:", "nonsense"])
def test_engine_db_rejects_in_memory_and_invalid_urls(project, invalid_url):
    project.write_settings(engine_db=invalid_url)
    with pytest.raises(DefinitionError, match="engine_db"):
        EngineDb(project.load_config())


def test_outage_error_names_setting_without_password(project, postgres_server):
    project.write_settings(engine_db=f"{postgres_server.rpartition(':')[0]}:{find_free_port()}/gone")
    with EngineDb(project.load_config()) as engine_db, pytest.raises(EtlcraftError, match="engine_db") as raised:
        engine_db.runs.start_run("a")
    assert POSTGRES_PASSWORD not in str(raised.value)


def test_projects_share_database_in_separate_schemas(project, postgres_url):
    for schema in ("first", "second"):
        execute_sql(postgres_url, f"CREATE SCHEMA {schema}")
        project.write_settings(engine_db=f"{postgres_url}?options=-csearch_path={schema}")
        with EngineDb(project.load_config()) as engine_db:
            assert [engine_db.runs.start_run("a"), engine_db.runs.start_run("b", last_used_id=5)] == [1, 6]
