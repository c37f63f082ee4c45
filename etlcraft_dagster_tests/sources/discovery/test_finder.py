import os
import pickle
import subprocess
import sys
import time
from datetime import date

import pytest

from etlcraft_dagster.errors import DataError, DefinitionError
from etlcraft_dagster.sources.discovery.patterns import escape_pattern
from etlcraft_dagster_tests.support.project import ProjectFixture
from etlcraft_dagster_tests.support.source import SourceFixture


def list_names(source, pattern, *file_names, **fields):
    for name in file_names:
        source.project.write_file(name, "id\n1\n")
    return [file.name for file in source.list_files(files=pattern, **fields)]


@pytest.mark.parametrize(
    ("pattern", "expected", "others"),
    [
        ("in/*.csv", ["in/2.CSV", "in/10.csv", "in/_a.csv"], ["in/1.csv.gz", "in/.1.csv", "in/~$1.csv", "in/a/1.csv"]),
        ("in/*", ["in/1.csv"], ["in/_SUCCESS", "in/_INFO", "in/2.csv.part", "in/Thumbs.db", "in/a/1.csv"]),
        ("in/**/*.csv", ["in/1.csv", "in/a/b/1.csv"], ["in/_temporary/1.csv", "in/.git/1.csv"]),
        ("./in/", ["in/1.csv"], []),
        ("in/a?[0-9][!x].csv", ["in/ab1y.csv"], ["in/ab1x.csv", "in/Ab1y.csv", "in/abcy.csv"]),
        ("in/*.{csv,tsv}", ["in/1.csv", "in/2.TSV"], ["in/3.json"]),
        ("in [old]/a [1].csv", ["in [old]/a [1].csv"], []),
        (escape_pattern("in/{a}*[?].csv"), ["in/{a}*[?].csv"], ["in/ab?.csv"]),
        ("{day}/{day}.csv", ["1/1.csv"], ["1/2.csv"]),
        ("*", ["a.csv"], ["warehouse.duckdb", "warehouse.duckdb.stoppages", "engine.db", "engine.db-wal"]),
        ("absent/*.csv", [], []),
        ("**/*", ["a.csv"], ["warehouse.duckdb", "warehouse.duckdb.wal", "engine.db-shm", ".dagster/x", "report.html"]),
    ],
)
def test_pattern_selects_data_files(source, pattern, expected, others):
    assert list_names(source, pattern, *others, *reversed(expected)) == expected


def test_project_path_is_not_read_as_a_pattern(tmp_path):
    assert list_names(SourceFixture(ProjectFixture(tmp_path / "Ünï [2026] {x} *")), "*.csv", "1.csv") == ["1.csv"]


def test_symlinked_file_is_listed_once(source):
    root = source.project.root
    for name in ("store/1.csv", "warehouse.duckdb"):
        source.project.write_file(name, "")
    for link, target in {
        "in/a.csv": "store/1.csv",
        "in/b": "store",
        "in/loop": "in",
        "in/c.csv": "warehouse.duckdb",
    }.items():
        source.project.get_path(link).symlink_to(root / target)
    assert list_names(source, "in/**/*.csv") == ["store/1.csv"]


def test_broken_symlink_is_an_error(source):
    source.project.get_path("in/1.csv").symlink_to("gone.csv")
    with pytest.raises(DataError, match=r"gone\.csv: cannot be read"):
        list_names(source, "in/*.csv")


def test_landing_may_be_outside_the_project(tmp_path):
    source = SourceFixture(ProjectFixture(tmp_path / "project"))
    source.project.write_settings(landing="../drop")
    assert list_names(source, "*.csv", "../drop/1.csv") == ["../drop/1.csv"]
    source.project.write_settings(landing=str(tmp_path / "drop"))
    assert list_names(source, "*.csv") == [f"{tmp_path}/drop/1.csv"]


def test_captures_become_columns(source):
    fields = {"files": "landing/t/{land}/orders_{day}.csv", "columns": {"day": "date"}}
    name = "NO/orders_2026-03-25.csv"
    assert source.read_columns("id\n1\n", name, **fields) == {"id": ["1"], "land": ["NO"], "day": [date(2026, 3, 25)]}
    assert source.read_columns("id,land\n1,NO\n", name, **fields)["land"] == ["NO"]
    assert "its path says that 'land' is 'NO'" in source.get_read_error("id,land\n1,SE\n", name, **fields)


