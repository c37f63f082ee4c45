"""`etlcraft test`."""

from typing import TYPE_CHECKING

import click

from etlcraft_dagster.cli.options import build_format_option

if TYPE_CHECKING:
    from etlcraft_dagster.cli.junit import JunitCase


@click.command("test")
@build_format_option("junit")
def command(output_format: str) -> None:
    """Evaluate each rule on its examples, in memory."""
    from etlcraft_dagster.cli.result_document import write_result_document
    from etlcraft_dagster.errors import EtlcraftError

    with write_result_document(output_format) as document:
        document.cases += _test_rules()
    if failures := [case.message for case in document.cases if case.outcome == "failure"]:
        raise EtlcraftError(*failures)


def _test_rules() -> list["JunitCase"]:
    """Print the result of each rule with examples, and return a case for every rule."""
    from etlcraft_dagster.business_rules.compiler.rule_compiler import RuleCompiler
    from etlcraft_dagster.business_rules.evaluation.example_runner import run_examples
    from etlcraft_dagster.cli.console import print_table
    from etlcraft_dagster.cli.junit import JunitCase
    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.errors import DefinitionError
    from etlcraft_dagster.pipeline.dry_run import run_dry_run

    project = load_project()
    connection, problems = run_dry_run(project)
    if problems:
        raise DefinitionError(*problems)
    with connection, RuleCompiler(project, connection) as compiler:
        results = list(run_examples(compiler))
    rows = [[item.table, item.rule, item.example_count, "FAILED" if item.failures else "passed"] for item in results]
    if rows:
        print_table(["Table", "Rule", "Examples", "Result"], rows)
    else:
        click.echo("No rule has examples yet. Add 'examples', with rows under 'breaks' and 'passes'.")
    messages = {(item.table, item.rule): "\n".join(map(str, item.failures)) for item in results}
    return [
        JunitCase(*names, "failure" if messages[names] else None, messages[names])
        if names in messages
        else JunitCase(*names, "skipped", "The rule has no examples.")
        for names in ((table.id, rule.name) for table in project.tables for rule in table.rules)
    ]
