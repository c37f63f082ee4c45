import pytest

from etlcraft_dagster.errors import DataError, DefinitionError

UPPERCASE_RULES = [{"rule": "uppercase", "input": "v", "output": "big"}]


def load_two_files(project, mode, **fields):
    project.define_table("orders", key="id", load=mode, **fields)
    for name, content in (("1.csv", "id,v / 1,a / 2,a"), ("2.csv", "id,v / 1,b")):
        project.write_csv(name, content)
        project.load_table()


def test_stale_loads_are_reported_until_reload(project):
    load_two_files(project, "scd2")
    history = project.select_sorted("id, VALID_FROM, VALID_TO")
    project.define_table("orders", key="id", load="scd2", conformance=UPPERCASE_RULES)
    assert "2 of the 2 loads" in project.load_table().warnings[0]
    assert project.load_table(reload=True).warnings == ()
    assert project.select_sorted("big") == ["A", "A", "B"]
    assert project.select_sorted("id, VALID_FROM, VALID_TO") == history
    assert project.query_column("SELECT sum(ROWS_ADDED - ROWS_REMOVED) FROM audit.AUD_LOADS") == [3]


def test_newer_mapping_version_gives_warning(project):
    project.write_file("mappings/m/v1.csv", "k,x\na,1\n")
    rule = {"rule": "mapping", "table": "m", "version": "latest", "join": {"v": "k"}, "outputs": {"x": "x"}}
    load_two_files(project, "append", conformance=[rule])
    assert project.query_column("SELECT DISTINCT MAPPING_VERSIONS FROM audit.AUD_LOADS") == ['{"m": 1}']
    project.write_file("mappings/m/v2.csv", "k,x\na,2\n")
    assert "--reload shop.orders" in project.load_table().warnings[0]


@pytest.mark.parametrize("mode", ["append", "scd1", "scd2"])
def test_reload_requires_every_loaded_file(project, mode):
    load_two_files(project, mode)
    project.get_path("landing/orders/1.csv").unlink()
    project.assert_load_fails("landing/orders/1.csv", "gone", reload=True)
    project.query_rows("DROP TABLE shop.orders")
    assert project.load_table().total_rows == 1


@pytest.mark.parametrize("mode", ["append", "scd2"])
def test_reload_accepts_renamed_and_extended_files(project, mode):
    load_two_files(project, mode)
    project.get_path("landing/orders/1.csv").rename(project.get_path("landing/orders/0.csv"))
    project.write_csv("2.csv", "id,v / 1,b / 3,c")
    assert project.load_table(reload=True).total_rows == 4


@pytest.mark.parametrize("mode", ["append", "scd1", "scd2"])
def test_reload_rejects_loss_of_earlier_file_content(project, mode):
    load_two_files(project, mode)
    project.write_csv("2.csv", "id,v / 3,c")
    project.write_csv("1.csv", "id,v / 4,c")
    project.assert_load_fails("2.csv", reload=True)


def test_reload_accepts_correction_of_older_file(project):
    load_two_files(project, "scd2")
    project.write_csv("1.csv", "id,v / 1,corrected")
    project.load_table(reload=True)
    assert project.select_sorted("v, ACTIVE_FLAG") == [("b", "Y"), ("corrected", "N")]


def test_scd1_reload_accepts_resent_file_with_every_key(project):
    project.define_table("orders", key="id", load="scd1")
    for content in ("id,v / 1,a", "id,v / 1,b / 2,b"):
        project.write_csv("today.csv", content)
        project.load_table()
    assert project.load_table(reload=True).total_rows == 2


@pytest.mark.parametrize("mode", ["overwrite", "append", "scd1", "scd2"])
def test_unloaded_content_is_skipped_under_any_name_until_changed(project, mode):
    load_two_files(project, mode)
    project.unload_file("2.csv")
    assert project.select_sorted("id, v") == [("1", "a"), ("2", "a")]
    project.write_csv("3.csv", "id,v / 1,b")
    assert "2.csv, which was unloaded" in project.load_table().warnings[0]
    assert project.load_table(reload=True).total_rows == 2
    project.write_csv("2.csv", "id,v / 1,corrected")
    project.load_table()
    assert "corrected" in project.select_sorted("v")
    assert project.query_column("SELECT REASON FROM audit.AUD_LOADS WHERE ACTION = 'unload'") == ["wrong"]


