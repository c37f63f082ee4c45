import shutil

from etlcraft_dagster.scaffolding import project_generator
from etlcraft_dagster_tests.scaffolding.helpers import list_schema_errors
from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT


def read_all_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_no_file_is_overwritten(init, project):
    project.write_file("b.csv", "id\n1\n")
    init.run_on_file("a.csv", "id\n1\n")
    expected_files = read_all_files(project.root)
    assert "raw.a exists already" in init.run("b.csv", "a.csv", exit_code=2)
    assert "a project already" in init.run()
    assert read_all_files(project.root) == expected_files


def test_example_excludes_the_output_of_runs(init, project, tmp_path, monkeypatch):
    example = shutil.copytree(REPOSITORY_ROOT / "data", tmp_path / "data", ignore=shutil.ignore_patterns(".dagster"))
    shutil.copytree(example / "friday", example / "landing", dirs_exist_ok=True)
    (example / "warehouse.duckdb").write_bytes(b"\xff")
    monkeypatch.setattr(project_generator, "_REPOSITORY_EXAMPLE", example)
    init.run()
    assert len(init.list_files("flights")) == 3
    assert not project.get_path("warehouse.duckdb").exists()
    errors = [list_schema_errors(path) for path in project.root.glob("tables/*.yaml")]
    assert errors == [[]] * len(project.load_config().tables)


def test_json_schema_rejects_an_unknown_field_and_accepts_variables(init, project):
    init.run()
    [error] = list_schema_errors(project.get_path("tables/flights.yaml"), {"table": "a.b", "source": {"flies": "*"}})
    assert "'flies' was unexpected" in error
    settings = {"lock_timeout": "${WAIT}", "conf": {"year": 2026}}
    assert list_schema_errors(project.get_path("etlcraft.yaml"), settings) == []


def test_existing_readme_is_kept(init, project):
    readme = project.write_file("README.md", "Existing")
    init.run()
    assert (readme.read_text(), bool(project.load_config().tables)) == ("Existing", True)
