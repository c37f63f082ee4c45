"""Terminal output that interprets no markup or control character in users' values."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_UNWRAPPED_WIDTH = 10_000


def create_console(*, stderr: bool = False) -> Console:
    """Return a console that prints strings literally."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under `headers`, with integer columns right-aligned."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        is_numeric = any(type(row[index]) is int for row in rows)
        table.add_column(format_printable(header), justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(format_printable, row))
    console = create_console()
    if not console.is_terminal:  # a wrapped name cannot be found by searching a log
        console.width = _UNWRAPPED_WIDTH
    console.print(table)


def format_printable(value: object) -> str:
    """Return `value` as one line, with its control characters escaped."""
    string = "" if value is None else f"{value:,}" if type(value) is int else str(value)
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], string)


def print_notice(message: str) -> None:
    """Print `message` to stderr, which keeps it out of piped output."""
    create_console(stderr=True).print(message, soft_wrap=True)
