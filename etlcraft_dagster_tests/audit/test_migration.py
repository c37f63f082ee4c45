import shutil

import pytest

from etlcraft_dagster import warehouse
from etlcraft_dagster.audit import migration
from etlcraft_dagster.errors import EtlcraftError


def open_warehouse(project):
    with warehouse.connect(project.load_config()) as connection:
        return migration.get_stored_version(connection)


def test_migrate_preserves_rows_and_rolls_back_failed_version(project, monkeypatch, tmp_path):
    version = open_warehouse(project)
    project.query_rows(
        "INSERT INTO audit.AUD_TASK_RUNS (TASK_RUN_ID, TASK_NAME, RUN_KEY, START_DATE) VALUES (1, 'a', 'b', now())"
    )
    monkeypatch.setattr(
        migration, "MIGRATIONS_DIRECTORY", shutil.copytree(migration.MIGRATIONS_DIRECTORY, tmp_path / "migrations")
    )
    script = tmp_path / f"migrations/{version + 1}/note.sql"
    script.parent.mkdir()
    addition = "ALTER TABLE audit.AUD_TASK_RUNS ADD COLUMN NOTE TEXT DEFAULT 'kept';"
    script.write_text(f"{addition} FROM missing")
    with pytest.raises(EtlcraftError):
        open_warehouse(project)
    script.write_text(addition)
    assert open_warehouse(project) == version + 1
    assert project.query_rows("SELECT TASK_NAME, NOTE FROM audit.AUD_TASK_RUNS") == [("a", "kept")]


def test_migrate_rejects_newer_format(project):
    project.query_rows(f"INSERT INTO audit.AUD_FORMAT VALUES ({open_warehouse(project) + 1})")
    with pytest.raises(EtlcraftError, match="Upgrade"):
        open_warehouse(project)


def test_migrate_leaves_foreign_audit_tables_unchanged(project):
    project.query_rows("CREATE SCHEMA audit; CREATE TABLE audit.flags AS SELECT 'external' AS owner")
    with pytest.raises(EtlcraftError, match="another program's"):
        open_warehouse(project)
    assert project.query_rows("FROM audit.flags") == [("external",)]
