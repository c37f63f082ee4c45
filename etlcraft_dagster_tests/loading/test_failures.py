"""Loads under SIGKILL, SIGINT, a full disk, and files that change while they are read."""

import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tarfile
import time

import polars as pl
import pytest

from etlcraft_dagster import cli, load_project
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources import FileReader
from etlcraft_dagster.warehouse import connection
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT

KILL_COUNT = int(os.environ.get("ETLCRAFT_KILLS", "5"))
KILLS_PER_PROJECT = 20
ARCHIVE_PATH = REPOSITORY_ROOT / "etlcraft_dagster_tests/releases/0.1.0-25cc151.tar.xz"
MODES = ("overwrite", "append", "scd1", "scd2")

# For "sigint", the process signals itself from the progress callback, which runs while DuckDB consumes the stream.
LOAD_SCRIPT = """if True:
    import os, resource, signal, sys
    from etlcraft_dagster import EtlcraftError, load_project, loading, warehouse
    from etlcraft_dagster.loading import batch_pipeline

    batch_pipeline._PROGRESS_INTERVAL_SECONDS = 0
    progress_messages = []

    def handle_progress(message):
        progress_messages.append(message)
        if sys.argv[1] == "sigint" and len(progress_messages) == 2:
            os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    project = load_project()
    if sys.argv[1] == "full disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))
    try:
        with warehouse.connect(project) as connection:
            options = {"pipeline_run_id": 9, "conf": {}, "on_progress": handle_progress}
            loading.load_table(project, project.tables[0], connection, **options)
    except RuntimeError as error:  # DuckDB raises this in place of KeyboardInterrupt if it sees the signal first
        sys.exit("KeyboardInterrupt" if str(error) == "Query interrupted" else repr(error))
    except (EtlcraftError, KeyboardInterrupt) as error:
        sys.exit(f"{type(error).__name__}: {error}")
"""


def write_parquet_file(project, index, row_count=4000):
    """Write a file that shares half its keys with the previous one. A tenth change, and some become negative."""
    first_id = index * row_count // 2
    ids = pl.int_range(first_id, first_id + row_count)
    is_negative = (ids % 70 == 0) | ((ids % 110 == 0) & (ids < first_id + row_count // 2))
    amount = pl.when(is_negative).then(-1 - index).when(ids % 10 == 0).then(index).otherwise(ids)
    pl.select(id=ids, amount=amount).write_parquet(project.get_path(f"landing/orders/{index}.parquet"))


def get_warehouse_state(project):
    checksums = {mode: project.select_sorted("count(*), sum(hash(id, amount, SOURCE_FILE))", mode) for mode in MODES}
    clean_counts = {mode: project.select_sorted("count(*)", f"{mode}_clean") for mode in MODES}
    # The view hides a key only in the runs that loaded a violating row, and kills change which run loads a file.
    assert clean_counts.pop("append") == project.query_column("""
        SELECT count(*) FROM (FROM shop.append QUALIFY min(amount) OVER (PARTITION BY id, PIPELINE_RUN_ID) >= 0)
    """)
    flags = project.query_rows("SELECT target_table, key, cleared_at FROM audit.flags ORDER BY ALL")
    return checksums, clean_counts, flags


def run_in_directory(directory):
    os.chdir(directory)
    cli.main(["run"])


def migrate_warehouse(directory):
    with connection.connect(load_project(directory)):
        pass


def run_pipeline(project, timeout=None, target=run_in_directory):
    """Call `target`, by default `etlcraft run`, and return its duration, or None if killed at `timeout`."""
    context = multiprocessing.get_context("forkserver")
    # Preloading makes the kills hit the run itself, not its imports.
    context.set_forkserver_preload(["dagster", "sqlalchemy", "sqlglot", "alembic.command", __name__])
    process = context.Process(target=target, args=(project.root,))
    process.start()
    start_time = time.monotonic()
    process.join(timeout)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return None if process.exitcode else time.monotonic() - start_time


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(0, KILL_COUNT, KILLS_PER_PROJECT))
def test_killed_runs_reach_same_state_as_uninterrupted_runs(project, create_project, seed):
    """Set ETLCRAFT_KILLS for more kills."""
    baseline, rng = create_project(), random.Random(seed)
    for fixture in (project, baseline):
        for mode in MODES:
            fixture.define_table(
                mode,
                {"files": "landing/orders/*", "repeated_files": "skip"},
                key="id",
                load=mode,
                rules=[NEGATIVE_RULE],
            )
        write_parquet_file(fixture, 0)
    full_duration, kill_count, file_indexes = run_pipeline(baseline), 0, itertools.count(1)
    while kill_count < min(KILL_COUNT - seed, KILLS_PER_PROJECT):
        index = next(file_indexes)
        for fixture in (project, baseline):
            write_parquet_file(fixture, index)
        if duration := run_pipeline(project, full_duration * rng.random()):
            full_duration = duration
        else:
            kill_count += 1
    run_pipeline(project)
    for mode in MODES:
        baseline.load_table(mode, run_id=99)
        baseline.evaluate_rules(f"shop.{mode}", force=True)
    assert get_warehouse_state(project) == get_warehouse_state(baseline)


@pytest.mark.slow
def test_killed_migrations_reach_same_state_as_uninterrupted_migration(create_project):
    """Make a quarter of ETLCRAFT_KILLS kills, each in a new copy of the released version's warehouse."""

    def extract_project():
        project = create_project()
        with tarfile.open(ARCHIVE_PATH) as archive:
            archive.extractall(project.root, filter="data")
        return project

    def read_state(project):
        names = project.query_column("SELECT schema_name || '.' || table_name FROM duckdb_tables()")
        row_counts = {name: project.query_rows(f"SELECT count(*) FROM {name}") for name in names}
        relations = ("shop.orders_clean", "shop.customers", "audit.flags", "audit.waivers", "audit.AUD_LOADS")
        return row_counts, [project.query_column(f"SELECT t::VARCHAR FROM {name} t ORDER BY 1") for name in relations]

    baseline, rng, kill_count = extract_project(), random.Random(0), 0
    full_duration = run_pipeline(baseline, target=migrate_warehouse)
    while kill_count < KILL_COUNT / 4:
        project = extract_project()
        duration = run_pipeline(project, full_duration * rng.random(), migrate_warehouse)
        full_duration, kill_count = duration or full_duration, kill_count + (duration is None)
        migrate_warehouse(project.root)
        assert read_state(project) == read_state(baseline)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["append", "scd2"])
