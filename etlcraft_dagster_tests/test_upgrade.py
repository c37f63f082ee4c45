"""Opens a warehouse, Engine DB, incident file and Dagster instance that were written by commit 25cc151.

releases/build_archive.py defines the project and its history. The expected values are what that commit stored: if a
test fails, fix the product or add a migration, and do not rebuild the archive. Only public interfaces are used here.
"""

import json
import tarfile
from collections import Counter
from datetime import date
from pathlib import Path

import dagster as dg
import pytest

from etlcraft_dagster import warehouse
from etlcraft_dagster_tests.support.webhook import start_webhook_server

ARCHIVE_PATH = Path(__file__).with_name("releases") / "0.1.0-25cc151.tar.xz"
INCIDENT_FILE = "warehouse.duckdb.stoppages"
LAST_ARCHIVED_RUN_ID = 4
TABLES = ("customers", "depots", "moves", "orders", "products", "refunds")

FLAGS_QUERY = "SELECT target_table, rule, key, cleared_reason, waived FROM audit.flags ORDER BY ALL"
ARCHIVED_FLAGS = [
    ("shop.customers", "has_city", '["2","unknown"]', None, False),
    ("shop.depots", "known_size", "B", None, False),
    ("shop.orders", "known_depot", "4", None, False),
    ("shop.orders", "large", "4", None, False),
    ("shop.orders", "negative", "1", None, False),
    ("shop.orders", "negative", "2", "mended", False),
    ("shop.orders", "negative", "3", None, True),
    ("shop.orders", "negative", "6", "gone", False),
    ("shop.products", "priced", "2", "gone", False),
    ("shop.refunds", "negative", "2", None, False),
    ("shop.refunds", "negative", "3", None, False),
]
ARCHIVED_DAGSTER_RUNS = [("pipeline", "SUCCESS"), ("pipeline", "SUCCESS"), ("pipeline", "FAILURE")]


@pytest.fixture
def project(project):
    """Return the archived project. Its last run failed because shop.refunds exceeds a threshold."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(project.root, filter="data")
    return project


def waive_refund(project):
    """Waive one flag of shop.refunds, which brings the table within its threshold."""
    project.invoke_cli("waive", "shop.refunds", "negative", "2", "--reason", "approved")


def read_stored_state(project):
    """Return every row of the tables, clean views, flags and waivers as text, and the incident file."""
    relations = [*(f"shop.{table}" for table in TABLES), "shop.orders_clean", "audit.flags", "audit.waivers"]
    rows = {name: project.query_column(f"SELECT t::VARCHAR FROM {name} t ORDER BY 1") for name in relations}
    return rows, json.loads(project.get_path(INCIDENT_FILE).read_text())


def get_new_loads(project):
    """Return (table, action, file, rows added) for each load since the archived runs."""
    return project.query_rows(f"""
        SELECT TARGET_TABLE, ACTION, SOURCE_FILE, ROWS_ADDED FROM audit.AUD_LOADS
        WHERE PIPELINE_RUN_ID > {LAST_ARCHIVED_RUN_ID} ORDER BY ALL""")


def get_dagster_runs(project):
    """Return (job name, status) for each run in the project's instance, asserting that its events can be read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DAGSTER_HOME", str(project.root / ".dagster"))
        with dg.DagsterInstance.get() as instance:
            runs = [record.dagster_run for record in instance.get_run_records(ascending=True)]
            assert all(instance.get_records_for_run(run.run_id).records for run in runs)
    return [(run.job_name, run.status.value) for run in runs]


def test_migration_keeps_every_audit_column_and_value(project):
    relations = project.query_rows("""
        SELECT table_name, string_agg(format('"{}"::VARCHAR', column_name)) FROM duckdb_columns()
        WHERE schema_name = 'audit' AND table_name <> 'AUD_FORMAT' GROUP BY ALL""")
    queries = {name: f"SELECT {columns} FROM audit.{name} ORDER BY ALL" for name, columns in relations}
    expected = {name: project.query_rows(query) for name, query in queries.items()}
    assert all(expected[name] for name in ("AUD_LOADS", "AUD_CURSOR_BOUNDARIES", "AUD_SUPERSEDED_BREACHES"))

    with warehouse.connect(project.load_config()) as connection:
        for name, query in queries.items():
            assert Counter(expected[name]) <= Counter(connection.execute(query).fetchall()), name


def test_read_only_commands_work_before_first_run(project):
    state = read_stored_state(project)

    flags = json.loads(project.invoke_cli("flags", "--format", "json"))
    assert sorted((flag["target_table"], flag["rule"], flag["key"], flag["waived"]) for flag in flags) == [
        (table, rule, key, waived) for table, rule, key, cleared_reason, waived in ARCHIVED_FLAGS if not cleared_reason
    ]
    assert "E00001" in project.invoke_cli("flags", "shop.orders", "--errors")
    project.invoke_cli("validate")
    assert "known_depot" in project.invoke_cli("preview")
    project.invoke_cli("report", "--output", project.get_path("report.html"))
    assert "known_size" in project.get_path("report.html").read_text(encoding="utf-8")
    project.invoke_cli("export", "shop.orders_clean", project.root / "export")
    assert project.query_column(f"SELECT amount FROM '{project.root}/export/*.parquet' ORDER BY 1") == [-3, 20, 50]

    assert "agreed refund" in project.invoke_cli("history", "shop.orders", "3")

    assert project.query_column("SELECT max(VERSION) FROM audit.AUD_FORMAT") == [1]
    assert read_stored_state(project) == state


