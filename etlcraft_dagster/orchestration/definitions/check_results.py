"""The status, description and metadata of the check of a rule, of a wave, of a table's flags, and of `errCol`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from etlcraft_dagster.audit.conformance_errors import ERROR_DESCRIPTIONS, ErrorSummary
from etlcraft_dagster.audit.metrics import Measurement
from etlcraft_dagster.business_rules import HandlerResult, RuleOutcome, TaskFailedError
from etlcraft_dagster.business_rules.compiler.shorthands import get_sql_dialect
from etlcraft_dagster.config import Project, RuleConfig, Table
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.orchestration.definitions.flag_tables import build_flag_tables, build_table
from etlcraft_dagster.orchestration.definitions.markdown import escape_text, format_code_block
from etlcraft_dagster.orchestration.private_api import CheckTarget
from etlcraft_dagster.orchestration.translator import DagsterTranslator
from etlcraft_dagster.sql.parser import parse_query

STATUS = "status"

_COUNT_FIELDS = ("flagged", "cleared", "open", "waived")


@dataclass(frozen=True)
class CheckResult:
    description: str
    has_violations: bool = False
    is_error: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)

    def build_evaluation(
        self, key: dg.AssetCheckKey, target: CheckTarget | None, partition: str | None = None
    ) -> dg.AssetCheckEvaluation:
        """Return this result as an event of the check `key`, for the materialization `target`."""
        return dg.AssetCheckEvaluation(
            key.asset_key,
            key.name,
            passed=not (self.has_violations or self.is_error),
            severity=dg.AssetCheckSeverity.ERROR if self.is_error else dg.AssetCheckSeverity.WARN,
            description=escape_text(self.description),
            metadata=self.metadata,
            target_materialization_data=target,
            partition=partition,
        )


def build_rule_result(
    translator: DagsterTranslator,
    table: Table,
    rule: RuleConfig,
    outcome: RuleOutcome,
    flags: Sequence[Mapping[str, Any]],
) -> CheckResult:
    """Return the result for the `outcome` of `rule`, with a listing of `flags`."""
    sql = _format_sql(translator.project, table, rule, outcome.sql)
    metadata: dict[str, Any] = {"sql": dg.MetadataValue.md(format_code_block(sql, "sql"))}
    if outcome.status == "FAILED":  # no counts, because zeros would be plotted as a run without violations
        return CheckResult(f"The rule failed: {outcome.error}", is_error=True, metadata=metadata | {STATUS: "failed"})
    engine = {"engine": outcome.engine, "engine reason": outcome.engine_reason, "incremental": outcome.is_incremental}
    metadata |= {name: value for name, value in engine.items() if value}
    if outcome.threshold_error or outcome.already_ran:
        metadata[STATUS] = "threshold exceeded" if outcome.threshold_error else "already evaluated"
    sentences = [_format_open_count(outcome.open, outcome.waived)]
    if outcome.metrics:
        metadata |= _build_metric_metadata(rule, outcome.metrics.measurements)
    if outcome.open > outcome.waived:
        sentences += _explain_flags(translator, table, rule, outcome)
    return CheckResult(
        " ".join(sentences),
        has_violations=outcome.open > outcome.waived,
        is_error=bool(outcome.threshold_error),
        metadata=_sum_counts([outcome]) | {"seconds": round(outcome.seconds, 3)} | metadata | build_flag_tables(flags),
    )


def build_wave_result(wave: str, outcomes: Sequence[RuleOutcome]) -> CheckResult:
    """Return the combined result for the `outcomes` of `wave`. Its counts have the wave's name, to be plotted apart."""
    totals, error_message = _sum_counts(outcomes), _format_errors(outcomes)
    rows = [{"rule": outcome.rule, "status": outcome.status, **_sum_counts([outcome])} for outcome in outcomes]
    return CheckResult(
        error_message or _format_open_count(totals["open"], totals["waived"]),
        has_violations=totals["open"] > totals["waived"],
        is_error=bool(error_message),
        metadata={f"wave {wave} {name}": value for name, value in (totals | build_table("rules", rows)).items()},
    )


