"""Publishes to one target of the setting `publish`, and records a failure as an incident."""

import duckdb
from filelock import FileLock, Timeout

from etlcraft_dagster.config import Project
from etlcraft_dagster.config.models.settings import PublishTarget
from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.errors import EtlcraftError, add_error_location, summarize_error
from etlcraft_dagster.pipeline.notifications.dispatcher import send_notifications
from etlcraft_dagster.pipeline.notifications.incidents import Incident, IncidentLog
from etlcraft_dagster.pipeline.publishing.duckdb_file import publish_to_file
from etlcraft_dagster.pipeline.publishing.postgres import publish_to_postgres
from etlcraft_dagster.pipeline.publishing.snapshot import Publication, Snapshot


def publish_target(project: Project, target: PublishTarget) -> Publication:
    """Update `target` with the tables that passed their checks. After an `EtlcraftError`, `target` is unchanged."""
    incident = Incident("publish", target.name)
    try:
        with add_error_location(target.name):
            publication = _update_target(project, target)
    except EtlcraftError as error:
        warnings = send_notifications(project, (), {incident: True})
        summary = f"Nothing was published to {target.name}. The next run, or `etlcraft publish`, will retry."
        raise EtlcraftError(*error.problems, summary, *warnings) from None
    warnings = [f"{target.name}: {warning}" for warning in publication.warnings]
    publication.warnings = [*warnings, *send_notifications(project, (), {incident: False})]
    return publication


def _update_target(project: Project, target: PublishTarget) -> Publication:
    with EngineDb(project) as engine_db:
        project = engine_db.load_effective_project(project)

    def read_failed_loads() -> set[str]:
        return {incident.name for incident in IncidentLog.read(project).active if incident.kind == "load"}

    snapshot = Snapshot(project, project.get_target_tables(target), read_failed_loads)
    try:
        # Without the lock, an older snapshot could be committed after a newer one.
        with FileLock(project.publish_directory / "lock", timeout=project.settings.lock_timeout):
            if target.connection:
                publish_to_postgres(snapshot, target.connection)
            else:
                publish_to_file(snapshot, project.get_target_path(target))
    except Timeout:
        raise EtlcraftError("another publication is still running.", hint="Wait, or raise 'lock_timeout'.") from None
    except OSError as error:
        raise EtlcraftError(f"{error}.", hint="Check the path, its permissions and the free disk space.") from None
    except duckdb.Error as error:
        raise EtlcraftError(f"the rows cannot be read: {summarize_error(error)}") from None
    return snapshot.publication