@pytest.mark.parametrize(("failure", "expected_output"), [("full disk", "space"), ("sigint", "KeyboardInterrupt")])
def test_interrupted_load_keeps_table_and_reports_reason(project, mode, failure, expected_output):
    project.define_table("orders", key="id", load=mode)
    write_parquet_file(project, 0, row_count=10)
    project.load_table()
    write_parquet_file(project, 1, row_count=1_000_000)
    command = [sys.executable, "-c", LOAD_SCRIPT, failure]
    output = subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=False).stderr
    assert expected_output in output and "Traceback" not in output, output
    assert project.select_sorted("count(*)") == [10]
    assert project.load_table().total_rows == 1_000_010


def patch_reader(monkeypatch, after_batch):
    def read_batches(reader, original=FileReader.read_batches):
        for batch in original(reader):
            yield batch
            after_batch()

    monkeypatch.setattr(FileReader, "read_batches", read_batches)


def test_file_extended_during_read_is_read_again(project, monkeypatch):
    project.define_table("orders", load="append")
    project.write_csv("1.csv", "id / 1")
    contents = iter(["id / 1 / 2"])
    patch_reader(monkeypatch, lambda: (content := next(contents, None)) and project.write_csv("1.csv", content))
    project.load_table()
    assert (project.select_sorted(), project.load_table().rows_loaded) == (["1", "2"], 0)


def test_file_that_keeps_changing_is_rejected(project, monkeypatch):
    project.define_table("orders", load="append")
    path = project.write_csv("1.csv", "id / 1")
    patch_reader(monkeypatch, lambda: path.write_text(path.read_text() + "2\n"))
    project.assert_load_fails("1.csv", "kept changing")
    monkeypatch.undo()
    assert project.load_table().total_rows == 4


@pytest.mark.parametrize("error", [DataError("injected"), ZeroDivisionError("injected"), KeyboardInterrupt("injected")])
def test_error_inside_stream_propagates_unchanged(project, monkeypatch, error):
    def raise_error():
        raise error

    project.define_table("orders", load="append")
    write_parquet_file(project, 0, row_count=200_000)
    patch_reader(monkeypatch, raise_error)
    with pytest.raises(type(error)) as raised:
        project.load_table()
    assert raised.value is error
    assert project.query_column("SELECT count(*) FROM audit.AUD_LOADS") == [0]


def test_rows_over_memory_limit_are_retried_without_limit(project, monkeypatch):
    monkeypatch.setattr(connection, "_BASE_MEMORY_BYTES", 2**23)
    monkeypatch.setattr(connection, "_MEMORY_BYTES_PER_THREAD", 0)
    project.define_table("orders", load="append")
    project.write_input_file("orders/1.csv", "text", "x" * 2**23)
    assert project.load_table().total_rows == 1
