"""Incidents: failures that stop loading or evaluation and are not recorded in the ledger.

They are stored in a separate file, because an outage of the warehouse or of the Engine DB is itself an incident.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple, Self

from etlcraft_dagster.atomic_files import write_atomically
from etlcraft_dagster.config import Project
from etlcraft_dagster.sql.execution import get_utc_now

# The file's suffix and keys are stored data: changing them would lose the incidents of existing projects.
_FILE_SUFFIX = ".stoppages"
_ACTIVE_KEY = "standing"
_NOTIFIED_KEY = "announced"
_WEBHOOKS_KEY = "webhooks"

# By incident kind, the message for its beginning and the message for its end.
_MESSAGES = {
    "run": ("Runs cannot start, so nothing is loaded or evaluated.", "Runs start again."),
    "killed": ("Pipeline run {name} was killed or cancelled before it finished.", ""),
    "load": ("The load of {name} failed, so it lacks its new rows.", "{name} loads again."),
    "task": ("The rules of {name} are invalid or could not start.", "The rules of {name} run again."),
    "publish": ("Publishing to {name} failed, so its readers see older data.", "Publishing to {name} works again."),
    "threshold": (
        "{rule} on {name} is above its fail_above, which stops later waves and downstream tables.",
        "{rule} on {name} is within its fail_above again.",
    ),
}


class Incident(NamedTuple):
    """It holds no error message, which could quote a row. The field names are keys of the webhook's JSON."""

    kind: Literal["run", "killed", "load", "task", "threshold", "publish"]
    name: str = ""
    """The table id, task name, pipeline run id or name of a `publish` target."""
    rule: str = ""

    @property
    def is_project_wide(self) -> bool:
        return self.kind in ("run", "killed", "publish")

    def format_message(self, *, has_ended: bool = False) -> str:
        """Return a sentence that describes the incident, or its end if `has_ended`."""
        return _MESSAGES[self.kind][has_ended].format(name=self.name, rule=self.rule)


RUN_INCIDENT = Incident("run")

type StepStatus = Mapping[Incident, bool]
"""For each incident that a step can determine, whether it is active."""


@dataclass
class IncidentLog:
    path: Path
    active: dict[Incident, datetime] = field(default_factory=dict)
    """The start time of each active incident."""
    notified: set[Incident] = field(default_factory=set)
    """The incidents that were active when every webhook was last up to date."""
    notified_by_webhook: dict[str, set[Incident]] = field(default_factory=dict)
    """The same for each webhook that has accepted a later message, by its id."""

    @classmethod
    def read(cls, project: Project) -> Self:
        """Return the log of `project`, which is empty if the file is missing or damaged."""
        path = Path(f"{project.warehouse_path}{_FILE_SUFFIX}")
        try:
            content = json.loads(path.read_bytes())
            active = {Incident(*fields): datetime.fromisoformat(start) for fields, start in content[_ACTIVE_KEY]}
            webhooks = dict(content.get(_WEBHOOKS_KEY, {}))
            by_webhook = {key: {Incident(*fields) for fields in items} for key, items in webhooks.items()}
            return cls(path, active, {Incident(*fields) for fields in content[_NOTIFIED_KEY]}, by_webhook)
        except (OSError, ValueError, TypeError, KeyError):  # the next run records each active incident again
            return cls(path)

    def update(self, step_status: StepStatus) -> None:
        """Begin and end incidents according to `step_status`."""
        for incident, is_active in step_status.items():
            if is_active:
                self.active.setdefault(incident, get_utc_now())
            else:
                self.active.pop(incident, None)

    def get_notified(self, webhook_id: str) -> set[Incident]:
        return self.notified_by_webhook.get(webhook_id, self.notified)

    def merge_notified(self, webhook_ids: Iterable[str]) -> None:
        """If all `webhook_ids` are up to date, keep one state for them, and drop the killed runs, which have no end."""
        if all(self.get_notified(webhook_id) == set(self.active) for webhook_id in webhook_ids):
            self.active = {incident: start for incident, start in self.active.items() if incident.kind != "killed"}
            self.notified, self.notified_by_webhook = set(self.active), {}

    def remove_obsolete(self, project: Project) -> None:
        """Remove the incidents of tables, tasks and thresholds that `project` no longer has, which no run would end."""
        possible = {RUN_INCIDENT, *(Incident("task", task) for task in project.tasks)}
        possible |= {incident for incident in self.active if incident.kind == "killed" and project.settings.alerts}
        possible |= {Incident("publish", target.name) for target in project.settings.publish}
        for table in project.tables:
            possible |= set() if table.source.external else {Incident("load", table.id)}
            possible |= {Incident("threshold", table.id, rule.name) for rule in table.active_rules if rule.fail_above}
        self.active = {incident: start for incident, start in self.active.items() if incident in possible}
        for notified in (self.notified, *self.notified_by_webhook.values()):
            notified &= possible

    def write(self) -> None:
        """Replace the file, or delete it if the log is empty."""
        if not (self.active or self.notified or any(self.notified_by_webhook.values())):
            self.path.unlink(missing_ok=True)
            return
        content: dict[str, object] = {_ACTIVE_KEY: list(self.active.items()), _NOTIFIED_KEY: sorted(self.notified)}
        if self.notified_by_webhook:
            content[_WEBHOOKS_KEY] = {key: sorted(notified) for key, notified in self.notified_by_webhook.items()}
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_text(json.dumps(content, default=str), encoding="utf-8")
