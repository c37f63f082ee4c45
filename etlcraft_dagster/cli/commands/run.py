"""`etlcraft run`."""

import gc
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from etlcraft_dagster.cli import EXIT_INVALID_DEFINITION, EXIT_RUN_FAILED
from etlcraft_dagster.cli.options import build_format_option, conf_option

if TYPE_CHECKING:
    from etlcraft_dagster.cli.result_document import ResultDocument
    from etlcraft_dagster.config import Project


@click.command("run")
@click.argument("table_names", nargs=-1, metavar="[TABLE]...")
@click.option("--force", is_flag=True, help="Evaluate every row, and clear each flag that no longer applies.")
@click.option("--rules-only", is_flag=True, help="Evaluate the rules without loading.")
@click.option("--reload", is_flag=True, help="Rebuild the tables from their sources with the current definitions.")
@click.option(
    "--pipeline-run-id",
    type=click.IntRange(0, 2**62),
    metavar="N",
    help="Run under this id. In external tables, only the rows with this id are evaluated.",
)
@conf_option
@click.option("--resume", is_flag=True, help="Re-execute what failed in the last run, with that run's options.")
@build_format_option("json", "junit")
def command(
    table_names: tuple[str, ...], rules_only: bool, resume: bool, output_format: str, **all_options: Any
) -> None:
    """Load all tables, or each TABLE, and evaluate their rules."""
    from etlcraft_dagster.cli.result_document import write_result_document

    options = {name: value for name, value in all_options.items() if value is not False and value not in (None, {})}
    if resume and (table_names or rules_only or options):
        raise click.UsageError("--resume reuses the last run's tables and options, so it takes no other arguments.")
    if rules_only and "reload" in options:
        raise click.UsageError("--rules-only loads nothing, so it cannot be combined with --reload.")
    with write_result_document(output_format) as document:
        _run_pipeline(document, table_names, options, rules_only=rules_only, resume=resume)


def _run_pipeline(
    document: "ResultDocument", table_names: tuple[str, ...], options: dict[str, Any], *, rules_only: bool, resume: bool
) -> None:
    def add_warning(message: str) -> None:
        document.warnings.append(message)
        _print_warning(message)

    start_time = time.monotonic()
    warnings.simplefilter("ignore")
    gc.disable()  # importing Dagster creates many objects and no garbage

    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.pipeline import alert_on_definition_error

    with alert_on_definition_error(None, _print_warning):
        project = load_project()
    _validate_or_alert(project)

    from etlcraft_dagster.cli.run_result import add_run_result
    from etlcraft_dagster.cli.run_summary import print_summary
    from etlcraft_dagster.orchestration.instance import open_instance
    from etlcraft_dagster.orchestration.launcher import LaunchRequest, build_resume_request, launch_run
    from etlcraft_dagster.orchestration.reconciliation import reconcile_runs
    from etlcraft_dagster.orchestration.translator import BUSINESS_RULES, PIPELINE, DagsterTranslator

    with alert_on_definition_error(project.root, _print_warning):
        translator = DagsterTranslator.from_project(project)
    tables = [translator.project.get_table(name) for name in table_names]
    if not translator.project.tables:
        _retire_all_rules(project)
        click.echo("The project has no tables yet. Add one with `etlcraft init FILE`.")
        return
    gc.freeze()
    gc.enable()
    new_request = LaunchRequest(
        BUSINESS_RULES if rules_only else PIPELINE, options, () if rules_only else tables, tables
    )
    with open_instance(project) as instance:
        reconcile_runs(instance, translator)
        if not (request := build_resume_request(translator, instance) if resume else new_request):
            click.echo("The last run left nothing to resume.")
            return
        with _open_progress_display() as on_progress:
            report = launch_run(translator, instance, request, on_progress=on_progress, on_warning=add_warning)

    add_run_result(document, translator, report)
    print_summary(translator, report)
    seconds = time.monotonic() - start_time
    if report.succeeded:
        click.echo(f"Done in {seconds:.1f} s.")
        return
    for message in report.errors:
        _print_message(message)
    _print_message(f"Failed after {seconds:.1f} s. Fix the error, then run again or use `etlcraft run --resume`.")
    has_results = report.checks or report.loads.keys() - translator.target_keys
    is_invalid = report.errors and all(report.errors.values()) and not has_results
    raise SystemExit(EXIT_INVALID_DEFINITION if is_invalid else EXIT_RUN_FAILED)


def _validate_or_alert(project: "Project") -> None:
    """Raise the errors of `project` and record them as an incident, because a scheduled run is unattended."""
    from etlcraft_dagster import pipeline
    from etlcraft_dagster.errors import EtlcraftError

    try:
        pipeline.validate_before_run(project)
    except EtlcraftError:
        for warning in pipeline.send_notifications(project, (), {pipeline.RUN_INCIDENT: True}):
            _print_warning(warning)
        raise


def _retire_all_rules(project: "Project") -> None:
    """Clear the flags of removed tables. Any task does that too, but `project` has none."""
    from etlcraft_dagster import business_rules, pipeline
    from etlcraft_dagster.engine_db import EngineDb

    with EngineDb(project) as engine_db:
        if cleared_count := business_rules.retire(project, engine_db).cleared:
            click.echo(f"Flags cleared as retired: {cleared_count:,}.")
    for warning in pipeline.send_notifications(project, [""], {}):  # `retire` runs as the task with the empty name
        _print_warning(warning)


@contextmanager
def _open_progress_display() -> Iterator[Callable[[str], None]]:
    """Yield a callback that updates one status line on a terminal, and otherwise prints every message."""
    from rich.text import Text

    from etlcraft_dagster.cli.console import create_console, format_printable

    if not (console := create_console(stderr=True)).is_terminal:
        yield _print_message
        return
    with console.status("Starting") as status:
        yield lambda message: status.update(Text(format_printable(message)))


def _print_warning(message: str) -> None:
    _print_message(f"Warning: {message}")


def _print_message(message: str) -> None:
    from etlcraft_dagster.cli.console import format_printable

    print(*map(format_printable, message.splitlines()), sep="\n", file=sys.stderr)
