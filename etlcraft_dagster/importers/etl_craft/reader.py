"""Reads the rules and open flags of an etl-craft Engine DB."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy

from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.identifiers import quote_identifier

_RULES_TABLE = "CFG_BUSINESS_RULES"
_FLAGS_TABLE = "AUD_BUSINESS_RULES_RESULTS"
_RULE_COLUMNS = {
    *(f"business_rule_{field}" for field in ("id", "name", "sql", "type", "key_column")),
    *("pipeline_id", "task_id", "sequence_number", "active_flag"),
}
_FLAGS_PER_BATCH = 100_000
_OPEN_FLAGS_QUERY = f"""
    SELECT BUSINESS_RULE_ID, BUSINESS_RULE_KEY, CAST(START_DATE AS TEXT) FROM {_FLAGS_TABLE} WHERE ACTIVE_FLAG = 'Y'
"""
_FLAG_SCHEMA = pa.schema({"rule_id": pa.int64(), "key": pa.string(), "flagged_at": pa.string()})


class SourceRule(NamedTuple):
    id: int
    name: str
    sql: str
    type: str
    key: str
    target_table: str
    wave: int
    task: str
    pipeline_id: int
    level: str | None
    """ROW or TABLE. None in the older schema, whose rules are correlated SELECTs."""


class EngineDbReader:
    """Queries an etl-craft Engine DB, after checking that it has the rules table."""

    def __init__(self, connection: sqlalchemy.Connection) -> None:
        self._connection = connection
        self._tables = {name.upper() for name in sqlalchemy.inspect(connection).get_table_names()}
        if _RULES_TABLE not in self._tables:
            hint = "Pass the URL of etl-craft's Engine DB; for a PostgreSQL schema, add ?options=-csearch_path=SCHEMA."
            raise DefinitionError(f"The database has no {_RULES_TABLE}.", hint=hint)
        columns = connection.exec_driver_sql(f"SELECT * FROM {_RULES_TABLE} WHERE 1 = 0").keys()
        names = {name.lower() for name in columns}
        self._has_table_ids = "CFG_TABLES" in self._tables and "target_table_id" in names
        if missing := {*_RULE_COLUMNS, "target_table_id" if self._has_table_ids else "target_table"} - names:
            raise DefinitionError(f"{_RULES_TABLE} is not etl-craft's: it has no {', '.join(sorted(missing)).upper()}.")

    def read_rules(self, warnings: list[str]) -> Iterator[SourceRule]:
        """Yield the active rules, and append a message to `warnings` for each other rule."""
        tasks = {task["task_id"]: task for task in self._read_rows("CFG_TASKS")}
        code_counts = Counter(str(task.get("task_code")).lower() for task in tasks.values())
        pipelines = {pipeline["pipeline_id"]: pipeline for pipeline in self._read_rows("CFG_PIPELINES")}
        tables = {table["table_id"]: table for table in self._read_rows("CFG_TABLES") if self._has_table_ids}
        for row in sorted(self._read_rows(_RULES_TABLE), key=lambda row: row["business_rule_id"]):
            task = tasks.get(row["task_id"], {})
            table = tables.get(row.get("target_table_id"), {})
            code = task.get("task_code")
            rule = SourceRule(
                id=row["business_rule_id"],
                name=row["business_rule_name"],
                sql=(row["business_rule_sql"] or "").replace("\r\n", "\n").strip(),
                type=row["business_rule_type"],
                key=row["business_rule_key_column"],
                target_table=_format_table_name(table) or row.get("target_table") or "",
                wave=row["sequence_number"],
                task=code if code and code_counts[code.lower()] == 1 else f"{code or 'task'}_{row['task_id']}",
                pipeline_id=row["pipeline_id"],
                level=row.get("business_rule_level", "ROW" if self._has_table_ids else None),
            )
            owners = {
                "it": row,
                "its table": table,
                "its task": task,
                "its pipeline": pipelines.get(row["pipeline_id"], {}),
            }
            if inactive := next((name for name, owner in owners.items() if owner.get("active_flag") == "N"), None):
                warnings.append(f"Skipped rule {rule.id}, '{rule.name}': {inactive} is inactive.")
            else:
                yield rule

    def read_open_flags(self) -> Iterator[pa.Table]:
        """Yield batches of (rule_id, key, flagged_at)."""
        if _FLAGS_TABLE not in self._tables:
            return
        result = self._connection.execution_options(stream_results=True).exec_driver_sql(_OPEN_FLAGS_QUERY)
        for rows in result.partitions(_FLAGS_PER_BATCH):
            yield pa.table(list(zip(*rows, strict=True)), schema=_FLAG_SCHEMA)

    def _read_rows(self, table: str) -> list[dict[str, Any]]:
        """Return all columns of `table` under lowercase names, because they differ between etl-craft's versions."""
        if table not in self._tables:
            return []
        result = self._connection.exec_driver_sql(f"SELECT * FROM {table}")
        return [{name.lower(): value for name, value in row.items()} for row in result.mappings()]


def _format_table_name(table: dict[str, Any]) -> str:
    parts = (table.get(f"{part}_name") for part in ("catalog", "schema", "table"))
    return ".".join(map(quote_identifier, filter(None, parts)))
