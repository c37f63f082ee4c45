import subprocess
import sys

import pytest

from etlcraft_dagster import warehouse
from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.sql.execution import fetch_scalar
from etlcraft_dagster.sql.literals import quote_literal

HOLD_LOCK_SCRIPT = "import duckdb; connection = duckdb.connect('warehouse.duckdb'); print(flush=True); input()"


@pytest.fixture
def lock_owner(project):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_LOCK_SCRIPT], cwd=project.root, text=True, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_connect_reports_lock_owner_and_waits_for_release(project, lock_owner):
    messages = []

    def on_wait(message):
        messages.append(message)
        lock_owner.kill()

    with warehouse.connect(project.load_config(), on_wait=on_wait) as connection:
        assert fetch_scalar(connection, "SELECT count(*) FROM audit.flags") == 0
    assert f"(PID {lock_owner.pid})" in messages[0]


def test_connect_fails_after_lock_timeout(project, lock_owner):
    project.write_settings(lock_timeout=0.1)
    with pytest.raises(warehouse.WarehouseError, match="lock_timeout"), warehouse.connect(project.load_config()):
        pass


@pytest.mark.parametrize("directory", [".", "timeclock", "lock", "already open"])
def test_connect_rejects_corrupt_file_without_changing_it(project, directory):
    project.write_settings(warehouse=f"{directory}/warehouse.duckdb", lock_timeout=0)
    file = project.write_file(f"{directory}/warehouse.duckdb", "notes " * 5000)
    with (
        pytest.raises(warehouse.WarehouseError, match=r"warehouse\.duckdb cannot be used"),
        warehouse.connect(project.load_config()),
    ):
        pass
    assert file.read_text() == "notes " * 5000


def test_connect_read_only_creates_no_files(project):
    with pytest.raises(EtlcraftError, match="etlcraft run"), warehouse.connect(project.load_config(), read_only=True):
        pass
    assert [file.name for file in project.root.iterdir()] == ["etlcraft.yaml"]


def test_quote_literal_round_trips_special_characters(project):
    content = "it's \\ \0 $1 ?; --"
    assert project.query_column(f"SELECT {quote_literal(content)}") == [content]


def test_connect_rejects_question_mark_in_path_before_writing(project):
    project.write_settings(warehouse="which?/warehouse.duckdb")
    with (
        pytest.raises(warehouse.WarehouseError, match="Rename the directory"),
        warehouse.connect(project.load_config()),
    ):
        pass
    assert not (project.root / "which?").exists()
