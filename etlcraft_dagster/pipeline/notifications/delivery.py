"""Sends each webhook the changes since the last message that it accepted.

Both stores keep a shared state, which every webhook has reached, and the state of each webhook that is ahead of it.
A new URL starts from the shared state, so replacing a broken webhook loses nothing.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etlcraft_dagster import warehouse
from etlcraft_dagster.audit import alerts
from etlcraft_dagster.audit.alerts import AlertPosition, RuleChange
from etlcraft_dagster.config import Project
from etlcraft_dagster.config.audit_columns import ERR_COL, RUN_ID
from etlcraft_dagster.errors import EtlcraftError, Problem
from etlcraft_dagster.pipeline.notifications.incidents import IncidentLog
from etlcraft_dagster.pipeline.notifications.message import Message
from etlcraft_dagster.pipeline.notifications.routing import Route, list_routes
from etlcraft_dagster.pipeline.notifications.webhook import post_json
from etlcraft_dagster.sql.execution import Connection, fetch_scalar


class _Backlog(NamedTuple):
    """The changes in the warehouse after one position, before routing."""

    rule_changes: dict[RuleChange, str | None]
    error_row_counts: dict[str, int]


def send_alerts(project: Project, tasks: Sequence[str], incidents: IncidentLog) -> Iterator[Problem]:
    """Post the changes to `incidents`, and those in the warehouse if there are `tasks`. Yield each failed delivery.

    Without `tasks` the warehouse is not opened, because it may be the cause of the incident.
    """
    if not (routes := list_routes(project)):
        return
    backlogs: dict[str | None, _Backlog] = {}
    if tasks:
        with warehouse.connect(project, managed=True) as connection:
            alerts.record_baseline(connection, tasks)
            end_position = alerts.read_end_position(connection)
            positions = {key: alerts.read_position(connection, key) for key in (None, *(route.id for route in routes))}
            by_position = {start: _read_backlog(project, connection, start) for start in set(positions.values())}
        backlogs = {key: by_position[start] for key, start in positions.items() if any(by_position[start])}

    def record_position(webhook_id: str | None, *, was_sent: bool) -> None:
        if webhook_id in backlogs:
            with warehouse.connect(project, managed=True) as connection:
                alerts.record_position(connection, webhook_id, end_position, was_sent=was_sent)

    has_failure = False
    for route in routes:
        try:
            was_sent = _send_alert(route, tasks, incidents, backlogs.get(route.id, _Backlog({}, {})))
        except EtlcraftError as error:
            has_failure = True
            yield Problem(str(error), route.location)
        else:
            incidents.merge_notified(route.id for route in routes)
            incidents.write()
            record_position(route.id, was_sent=was_sent)
    if not has_failure:
        record_position(None, was_sent=False)


def _send_alert(route: Route, tasks: Sequence[str], incidents: IncidentLog, backlog: _Backlog) -> bool:
    """Post what `route` accepts of `incidents` and `backlog`, and return whether there was anything to post."""
    notified = incidents.get_notified(route.id)
    # If the tables' YAML did not load, their owners are unknown, and their incidents wait.
    changed = {item for item in notified ^ set(incidents.active) if route.project.tables or item.is_project_wide}
    message = Message(
        sorted((incident in notified, incident) for incident in changed if route.accepts_incident(incident)),
        [
            item
            for item, rule_type in backlog.rule_changes.items()
            if route.accepts_rule(item.table, item.rule, rule_type)
        ],
        # The clean view excludes rows with conformance errors, as it does for a REJECT rule.
        {
            table: count
            for table, count in backlog.error_row_counts.items()
            if count and route.accepts_table(table, "REJECT")
        },
    )
    if message:
        post_json(route.url, message.build_payload(route.project.root.name, tasks))
    incidents.notified_by_webhook[route.id] = notified ^ changed
    return bool(message)


def _read_backlog(project: Project, connection: Connection, position: AlertPosition) -> _Backlog:
    merged_tables = {table.id: table.name for table in project.tables if table.is_merged}
    error_row_counts = {}
    for table_id, row_count, run_ids in alerts.list_load_errors(connection, position):
        if (name := merged_tables.get(table_id)) and name in (catalog := warehouse.Catalog.read(connection)):
            # A merge reads unchanged rows again, but does not write them.
            rows = warehouse.build_current_rows_query(catalog, name)
            query = f"SELECT count(*) FROM ({rows}) WHERE {RUN_ID} IN {run_ids} AND len({ERR_COL}) > 0"
            row_count = min(row_count, fetch_scalar(connection, query))
        error_row_counts[table_id] = row_count
    return _Backlog(alerts.list_rule_changes(connection, position), error_row_counts)
