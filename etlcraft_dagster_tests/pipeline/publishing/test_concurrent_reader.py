"""A reader queries both types of target in a loop. ETLCRAFT_PUBLISH_ROUNDS sets the number of runs and of kills."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from etlcraft_dagster_tests.pipeline.publishing.helpers import TargetFixture
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.processes import wait_until

ROUND_COUNT = int(os.environ.get("ETLCRAFT_PUBLISH_ROUNDS", "2"))
ROW_COUNT = 20_000
STATE_QUERY = """SELECT min(amount), max(amount), count(*), (SELECT max(id) FROM shop.versions),
    (SELECT max(key::int) FROM audit.flags) FROM shop.orders"""


def write_version(project, version):
    """Write files in which each table, and the key of the one flag, identify `version`."""
    rows = (f"{-index},{version}" for index in range(ROW_COUNT))
    project.write_input_file("orders/all.csv", "id,amount", f"{version},-1", *rows)
    project.write_csv("all.csv", f"id / {version}", "versions")


def read_versions(target, stop_event):
    """Query `target` until `stop_event` is set and once more, and return the versions. Fail on a partial state."""
    versions, is_last_query = [], False
    while not is_last_query:
        is_last_query = stop_event.wait(0.02)
        [state] = target.execute_sql(STATE_QUERY)
        versions.append(version := state[0])
        assert state == (version, version, ROW_COUNT, version, version)
    return versions


@pytest.mark.slow
@pytest.mark.timeout(450 * ROUND_COUNT)
def test_reader_gets_no_error_or_partial_state_through_runs_and_kills(project, postgres_url):
    targets = [TargetFixture(project), TargetFixture(project, postgres_url)]
    settings = [{"path": "published.duckdb"}, {"connection": "reporting"}]
    project.write_settings(connections={"reporting": postgres_url}, publish=settings)
    project.define_orders(NEGATIVE_RULE)
    project.define_table("versions", {"columns": {"id": "long"}})
    write_version(project, 1)
    project.run_cli("run")
    rng, stop_event = random.Random(0), Event()
    scratch_directories = [project.root / ".published.duckdb.etlcraft", project.root / "warehouse.duckdb.publish/spool"]
    with ThreadPoolExecutor() as executor:
        readers = [executor.submit(read_versions, target, stop_event) for target in targets]
        try:
            for round_index in range(ROUND_COUNT):
                write_version(project, 2 * round_index + 2)
                directory = scratch_directories[round_index % 2]
                with project.start_program("etlcraft", "run") as process:
                    wait_until(
                        lambda: process.poll() is not None or any(directory.glob("*")),  # noqa: B023
                        interval_seconds=0.002,
                    )
                    time.sleep(rng.uniform(0, 0.2) * (round_index > 1))
                    process.kill()
                write_version(project, 2 * round_index + 3)
                project.run_cli("run")
        finally:
            stop_event.set()
    for reader in readers:
        versions = reader.result()
        assert versions == sorted(versions)
        assert set(range(3, 2 * ROUND_COUNT + 2, 2)) <= set(versions)
    assert not any(directory.exists() for directory in scratch_directories)


def test_reader_with_header_of_previous_file_gets_previous_version(project):
    """DuckDB opens a path twice, so a rename in between gives it the old header and the new file's blocks."""
    target, header_size = TargetFixture(project), 3 * 4096
    target.configure()
    project.define_orders(NEGATIVE_RULE)
    project.define_table("versions", {"columns": {"id": "long"}})
    for version in range(1, 6):
        old_content = target.path.read_bytes() if version > 1 else None
        write_version(project, version)
        project.load_and_evaluate()
        target.publish()
        if old_content:
            new_content, previous = target.path.read_bytes(), version - 1
            target.path.write_bytes(old_content[:header_size] + new_content[header_size:])
            assert target.execute_sql(STATE_QUERY) == [(previous, previous, ROW_COUNT, previous, previous)]
            target.path.write_bytes(new_content)
