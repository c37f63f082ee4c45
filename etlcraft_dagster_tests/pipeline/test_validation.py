import pytest

from etlcraft_dagster import pipeline
from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.postgres import execute_sql
from etlcraft_dagster_tests.support.processes import find_free_port


def read_all_files(project):
    return {file: file.read_bytes() for file in project.root.rglob("*") if file.is_file()}


def test_validate_reports_all_errors_and_writes_nothing(project):
    project.write_file("etlcraft.yaml", "alerts: {webhook: hooks/s3cret}\nconnections:\n  crm: s3cret\nschedule: daily")
    project.write_input_file("a/1.csv", "id,amount", "1,1")
    project.define_table("a", key="id", rules=[{"name": "typo", "broken_when": "t.amuont < 0"}])
    project.define_table(
        "b", {"files": "landing/a/*"}, conformance=[{"rule": "uppercase", "input": "nme", "output": "x"}]
    )
    project.define_table("c", {"sql": "DELETE FROM shop.a"})
    project.define_table("d", {"sql": "FROM shop.d"})
    before = read_all_files(project)
    output = project.invoke_cli("validate", exit_code=2)
    assert sorted(line.partition(": ")[0] for line in output.splitlines() if not line.startswith("Warning")) == [
        *("etlcraft.yaml:1", "etlcraft.yaml:3", "etlcraft.yaml:4"),
        *("tables/a.yaml:10", "tables/b.yaml:9", "tables/c.yaml:4", "tables/d.yaml:4"),
    ], output
    assert "s3cret" not in output
    assert read_all_files(project) == before


def test_validate_does_not_modify_existing_databases(project):
    project.define_external_orders(NEGATIVE_RULE)
    project.replace_orders("VALUES (1, -1)")
    project.evaluate_all_tasks()
    project.define_external_orders(NEGATIVE_RULE | {"wave": 2})
    before = read_all_files(project)
    assert "No errors" in project.invoke_cli("validate")
    assert read_all_files(project) == before


def test_invalid_inserted_rule_fails_validate_but_not_validate_before_run(project):
    project.define_external_orders(NEGATIVE_RULE)
    project.replace_orders("VALUES (1, -1)")
    project.evaluate_all_tasks()
    execute_sql(
        f"sqlite:///{project.root}/engine.db",
        """INSERT INTO CFG_BUSINESS_RULES (BUSINESS_RULE_NAME, BUSINESS_RULE_SQL, TARGET_TABLE)
        VALUES ('writes', 'DROP TABLE shop.orders', 'shop.orders'), ('no_schema', 'SELECT 1', 'orders')""",
    )
    output = project.invoke_cli("validate", exit_code=2)
    assert "'writes'" in output
    assert "'no_schema'" in output
    with EngineDb(project.load_config()) as engine_db:
        pipeline.validate_before_run(engine_db.load_effective_project(project.load_config()))


def test_validate_warns_about_unreachable_engine_db(project, postgres_server):
    project.write_settings(engine_db=f"{postgres_server.rpartition(':')[0]}:{find_free_port()}/gone")
    assert "Inserted rules were not checked" in project.invoke_cli("validate")


def test_missing_mapping_version_is_reported_once_and_prevents_run(project):
    project.write_input_file("a/1.csv", "id", "1")
    project.write_file("mappings/m/v1.csv", "id,x\n1,2\n")
    mapping_rule = {"rule": "mapping", "table": "m", "version": 2, "join": {"id": "id"}, "outputs": {"x": "x"}}
    project.define_table("a", conformance=[mapping_rule])
    assert project.invoke_cli("validate", exit_code=2).count("no version 2") == 1
    with pytest.raises(DefinitionError, match="no version 2"):
        pipeline.validate_before_run(project.load_config())
