"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click


def _parse_conf(_context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("write it as KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


def build_format_option[Command: Callable[..., Any]](*formats: str) -> Callable[[Command], Command]:
    """Return a `--format` option that offers `formats` besides the default, `table`."""
    choices, description = click.Choice(["table", *formats]), "Print the result as a document, and the rest to stderr."
    return click.option("--format", "output_format", type=choices, default="table", help=description)


conf_option = click.option(
    "--conf", multiple=True, callback=_parse_conf, metavar="KEY=VALUE", help="A value for session_conf rules."
)
