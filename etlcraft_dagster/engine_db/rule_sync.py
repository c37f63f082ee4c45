"""Mirrors each YAML rule in a row of `CFG_BUSINESS_RULES`."""

from collections.abc import Callable
from datetime import UTC, datetime

from sqlalchemy import Connection, select

from etlcraft_dagster.config import Project, RuleConfig, Table
from etlcraft_dagster.engine_db.schema import RULES

_AUTHOR = "etlcraft"
_COLUMNS = ("name", "target", "sql", "type", "key", "wave", "active_flag", "mirrored_from")


def sync_rules(connection: Connection, project: Project, build_sql: Callable[[Table, RuleConfig], str]) -> None:
    """Write the rows that differ from `project`. A renamed rule keeps its id, and a removed one is deactivated."""
    query = select(RULES.c.id, *RULES.c[_COLUMNS]).where(RULES.c.mirrored_from.is_not(None))
    stored_rows = {rule_id: dict(zip(_COLUMNS, values, strict=True)) for rule_id, *values in connection.execute(query)}
    rule_ids = {(row["target"], row["name"]): rule_id for rule_id, row in stored_rows.items()}
    expected_rows = {rule_id: row | {"active_flag": "N"} for rule_id, row in stored_rows.items()}
    new_rows = []
    for table in project.tables:
        for rule in table.yaml_rules:
            row = _build_row(table, rule, build_sql(table, rule))
            if rule_id := rule_ids.get((table.id, rule.name)) or rule_ids.get((table.id, rule.renamed_from)):
                expected_rows[rule_id] = row
            else:
                new_rows.append(row | {"created_by": _AUTHOR})
    if new_rows:
        connection.execute(RULES.insert(), new_rows)
    for rule_id, row in expected_rows.items():
        if row != stored_rows[rule_id]:
            update = RULES.update().where(RULES.c.id == rule_id)
            connection.execute(update, row | {"updated_by": _AUTHOR, "updated_at": datetime.now(UTC)})


def _build_row(table: Table, rule: RuleConfig, sql: str) -> dict[str, object]:
    key, active_flag = ", ".join(table.get_rule_key(rule)), "Y" if rule.active else "N"
    values = (rule.name, table.id, sql, rule.type, key, rule.wave, active_flag, table.definition_file)
    return dict(zip(_COLUMNS, values, strict=True))
