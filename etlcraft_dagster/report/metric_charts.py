"""Plots the values of each table-level rule, with its limits and baseline."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from markupsafe import Markup

from etlcraft_dagster.audit.metrics import read_series
from etlcraft_dagster.config import Project, RuleConfig, Table
from etlcraft_dagster.report.charts import render_line_chart
from etlcraft_dagster.sql.execution import Connection

_MAX_SERIES = 5
_MAX_POINTS = 60
_MAX_LABEL_LENGTH = 10  # a date
_SECONDS_PER_HOUR = 3600


class MetricChart(NamedTuple):
    table_id: str
    rule: RuleConfig
    svg: Markup


def render_metric_charts(project: Project, connection: Connection) -> Iterator[MetricChart]:
    """Yield a chart for each active table-level rule of `project` that has measured a value."""
    for table in project.tables:
        for rule in table.active_rules:
            if rule.is_table_level and (svg := _render_chart(connection, table, rule)):
                yield MetricChart(table.id, rule, svg)


def _render_chart(connection: Connection, table: Table, rule: RuleConfig) -> Markup | None:
    rows = read_series(connection, (table.id, rule.name), _MAX_SERIES, _MAX_POINTS, is_per_file=rule.is_per_file)
    labels = {
        row.point_id: _format_file_label(str(row.measurement.key))
        if rule.is_per_file
        else f"{row.measured_at:%d %b %H:%M}"
        for row in sorted(rows, key=lambda row: row.point_id)
    }
    unit, title = (_SECONDS_PER_HOUR, "Age in hours") if rule.freshness else (1, "Value")

    def build_lines(field: str) -> dict[str, list[float | None]]:
        series: dict[str, dict[int, float | None]] = {}
        for row in rows:
            name, value = str(row.measurement.key) if rule.group_columns else title, getattr(row.measurement, field)
            series.setdefault(name, {})[row.point_id] = None if value is None else value / unit
        return {name: list(map(values.get, labels)) for name, values in series.items()}

    limits = {}
    for name, field in (("Minimum", "lower_limit"), ("Maximum", "upper_limit"), ("Baseline", "baseline")):
        points = [set(values) - {None} for values in zip(*build_lines(field).values(), strict=True)]
        if max(map(len, points), default=0) == 1:  # groups with different limits cannot share a line
            limits[name] = [next(iter(values), None) for values in points]
    lines = build_lines("value")
    has_values = any(value is not None for values in lines.values() for value in values)
    return render_line_chart(rule.name, list(labels.values()), lines, limits=limits) if has_values else None


def _format_file_label(path: str) -> str:
    """Return the end of the file name in `path`, where its date or number usually is."""
    stem = PurePosixPath(path).stem
    return stem if len(stem) <= _MAX_LABEL_LENGTH else f"…{stem[-_MAX_LABEL_LENGTH:]}"