@pytest.mark.parametrize("mode", ["overwrite", "append", "scd2"])
def test_unload_works_for_every_load_even_without_its_file(project, mode):
    load_two_files(project, mode)
    project.get_path("landing/orders/2.csv").unlink()
    project.unload_file("2.csv")
    project.unload_file("1.csv")
    assert (project.load_table().total_rows, project.select_sorted()) == (0, [])
    assert project.query_column("SELECT sum(ROWS_ADDED - ROWS_REMOVED) FROM audit.AUD_LOADS") == [0]


def test_unload_of_merge_rejects_loss_of_other_history(project):
    load_two_files(project, "scd2")
    project.get_path("landing/orders/1.csv").unlink()
    with pytest.raises(DataError, match=r"1\.csv"):
        project.unload_file("2.csv")
    assert len(project.select_sorted()) == 3


def test_unload_of_unknown_file_raises_definition_error(project):
    load_two_files(project, "append")
    with pytest.raises(DefinitionError, match="Did you mean"):
        project.unload_file("2.cvs")


def test_unload_command_clears_flags_of_removed_rows(project):
    project.define_table("orders", key="id", load="append", rules=[{"name": "bad", "broken_when": "t.v = 'bad'"}])
    project.write_csv("1.csv", "id,v / 1,good")
    project.write_csv("2.csv", "id,v / 2,bad")
    project.load_table()
    project.evaluate_rules()
    assert "Flags cleared: 1" in project.run_cli("unload", "orders", "landing/orders/2.csv", "--reason", "a test file")
    assert (project.select_sorted(table="orders_clean"), project.get_open_flags()) == (["1"], [])


def test_scd1_snapshot_reload_requires_last_file(project):
    load_two_files(project, "scd1", missing_keys="close")
    last = project.get_path("landing/orders/2.csv").rename(project.get_path("2.csv"))
    project.assert_load_fails("2.csv", "gone", reload=True)
    last.rename(project.get_path("landing/orders/2.csv"))
    project.get_path("landing/orders/1.csv").unlink()
    project.load_table(reload=True)
    assert project.select_sorted("v") == ["b"]


@pytest.mark.parametrize("mode", ["scd1", "scd2"])
def test_unload_and_reload_of_merge_follow_order_of_loading(project, mode):
    project.define_table("orders", key="id", load=mode)
    for month, row in (("jan", "1,a"), ("feb", "1,b"), ("mar", "9,z")):
        project.write_csv(f"{month}.csv", f"id,v / {row}")
        project.load_table()
    expected = project.select_sorted("*")[:-1]
    project.unload_file("mar.csv")
    assert project.select_sorted("*") == expected
    project.load_table(reload=True)
    assert project.select_sorted("v") == [row[1] for row in expected]


def test_unload_of_merge_rejects_change_of_other_keys(project):
    load_two_files(project, "scd2")
    project.define_table("orders", key="id", load="scd2", conformance=UPPERCASE_RULES)
    with pytest.raises(DataError, match="did not write"):
        project.unload_file("2.csv")
    project.load_table(reload=True)
    assert project.unload_file("2.csv").total_rows == 2


def test_unload_of_merge_requires_later_file_that_changed_nothing(project):
    load_two_files(project, "scd1")
    path = project.write_csv("3.csv", "v,id / b,1")
    project.load_table()
    path.unlink()
    with pytest.raises(DataError, match=r"3\.csv"):
        project.unload_file("2.csv")


def test_reload_requires_file_that_gained_rows_through_unload(project):
    project.define_table("orders", key="id", load="scd1")
    project.write_csv("1.csv", "id / 1")
    project.write_csv("2.csv", "id / 2 / 3")
    path = project.write_csv("3.csv", "id / 2")
    project.load_table()
    project.unload_file("2.csv")
    path.unlink()
    project.assert_load_fails("3.csv", "would lose", reload=True)
