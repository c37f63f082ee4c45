"""Checks new files against the table's earlier files, and reports the rows that reading them skipped."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.audit_columns import SOURCE_FILE
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.loading.models import LoadContext, LoadPlan, WriteResult
from etlcraft_dagster.loading.storage.base import TableStorage
from etlcraft_dagster.loading.strategies.rule_columns import find_reading_rule
from etlcraft_dagster.sql.execution import fetch_scalar
from etlcraft_dagster.sql.identifiers import find_column_name, normalize_column_name, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal_list

_MAX_LISTED_LINES = 20


def check_files(context: LoadContext, stored_names: Iterable[str], plan: LoadPlan, result: WriteResult) -> WriteResult:
    """Check the read reports in `result`, and return it with their values in its records and warnings."""
    for file_name, column_name in find_missing_columns(context.table, stored_names, plan, result):
        if rule := find_reading_rule(context.project, context.table, column_name):
            raise build_missing_column_error(context.table, file_name, column_name, f"the rule '{rule.name}' reads")
    records = [
        replace(
            record,
            rows_skipped=report.skipped_rows.row_count,
            currency_symbols=json.dumps(report.currency_symbols) if report.currency_symbols else None,
        )
        for record in result.records
        for report in [result.reports[record.file_name]]
    ]
    _require_one_currency([*plan.retained_log.loads, *records])
    return replace(result, records=records, warnings=[*result.warnings, *_describe_skipped_lines(result)])


def find_missing_columns(
    table: Table, stored_names: Iterable[str], plan: LoadPlan, result: WriteResult
) -> Iterator[tuple[str, str]]:
    """Yield (file name, column) for each column of the table or an earlier file that a new file of `plan` lacks."""
    outputs = (name for rule in table.conformance for name in rule.output_columns)
    dropped = (rule.column for rule in table.conformance if rule.rule == "drop")
    ignored = set(map(normalize_column_name, (*table.audit_columns, *outputs, *dropped)))
    known_names = {normalize_column_name(name): name for name in stored_names}
    for pending, record in zip(plan.files, result.records, strict=False):
        report = result.reports[record.file_name]
        names = {normalize_column_name(name): name for name in report.column_names}
        if record.rows_read and not (pending.is_reloaded or report.omits_null_fields):
            yield from ((record.file_name, known_names[name]) for name in sorted(known_names - names.keys() - ignored))
        known_names = names | known_names


def build_missing_column_error(table: Table, file_name: str, column_name: str, clause: str) -> DataError:
    """Return the error for a file that lacks `column_name`. `clause` states why the column is required."""
    return DataError(
        f"it lacks the column '{column_name}', which {clause}.",
        location=file_name,
        hint=f"In {table.get_location('source')}, declare the column with its new name under 'aliases', "
        "or with 'optional: true' to load nulls.",
    )


def require_decoded_partitions(context: LoadContext, storage: TableStorage, plan: LoadPlan) -> None:
    """Raise a `DataError` if a load of warehouse format 1 stored a Hive directory's value without decoding it."""
    raw_values: dict[str, set[str]] = {}
    for name, partition in (item for file in plan.scan.source_files for item in file.partitions.items()):
        if partition.is_captured and partition.raw != partition.value:
            raw_values.setdefault(name, set()).add(partition.raw)
    for name, values in raw_values.items():
        old_names = [load.file_name for load in plan.retained_log.loads if load.rows_skipped is None]
        if not (old_names and find_column_name(name, storage.columns)):
            continue
        column, table = f"{quote_identifier(name)}::VARCHAR", context.table
        query = f"""
            SELECT {column} FROM {table.name.sql}
            WHERE {column} IN {quote_literal_list(values)} AND {SOURCE_FILE} IN {quote_literal_list(old_names)} LIMIT 1
        """
        if value := fetch_scalar(context.connection, query):
            raise DataError(
                f"the column '{name}' of {table.name} holds the undecoded value '{value}', but new rows are decoded.",
                location=table.get_location("source", "files"),
                hint=f"Rebuild the table with `etlcraft run --reload {table.name}`.",
            )


def _require_one_currency(loads: Sequence[LoadRecord]) -> None:
    first_uses: dict[str, tuple[str, str]] = {}
    for load in (load for load in loads if load.currency_symbols):
        for name, symbol in json.loads(load.currency_symbols or "").items():
            first_symbol, first_file = first_uses.setdefault(normalize_column_name(name), (symbol, load.file_name))
            if symbol != first_symbol:
                raise DataError(
                    f"column '{name}' has amounts in {symbol}, but in {first_file} they are in {first_symbol}.",
                    location=load.file_name,
                    hint="Declare it as a string, or load each currency into its own table.",
                )


def _describe_skipped_lines(result: WriteResult) -> list[str]:
    skipped = {name: report.skipped_rows for name, report in result.reports.items()}
    lines = [f"{name}: line {number} is skipped." for name, rows in skipped.items() for number in rows.line_numbers]
    if (unlisted_count := sum(rows.non_blank_count for rows in skipped.values()) - _MAX_LISTED_LINES) > 0:
        return [*lines[:_MAX_LISTED_LINES], f"Further non-blank lines that are skipped: {unlisted_count:,}."]
    return lines