def test_archived_waiver_is_bound_before_the_first_load(project):
    project.write_csv("4.csv", "id,amount,depot,country / 3,-300,A,no")

    project.invoke_cli("run", "shop.orders")

    assert project.query_column("SELECT status FROM audit.waivers WHERE key = '3'") == ["superseded"]
    assert project.get_clean_values("amount") == [-3, 20, 50]


def test_first_run_changes_no_row_flag_waiver_or_incident(project):
    state = read_stored_state(project)

    with start_webhook_server(project) as webhook:
        output = project.invoke_cli("run", exit_code=1)

    assert "fail_above" in output
    assert "reload" not in output.lower()
    assert webhook.messages == []
    assert read_stored_state(project) == state
    assert get_new_loads(project) == [("shop.depots", "renew", None, 0)]
    assert project.query_rows(FLAGS_QUERY) == ARCHIVED_FLAGS
    assert project.query_rows("SELECT key, waived_by, reason, status FROM audit.waivers ORDER BY key") == [
        ("1", "finance", "agreed refund", "revoked"),
        ("3", "finance", "agreed refund", "active"),
    ]
    assert project.select_sorted("id, amount") == [(1, -1), (2, -2), (2, 20), (3, -3), (4, 400), (5, 50)]
    assert project.get_run_log() == [(1, "SUCCESS"), (2, "SUCCESS"), (3, "SUCCESS"), (4, "FAILED"), (5, "FAILED")]


def test_first_run_keeps_rule_fingerprints_and_skips_evaluated_rows(project):
    # Only an evaluation from scratch sees a row that was edited in place.
    project.query_rows("UPDATE shop.orders SET amount = -50 WHERE id = 5")
    waive_refund(project)

    project.invoke_cli("run")

    assert project.query_rows(f"""
        SELECT TARGET_TABLE, BUSINESS_RULE_NAME, FINGERPRINT FROM audit.AUD_BUSINESS_RULES_RUN_LOG
        WHERE PIPELINE_RUN_ID > {LAST_ARCHIVED_RUN_ID} ORDER BY ALL""") == [
        ("shop.customers", "has_city", "a3b2e14a750092c2279c9596c4f94661"),
        ("shop.depots", "known_size", "ca9af6ca778cf3d4f75c7c5dffeb2189"),
        ("shop.orders", "known_depot", "ef439b116d6671d25d1d79e8f8b06073"),
        ("shop.orders", "large", "01b57ce85d9b549d249c2ab8e569fbac"),
        ("shop.orders", "negative", "25bb211619f350bd8363cfea8b4f520c"),
        ("shop.products", "priced", "b74faf39f4b0154ce297290ce9ff4f9f"),
        ("shop.products", "unique_name", "442873acc6b861ced2cffe85ce5bf47b"),
        ("shop.refunds", "large", "fe357842a6767729c8e87acdc3fba4f6"),
        ("shop.refunds", "negative", "25bb211619f350bd8363cfea8b4f520c"),
    ]
    keys_query = "SELECT key FROM audit.open_flags WHERE target_table = 'shop.orders' AND rule = 'negative' ORDER BY 1"
    assert project.query_column(keys_query) == ["1", "3"]
    project.invoke_cli("run", "--force")
    assert project.query_column(keys_query) == ["1", "2", "3", "5"]


