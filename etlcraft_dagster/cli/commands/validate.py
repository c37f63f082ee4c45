"""`etlcraft validate`."""

import click


@click.command("validate")
@click.option("--strict", is_flag=True, help="Treat warnings, such as a rule that could not be checked, as errors.")
def command(strict: bool) -> None:
    """Check the project without writing anything.

    Every load and rule gets a dry run on empty tables, so a misspelled column is reported before any run.
    """
    from etlcraft_dagster.cli.console import format_printable, print_notice
    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.errors import DefinitionError
    from etlcraft_dagster.orchestration.names import find_name_problems
    from etlcraft_dagster.pipeline import validate_project

    project = load_project()
    problems, warnings = validate_project(project)
    for warning in warnings:
        print_notice(format_printable(f"Warning: {warning}"))
    if problems := [*problems, *find_name_problems(project)]:
        raise DefinitionError(*problems)
    if strict and warnings:
        raise DefinitionError(f"--strict treats warnings as errors. Warnings: {len(warnings):,}.")
    rule_count = sum(len(table.active_rules) for table in project.tables)
    click.echo(f"No errors found. Tables: {len(project.tables)}, business rules: {rule_count}.")
