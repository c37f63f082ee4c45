"""The summary tables that `etlcraft run` prints."""

from collections.abc import Collection, Iterator

import click

from etlcraft_dagster.cli.console import format_printable, print_table
from etlcraft_dagster.orchestration.definitions import table_assets
from etlcraft_dagster.orchestration.definitions.check_results import STATUS
from etlcraft_dagster.orchestration.launcher import RunReport
from etlcraft_dagster.orchestration.publishing import SUMMARY
from etlcraft_dagster.orchestration.translator import DagsterTranslator

_MAX_LISTED_RULES = 25  # with more rules, those without flags or a status are only counted


def print_summary(translator: DagsterTranslator, report: RunReport) -> None:
    """Print one table for the loads in `report` and one for its rules."""
    rule_rows = list(_build_rule_rows(translator, report))
    listed_rows = rule_rows if len(rule_rows) <= _MAX_LISTED_RULES else [row for row in rule_rows if any(row[3:])]
    load_columns = _select_load_columns(report)
    for headers, rows in (
        (("table", *load_columns), list(_build_load_rows(translator, report, load_columns.values()))),
        (("table", "rule", "wave", "opened", "cleared", "open", ""), listed_rows),
    ):
        if rows:
            click.echo()
            print_table(headers, rows)
    click.echo()
    if len(listed_rows) < len(rule_rows):
        click.echo(f"Rules with no flags, not listed: {len(rule_rows) - len(listed_rows):,}.")
    for target in translator.project.settings.publish:
        if metadata := report.loads.get(translator.get_target_key(target)):
            click.echo(format_printable(f"{target.name}: {metadata[SUMMARY]}"))


def _select_load_columns(report: RunReport) -> dict[str, str]:
    """Return the metadata key for each header, with the optional columns that apply to a load in `report`."""
    columns = {"rows loaded": table_assets.ROWS_LOADED}
    if any(table_assets.KEYS_INSERTED in metadata for metadata in report.loads.values()):
        columns["inserted"] = table_assets.KEYS_INSERTED
        columns["updated"] = table_assets.KEYS_UPDATED
        columns["removed"] = table_assets.KEYS_REMOVED
    if any(metadata.get(table_assets.ROWS_SKIPPED) for metadata in report.loads.values()):
        columns["rows skipped"] = table_assets.ROWS_SKIPPED
    return columns | {
        "conformance errors": table_assets.ROWS_WITH_ERRORS,
        "total rows": table_assets.ROW_COUNT,
        "": STATUS,
    }


def _build_load_rows(
    translator: DagsterTranslator, report: RunReport, metadata_keys: Collection[str]
) -> Iterator[tuple[object, ...]]:
    for table in translator.project.tables:
        if (key := translator.get_asset_key(table)) in report.planned_keys:
            metadata = report.loads.get(key, {STATUS: "not loaded"})
            yield table.name, *map(metadata.get, metadata_keys)


def _build_rule_rows(translator: DagsterTranslator, report: RunReport) -> Iterator[tuple[object, ...]]:
    for table in translator.project.tables:
        for rule in sorted(table.active_rules, key=lambda rule: rule.wave):
            if (key := translator.get_check_key(table, rule.check_name)) in report.planned_keys:
                metadata = report.checks.get(key, {STATUS: "not run"})
                status = metadata.get(STATUS) or (f"{metadata['waived']:,} waived" if metadata["waived"] else "")
                yield table.name, rule.name, rule.wave, *map(metadata.get, ("flagged", "cleared", "open")), status
