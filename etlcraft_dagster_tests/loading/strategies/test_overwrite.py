import pytest

from etlcraft_dagster.errors import DefinitionError


@pytest.fixture(autouse=True)
def load_two_files(project):
    project.define_table("orders")
    project.write_csv("1.csv", "id / 1")
    project.write_csv("2.csv", "id / 2")
    project.load_table()


def test_overwrite_loads_all_matching_files(project):
    project.get_path("landing/orders/1.csv").unlink()
    project.write_csv("3.csv", "id,more / 3,x")
    project.load_table()
    assert project.select_sorted("id, more, PIPELINE_RUN_ID") == [("2", None, 2), ("3", "x", 2)]
    assert project.query_column("SELECT sum(ROWS_ADDED - ROWS_REMOVED) FROM audit.AUD_LOADS") == [2]


def test_overwrite_without_files_fails_and_keeps_table(project):
    project.define_table("orders", {"files": "landing/odrers/*"})
    project.assert_load_fails("tables/orders.yaml:", "landing/odrers/*")
    assert project.select_sorted() == ["1", "2"]


def test_unchanged_overwrite_is_logged_but_not_written(project):
    assert project.load_table().rows_loaded == 0
    assert project.query_rows("SELECT ACTION, ROWS_ADDED FROM audit.AUD_LOADS WHERE PIPELINE_RUN_ID = 2") == [
        ("renew", 0)
    ]


def test_edited_type_triggers_overwrite(project):
    project.define_table("orders", {"columns": {"id": "long"}})
    project.load_table()
    assert project.select_sorted() == [1, 2]


def test_edited_mapping_file_or_conf_value_triggers_overwrite(project):
    mapping = {"rule": "mapping", "table": "m", "version": 1, "join": {"id": "k"}, "outputs": {"label": "v"}}
    project.define_table("orders", conformance=[mapping, {"rule": "session_conf", "key": "day", "output": "day"}])
    for label, day in (("a", "mon"), ("b", "mon"), ("b", "tue")):
        if day == "mon":
            project.write_file("mappings/m/v1.csv", f"k,v\n1,{label}\n2,{label}\n")
        project.load_table(conf={"day": day})
        assert project.select_sorted("DISTINCT label, day") == [(label, day)]


@pytest.mark.parametrize("statement", ["DELETE FROM shop.orders WHERE id = '1'", "DROP TABLE shop.orders"])
def test_overwrite_restores_manually_changed_table(project, statement):
    project.query_rows(statement)
    project.load_table()
    assert project.select_sorted() == ["1", "2"]


@pytest.mark.parametrize("reload", [False, True])
def test_unmanaged_table_is_never_replaced(project, reload):
    project.query_rows("CREATE OR REPLACE TABLE shop.orders AS SELECT 'unmanaged' AS id")
    project.assert_load_fails("did not create", "external", reload=reload)
    assert project.select_sorted() == ["unmanaged"]


def test_source_column_named_like_audit_column_is_rejected(project):
    project.write_csv("2.csv", "id,source_file / 2,user_value")
    project.assert_load_fails("'source_file'", "drop", error_type=DefinitionError)
    copy = {"rule": "coalesce", "inputs": ["source_file", "source_file"], "output": "source_source_file"}
    project.define_table(
        "orders", {"files": "landing/orders/2.csv"}, conformance=[copy, {"rule": "drop", "column": "source_file"}]
    )
    project.load_table()
    assert project.select_sorted("source_source_file") == ["user_value"]


def test_edited_mapping_version_zero_triggers_overwrite(project):
    mapping = {"rule": "mapping", "table": "m", "version": 0, "join": {"id": "k"}, "outputs": {"label": "v"}}
    project.define_table("orders", conformance=[mapping])
    for label in ("old", "newer"):
        project.write_file("mappings/m/v0.csv", f"k,v\n1,{label}\n2,{label}\n")
        project.load_table()
        assert project.select_sorted("label") == [label, label]
