"""The `etlcraft history` command."""

import json
from collections.abc import Iterator
from typing import Any

import click


@click.command("history", context_settings={"ignore_unknown_options": True})
@click.argument("table")
@click.argument("key")
@click.option("--format", "output_format", type=click.Choice(["text", "json"], case_sensitive=False), default="text")
def command(table: str, key: str, output_format: str) -> None:
    """List the flags and waivers of one KEY, open and ended, with their evidence."""
    from etlcraft_dagster import warehouse
    from etlcraft_dagster.business_rules import read_key_history
    from etlcraft_dagster.cli.console import format_printable, print_notice
    from etlcraft_dagster.config import load_project

    project = load_project()
    with warehouse.connect(project, read_only=True, on_wait=print_notice) as connection:
        flags = read_key_history(project, connection, table, key)
    if output_format == "json":
        return click.echo(json.dumps(flags, indent=2, ensure_ascii=False))
    paragraphs = ("\n".join(map(format_printable, _format_flag(flag))) for flag in flags)
    return click.echo(
        "\n\n".join(paragraphs) or format_printable(f"The key '{key}' of {table} has never been flagged.")
    )


def _format_flag(flag: dict[str, Any]) -> Iterator[str]:
    state = f"cleared {flag['cleared_at'][:19]} ({flag['cleared_reason']})" if flag["cleared_at"] else "open"
    yield f"{flag['rule']} ({flag['type']}): flagged {flag['flagged_at'][:19]}, {state}"
    if flag["sql"]:
        yield f"  SQL: {' '.join(flag['sql'].split())}"
    yield from (f"  Source file: {name}" for name in flag["source_files"])
    if flag["row_count"]:
        yield f"  Violating rows: {flag['row_count']:,}"
    yield from (f"    {json.dumps(sample, ensure_ascii=False)}" for sample in flag["samples"])
    for waiver in flag["waivers"]:
        login = f" (login {waiver['login_name']})" if waiver["login_name"] not in (None, waiver["waived_by"]) else ""
        until = f" until {waiver['until']}" if waiver["until"] else ""
        author = f"{waiver['waived_by']}{login}{until}"
        yield f"  Waived {waiver['waived_at'][:19]} by {author}, {waiver['status']}: {waiver['reason']}"
        if waiver["revoked_at"]:
            yield f"    Revoked {waiver['revoked_at'][:19]} by {waiver['revoked_by']}: {waiver['revoked_reason'] or ''}"
