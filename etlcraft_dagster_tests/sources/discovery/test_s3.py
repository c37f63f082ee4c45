"""A real S3 server, SeaweedFS, on loopback."""

import gzip
import json
import os
import sys
import uuid
from pathlib import Path

import polars as pl
import pytest

from etlcraft_dagster.errors import DataError, DefinitionError
from etlcraft_dagster.sources import read_file
from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT, require_module, require_program
from etlcraft_dagster_tests.support.file_formats import build_parquet, build_workbook
from etlcraft_dagster_tests.support.processes import find_free_port, start_server

pytestmark = pytest.mark.slow

KEY, SECRET = "tester", "s3cret-of-the-tests"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Yield the server's address and a client."""
    require_module("s3fs")
    import s3fs

    weed = require_program("weed", REPOSITORY_ROOT / ".tools/seaweedfs/bin/weed")
    directory = tmp_path_factory.mktemp("s3")
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{suffix}": find_free_port()
        for part in ("master", "volume", "filer", "s3")
        for suffix in ("", ".grpc")
    }
    options = {
        **{"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "s3.port.iceberg": 0, **ports},
        **{"dir": directory, "s3.config": "s3.json", "filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"},
        **{"master.volumeSizeLimitMB": 8, "volume.max": 200, "master.electionTimeout": "1s"},
    }
    command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    address = f"http://127.0.0.1:{ports['s3.port']}"
    client = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=address, use_listings_cache=False)
    log_path = directory / "log"
    with start_server(
        command, cwd=directory, log_path=log_path, is_ready=lambda: "Start Seaweed S3 API" in log_path.read_text()
    ):
        yield address, client


@pytest.fixture
def put_object(server, project, monkeypatch):
    """Return a function that writes an object to a new bucket, which is the project's `landing`."""
    address, client = server
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    for name, value in {"ENDPOINT_URL": address, "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    bucket = f"b{uuid.uuid4().hex}"
    client.mkdir(bucket)
    project.write_settings(landing=f"s3://{bucket}/drop/")
    return lambda name, content: client.pipe_file(f"{bucket}/drop/{name}", content)


def test_every_format_is_read(source, put_object):
    put_object("in/NO/1 [a].CSV", b"id\n1\n")
    put_object("in/NO/2.jsonl.gz", gzip.compress(b'{"id": 2}\n'))
    put_object("in/SE/10.xlsx", build_workbook(Data=[["id"], [4]]))
    put_object("in/SE/9.parquet", build_parquet(pl.DataFrame({"id": [3]})))
    files = source.list_files(files="in/{land}/*", columns={"id": "long"})
    table = source.project.load_config().get_table("t")
    rows = [row for file in files for batch in read_file(table, file) for row in batch["id", "land"].rows()]
    assert rows == [(1, "NO"), (2, "NO"), (3, "SE"), (4, "SE")]
    assert files[0].name == f"{source.project.load_config().settings.landing}in/NO/1 [a].CSV"


def test_new_and_changed_objects_are_listed_immediately(source, put_object):
    fields = {"files": "**/*.csv", "control_file": "{stem}.ctl"}
    assert source.list_files(**fields) == []
    put_object("a/1.csv", b"id\n1\n")
    assert source.list_files(**fields) == []
    put_object("a/1.ctl", b"{}")
    [before] = source.list_files(**fields)
    with before.control.open() as control:
        assert control.read() == b"{}"
    put_object("a/1.csv", b"id\n2\n")
    [after] = source.list_files(**fields)
    assert (after.size, after.version_token != before.version_token) == (5, True)


def test_run_loads_each_object_once(project, put_object):
    project.define_table("t", {"files": "*.csv"}, load="append")
    put_object("1.csv", b"id\n1\n")
    project.run_cli("run")
    put_object("2.csv", b"id\n2\n")
    project.run_cli("run")
    assert project.query_column("SELECT id FROM shop.t ORDER BY id") == ["1", "2"]


def test_wrong_secret_is_rejected_and_not_shown(source, put_object, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(DataError, match=r"s3://.* cannot be read.*credentials") as raised:
        source.list_files(files="*.csv")
    assert "not-the-secret" not in str(raised.value)


def test_missing_bucket_is_an_error(source, put_object):
    source.project.write_settings(landing="s3://absent/drop")
    with pytest.raises(DataError, match="no bucket 'absent'"):
        source.list_files(files="*.csv")


def test_missing_extra_is_named(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
    source.project.write_settings(landing="s3://bucket")
    with pytest.raises(DefinitionError, match=r'pip install ".\[s3\]"'):
        source.list_files(files="*.csv")


@pytest.fixture
def s3_requests(put_object, monkeypatch):
    """Return the list of the S3 operations that are sent from now on."""
    from aiobotocore.client import AioBaseClient

    operations, make_api_call = [], AioBaseClient._make_api_call

    def record_call(client, operation, parameters):
        operations.append(operation)
        return make_api_call(client, operation, parameters)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", record_call)
    return operations


def test_recursive_pattern_is_listed_with_one_request(source, put_object, s3_requests):
    for day in range(12):
        put_object(f"day={day}/hour=1/1.csv", b"id\n1\n")
    s3_requests.clear()
    files = source.list_files(files="**/*.csv")
    assert [file.fields for file in files] == [{"day": str(day), "hour": "1"} for day in range(12)]
    assert s3_requests == ["ListObjectsV2"]


def test_load_downloads_each_new_object_once(project, put_object, s3_requests):
    project.define_table("t", {"files": "*", "columns": {"id": "long"}}, load="append")
    put_object("1.csv", b"id\n1\n")
    put_object("2.parquet", build_parquet(pl.DataFrame({"id": [2]})))
    project.load_table("t")
    project.load_table("t")
    assert project.query_column("SELECT id FROM shop.t ORDER BY id") == [1, 2]
    assert s3_requests.count("GetObject") == 2


def test_local_copy_is_deleted_with_its_source_file(source, put_object):
    put_object("1.csv", b"id\n1\n")
    [file] = source.list_files(files="*.csv")
    path = Path(file.download())
    assert path.read_bytes() == b"id\n1\n"
    del file
    assert not path.exists()
