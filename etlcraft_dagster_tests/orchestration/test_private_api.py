import queue
import re

import dagster as dg

from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT


def test_only_private_api_imports_private_dagster_modules():
    private = re.compile(r"^\s*(from|import) dagster\w*\._", re.MULTILINE)
    sources = (REPOSITORY_ROOT / "etlcraft_dagster").rglob("*.py")
    assert [file.name for file in sources if private.search(file.read_text(encoding="utf-8"))] == ["private_api.py"]


def test_event_log_watcher_receives_event_while_connection_is_open(dagster):
    messages = queue.Queue()
    run = dagster.instance.add_run(dg.DagsterRun("pipeline"))
    dagster.instance.watch_event_logs(run.run_id, None, lambda event, _: messages.put(event.message))
    dagster.instance.report_engine_event("Still running.", run)
    assert messages.get(timeout=60) == "Still running."
