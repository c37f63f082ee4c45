"""The content of an alert: names and counts, and no row data."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from etlcraft_dagster.audit.alerts import RuleChange
from etlcraft_dagster.pipeline.notifications.incidents import Incident

_MAX_LINES = 30


@dataclass(frozen=True)
class Message:
    incident_events: list[tuple[bool, Incident]]
    """Whether each incident has ended, or has begun."""
    rule_changes: list[RuleChange]
    error_row_counts: dict[str, int]
    """By table id, the new rows with conformance errors."""

    def __bool__(self) -> bool:
        return bool(self.incident_events or self.rule_changes or self.error_row_counts)

    def build_payload(self, project_name: str, tasks: Sequence[str]) -> dict[str, object]:
        """Return the JSON object for the webhook."""
        changes, task = self.rule_changes, ", ".join(tasks) or None
        opened, cleared = sum(change.opened for change in changes), sum(change.cleared for change in changes)
        heading = f"{project_name}, after the task {task}." if task else f"{project_name}:"
        items = [
            *(incident.format_message(has_ended=has_ended) for has_ended, incident in self.incident_events),
            *(
                f"{table}: new rows with conformance errors: {count:,}"
                for table, count in self.error_row_counts.items()
            ),
            *map(_format_change, changes),
        ]
        lines = [f"{heading} Flags opened: {opened:,}, cleared: {cleared:,}." if changes else heading]
        lines += (f"• {item}" for item in items[:_MAX_LINES])
        if len(items) > _MAX_LINES:
            lines.append(f"… and {len(items) - _MAX_LINES:,} more.")
        return {
            "text": escape("\n".join(lines), quote=False),  # Slack parses <…> as a link or a mention
            "mrkdwn": False,
            "project": project_name,
            "task": task,
            "opened": opened,
            "cleared": cleared,
            "rules": [change._asdict() for change in changes],
            "conformance_errors": [{"table": table, "rows": count} for table, count in self.error_row_counts.items()],
            "stoppages": [
                incident._asdict() | {"event": "ended" if has_ended else "began"}
                for has_ended, incident in self.incident_events
            ],
        }


def _format_change(change: RuleChange) -> str:
    event = f"the rule {change.event}; " if change.event else ""
    counts = f"{change.opened:,} opened, {change.cleared:,} cleared, {change.open:,} open"
    return f"{change.table}, {change.rule}: {event}{counts}"
