"""`etlcraft import dbt`, `etlcraft import menas` and `etlcraft import etl-craft`."""

from pathlib import Path

import click

_connection_option = click.option(
    "--connection", metavar="NAME", help="The connection that holds the tables, if the warehouse does not."
)


@click.group("import")
def command() -> None:
    """Import definitions from dbt, Menas or etl-craft."""


@command.command("dbt")
@click.argument("manifest", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@_connection_option
def run_dbt_import(manifest: Path, connection: str | None) -> None:
    """Add the data tests in MANIFEST, the target/manifest.json that `dbt compile` writes.

    No file is overwritten, and everything that could not be imported is listed.
    """
    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.importers.dbt.importer import import_dbt

    result = import_dbt(load_project(), manifest, connection)
    _print_result(result.files, result.warnings)
    click.echo(f"Imported tables: {len(result.files):,}, rules: {result.rule_count:,}.")


@command.command("menas")
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def run_menas_import(directory: Path) -> None:
    """Add the datasets and mapping tables that Menas exported to DIRECTORY.

    No file is overwritten, and everything that could not be imported is listed.
    """
    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.importers.menas.importer import import_menas

    _print_result(*import_menas(load_project(), directory))


@command.command("etl-craft")
@click.argument("url")
@_connection_option
def run_etl_craft_import(url: str, connection: str | None) -> None:
    """Add the rules of the etl-craft Engine DB at URL, with their open flags.

    That database is only read, and no existing project file is changed.
    """
    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.importers.etl_craft.importer import import_etl_craft

    files, rule_count, warnings, flag_count = import_etl_craft(load_project(), url, connection)
    _print_result(files, warnings)
    click.echo(f"Imported tables: {len(files):,}, rules: {rule_count:,}, open flags: {flag_count:,}.")


def _print_result(files: list[str], warnings: list[str]) -> None:
    from etlcraft_dagster.cli.console import format_printable

    for line in (*(f"Wrote {file}" for file in files), *warnings):
        click.echo(format_printable(line))
