"""Converts the rows that other programs insert into `CFG_BUSINESS_RULES` to rules of the project."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import Text, cast, select

from etlcraft_dagster.config import DefinitionOrigin, Project, RuleConfig, Table
from etlcraft_dagster.config.yaml.reader import SourceMap
from etlcraft_dagster.config.yaml.validation_errors import parse_model
from etlcraft_dagster.engine_db.schema import RULES
from etlcraft_dagster.errors import DefinitionError, Problem
from etlcraft_dagster.sql.identifiers import TableName

_ROW_HINT = "Fix the row, or set ACTIVE_FLAG = 'N'."


class RuleRow(NamedTuple):
    """An inserted row of `CFG_BUSINESS_RULES`."""

    id: int
    name: str
    target: str
    sql: str
    type: str
    key: str | None
    wave: str
    task_id: str | None

    @property
    def table_name(self) -> TableName:
        """The parsed `target`. An invalid one gets a placeholder, so that a task exists to report the problem."""
        try:
            return TableName.parse(self.target)
        except ValueError:
            return TableName("unknown", f"rule_{self.id}")

    @property
    def identity(self) -> tuple[str, str]:
        return self.table_name.id, self.name

    @property
    def location(self) -> str:
        return f"{RULES.name}, row {self.id}"


# SQLite stores a value of any type in any column, so all columns are read as strings.
INSERTED_RULES_QUERY = (
    select(RULES.c.id, *(cast(column, Text) for column in RULES.c[RuleRow._fields[1:]]))
    .where(RULES.c.mirrored_from.is_(None))
    .order_by(RULES.c.id)
)


def remove_inserted_rules(project: Project) -> Project:
    """Return `project` with only the tables and rules that its YAML defines."""
    tables = tuple(_keep_yaml_rules(table) for table in project.tables if table.origin is DefinitionOrigin.YAML)
    return replace(project, tables=tables, inserted_rule_problems={})


def add_inserted_rules(project: Project, rows: Iterable[RuleRow]) -> Project:
    """Return the YAML part of `project` with a rule for each of `rows` whose name no YAML rule of its table has."""
    tables = {table.id: table for table in remove_inserted_rules(project).tables}
    problems: dict[str, tuple[Problem, ...]] = defaultdict(tuple)
    for row in rows:
        table = tables.get(row.table_name.id) or _build_external_table(row)
        if not any(row.name in (rule.name, rule.renamed_from) for rule in table.yaml_rules):
            try:
                table = _add_rule(project, table, row)
            except DefinitionError as error:
                for problem in error.problems:
                    problems[table.id] += (replace(problem, hint=f"{problem.hint} {_ROW_HINT}".lstrip()),)
        tables[table.id] = table
    return replace(project, tables=tuple(tables.values()), inserted_rule_problems=dict(problems))


def _keep_yaml_rules(table: Table) -> Table:
    return table if table.yaml_rules == table.rules else table.model_copy(update={"rules": table.yaml_rules})


def _build_external_table(row: RuleRow) -> Table:
    name, task = replace(row.table_name, database=None), row.task_id and f"task_{row.task_id}"
    table = Table.model_validate({"table": name, "source": {"external": True}, "task": task})
    return table.replace_origin(SourceMap(row.location), DefinitionOrigin.ENGINE_DB)


def _add_rule(project: Project, table: Table, row: RuleRow) -> Table:
    location = f"{row.location} ('{row.name}')"
    try:
        database = TableName.parse(row.target).database
    except ValueError as error:
        raise DefinitionError(f"TARGET_TABLE {error}", location=location) from None
    if database and database.lower() != project.database and not (table.source.external and table.source.connection):
        raise DefinitionError(f"the warehouse is called '{project.database}', not '{database}'.", location=location)
    key = [column for part in (row.key or "").split(",") if (column := part.strip())]
    fields = {"name": row.name, "sql": row.sql, "type": row.type, "key": key, "wave": row.wave}
    rule = parse_model(RuleConfig, fields, SourceMap(location)).replace_origin(DefinitionOrigin.ENGINE_DB)
    extended_table = table.model_copy(update={"rules": (*table.rules, rule)})
    if conflicts := [message for path, message in extended_table.find_conflicts().items() if path[0] == "rules"]:
        raise DefinitionError(*conflicts, location=location)
    return extended_table
