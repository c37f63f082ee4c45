"""`etlcraft unload`."""

from contextlib import closing
from uuid import uuid4

import click

from etlcraft_dagster.cli.options import conf_option


@click.command("unload")
@click.argument("table_name", metavar="TABLE")
@click.argument("file")
@click.option("--reason", required=True, help="Why the file is unloaded. It is stored in the load log.")
@conf_option
def command(table_name: str, file: str, reason: str, conf: dict[str, str]) -> None:
    """Remove the latest load of FILE from TABLE, and evaluate the rules again. That content is never loaded again."""
    from etlcraft_dagster.cli.console import create_console, print_notice
    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.engine_db import EngineDb, FinalStatus
    from etlcraft_dagster.pipeline import steps
    from etlcraft_dagster.pipeline.runner import StepRunner

    if not reason.strip():
        raise click.BadParameter("state why the file is unloaded.", param_hint="--reason")
    project, console = load_project(), create_console()
    table = project.get_table(table_name)
    status: FinalStatus = "FAILED"

    def execute_step(step: steps.Step) -> steps.StepResult:
        result = runner.execute(step, print_notice)
        for warning in result.warnings:
            console.print(warning)
        result.raise_for_error()
        return result

    with EngineDb(project) as engine_db:
        runner = StepRunner(project, engine_db, uuid4().hex, steps.RunOptions(conf=conf))
        try:
            with closing(runner):
                if load := execute_step(steps.build_unload_step(table, file, reason)).load:
                    console.print(f"Unloaded {file} from {table.name}. Rows left: {load.total_rows:,}.")
                [outcomes] = execute_step(steps.build_evaluation_step({table.task_name: None})).outcomes.values()
            status = "SUCCESS"
        finally:
            runner.finish(status)
    opened, cleared = sum(outcome.flagged for outcome in outcomes), sum(outcome.cleared for outcome in outcomes)
    console.print(f"Flags opened: {opened:,}. Flags cleared: {cleared:,}.")