def test_new_files_load_in_every_mode(project):
    waive_refund(project)
    project.write_csv("1.csv", "id,size / A,small / B,large / C,small", "depots")
    project.write_csv("4.csv", "id,amount,depot,country / 1,10,A,ch / 7,-7,B,no")
    project.write_csv("3.csv", "id,name,price / 1,pen,3 / 4,cap,1", "products")
    project.write_csv("2026-03-09.csv", "id,city / 1,Riga / 2,Bern", "customers")

    assert "reload" not in project.invoke_cli("run").lower()

    assert project.select_sorted("id, size", "depots") == [("A", "small"), ("B", "large"), ("C", "small")]
    assert project.query_rows("SELECT id, country_name FROM shop.orders WHERE PIPELINE_RUN_ID = 5 ORDER BY 1") == [
        (1, "Switzerland"),
        (7, "Norway"),
    ]
    assert project.select_sorted("id, price, PIPELINE_RUN_ID", "products") == [(1, 3, 2), (4, 1, 5)]
    assert project.select_sorted("id, city, VALID_FROM::DATE, VALID_TO::DATE", "customers") == [
        (1, "Oslo", date(2026, 3, 1), date(2026, 3, 4)),
        (1, "Riga", date(2026, 3, 4), None),
        (2, "Bern", date(2026, 3, 9), None),
        (2, "unknown", date(2026, 3, 1), date(2026, 3, 9)),
    ]
    # Customer 1 was delivered again, which advanced its cursor column.
    assert project.select_sorted("id, city, PIPELINE_RUN_ID", "moves") == [
        (1, "Oslo", 1),
        (1, "Riga", 2),
        (1, "Riga", 5),
        (2, "Bern", 5),
        (2, "unknown", 1),
    ]
    assert project.query_rows("SELECT target_table, rule, key FROM audit.open_flags ORDER BY ALL") == [
        ("shop.orders", "large", "4"),
        ("shop.orders", "negative", "3"),
        ("shop.orders", "negative", "7"),
        ("shop.refunds", "large", "4"),
        ("shop.refunds", "negative", "2"),
        ("shop.refunds", "negative", "3"),
    ]
    assert project.query_rows("""
        SELECT DISTINCT TARGET_TABLE = 'shop.orders', CONFORMANCE_FINGERPRINT FROM audit.AUD_LOADS ORDER BY 1""") == [
        (False, "32f6cae03a6bd6ea"),
        (True, "869946e92dd4b489"),
    ]


@pytest.mark.parametrize(
    ("file_name", "content", "expected_setting"),
    [
        ("1.csv", "id,amount,depot,country / 9,9,A,no", "changed_files"),
        ("reordered.csv", "amount,id,depot,country / 20,2,A,ch / 50,5,B,no", "repeated_files"),
        # Not adjacent to 1.csv, so the comparison must cover all archived rows.
        ("partial.csv", "amount,id,depot,country / -1,1,A,no / -2,2,A,ch", "repeated_files"),
    ],
)
def test_changed_or_repeated_archived_file_is_rejected(project, file_name, content, expected_setting):
    project.write_csv(file_name, content)

    assert expected_setting in project.invoke_cli("run", "shop.orders", exit_code=1)
    assert project.select_sorted() == [1, 2, 2, 3, 4, 5]


def test_unloaded_file_stays_unloaded_under_new_name(project):
    project.get_path("landing/orders/3.csv").rename(project.get_path("landing/orders/renamed.csv"))

    project.invoke_cli("run", "shop.orders")

    assert project.select_sorted() == [1, 2, 2, 3, 4, 5]


def test_rows_of_archived_unload_stay_unloaded_with_other_line_ends(project):
    content = project.get_path("landing/orders/3.csv").read_bytes()
    project.write_file("landing/orders/resent.csv", content.replace(b"\n", b"\r\n"))

    assert "which was unloaded" in project.invoke_cli("run", "shop.orders")

    assert project.select_sorted() == [1, 2, 2, 3, 4, 5]


def test_unload_of_archived_file_reopens_superseded_flag(project):
    project.invoke_cli("unload", "shop.orders", "landing/orders/2.csv", "--reason", "sent by mistake")

    assert project.select_sorted() == [1, 2, 3, 4]
    assert project.query_column("""
        SELECT key FROM audit.open_flags WHERE target_table = 'shop.orders' AND rule = 'negative' ORDER BY 1
    """) == ["1", "2", "3"]


def test_resume_completes_archived_run_and_ends_incident(project):
    waive_refund(project)

    with start_webhook_server(project) as webhook:
        project.invoke_cli("run", "--resume")

    assert project.get_run_log() == [(1, "SUCCESS"), (2, "SUCCESS"), (3, "SUCCESS"), (4, "SUCCESS")]
    assert project.query_rows("""
        SELECT rule, status, flagged FROM audit.rule_runs
        WHERE pipeline_run_id = 4 AND target_table = 'shop.refunds' ORDER BY wave
    """) == [("negative", "SUCCESS", 2), ("large", "SUCCESS", 1)]
    assert [incident for message in webhook.messages for incident in message["stoppages"]] == [
        {"kind": "threshold", "name": "shop.refunds", "rule": "negative", "event": "ended"}
    ]
    assert not project.get_path(INCIDENT_FILE).exists()


def test_archived_dagster_runs_are_listed_with_new_runs(project):
    assert get_dagster_runs(project) == ARCHIVED_DAGSTER_RUNS
    waive_refund(project)

    project.invoke_cli("run")

    assert get_dagster_runs(project) == [*ARCHIVED_DAGSTER_RUNS, ("pipeline", "SUCCESS")]


def test_stored_cursor_boundary_accepts_lookback(project):
    source = {"sql": "SELECT id, city, day AS since FROM shop.customers", "cursor": "since", "lookback": "30d"}
    project.define_table("moves", source, load="append")
    expected = project.select_sorted("id, city, since", "moves")
    assert [project.load_table("moves").rows_read for _ in range(2)] == [0, 0]
    assert project.select_sorted("id, city, since", "moves") == expected
