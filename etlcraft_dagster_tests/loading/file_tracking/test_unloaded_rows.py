import hashlib

import pytest

MODES = ["overwrite", "append", "scd1", "scd2"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["2.csv", "3.csv"])
def test_unloaded_rows_stay_unloaded_in_other_bytes_and_wider_types(project, mode, name):
    project.define_table("orders", {"columns": {"v": "integer", "day": "date"}}, key="id", load=mode)
    project.write_csv("1.csv", "id,v,day / 1,1,2026-01-01")
    project.write_csv("2.csv", "id,v,day / 2,20,2026-01-01 / 3,,")
    project.load_table()
    project.get_path("landing/orders/2.csv").unlink()
    project.unload_file("2.csv")
    columns = {"v": "decimal(14,2)", "day": "timestamp", "note": {"type": "string", "optional": True}}
    project.define_table("orders", {"columns": columns}, key="id", load=mode)
    project.write_file(f"landing/orders/{name}", b"V;id;day\r\n;3;\r\n20;2;2026-01-01\r\n")
    project.write_csv("4.csv", "id,v,day / 4,20,2026-01-01 / 5,,")
    assert "rows of landing/orders/2.csv, which was unloaded" in project.load_table().warnings[0]
    assert project.select_sorted() == ["1", "4", "5"]
    assert project.load_table(reload=True).total_rows == 3
    project.write_csv("5.csv", "id,v,day / 2,21,2026-01-01 / 3,,")
    assert project.load_table().total_rows == 5


def test_unloaded_snapshot_is_recognized_although_it_changed_one_row(project):
    project.define_table("orders", key="id", load="scd1")
    project.write_csv("1.csv", "id,v / 1,a / 2,a")
    project.write_csv("2.csv", "id,v / 1,a / 2,wrong")
    project.load_table()
    project.unload_file("2.csv")
    project.write_csv("2.csv", "id,v / 2,wrong / 1,a")
    project.load_table()
    assert project.select_sorted("v") == ["a", "a"]


def test_stored_digest_has_a_fixed_value(project):
    """Stored digests must survive upgrades of DuckDB, so this value never changes."""
    columns = {"n": "long", "x": "double", "d": "decimal(9,2)", "t": "timestamp", "b": "boolean"}
    project.define_table("orders", {"columns": columns}, load="append")
    project.write_csv("1.csv", "s,n,x,d,t,b / é,10,0.5,1.50,2026-01-02 03:04:05,true")
    project.load_table()
    project.unload_file("1.csv")
    text = 'b"true"d"1.5"n"10"s"é"t"2026-01-02 03:04:05"x"0.5"[]'
    expected = int.from_bytes(hashlib.md5(text.encode(), usedforsecurity=False).digest(), "little") >> 32
    assert project.query_column("SELECT ROWS_DIGEST FROM audit.AUD_LOADS WHERE ACTION = 'unload'") == [f"1:{expected}"]
