"""Builds the queries that list open flags and conformance errors, together with their rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import duckdb

from etlcraft_dagster.audit.conformance_errors import build_error_entries_query
from etlcraft_dagster.audit.flags import RuleId, build_open_flags_query, build_open_keys_query, count_open_flags
from etlcraft_dagster.audit.metrics import build_current_query
from etlcraft_dagster.business_rules.backends.table_schema import KEY_ORDER, SAME_KEY, RowKey
from etlcraft_dagster.business_rules.compiler.rule_compiler import RuleCompiler, TableLevelRule
from etlcraft_dagster.business_rules.evaluation.evidence import list_read_columns
from etlcraft_dagster.business_rules.evaluation.table_level.changes import build_evidence_columns
from etlcraft_dagster.business_rules.flags.rows import ROW_PREFIX, build_row_values, fetch_flagged_rows
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.config.models.business_rule import matches_rule_name
from etlcraft_dagster.errors import DefinitionError, EtlcraftError, suggest_name
from etlcraft_dagster.sql.execution import create_temp_table, fetch_scalar, get_utc_now
from etlcraft_dagster.sql.identifiers import quote_identifier
from etlcraft_dagster.sql.literals import join_conditions, quote_literal


@dataclass(frozen=True)
class FlagQuery:
    """Lists the open flags of one rule, or the conformance errors of one table."""

    title: str
    total_count: int
    sql: str
    """Selects the columns of the flag or error, then the columns of its row with `ROW_PREFIX`."""
    rule_columns: Sequence[str] = ()
    """The columns of the row that the rule reads."""


def build_flag_queries(
    compiler: RuleCompiler, table: Table | None, rule_name: str | None, limit: int | None
) -> Iterator[FlagQuery]:
    """Yield a query for the `limit` oldest open flags of each rule, filtered by `table` and `rule_name`."""
    counts = count_open_flags(compiler.connection, [table.id] if table else None)
    known_names = {name for _, name in counts}
    known_names |= {rule.name for owner in ([table] if table else compiler.project.tables) for rule in owner.rules}
    if rule_name and not any(matches_rule_name(name, rule_name) for name in known_names):
        raise DefinitionError(f"There is no rule '{rule_name}'.", hint=suggest_name(rule_name, sorted(known_names)))
    for rule_id, (open_count, _) in counts.items():
        if not rule_name or matches_rule_name(rule_id[1], rule_name):
            yield _build_flag_query(compiler, rule_id, open_count, limit)


def _build_flag_query(compiler: RuleCompiler, rule_id: RuleId, open_count: int, limit: int | None) -> FlagQuery:
    connection, title = compiler.connection, ": ".join(rule_id)
    days_open = f"(epoch(TIMESTAMP {quote_literal(get_utc_now())} - flagged_at) // 86400)::INT"
    flags = f"SELECT *, {days_open} AS days_open FROM ({build_open_flags_query(*rule_id)})"
    keys = build_open_keys_query(*rule_id)
    if limit:
        oldest_flags = f"{flags} ORDER BY flagged_at, {KEY_ORDER} LIMIT {limit}"
        keys = flags = f"FROM {create_temp_table(connection, oldest_flags)}"
    configs = {(table.id, rule.name): (table, rule) for table in compiler.project.tables for rule in table.rules}
    # A flag is listed even if its rule was removed, or can no longer be evaluated.
    with suppress(KeyError, EtlcraftError, duckdb.Error):
        rule = compiler.compile_rule(*configs[rule_id])
        if isinstance(rule, TableLevelRule):
            evidence = build_evidence_columns(rule).items()
            columns = ", ".join(f"{value} AS {quote_identifier(ROW_PREFIX + name)}" for name, value in evidence)
            values = f"(SELECT key, {columns} FROM ({build_current_query(rule_id)} AND NOT passed))"
            return FlagQuery(
                title, open_count, f"SELECT a.*, b.* EXCLUDE (key) FROM ({flags}) a LEFT JOIN {values} b ON {SAME_KEY}"
            )
        rows = create_temp_table(connection, f"FROM {fetch_flagged_rows(connection, rule, keys)}")
        sql = f"SELECT a.*, b.* EXCLUDE (key) FROM ({flags}) a LEFT JOIN {rows} b ON {SAME_KEY}"
        return FlagQuery(title, open_count, sql, list_read_columns(rule))
    return FlagQuery(title, open_count, flags)


def build_error_queries(compiler: RuleCompiler, tables: Sequence[Table], limit: int | None) -> Iterator[FlagQuery]:
    """Yield a query for up to `limit` entries of `errCol`, for each of the loaded `tables` that has any."""
    for table in tables:
        if table.source.external or not (schema := compiler.get_warehouse_schema(table)):
            continue
        key = RowKey(schema, tuple(filter(None, map(schema.find_column, table.key))))
        row = ", ".join(f"{value} AS {quote_identifier(alias)}" for alias, value in build_row_values(schema).items())
        rows = f"""SELECT {key.serialize(key.expressions or ["NULL"])} AS key, t.{ERR_COL}, {row}
            FROM {schema.sql} t WHERE {join_conditions(schema.build_current_filter())}"""
        sql = f"""SELECT {quote_literal(table.id)} AS target_table, key, entry.errCode, entry.errCol,
            array_to_string(entry.rawValues, ', ') AS rawValues, entry.errMsg, * EXCLUDE (key, entry, entry_index)
            FROM ({build_error_entries_query(rows)})"""
        if error_count := fetch_scalar(compiler.connection, f"SELECT count(*) FROM ({sql})"):
            yield FlagQuery(table.id, error_count, f"{sql} ORDER BY {KEY_ORDER} LIMIT {limit}" if limit else sql)
