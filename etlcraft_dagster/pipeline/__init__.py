"""Executes loads and tasks as the steps of a pipeline run. Dagster and the CLI both call this package."""

from etlcraft_dagster.pipeline.notifications.dispatcher import alert_on_definition_error, send_notifications
from etlcraft_dagster.pipeline.notifications.incidents import RUN_INCIDENT, Incident, IncidentLog
from etlcraft_dagster.pipeline.run_lifecycle import finish_run, prepare_engine_db, start_run
from etlcraft_dagster.pipeline.validation import validate_before_run, validate_project

__all__ = [
    "RUN_INCIDENT",
    "Incident",
    "IncidentLog",
    "alert_on_definition_error",
    "finish_run",
    "prepare_engine_db",
    "send_notifications",
    "start_run",
    "validate_before_run",
    "validate_project",
]