def test_data_file_waits_for_its_control_file(source):
    list_names(source, "in/*", "in/1.csv.gz", "in/1.CTL", "in/2.csv", "in/3.ctl")
    [file] = source.list_files(files="in/*", control_file="{stem}.ctl")
    assert (file.name, file.control.name) == ("in/1.csv.gz", "in/1.CTL")
    assert pickle.loads(pickle.dumps(file)) == file


def test_info_file_applies_to_its_directory(source):
    list_names(source, "in/*/*", "in/a/1.csv", "in/a/_INFO", "in/b/1.csv")
    assert [file.control and file.control.name for file in source.list_files(files="in/*/*")] == ["in/a/_INFO", None]


@pytest.mark.parametrize(
    "fields",
    [
        {"files": "s3://b/*.csv"},
        {"control_file": "{steam}.ctl"},
        {"separator": ";;"},
        {"header": 0},
        {"header": True},
        {"header": False},
        {"quote": "ab"},
        {"escape": "n"},
        {"skip_footer": -1},
        {"lookback": "1d"},
        {"columns": {"a": {"type": "long", "aliases": "B"}, "b": "long"}},
        {"encoding": "rot13"},
    ],
)
def test_invalid_setting_error_has_its_line(source, fields):
    with pytest.raises(DefinitionError, match=r"tables/t.yaml:\d+"):
        source.list_files(**fields)


def test_version_token_changes_with_equal_size_and_mtime(source):
    path = source.project.write_input_file("t/1.csv", "a")
    [before], status = source.list_files(), path.stat()
    time.sleep(0.02)
    path.write_text("b\n")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert source.list_files()[0].version_token != before.version_token


def test_each_directory_is_listed_once(source, monkeypatch):
    listed, scandir = [], os.scandir
    names = [f"in/{number}.{extension}" for number in range(500) for extension in ("csv", "ctl")]
    monkeypatch.setattr(os, "scandir", lambda directory: listed.append(str(directory)) or scandir(directory))
    assert list_names(source, "in/*.csv", *names, control_file="{stem}.ctl") == names[::2]
    assert listed.count(f"{source.project.root}/in") == 1


def test_importing_sources_imports_no_heavy_library():
    script = "import sys, etlcraft_dagster.sources; assert not {'polars', 'pyarrow', 'sqlalchemy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_spark_output_is_not_listed(source):
    source.project.define_table("big", engine="spark")
    assert list_names(source, "**/*.parquet", "in/1.parquet", "spark/shop/big/1.parquet") == ["in/1.parquet"]


@pytest.mark.parametrize("pattern", ["**/*.csv", "*/*/*.csv", "city={city}/year=*/*.csv", "city=*/year={year}/*.csv"])
@pytest.mark.parametrize(
    ("raw", "city"), [("New%20York", "New York"), ("a%2Fb+%C3%B8", "a/b+ø"), ("__HIVE_DEFAULT_PARTITION__", None)]
)
def test_hive_directories_become_decoded_columns(source, pattern, raw, city):
    fields = {"files": f"landing/t/{pattern}", "columns": {"year": "long"}}
    columns = source.read_columns("id\n1\n", f"city={raw}/year=2026/1.csv", **fields)
    assert columns == {"id": ["1"], "city": [city], "year": [2026]}


def test_literal_hive_directory_is_no_column(source):
    assert source.read_columns("id\n1\n", "city=Oslo/1.csv") == {"id": ["1"]}


@pytest.mark.parametrize("pattern", ["in/**/*.parquet", "in/t/data/*.parquet", "in/*/data/1.parquet"])
@pytest.mark.parametrize(
    ("log_file", "table_format"), [("_delta_log/0.json", "Delta Lake"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_table_format_directory_is_rejected(source, pattern, log_file, table_format):
    with pytest.raises(DataError, match=f"^in/t: .*{table_format}"):
        list_names(source, pattern, "in/t/data/1.parquet", f"in/t/{log_file}")


def test_ordinary_metadata_directory_is_accepted(source):
    assert list_names(source, "in/*.csv", "in/1.csv", "in/metadata/notes.json") == ["in/1.csv"]
