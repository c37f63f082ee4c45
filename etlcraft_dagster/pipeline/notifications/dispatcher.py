"""Records a step's incidents and passes its changes to the notification targets: the replica and the webhooks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from etlcraft_dagster.config import Project
from etlcraft_dagster.config.loader import load_project_settings
from etlcraft_dagster.errors import DefinitionError, EtlcraftError
from etlcraft_dagster.pipeline.notifications.delivery import send_alerts
from etlcraft_dagster.pipeline.notifications.incidents import RUN_INCIDENT, Incident, IncidentLog, StepStatus
from etlcraft_dagster.pipeline.publishing.ledger_replica import publish_flags
from etlcraft_dagster.pipeline.validation import validate_before_run


def has_notification_targets(project: Project) -> bool:
    """Return whether `project` sets `alerts` or `publish_flags`."""
    return bool(project.settings.alerts or project.settings.publish_flags)


def send_notifications(project: Project, tasks: Sequence[str], step_status: StepStatus) -> list[str]:
    """Record `step_status`, publish the ledger if `tasks` ran, and send the alert. Return any failure as a warning."""
    path = project.warehouse_path
    tasks = tasks if has_notification_targets(project) and path.exists() else ()
    # A load's recovery is sent with the task that follows it.
    active = IncidentLog.read(project).active
    has_republished = any(incident.kind == "publish" and incident in active for incident in step_status)
    must_send = bool(tasks) or any(step_status.values()) or has_republished
    if not (must_send or active):
        return []
    try:
        # Overlapping runs must not both send a change, and the warehouse must not wait for a slow target.
        with FileLock(f"{path}.lock", timeout=project.settings.lock_timeout):
            incidents = _update_incident_log(project, step_status)
            return list(_notify_targets(project, tasks, incidents)) if must_send else []
    except Timeout:
        return ["Another run is still sending notifications, so these changes will be sent after the next task."]
    except OSError as error:
        return [f"The directory of {path.name} is not writable: {error.strerror}. Check its permissions and its disk."]


def alert_killed_runs(project: Project, run_ids: Iterable[int]) -> None:
    """Send an alert for the pipeline runs `run_ids`. If it is not delivered, the next task sends it again and warns."""
    if project.settings.alerts and (status := {Incident("killed", str(run_id)): True for run_id in run_ids}):
        send_notifications(project, (), status)


@contextmanager
def alert_on_definition_error(path: str | Path | None, on_warning: Callable[[str], object]) -> Iterator[None]:
    """Send an alert if the block raises a `DefinitionError` but `etlcraft.yaml` in the directory `path` loads."""
    try:
        yield
    except DefinitionError:
        with suppress(DefinitionError):
            if (project := load_project_settings(path)).settings.alerts:
                for warning in send_notifications(project, (), {RUN_INCIDENT: True}):
                    on_warning(warning)
        raise


def _update_incident_log(project: Project, step_status: StepStatus) -> IncidentLog:
    incidents = IncidentLog.read(project)
    incidents.update(step_status)
    if not any(incident.is_project_wide for incident in step_status):
        incidents.remove_obsolete(project)
        # Dagster starts runs on a project that `etlcraft run` rejects, so a step alone does not end the incident.
        if RUN_INCIDENT in incidents.active and _is_runnable(project):
            incidents.update({RUN_INCIDENT: False})
    incidents.write()
    return incidents


def _is_runnable(project: Project) -> bool:
    try:
        validate_before_run(project)
    except EtlcraftError:
        return False
    return True


def _notify_targets(project: Project, tasks: Sequence[str], incidents: IncidentLog) -> Iterator[str]:
    try:
        if tasks:
            publish_flags(project)
    except EtlcraftError as error:
        yield f"The flags were not published. The next task will retry. {error}"
    try:
        for problem in send_alerts(project, tasks, incidents):
            yield f"The alert was not delivered. The next alert will include its changes. {problem}"
    except EtlcraftError as error:
        yield f"The alerts could not be read or recorded. The next task will retry. {error}"
