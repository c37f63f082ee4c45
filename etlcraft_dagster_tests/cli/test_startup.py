import pytest

from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE


@pytest.fixture(scope="module")
def evaluated_project(create_project):
    project = create_project()
    project.define_orders(NEGATIVE_RULE)
    project.write_csv("1.csv", "id,amount / 1,-1")
    project.load_and_evaluate()
    return project


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "--version",
        "validate",
        "test",
        "preview",
        "flags",
        "report",
        "export orders out",
        "waive orders negative 1 --reason x",
    ],
)
def test_command_without_a_run_does_not_import_dagster(evaluated_project, command):
    modules = {
        line.rpartition("|")[2].strip()
        for line in evaluated_project.run_cli(*command.split(), PYTHONPROFILEIMPORTTIME="1").splitlines()
    }
    assert "click" in modules
    assert "dagster" not in modules


def test_shell_completion_lists_commands(evaluated_project):
    output = evaluated_project.run_cli(_ETLCRAFT_COMPLETE="bash_complete", COMP_WORDS="etlcraft pre", COMP_CWORD="1")
    assert output == "plain,preview\n"
