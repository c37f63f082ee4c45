"""The public interface of the Engine DB."""

from collections.abc import Callable
from typing import Self

from sqlalchemy import literal, select

from etlcraft_dagster.config import Project, RuleConfig, Table
from etlcraft_dagster.engine_db.connection import EngineDbConnection
from etlcraft_dagster.engine_db.inserted_rules import INSERTED_RULES_QUERY, RuleRow, add_inserted_rules
from etlcraft_dagster.engine_db.rule_sync import sync_rules
from etlcraft_dagster.engine_db.run_log import RunLog
from etlcraft_dagster.engine_db.schema import RULES

_MIRRORED_QUERY = select(*RULES.c["id", "target", "name", "active_flag"]).where(RULES.c.mirrored_from.is_not(None))
_INSERTED_QUERIES = {flag: INSERTED_RULES_QUERY.where(RULES.c.active_flag == flag) for flag in "YN"}


class EngineDb:
    """A project's Engine DB. It connects on first use, and reading never creates it."""

    def __init__(self, project: Project) -> None:
        self._database = EngineDbConnection(project)
        self.runs = RunLog(self._database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.engine.dispose()

    def exists(self) -> bool:
        """Return whether the tables have been created."""
        return bool(self._database.fetch_rows(select(literal(1))))

    def sync_rules(self, project: Project, build_sql: Callable[[Table, RuleConfig], str]) -> None:
        """Update `CFG_BUSINESS_RULES` to match the YAML rules of `project`. `build_sql` returns a rule's SQL."""
        with self._database.begin_write() as connection:
            sync_rules(connection, project, build_sql)

    def load_effective_project(self, project: Project) -> Project:
        """Return `project` with the active inserted rules, which replace any that it already has."""
        return add_inserted_rules(project, self._fetch_inserted_rules("Y"))

    def get_deactivated_rules(self) -> set[tuple[str, str]]:
        """Return the table id and name of each inserted rule that has only inactive rows."""
        inactive, active = ({row.identity for row in self._fetch_inserted_rules(flag)} for flag in "NY")
        return inactive - active

    def get_rule_ids(self) -> dict[tuple[str, str], int]:
        """Return `BUSINESS_RULE_ID` by table id and rule name. Active mirrored rows win, then active inserted ones."""
        rule_ids = {row.identity: row.id for flag in "NY" for row in self._fetch_inserted_rules(flag)}
        for rule_id, table_id, name, active_flag in self._database.fetch_rows(_MIRRORED_QUERY):
            if active_flag == "Y" or (table_id, name) not in rule_ids:
                rule_ids[table_id, name] = rule_id
        return rule_ids

    def _fetch_inserted_rules(self, active_flag: str) -> list[RuleRow]:
        return list(map(RuleRow._make, self._database.fetch_rows(_INSERTED_QUERIES[active_flag])))
