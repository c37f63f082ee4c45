"""Turns the measured values of table-level rules into changes to the ledger."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import cast

from etlcraft_dagster.audit import metrics, waivers
from etlcraft_dagster.audit.flags import GONE, RESOLVED, RULE_CHANGED, build_open_keys_query
from etlcraft_dagster.audit.metrics import MEASUREMENT_COLUMNS, VALUE_DIGEST, Measurement
from etlcraft_dagster.audit.violations import build_violations_query
from etlcraft_dagster.business_rules.backends.cancellation import CancellationToken
from etlcraft_dagster.business_rules.backends.conditions import Parameters
from etlcraft_dagster.business_rules.backends.table_schema import KEY_ORDER, SAME_KEY
from etlcraft_dagster.business_rules.compiler.rule_compiler import TableLevelRule
from etlcraft_dagster.business_rules.evaluation.flag_diff import FlagChanges
from etlcraft_dagster.business_rules.evaluation.scope import RuleEvaluation
from etlcraft_dagster.business_rules.evaluation.table_level.limits import apply_limits
from etlcraft_dagster.business_rules.evaluation.table_level.measurement import MetricReader
from etlcraft_dagster.business_rules.evaluation.violations import SAME_LOAD
from etlcraft_dagster.business_rules.results import MetricSummary
from etlcraft_dagster.sql.execution import Connection, create_temp_table, fetch_scalar, get_utc_now
from etlcraft_dagster.sql.literals import quote_literal

_MAX_SUMMARY_VALUES = 20


def compute_metric_changes(
    cursor: Connection, evaluations: Sequence[RuleEvaluation], parameters: Parameters, token: CancellationToken
) -> list[FlagChanges]:
    """Run the table-level `evaluations`, which have the same `scan_key`, and return the changes of each."""
    rules = [cast(TableLevelRule, evaluation.rule) for evaluation in evaluations]
    reader = MetricReader(cursor, rules, evaluations[0].scope, parameters, token)
    queries = {rule: reader.measure(rule) for rule in rules}
    now, columns = get_utc_now().replace(tzinfo=UTC), f"rule, waived_flag_id, {MEASUREMENT_COLUMNS}"
    query = f"SELECT {columns}, true AS is_new FROM ({apply_limits(cursor, queries, now)})"
    for rule in rules if rules[0].config.is_per_file else ():
        query += f" UNION ALL SELECT {columns}, false FROM ({reader.build_retained_query(rule)})"
    values = create_temp_table(cursor, query)
    summaries = defaultdict(MetricSummary, _summarize_values(cursor, values))
    results = []
    for evaluation, rule in zip(evaluations, rules, strict=True):
        rule_values, summary = f"FROM {values} WHERE rule = {quote_literal(rule.name)}", summaries[rule.name]
        has_flags = summary.failed_count or evaluation.state.open_count or evaluation.state.has_waivers
        changes = _diff_flags(cursor, evaluation, rule_values) if has_flags else FlagChanges()
        results.append(replace(changes, measurements_query=rule_values, summary=summary, engine=reader.engine))
    return results


def build_evidence_columns(rule: TableLevelRule) -> dict[str, str]:
    """Return the expressions on `MEASUREMENT_COLUMNS` that explain a flag of `rule`, by name."""
    if rule.config.freshness:
        return {"latest": "raw_value", "age_seconds": "round(value)::BIGINT", "max_seconds": "upper_limit::BIGINT"}
    baseline = {"baseline": "baseline"} if rule.config.limits and rule.config.limits.max_change else {}
    return {"value": "value", "min": "lower_limit", "max": "upper_limit", **baseline}


def _summarize_values(cursor: Connection, values: str) -> dict[str, MetricSummary]:
    fields, order = ", ".join(Measurement._fields), f"first_load_id DESC, passed, {KEY_ORDER}"
    rows = cursor.execute(f"""
        SELECT rule, list(({fields}) ORDER BY {order})[:{_MAX_SUMMARY_VALUES}], count(*) FILTER (NOT passed),
            min(TRY_CAST(raw_value AS TIMESTAMPTZ)::TIMESTAMP) FILTER (passed)
        FROM {values} GROUP BY rule
    """).fetchall()
    return {
        name: MetricSummary(tuple(Measurement(*item) for item in items), failed_count, _add_utc(timestamp))
        for name, items, failed_count, timestamp in rows
    }


def _add_utc(timestamp: datetime | None) -> datetime | None:
    return timestamp and timestamp.replace(tzinfo=UTC)


def _diff_flags(cursor: Connection, evaluation: RuleEvaluation, values: str) -> FlagChanges:
    rule, state = cast(TableLevelRule, evaluation.rule), evaluation.state
    failing, flags = f"({values} AND NOT passed)", f"({build_open_keys_query(*rule.id)})"
    keeps_flags = f"{SAME_KEY} AND NOT {evaluation.has_new_key}"
    sample = ", ".join(f"{quote_literal(name)}: {sql}" for name, sql in build_evidence_columns(rule).items())
    sample = f"string_agg(to_json({{{sample}}}), ',' ORDER BY load_id)" if rule.table.evidence else "NULL"
    row_count, source_file = ("sum(row_count)", "key") if rule.config.is_per_file else ("0", "NULL")
    flagged = create_temp_table(
        cursor,
        f"""SELECT key, {row_count} AS row_count, {sample} AS samples, {source_file} AS source_files
        FROM {failing} a ANTI JOIN {flags} b ON {keeps_flags} GROUP BY key""",
    )
    unchanged = f"""FROM ({values}) b SEMI JOIN ({metrics.build_current_query(rule.id)}) c
        ON b.key IS NOT DISTINCT FROM c.key AND b.first_load_id = c.first_load_id
            AND (b.raw_value IS NOT DISTINCT FROM c.raw_value OR NOT {rule.table.source.external})"""
    cleared = create_temp_table(
        cursor,
        f"""SELECT key, flag_id, CASE
            WHEN NOT EXISTS (FROM ({values}) b WHERE {keeps_flags} AND NOT is_absent) THEN {GONE}
            WHEN {evaluation.is_edited} AND EXISTS ({unchanged} WHERE {SAME_KEY}) THEN {RULE_CHANGED}
            ELSE {RESOLVED} END AS reason
        FROM {flags} a ANTI JOIN {failing} b ON {keeps_flags}""",
    )
    loads, stored = f"SELECT key, pipeline_run_id AS run_id FROM {failing}", build_violations_query(*rule.id)
    return FlagChanges(
        fetch_scalar(cursor, f"SELECT count(*) FROM {flagged}"),
        fetch_scalar(cursor, f"SELECT count(*) FROM {cleared}"),
        f"FROM {flagged}",
        f"FROM {cleared}",
        added_query=f"FROM ({loads}) a ANTI JOIN ({stored}) b ON {SAME_LOAD}",
        removed_query=f"FROM ({stored}) a ANTI JOIN ({loads}) b ON {SAME_LOAD}",
        coverage_query=_compute_coverage(cursor, rule, failing) if state.has_waivers else None,
    )


def _compute_coverage(cursor: Connection, rule: TableLevelRule, failing: str) -> str:
    """Return the query for `waivers.apply_coverage`. A waiver covers only the values that it was granted for."""
    is_covered = "coalesce(list_contains(digests, digest), false)"
    query = f"""SELECT flag_id, a.key,
            coalesce(list(coalesce(pipeline_run_id, -1)) FILTER (digest IS NOT NULL AND NOT {is_covered}), [])
                AS uncovered_run_ids,
            coalesce(list(digest) FILTER ({is_covered}), []) AS covered_digests
        FROM ({waivers.build_live_waivers_query(*rule.id)}) a
        LEFT JOIN (SELECT *, {VALUE_DIGEST} AS digest FROM {failing}) b ON {SAME_KEY} GROUP BY flag_id, a.key"""
    return f"FROM {create_temp_table(cursor, query)}"
