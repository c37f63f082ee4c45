"""The `etlcraft` command."""

import atexit
import gc
import signal
from importlib import import_module
from keyword import iskeyword
from typing import Any

import click

_COMMANDS = "init validate test preview run ui flags history waive report unload export publish import".split()  # noqa: SIM905
_GC_THRESHOLD = 200_000  # imports and parsed SQL create many objects and little garbage

EXIT_RUN_FAILED = 1
EXIT_INVALID_DEFINITION = 2


class _LazyGroup(click.Group):
    """Imports subcommands on demand, and turns an `EtlcraftError` into a message and an exit code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module_name = f"{cmd_name}_" if iskeyword(cmd_name) else cmd_name
        command: click.Command = import_module(f"{__name__}.commands.{module_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        from etlcraft_dagster.errors import DefinitionError, EtlcraftError

        try:
            return super().invoke(ctx)
        except EtlcraftError as error:
            click.echo(error, err=True)
            ctx.exit(EXIT_INVALID_DEFINITION if isinstance(error, DefinitionError) else EXIT_RUN_FAILED)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="etlcraft-dagster", prog_name="etlcraft")
def main() -> None:
    """Load files into DuckDB, conform each row, and keep a ledger of the keys that violate your rules."""
    # Dagster gives SIGTERM the handler of SIGINT, and a shell's background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # otherwise the interpreter scans every imported object at exit
