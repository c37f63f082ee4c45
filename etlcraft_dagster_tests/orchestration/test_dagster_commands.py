"""Dagster's own command lines, from the repository's root and from a user's dg project."""

import os
import shutil
import subprocess

import pytest

from etlcraft_dagster_tests.support.dagster_server import start_dagster_server
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE, ORDERS_FIELDS
from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT, SCRIPTS_DIRECTORY
from etlcraft_dagster_tests.support.processes import wait_until

pytestmark = pytest.mark.slow

FORCE_CONFIG_PATH = "etlcraft_dagster/orchestration/force.yaml"


@pytest.fixture
def offline_dg(tmp_path, monkeypatch):
    (tmp_path / "dg.toml").write_text("[cli.telemetry]\nenabled = false\n")
    monkeypatch.setenv("DG_CLI_CONFIG", str(tmp_path / "dg.toml"))
    monkeypatch.setenv("DAGSTER_DG_UPDATE_CHECK_ENABLED", "false")


@pytest.mark.parametrize(
    "command",
    [
        f"dagster job execute -m etlcraft_dagster.definitions -j business_rules --config {FORCE_CONFIG_PATH}",
        f"dg launch --job business_rules --config {FORCE_CONFIG_PATH}",
    ],
)
def test_force_yaml_forces_evaluation(project, dagster, offline_dg, command):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1")
    project.invoke_cli("run")
    project.query_rows("UPDATE shop.orders SET amount = 1")
    program, *arguments = command.split()
    environment = {name: value for name, value in os.environ.items() if name != "DAGSTER_HOME"}
    result = subprocess.run(
        [SCRIPTS_DIRECTORY / program, *arguments], cwd=REPOSITORY_ROOT, env=environment, capture_output=True, text=True
    )
    assert (result.returncode, "DEBUG" in result.stderr) == (0, False), result.stderr
    assert project.get_open_flags() == []


@pytest.mark.parametrize("program", ["dagster", "dg"])
def test_dev_command_serves_project(project, offline_dg, monkeypatch, program):
    monkeypatch.setenv("ETLCRAFT_PROJECT", str(project.root))
    project.define_table("orders")
    with start_dagster_server(project, program, "dev", cwd=REPOSITORY_ROOT) as server:
        assets = wait_until(lambda: server.post_graphql("{ assetNodes { assetKey { path } } }")["assetNodes"])
    assert assets == [{"assetKey": {"path": ["shop", "orders"]}}]


def test_dg_lists_and_scaffolds_component(project, offline_dg):
    component = "etlcraft_dagster.orchestration.component.EtlcraftProject"
    project.write_file("dg.toml", 'directory_type = "project"\n[project]\nroot_module = "host"')
    project.write_file("host/__init__.py", "")
    project.write_file("host/defs/__init__.py", "")
    project.write_file(
        "host/definitions.py",
        """
        from pathlib import Path
        import dagster as dg

        defs = dg.load_from_defs_folder(path_within_project=Path(__file__).parent)
        """,
    )
    assert component in project.run_program("dg", "list", "components", "--json", PYTHONPATH=".")
    project.run_program("dg", "scaffold", "defs", component, "quality", PYTHONPATH=".")
    assert "warehouse.duckdb*" in project.get_path("host/defs/quality/project/.gitignore").read_text()
    project.define_table("orders")
    shutil.copy(project.get_path("tables/orders.yaml"), project.root / "host/defs/quality/project/tables")
    assert '"shop/orders"' in project.run_program("dg", "list", "defs", "--json", PYTHONPATH=".")
