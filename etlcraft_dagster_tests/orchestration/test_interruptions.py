import signal
from threading import Thread

import duckdb
import psutil
import pytest

from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE, ORDERS_FIELDS
from etlcraft_dagster_tests.support.processes import TIMEOUT_SECONDS, wait_until

pytestmark = pytest.mark.slow

ENDLESS_QUERY = "SELECT sum(hash(i) % 2)::BIGINT AS n FROM range(1000000000000) r(i)"
ENDLESS_RULE = {"name": "endless", "broken_when": f"t.id > ({ENDLESS_QUERY})", "wave": 2}
# CPU time, unlike elapsed time, does not depend on the machine's load. Only the endless query uses this much.
BUSY_CPU_SECONDS = 2


def interrupt_query(project, progress_message, signal_number, command=("etlcraft", "run")):
    """Run `command`, send `signal_number` during the query after `progress_message`; return exit code and output."""
    lines = []
    with project.start_program(*command) as process:
        reader = Thread(target=lambda: lines.extend(process.stdout), daemon=True)
        reader.start()
        try:
            wait_until(lambda: progress_message in "".join(lines) or not reader.is_alive())
            assert reader.is_alive(), lines
            get_cpu_times = psutil.Process(process.pid).cpu_times
            start_seconds = get_cpu_times().user
            wait_until(lambda: get_cpu_times().user > start_seconds + BUSY_CPU_SECONDS)
            process.send_signal(signal_number)
            process.wait(TIMEOUT_SECONDS)
        finally:
            process.kill()
            reader.join(TIMEOUT_SECONDS)
    return process.returncode, "".join(lines)


@pytest.fixture
def endless_rule(project):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE, ENDLESS_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_interrupts_rule_and_cancels_run(project, dagster, endless_rule, webhook, signal_number):
    exit_code, output = interrupt_query(project, "wave 2", signal_number)
    assert (exit_code, "interrupted" in output, "Traceback" in output) == (1, True, False), output
    assert dagster.get_runs()[-1].is_finished
    assert project.get_run_log() == [(1, "CANCELLED")]
    assert "Pipeline run 1 was killed or cancelled" in webhook.messages[-1]["text"]
    assert project.get_open_flags() == [("negative", "1")]


def test_sigint_during_load_starts_no_other_step(project, dagster):
    project.define_table("a", {"sql": ENDLESS_QUERY})
    project.define_table("b", {"sql": "SELECT 1 AS n"})
    exit_code, output = interrupt_query(project, "shop.a", signal.SIGINT)
    assert (exit_code, "interrupted" in output, "unexpectedly" in output) == (1, True, False), output
    assert dagster.get_materializations() == []


def test_next_run_marks_killed_run_failed_in_dagster_and_engine_db(project, dagster, endless_rule, webhook):
    interrupt_query(project, "wave 2", signal.SIGKILL)
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    project.invoke_cli("run")
    assert [run.status.value for run in dagster.get_runs()] == ["FAILURE", "SUCCESS"]
    assert project.get_run_log() == [(1, "FAILED"), (2, "SUCCESS")]
    incidents = [incident for message in webhook.messages for incident in message["stoppages"]]
    assert incidents == [{"kind": "killed", "name": "1", "rule": "", "event": "began"}]


def test_next_run_frees_pool_slot_of_killed_run(project, dagster, endless_rule):
    storage = dagster.instance.event_log_storage
    storage.set_concurrency_slots("one", 1)
    project.write_file(
        "host.py", "from etlcraft_dagster import build_definitions\ndefs = build_definitions(pool='one')"
    )
    interrupt_query(project, "wave 2", signal.SIGKILL, ("dagster", "job", "execute", "-f", "host.py", "-j", "pipeline"))
    assert storage.get_concurrency_info("one").active_slot_count == 1
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    project.invoke_cli("run")
    assert storage.get_concurrency_info("one").active_slot_count == 0


def test_run_waits_for_locked_warehouse_only_once(project, dagster):
    project.write_settings(lock_timeout=0.2)
    for name in "abc":
        project.define_table(name, {"sql": "SELECT 1 AS n"})
    with duckdb.connect(project.root / "warehouse.duckdb"):
        output = project.run_cli("run", exit_code=1)
    assert (output.count("Waiting for"), output.count("lock_timeout")) == (1, 1)


def test_failed_commit_reports_warehouse_error(project, dagster):
    project.define_table("orders", {"sql": "SELECT 1 AS id"})
    project.invoke_cli("run")
    project.define_table("orders", {"sql": "SELECT 2 AS id"})
    project.get_path("warehouse.duckdb.wal").symlink_to(project.root / "missing/wal")
    output = project.invoke_cli("run", exit_code=1)
    assert ("warehouse.duckdb cannot be used" in output, "unexpectedly" in output) == (True, False), output
