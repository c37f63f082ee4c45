"""`etlcraft publish`."""

import click

from etlcraft_dagster.cli import EXIT_RUN_FAILED


@click.command("publish")
def command() -> None:
    """Update the targets of the setting `publish` with the tables that passed their rules. A run also does this."""
    from etlcraft_dagster.cli.console import create_console, print_notice
    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.errors import DefinitionError, EtlcraftError
    from etlcraft_dagster.pipeline.publisher import publish_target

    project, has_failed = load_project(), False
    if not project.settings.publish:
        raise DefinitionError(
            "etlcraft.yaml has no 'publish'.", hint="Add one, as in publish: [{path: published.duckdb}]"
        )
    if not project.warehouse_path.exists():
        raise EtlcraftError("There is nothing to publish yet.", hint="Load the tables with `etlcraft run`.")
    for target in project.settings.publish:
        try:
            publication = publish_target(project, target)
        except EtlcraftError as error:
            print_notice(str(error))
            has_failed = True
            continue
        for warning in publication.warnings:
            print_notice(f"Warning: {warning}")
        create_console().print(f"{target.name}: {publication.format_summary()}", soft_wrap=True)
    if has_failed:
        raise SystemExit(EXIT_RUN_FAILED)
