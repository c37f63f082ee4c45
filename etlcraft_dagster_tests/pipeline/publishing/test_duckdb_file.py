import os
import subprocess
import sys
from contextlib import contextmanager

import duckdb
import pytest

from etlcraft_dagster_tests.pipeline.publishing.helpers import TargetFixture
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT, require_path


@pytest.fixture
def target(project):
    project.define_orders(NEGATIVE_RULE, load="append")
    return TargetFixture(project)


@contextmanager
def open_in_subprocess(path, sql):
    """Execute `sql` in `path` from another process, which keeps the file open for writing during the block."""
    script = "import duckdb, os, sys; c = duckdb.connect(sys.argv[1]); c.execute(sys.argv[2]); print(flush=True); "
    command = [sys.executable, "-c", f"{script}sys.stdin.read(); os._exit(0)", path, sql]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield


def test_duckdb_1_4_reads_created_and_updated_file(project, target):
    client_directory = require_path(REPOSITORY_ROOT / ".tools/duckdb-1.4")
    columns = """1::VARIANT AS variant, [row(1, 2)] AS tuples, repeat('text', range % 9) AS string, range / 7 AS ratio,
        {'at': '2026-01-02 03:04:05.123456789+01'::TIMESTAMPTZ_NS} AS nested"""
    project.define_table("types", {"external": True})
    project.replace_table(f"SELECT {columns} FROM range(200000)", "types")
    target.configure(tables=["orders", "types"])
    for file_name, content in (("1.csv", "id,amount / 1,-1 / 2,2"), ("2.csv", "id,amount / 3,3")):
        project.write_csv(file_name, content)
        project.evaluate_rules(pipeline_run_id=project.load_tables("orders"))
        target.publish()
    script = """import duckdb
connection = duckdb.connect("published.duckdb", read_only=True)
print(duckdb.__version__[:3], connection.sql('''SELECT (SELECT sum(id) FROM shop.orders), (SELECT key FROM audit.flags),
    count(DISTINCT types), min(nested.at)::VARCHAR FROM shop.types''').fetchall())"""
    env = os.environ | {"PYTHONPATH": str(client_directory)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=project.root, env=env, text=True)
    assert output == "1.4 [(5, '1', 200000, '2026-01-02 02:04:05.123456789')]\n"


def test_unchanged_file_is_not_replaced(project, target):
    target.load_and_publish("1.csv", "id,amount / 1,-1 / 2,2")
    before = target.path.stat()
    project.load_and_evaluate(force=True)
    assert "no table changed" in target.publish()
    assert (target.path.stat().st_ino, target.path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_client_with_write_lock_does_not_block_and_keeps_its_table(target):
    target.load_and_publish("1.csv", "id,amount / 1,1")
    target.path.chmod(0o640)
    with open_in_subprocess(target.path, "CREATE TABLE shop.notes AS SELECT 7 AS id"):
        assert "no table changed" in target.publish()
        target.load_and_publish("2.csv", "id,amount / 2,2")
    assert (target.select_ids(), target.select_ids("notes")) == ([1, 2], [7])
    assert target.path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("content", [b"", b"id\n1\n", None])
def test_file_of_another_program_is_not_replaced(project, target, content):
    if content is None:
        duckdb.connect(target.path).execute("CREATE SCHEMA audit; CREATE TABLE audit.flags (id INT)").close()
    else:
        target.path.write_bytes(content)
    original_content = target.path.read_bytes()
    project.write_csv("1.csv", "id,amount / 1,1")
    project.load_and_evaluate()
    assert "etlcraft did not create this file" in target.publish(exit_code=1)
    assert target.path.read_bytes() == original_content


def test_table_removed_from_target_is_dropped(target):
    target.load_and_publish("1.csv", "id,amount / 1,1")
    target.configure(tables=[])
    target.publish()
    assert target.execute_sql("SELECT table_name FROM duckdb_tables()") == [("flags",)]


def test_unwritable_path_is_reported(project, target):
    target.load_and_publish("1.csv", "id,amount / 1,1")
    target.configure(path="etlcraft.yaml/published.duckdb")
    assert "Check the path" in target.publish(exit_code=1)
