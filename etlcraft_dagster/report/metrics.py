"""Combines the audit statistics with the project's definitions."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate
from typing import NamedTuple

from etlcraft_dagster.audit import statistics
from etlcraft_dagster.audit.conformance_errors import ErrorSummary, summarize_conformance_errors
from etlcraft_dagster.config import Project, RuleConfig
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.sql.execution import Connection, fetch_scalar
from etlcraft_dagster.warehouse import Catalog, build_current_rows_query

RECENT_PERIOD = timedelta(days=7)

_MAX_INTERVALS = 31
_INTERVAL_SECONDS = (1, 5, 15, 60, 300, 900, 3600, 6 * 3600, *(days * 86400 for days in (1, 2, 3, 7, 28, 91, 364)))


@dataclass(frozen=True)
class RuleMetrics(statistics.RuleStatistics):
    config: RuleConfig | None = None
    """The rule's definition, or None if it is not an active rule of the project."""

    @property
    def is_listed(self) -> bool:
        return self.config is not None or self.open_count > 0

    @property
    def warning(self) -> str | None:
        """The reason why `open_count` may be too low, if there is one."""
        if self.last_status == "FAILED":
            return "failed to run"
        if self.config and self.last_status != "SUCCESS":
            return "not run"
        return "new rows not evaluated" if self.config and self.is_stale else None


class FlagTimeSeries(NamedTuple):
    interval: timedelta
    start_times: list[datetime]
    open_counts: dict[str, list[int]]
    """By rule type, the number of open flags at the end of each interval."""


class TableMetrics(NamedTuple):
    table_id: str
    row_count: int
    errors: ErrorSummary


def list_rule_metrics(project: Project, connection: Connection, now: datetime) -> list[RuleMetrics]:
    """Return the metrics of each rule in `project` or in the ledger, which includes retired rules."""
    configs = {(table.id, rule.name): rule for table in project.tables for rule in table.active_rules}
    rules = {rule_id: statistics.RuleStatistics(*rule_id) for rule_id in configs} | {
        (rule.table_id, rule.name): rule
        for rule in statistics.list_rule_statistics(connection, now, now - RECENT_PERIOD)
    }
    metrics = (RuleMetrics(**vars(rule), config=configs.get(rule_id)) for rule_id, rule in rules.items())
    return sorted(metrics, key=lambda rule: (rule.table_id, -rule.unwaived_count, rule.name))


def build_flag_time_series(connection: Connection) -> FlagTimeSeries | None:
    """Return the open flag counts from the first to the latest evaluation, or None if there are no flags."""
    if not (time_range := statistics.get_flag_time_range(connection)):
        return None
    first, last = time_range
    min_interval = (last - first) / _MAX_INTERVALS
    intervals = (timedelta(seconds=seconds) for seconds in _INTERVAL_SECONDS)
    interval = next((interval for interval in intervals if interval > min_interval), min_interval)
    start = first - (first - datetime.min) % interval  # datetime.min is midnight on a Monday
    indices = range((last - start) // interval + 1)
    changes = statistics.count_flag_changes(connection, start, interval)
    open_counts = {
        rule_type: list(accumulate(changes.get((rule_type, index), 0) for index in indices)) for rule_type, _ in changes
    }
    return FlagTimeSeries(interval, [start + index * interval for index in indices], open_counts)


def build_violation_rates(
    project: Project, connection: Connection, time_series: FlagTimeSeries
) -> dict[str, list[float | None]]:
    """Return the rate in each interval of `time_series`, for each loaded table with violations, highest rate first."""
    start, interval, rates = time_series.start_times[0], time_series.interval, {}
    for table in project.tables:
        names = [rule.name for rule in table.active_rules if not rule.is_table_level]
        if names and any(
            (values := statistics.compute_violation_rates(connection, table, names, start, interval)).values()
        ):
            rates[table.id] = [values.get(index) for index in range(len(time_series.start_times))]
    return dict(sorted(rates.items(), key=lambda item: -max(filter(None, item[1]))))


def list_table_metrics(project: Project, connection: Connection) -> list[TableMetrics]:
    """Return the current row count and conformance errors of each table that `project` has loaded."""
    catalog, metrics = Catalog.read(connection), []
    for table in project.tables:
        if not table.source.external and table.name in catalog and ERR_COL in catalog.get_columns(table.name):
            query = build_current_rows_query(catalog, table.name)
            row_count = fetch_scalar(connection, f"SELECT count(*) FROM ({query})")
            metrics.append(TableMetrics(table.id, row_count, summarize_conformance_errors(connection, query)))
    return metrics
