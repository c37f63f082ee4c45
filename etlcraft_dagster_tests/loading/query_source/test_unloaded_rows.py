import pytest


def define_copy(project, name, sql):
    project.define_table(name, {"sql": sql, "cursor": "id"}, load="append")


@pytest.fixture(autouse=True)
def input_files(project):
    project.define_table("orders", {"columns": {"id": "long"}}, load="append")
    project.write_csv("1.csv", "id / 1 / 2 / 3")


def test_unload_names_copies_and_allows_their_reload(project):
    define_copy(project, "early", "FROM shop.orders")
    define_copy(project, "doubled", "SELECT id, unnest([1, 2]) AS part FROM shop.orders")
    define_copy(project, "indirect", "FROM shop.doubled")
    project.load_tables("orders", "early")
    project.write_csv("2.csv", "id / 9")
    project.load_tables("orders", "doubled", "indirect")
    warnings = project.unload_file("2.csv").warnings
    assert sorted(warning.split()[0] for warning in warnings) == ["shop.doubled", "shop.indirect"]
    assert [project.load_table(name, reload=True).total_rows for name in ("doubled", "indirect")] == [6, 6]


def test_reload_that_loses_other_rows_is_rejected(project):
    define_copy(project, "copy", "FROM shop.orders")
    project.write_csv("2.csv", "id / 9")
    project.load_tables("orders", "copy")
    assert "--reload shop.copy" in project.invoke_cli(
        "unload", "shop.orders", "landing/orders/2.csv", "--reason", "bad"
    )
    define_copy(project, "copy", "FROM shop.orders WHERE id > 1")
    project.assert_load_fails("2 of its 4 rows", table="copy", reload=True)
    define_copy(project, "copy", "FROM shop.orders")
    assert project.load_table("copy", reload=True).total_rows == 3
    define_copy(project, "copy", "FROM shop.orders WHERE id > 1")
    project.assert_load_fails("1 of its 3 rows", table="copy", reload=True)
