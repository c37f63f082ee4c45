"""The `etlcraft export` command."""

from contextlib import suppress
from pathlib import Path

import click


@click.command("export")
@click.argument("table")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def command(table: str, directory: Path) -> None:
    """Write TABLE into DIRECTORY as Parquet, with an _INFO file.

    TABLE may be a table's _current or _clean view. DIRECTORY must be new, empty or an earlier export.
    """
    from etlcraft_dagster.business_rules.compiler.rule_compiler import RuleCompiler
    from etlcraft_dagster.business_rules.flags.clean_view import describe_withheld_input
    from etlcraft_dagster.cli.console import create_console
    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.engine_db import EngineDb
    from etlcraft_dagster.errors import EtlcraftError
    from etlcraft_dagster.loading import export_table
    from etlcraft_dagster.sql.identifiers import TableName
    from etlcraft_dagster.warehouse import connect

    project, name = load_project(), None
    with suppress(ValueError):
        name = TableName.parse(table)
    owner = (name and project.find_owner(name)) or project.get_table(table)
    relation = name if name and project.find_owner(name) else owner.name
    if owner.source.external or project.find_clean_view_owner(relation):
        with EngineDb(project) as engine_db:  # its rules also decide what a clean view shows
            project = engine_db.load_effective_project(project)
    with connect(project, read_only=True, on_wait=create_console(stderr=True).print) as connection:
        with RuleCompiler(project, connection) as compiler:
            if problem := describe_withheld_input(compiler, relation, refresh=False):
                raise EtlcraftError(f"The export reads {problem.message}", hint=problem.hint)
        row_count = export_table(connection, owner, directory, name)
    create_console().print(f"Wrote {row_count:,} rows of {name or owner.name} to {directory}.")
