"""`etlcraft report`."""

from pathlib import Path

import click

_HINT = "Choose another --output."


@click.command("report")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    default="report.html",
    show_default=True,
    help="The path of the HTML file.",
)
def command(output: Path) -> None:
    """Write one self-contained HTML page on flags, errors and control totals.

    It holds a few sample keys and values, so share it as you would the data.
    """
    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.errors import DefinitionError, EtlcraftError
    from etlcraft_dagster.pipeline import IncidentLog
    from etlcraft_dagster.report import render_report

    if output.suffix.lower() not in (".html", ".htm") and output.is_file():
        raise DefinitionError("this is not an HTML file, so it was not replaced.", location=str(output), hint=_HINT)
    project = load_project()
    incidents = IncidentLog.read(project).active.items()
    html = render_report(
        project, [(item.format_message(), start) for item, start in incidents if item.kind != "killed"]
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(html, encoding="utf-8")
    except OSError as error:
        raise EtlcraftError(f"cannot be written: {error.strerror}.", location=str(output), hint=_HINT) from None
    click.echo(f"Wrote {output}.")
