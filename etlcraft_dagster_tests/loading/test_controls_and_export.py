import json

import polars as pl
import pytest

from etlcraft_dagster.errors import DataError, DefinitionError
from etlcraft_dagster.loading import export_table
from etlcraft_dagster.warehouse import connect
from etlcraft_dagster_tests.support.file_formats import build_info_file

AMOUNTS = {"columns": {"amount": "long"}}
NEGATION = [{"rule": "negation", "input": "amount", "output": "owed", "control_measure": True}]


def export_orders(project, directory):
    config = project.load_config()
    with connect(config, read_only=True) as connection:
        return export_table(connection, config.get_table("orders"), project.root / directory)


@pytest.mark.parametrize("mode", ["overwrite", "append", "scd1"])
def test_info_file_covers_whole_directory_and_mismatch_rolls_back(project, mode):
    project.define_table("orders", AMOUNTS, key="id", load=mode, conformance=NEGATION)
    project.write_csv("1.csv", "id,amount / 1,5")
    project.write_csv("_INFO", build_info_file(5))
    project.load_table()
    project.write_csv("2.csv", "id,amount / 2,7")
    project.assert_load_fails("total", "12", "5")
    assert project.select_sorted() == ["1"]
    project.write_csv("_INFO", build_info_file(12))
    project.load_table()
    measured = "SELECT PIPELINE_RUN_ID, EXPECTED_VALUE, MEASURED_VALUE, count(*) FROM audit.AUD_CONTROL_MEASURES"
    assert project.query_rows(f"{measured} GROUP BY ALL ORDER BY ALL") == [(1, "5", "5", 3), (3, "12", "12", 3)]


def test_file_is_loaded_only_with_its_control_file(project):
    project.define_table("orders", {**AMOUNTS, "control_file": "{stem}.ctl"}, load="append")
    for name in "123":
        project.write_csv(f"{name}.csv", f"amount / {name}")
    project.write_csv("1.ctl", build_info_file(1))
    project.write_csv("2.ctl", build_info_file(2))
    assert project.load_table().total_rows == 2
    joined = "audit.AUD_CONTROL_MEASURES JOIN audit.AUD_LOADS USING (LOAD_ID)"
    measured = f"SELECT DISTINCT SOURCE_FILE[-5:], MEASURED_VALUE FROM {joined}"
    assert sorted(project.query_rows(measured)) == [("1.csv", "1"), ("2.csv", "2")]


def test_export_contains_checkpoints_and_can_be_loaded(project):
    project.define_table("orders", AMOUNTS, conformance=NEGATION)
    project.write_csv("1.csv", "id,amount / 1,5 / 2,7 / 3,x")
    project.write_csv("_INFO", build_info_file(12))
    project.load_table()
    assert export_orders(project, "landing/copy") == export_orders(project, "landing/copy") == 3
    info_file = json.loads(project.get_path("landing/copy/_INFO").read_text())
    assert info_file["metadata"]["sourceApplication"] == "till"
    names = ["Source", "Conformance - Start", "Conformance (0) - owed", "Conformance - End", "Export"]
    assert [checkpoint["name"] for checkpoint in info_file["checkpoints"]] == names
    project.define_table("copy")
    project.load_table("copy")
    assert project.select_sorted("id, owed, errCol", "copy") == project.select_sorted("id, owed, errCol")


def test_export_overwrites_only_earlier_export(project):
    project.define_table("orders")
    project.write_csv("1.csv", "id / 1")
    project.load_table()
    pl.DataFrame({"a": [1]}).write_parquet(project.get_path("out/part-00000.parquet"))
    with pytest.raises(DefinitionError, match="other files"):
        export_orders(project, "out")


def test_export_command_writes_view_with_record_count(project):
    project.define_table("orders", key="id", load="scd2")
    project.write_csv("1.jsonl", '{"id": 1, "v": "a", "never": null}')
    project.write_csv("2.jsonl", '{"id": 1, "v": "b", "never": null}')
    project.load_table()
    assert "Wrote 1 rows" in project.run_cli("export", "shop.orders_current", "o'ut")
    assert pl.read_parquet(project.root / "o'ut/*.parquet")["v"].to_list() == ["b"]
    [checkpoint] = json.loads(project.get_path("o'ut/_INFO").read_text())["checkpoints"]
    assert [control["controlValue"] for control in checkpoint["controls"]] == ["1"]


def test_export_preserves_128_bit_integers(project):
    value = 2**100 + 1
    sql = f"SELECT {value}::HUGEINT AS total, [{{'n': {value}::UHUGEINT}}] AS nested"
    project.define_table("orders", {"sql": sql})
    project.load_table()
    export_orders(project, "out")
    assert pl.read_parquet(project.root / "out/*.parquet").select("total", "nested").row(0) == (value, [{"n": value}])


def test_export_rejects_integer_over_38_digits(project):
    project.define_table("orders", {"sql": f"SELECT {10**38}::HUGEINT AS total"})
    project.load_table()
    with pytest.raises(DataError, match="38 digits"):
        export_orders(project, "out")
    assert list((project.root / "out").iterdir()) == []
