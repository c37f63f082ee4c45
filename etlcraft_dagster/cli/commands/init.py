"""`etlcraft init`."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from etlcraft_dagster.errors import DataError


@click.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--encoding", metavar="NAME", help="The files' encoding, unless it is UTF-8.")
@click.option("--separator", metavar="CHARACTER", help="The character between fields, if it is not detected.")
@click.option("--quote", metavar="CHARACTER", help="The quote character, or none.")
@click.option("--escape", metavar="CHARACTER", help="The character that escapes a quote, unless quotes are doubled.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal separator, if the numbers are ambiguous.")
@click.option("--header", metavar="LINE", help="The header's line number, if it is not detected.")
@click.option("--columns", metavar="NAME,...", help="The names of the fields, for files with no header.")
@click.option("--skip-footer", type=click.IntRange(0), metavar="COUNT", help="The number of footer lines.")
@click.option("--sheet", metavar="NAME", help="The sheet of a workbook that has several tables.")
@click.option("--records", metavar="PATH", help="The dotted path to a JSON document's records, if it is not detected.")
def command(files: tuple[Path, ...], **options: Any) -> None:
    """Start a project, or add tables to it, from sample FILES.

    With no file, write the example project. No file is ever overwritten.
    """
    from etlcraft_dagster.cli.console import create_console
    from etlcraft_dagster.scaffolding.project_generator import write_example, write_tables

    settings = {name: value for name, value in options.items() if value is not None}
    if settings and not files:
        raise click.UsageError(f"--{min(settings).replace('_', '-')} describes sample files. Name at least one.")
    header = settings.get("header", "false" if "columns" in settings else "").lower()
    if (header == "false") != ("columns" in settings):
        raise click.UsageError("Use --columns for files with no header, and --header LINE for files with one.")
    if "columns" in settings:
        names = map(str.strip, settings.pop("columns").split(","))
        settings |= {"header": False, "columns": dict.fromkeys(names, "string")}
    elif header.isdecimal():
        settings["header"] = int(header)
    root = Path(os.environ.get("ETLCRAFT_PROJECT", "")).expanduser().resolve()
    try:
        messages = write_tables(root, files, settings) if files else write_example(root)
    except DataError as error:
        problems = (replace(problem, hint=_replace_settings(problem.hint, options)) for problem in error.problems)
        raise DataError(*problems) from None
    create_console().print("\n".join([*messages, "Next: etlcraft run"]), soft_wrap=True)


def _replace_settings(hint: str, setting_names: Iterable[str]) -> str:
    """Return a reader's `hint` with this command's options in place of the settings, since no source exists yet."""
    for name in setting_names:
        option = f"--{name.replace('_', '-')}"
        hint = re.sub(rf"'{name}(?::( [^']+))?'|\b{name}:(?= ['\"])", rf"{option}\1", hint)
    return re.sub(" (in|to) the source", "", hint)
