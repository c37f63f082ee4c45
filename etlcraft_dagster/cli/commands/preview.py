from collections.abc import Sequence

import click


@click.command("preview")
@click.argument("tables", nargs=-1)
def command(tables: tuple[str, ...]) -> None:
    """Show what a forced run of the current rules would flag and clear, without writing."""
    from etlcraft_dagster.business_rules.evaluation.preview import preview_rules
    from etlcraft_dagster.cli.console import print_notice, print_table
    from etlcraft_dagster.cli.context import open_read_only_compiler
    from etlcraft_dagster.errors import EtlcraftError

    with open_read_only_compiler() as (compiler, deactivated):
        project = compiler.project
        selected_tables = list({table.id: table for table in map(project.get_table, tables)}.values()) or project.tables
        results = preview_rules(compiler, selected_tables, deactivated)
        for table in selected_tables:
            if not compiler.is_loaded(table):
                print_notice(f"{table.name} has not been loaded yet, so it is skipped.")
    rows = []
    for result in (result for result in results if not result.error):
        keys = _format_keys("flag", result.flagged_keys, result.flagged_count)
        keys += _format_keys("clear", result.cleared_keys, result.cleared_count)
        counts = result.flagged_count, result.cleared_count, result.open_count
        rows.append([result.table, result.rule, *counts, "; ".join(keys)])
    print_table(["Table", "Rule", "Would flag", "Would clear", "Then open", "Keys"], rows)
    if failures := [f"Rule '{item.rule}' on {item.table} would fail: {item.error}" for item in results if item.error]:
        raise EtlcraftError(*failures)


def _format_keys(action: str, keys: Sequence[str | None], total_count: int) -> list[str]:
    key_list = ", ".join("null" if key is None else key for key in keys)
    return [f"{action} {key_list}{', …' if total_count > len(keys) else ''}"] if keys else []
