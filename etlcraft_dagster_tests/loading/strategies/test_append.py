import os
import shutil
import subprocess
import sys

import pytest

from etlcraft_dagster.sources.discovery.finder import SourceFile


@pytest.fixture(autouse=True)
def define_append_table(project):
    project.define_table("orders", load="append")
    project.write_csv("1.csv", "id / 1")


def test_append_adds_each_file_once_by_column_name(project):
    project.write_csv("2.csv", "note,id / x,2")
    result = project.load_table()
    assert (result.files, result.rows_loaded) == (("landing/orders/1.csv", "landing/orders/2.csv"), 2)
    project.write_csv("3.csv", "ID / 3")
    project.load_table()
    assert (project.load_table().rows_loaded, project.load_table().total_rows) == (0, 3)
    assert project.select_sorted("id, note, PIPELINE_RUN_ID, SOURCE_FILE[-5:], errCol") == [
        ("1", None, 1, "1.csv", []),
        ("2", "x", 1, "2.csv", []),
        ("3", None, 2, "3.csv", []),
    ]
    assert project.query_rows("SELECT LOAD_ID, PIPELINE_RUN_ID, ROWS_ADDED FROM audit.AUD_LOADS") == [
        (1, 1, 1),
        (2, 1, 1),
        (3, 2, 1),
    ]


def test_append_with_one_invalid_file_loads_no_new_file(project):
    project.load_table()
    project.write_csv("2.csv", "id / 2")
    project.write_csv("3.csv", "id / 3,4")
    project.assert_load_fails("landing/orders/3.csv")
    assert project.select_sorted() == ["1"]


def test_append_replaces_rows_of_extended_file(project):
    project.write_file("landing/orders/1.csv", "id\n1\n2")
    project.load_table()
    project.write_file("landing/orders/1.csv", "id\n1\n20\n3\n")
    project.load_table()
    assert project.select_sorted() == ["1", "20", "3"]
    assert project.query_rows("SELECT ROWS_ADDED, ROWS_REMOVED, REPLACED_BY FROM audit.AUD_LOADS") == [
        (2, 0, 2),
        (3, 2, None),
    ]


@pytest.mark.parametrize(("policy", "expected_ids"), [("replace", ["9"]), ("append", ["1", "9"])])
def test_changed_file_is_rejected_until_policy_is_set(project, policy, expected_ids):
    project.load_table()
    project.write_csv("1.csv", "id / 9")
    project.assert_load_fails("1.csv", "changed_files")
    project.define_table("orders", {"changed_files": policy}, load="append")
    project.load_table()
    assert project.select_sorted() == expected_ids


def test_extended_file_replaces_only_latest_load_within_one_run(project):
    project.define_table("orders", {"changed_files": "append"}, load="append")
    for content in ("id / 1", "id / 2", "id / 2 / 3"):
        project.write_csv("1.csv", content)
        project.load_table(run_id=7)
    assert project.select_sorted() == ["1", "2", "3"]


@pytest.mark.parametrize("in_one_load", [False, True])
@pytest.mark.parametrize(("policy", "expected_ids"), [("skip", ["1"]), ("load", ["1", "1"])])
def test_identical_file_is_rejected_until_policy_is_set(project, in_one_load, policy, expected_ids):
    if not in_one_load:
        project.load_table()
    project.write_csv("copy.csv", "id / 1")
    project.assert_load_fails("copy.csv", "1.csv", "repeated_files")
    project.define_table("orders", {"repeated_files": policy}, load="append")
    project.load_table()
    project.load_table()
    assert project.select_sorted() == expected_ids


def test_empty_files_are_not_duplicates(project):
    project.write_csv("2.csv", "id")
    project.write_csv("3.csv", "id")
    assert len(project.load_table().files) == 3


def test_rotated_log_is_not_duplicated(project):
    project.define_table("orders", {"changed_files": "append", "repeated_files": "skip"}, load="append")
    project.load_table()
    project.get_path("landing/orders/1.csv").rename(project.get_path("landing/orders/1.old.csv"))
    project.write_csv("1.csv", "id / 2")
    project.load_table()
    assert project.select_sorted() == ["1", "2"]


def test_touched_file_is_hashed_only_once(project, monkeypatch):
    project.load_table()
    os.utime(project.get_path("landing/orders/1.csv"), (1, 1))
    assert project.load_table().files == ()
    monkeypatch.delattr(SourceFile, "open")
    assert project.load_table().files == ()


def test_copied_project_reloads_nothing(project, tmp_path):
    project.load_table()
    project.root = shutil.copytree(project.root, tmp_path / "o'copy [1]")
    assert project.load_table().rows_loaded == 0


def test_load_without_new_files_does_not_import_polars(project):
    project.define_table(
        "other", {"files": "landing/orders/*"}, conformance=[{"rule": "uppercase", "input": "id", "output": "up"}]
    )
    project.load_table()
    project.load_table("other")
    script = """if True:
        import sys
        from etlcraft_dagster import load_project, loading, warehouse
        config = load_project()
        with warehouse.connect(config) as connection:
            for table in config.tables:
                loading.load_table(config, table, connection, pipeline_run_id=9, conf={})
        print(sorted({"polars", "pyarrow", "sqlglot", "pandas"} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", script], cwd=project.root, text=True) == "[]\n"


def test_table_is_not_created_before_first_file(project):
    project.get_path("landing/orders/1.csv").unlink()
    result = project.load_table()
    assert (result.columns, result.total_rows) == ({}, 0)
    assert "landing/orders/*" in result.warnings[0]