def build_table_result(outcomes: Sequence[RuleOutcome], open_count: int, waived_count: int) -> CheckResult:
    """Return the result for the flags of all of a table's waves, including those that have no `outcomes`."""
    error_message = _format_errors(outcomes)
    return CheckResult(
        error_message or _format_open_count(open_count, waived_count),
        has_violations=open_count > waived_count,
        is_error=bool(error_message),
        metadata={"open": open_count, "waived": waived_count},
    )


def build_err_col_result(summary: ErrorSummary | None) -> CheckResult:
    """Return the result of the `errCol` check. `summary` is None for an external table."""
    if summary is None:
        return CheckResult("Another program loads this table.")
    row_count = summary.error_row_count
    rows = [
        {"code": code, "meaning": ERROR_DESCRIPTIONS.get(code), "column": column, "value": value, "count": count}
        for code, column, value, count in summary.most_common
    ]
    effect = " The clean view excludes them." if row_count else ""
    metadata = {"rows with errors": row_count} | build_table("most common errors", rows)
    return CheckResult(f"Rows with an entry in errCol: {row_count:,}.{effect}", row_count > 0, metadata=metadata)


def _build_metric_metadata(rule: RuleConfig, measurements: Sequence[Measurement]) -> dict[str, Any]:
    """Return a table of `measurements`, and the numbers for Dagster to plot, by group or of the newest file."""
    numbers: dict[str, float | None] = {}
    for item in measurements[:1] if rule.is_per_file else measurements:
        label = "age in seconds" if rule.freshness else "value"
        if rule.group_columns:
            numbers[f"{label} of {item.key}"] = item.value
        else:
            limits = {"lower limit": item.lower_limit, "upper limit": item.upper_limit, "baseline": item.baseline}
            numbers |= {label: item.value, **limits}
    rows = [{name.replace("_", " "): value for name, value in item._asdict().items()} for item in measurements]
    return {name: number for name, number in numbers.items() if number is not None} | build_table("values", rows)


def _explain_flags(translator: DagsterTranslator, table: Table, rule: RuleConfig, outcome: RuleOutcome) -> list[str]:
    """Return sentences on the effect of the unwaived flags of `rule`, on its threshold, and on the review jobs."""
    effect = "excludes" if rule.hides_rows else "keeps"
    threshold = f"Runs fail above {rule.fail_above}." if rule.fail_above else "It has no threshold, so runs continue."
    list_job, history_job, waive_job = map(translator.add_prefix, ("list_flags", "key_history", "waive"))
    return [
        f"Its flags are on the table as a whole, so {table.name}_clean keeps every row."
        if rule.is_table_level and not rule.is_per_file
        else f"The rule's type is {rule.type}, so {table.name}_clean {effect} the rows of unwaived flags.",
        f"The rule {outcome.threshold_error}" if outcome.threshold_error else threshold,
        f"Launch the job {list_job} to list every flag, {history_job} to trace a key, or {waive_job} to accept flags.",
    ]


def _format_sql(project: Project, table: Table, rule: RuleConfig, sql: str) -> str:
    """Return `sql` with one clause on each line if a shorthand generated it. A user's SQL keeps its layout."""
    if not (rule.sql or rule.broken_when or rule.query):
        with suppress(DefinitionError):
            dialect = get_sql_dialect(project, table)
            return parse_query(sql, dialect).tree.sql(dialect, pretty=True)
    return sql


def _sum_counts(outcomes: Sequence[RuleOutcome]) -> dict[str, Any]:
    return {name: sum(getattr(outcome, name) for outcome in outcomes) for name in _COUNT_FIELDS}


def _format_errors(outcomes: Sequence[RuleOutcome]) -> str:
    return str(TaskFailedError(HandlerResult(tuple(outcomes))))


def _format_open_count(open_count: int, waived_count: int) -> str:
    return f"Open flags: {open_count:,}{f', of which {waived_count:,} waived' if waived_count else ''}."
