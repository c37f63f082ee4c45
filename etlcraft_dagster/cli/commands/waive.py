from datetime import datetime
from pathlib import Path

import click

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("waive", context_settings={"ignore_unknown_options": True})
@click.argument("names", nargs=-1, metavar="[TABLE RULE KEY...]")
@click.option("--reason", help="Why the violation is accepted. With --from, the default for rows without a reason.")
@click.option("--until", type=click.DateTime(["%Y-%m-%d"]), metavar="YYYY-MM-DD", help="The waiver's last day.")
@click.option("--revoke", is_flag=True, help="Revoke the waivers of these flags instead.")
@click.option("--from", "path", type=_FILE, help="The output of `flags --format csv`, plus 'reason' and 'until'.")
@click.option("--by", help="Who decided. The default is your login name.")
def command(
    names: tuple[str, ...], reason: str | None, until: datetime | None, revoke: bool, path: Path | None, by: str | None
) -> None:
    """Accept known violations, so that they neither fail a run nor exclude a row."""
    from etlcraft_dagster import warehouse
    from etlcraft_dagster.business_rules.flags import waivers
    from etlcraft_dagster.cli.console import print_notice
    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.errors import DefinitionError

    if bool(names) == bool(path) or (names and len(names) < 3):
        raise click.UsageError("Specify a table, a rule and one or more keys, or else --from FILE.")
    if names and not revoke and not reason:
        raise click.UsageError("Specify a reason with --reason.")
    project, last_day, by = load_project(), until.date() if until else None, by or waivers.get_login_name()
    if not by:
        raise click.UsageError("Specify who decided with --by.")
    if not project.warehouse_path.exists():
        raise DefinitionError("There are no flags to waive yet.", hint="Evaluate the rules with `etlcraft run`.")
    if path:
        from etlcraft_dagster.business_rules.flags.waiver_file import build_requests_query, read_waiver_file

        rows = read_waiver_file(path)
    with warehouse.connect(project, managed=True, on_wait=print_notice) as connection:
        if path:
            query = build_requests_query(connection, rows, reason, last_day, revoke=revoke)
            count = waivers.apply_waiver_query(project, connection, query, author=by, revoke=revoke, location=str(path))
        else:
            request = waivers.WaiverRequest(names[0], names[1], names[2:], reason or "", last_day)
            count = waivers.apply_waivers(project, connection, [request], author=by, revoke=revoke)
    if not count:
        raise click.UsageError(f"No row of {path} has a reason. Add a column 'reason', or set --reason for all rows.")
    click.echo(f"{'Waivers revoked' if revoke else 'Flags waived'}: {count:,}.")
