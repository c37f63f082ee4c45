"""Imports the rules of an etl-craft Engine DB as external tables, together with their open flags."""

from pathlib import Path

import duckdb
import pyarrow as pa

from etlcraft_dagster import business_rules, warehouse
from etlcraft_dagster.audit.flag_import import import_open_flags
from etlcraft_dagster.business_rules.compiler.shorthands import get_connection_dialect
from etlcraft_dagster.config import Project, load_project
from etlcraft_dagster.errors import DefinitionError, EtlcraftError, summarize_error
from etlcraft_dagster.importers.etl_craft.reader import EngineDbReader
from etlcraft_dagster.importers.etl_craft.table_builder import RulesByTable, assign_tasks, build_table, group_by_table
from etlcraft_dagster.importers.table_files import ImportResult, write_tables
from etlcraft_dagster.sql.connections import open_engine, open_read_only_session, parse_database_url

_DISPLAY_NAME = "etl-craft's Engine DB"


def import_etl_craft(project: Project, url: str, connection_name: str | None = None) -> ImportResult:
    """Import the Engine DB at `url`. `connection_name` holds the rules' tables; None stands for the warehouse."""
    dialect = get_connection_dialect(project, connection_name, "--connection")
    parsed_url = parse_database_url(url, Path.cwd(), _DISPLAY_NAME)
    if parsed_url.get_backend_name() == "sqlite" and not Path(parsed_url.database or "").is_file():
        hint = "Check the URL, which is not shown because it may hold a password."
        raise DefinitionError("there is no file at the path in the URL.", location=_DISPLAY_NAME, hint=hint)
    warnings: list[str] = []
    with (
        open_engine(url, Path.cwd(), _DISPLAY_NAME) as engine,
        open_read_only_session(engine, _DISPLAY_NAME) as session,
    ):
        reader = EngineDbReader(session)
        tables = group_by_table(reader.read_rules(warnings), dialect, warnings)
        definitions = {
            name: build_table(name, tables[name], task, connection_name, dialect)
            for name, task in assign_tasks(tables, warnings).items()
        }
        result = write_tables(project, definitions, warnings)
        project = load_project(project.root)
        flag_count = _import_flags(project, reader, tables)
    warnings += (f"To fix: {problem}" for problem in business_rules.validate_rules(project, None).problems)
    return result._replace(flag_count=flag_count)


def _import_flags(project: Project, reader: EngineDbReader, tables: RulesByTable) -> int:
    """Import the open flags of the rules in `tables` that are active in `project`, and return their count."""
    active_rules = {(table.id, rule.name): rule for table in project.tables for rule in table.active_rules}
    matches = [
        {"rule_id": source_rule.id, "table_id": name.id, "rule_name": rule.name, "rule_type": rule.type}
        for name, source_rules in tables.items()
        for source_rule in source_rules
        if (rule := active_rules.get((name.id, source_rule.name))) and not rule.is_table_level
    ]
    if not matches:
        return 0
    with warehouse.connect(project) as connection:
        connection.execute("CREATE TEMP TABLE source_flags (rule_id BIGINT, key VARCHAR, flagged_at TIMESTAMPTZ)")
        try:
            for batch in reader.read_open_flags():
                connection.from_arrow(batch).insert_into("source_flags")
        except (duckdb.ConversionException, pa.ArrowException) as error:
            raise EtlcraftError(f"no flag was imported. {summarize_error(error)}", location=_DISPLAY_NAME) from None
        connection.register("matched_rules", pa.Table.from_pylist(matches))
        return import_open_flags(connection, "FROM source_flags JOIN matched_rules USING (rule_id)")
