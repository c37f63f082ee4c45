"""Decides which changes and incidents each webhook receives."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256

from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.config.models.settings import AlertTarget
from etlcraft_dagster.pipeline.notifications.incidents import Incident


@dataclass(frozen=True)
class Route:
    """One webhook, with every entry of `alerts` that names it, so that it receives nothing twice."""

    project: Project = field(repr=False)
    url: str = field(repr=False)
    location: str
    targets: list[AlertTarget]

    @property
    def id(self) -> str:
        """A digest under which the delivery state is stored, because `url` is a secret."""
        return sha256(self.url.encode(errors="surrogateescape")).hexdigest()[:16]

    def accepts_rule(self, table_id: str, rule_name: str, last_type: str | None = None) -> bool:
        """Return whether the rule matches. A deleted rule has the owners of its table, and the type `last_type`."""
        for table in self._find_tables(table_id):
            for rule in (rule for rule in table.rules if rule.name == rule_name):
                return self._accepts(table.get_rule_owners(rule), rule.type)
        return self.accepts_table(table_id, last_type)

    def accepts_table(self, table_id: str, rule_type: str | None = None) -> bool:
        return self._accepts((owner for table in self._find_tables(table_id) for owner in table.owners), rule_type)

    def accepts_incident(self, incident: Incident) -> bool:
        match incident.kind:
            case "threshold":
                return self.accepts_rule(incident.name, incident.rule)
            case "load":
                return self.accepts_table(incident.name)
            case "task":
                tables = self.project.tasks.get(incident.name, ())
                return self._accepts(owner for table in tables for owner in table.all_owners)
        return True

    def _accepts(self, owners: Iterable[str], rule_type: str | None = None) -> bool:
        names = set(map(str.casefold, owners))
        return any(
            (not target.owners or not names.isdisjoint(map(str.casefold, target.owners)))
            and (not target.types or rule_type in (None, *target.types))
            for target in self.targets
        )

    def _find_tables(self, table_id: str) -> Iterator[Table]:
        return (table for table in self.project.tables if table.id == table_id)


def list_routes(project: Project) -> list[Route]:
    """Return a route for each distinct webhook of `project`."""
    routes: dict[str, Route] = {}
    for index, target in enumerate(project.settings.alerts):
        url, location = target.webhook.get_secret_value(), project.get_alert_location(index, "webhook")
        routes.setdefault(url, Route(project, url, location, [])).targets.append(target)
    return list(routes.values())
