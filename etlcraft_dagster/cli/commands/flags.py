import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from etlcraft_dagster.business_rules.flags.queries import FlagQuery
    from etlcraft_dagster.sql.execution import Connection

_DEFAULT_TABLE_LIMIT = 20
_MAX_ROW_LENGTH = 160
_TABLE_COLUMNS = ("key", "type", "days_open", "waived", "errCode", "errCol", "rawValues")
_FORMATS = click.Choice(["table", "csv", "json"], case_sensitive=False)


@click.command("flags")
@click.argument("table", required=False)
@click.option("--rule", help="List only this rule's flags.")
@click.option("--errors", is_flag=True, help="List the entries of errCol instead.")
@click.option("--format", "output_format", type=_FORMATS, default="table")
@click.option("--limit", type=click.IntRange(min=1), help="The maximum per rule. The default for a table is 20.")
def command(table: str | None, rule: str | None, errors: bool, output_format: str, limit: int | None) -> None:
    """List open flags, with the rows that violate the rule."""
    from etlcraft_dagster.business_rules.flags import export, queries
    from etlcraft_dagster.cli.context import open_read_only_compiler

    if errors and rule:
        raise click.UsageError("--errors lists no flags, so it cannot be combined with --rule.")
    limit = limit or (_DEFAULT_TABLE_LIMIT if output_format == "table" else None)
    with TemporaryDirectory() as directory:
        # The output is buffered in a file, so that a slow consumer does not hold the warehouse lock.
        path = Path(directory, "output")
        with open_read_only_compiler() as (compiler, _):
            selected_table = compiler.project.get_table(table) if table else None
            tables = [selected_table] if selected_table else compiler.project.tables
            flag_queries = list(
                queries.build_error_queries(compiler, tables, limit)
                if errors
                else queries.build_flag_queries(compiler, selected_table, rule, limit)
            )
            if output_format == "table" and limit:
                label = "conformance errors" if errors else "open flags"
                return _print_tables(compiler.connection, flag_queries, label, limit)
            (export.write_csv if output_format == "csv" else export.write_json)(compiler.connection, flag_queries, path)
        with path.open("rb") as file:
            return shutil.copyfileobj(file, sys.stdout.buffer)


def _print_tables(connection: "Connection", queries: list["FlagQuery"], label: str, limit: int) -> None:
    from etlcraft_dagster.business_rules.flags.rows import ROW_PREFIX
    from etlcraft_dagster.cli.console import create_console, format_printable, print_table

    if not queries:
        click.echo(f"No {label}.")
    for query in queries:
        # One key can have any number of rows, such as the null key of a missing column.
        result = connection.execute(f"""
            SELECT COLUMNS(*)::VARCHAR FROM ({query.sql})
            QUALIFY row_number() OVER (PARTITION BY key) <= {limit} ORDER BY length(key), key
        """)
        names = [name for name, *_ in result.description]
        headers = [name for name in names if name in _TABLE_COLUMNS]
        columns = [name.removeprefix(ROW_PREFIX) for name in names if name.startswith(ROW_PREFIX)]
        rows = []
        for record in (dict(zip(names, row, strict=True)) for row in result.fetchall()):
            values = {name: record.get(ROW_PREFIX + name) for name in (*query.rule_columns, *columns)}
            rows.append([*map(record.get, headers), _format_row(values)])
        create_console().print(f"\n{format_printable(query.title)} ({label}: {query.total_count:,})", style="bold")
        print_table([*headers, "row"], rows)
        if query.total_count > limit:
            click.echo(f"… and {query.total_count - limit:,} more. List them all with --format csv.")


def _format_row(values: dict[str, str | None]) -> str:
    if all(value is None for value in values.values()):
        return "(no row violates the rule now)"
    row = ", ".join(f"{name}={'null' if value is None else value}" for name, value in values.items())
    return row if len(row) <= _MAX_ROW_LENGTH else f"{row[:_MAX_ROW_LENGTH]}…"
