"""Queries the report's metrics and renders its template."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

import duckdb
from jinja2 import Environment, PackageLoader, StrictUndefined

from etlcraft_dagster import warehouse
from etlcraft_dagster.audit import statistics
from etlcraft_dagster.audit.conformance_errors import ERROR_DESCRIPTIONS
from etlcraft_dagster.config import Project
from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.errors import EtlcraftError, summarize_error
from etlcraft_dagster.report import charts, metrics
from etlcraft_dagster.report.metric_charts import render_metric_charts
from etlcraft_dagster.sql.execution import Connection, get_utc_now

_EXPIRY_PERIOD = timedelta(days=14)
_MAX_ROWS = 25
_MAX_RUNS = 15
_TIME_UNITS = {"day": timedelta(days=1), "hour": timedelta(hours=1), "minute": timedelta(minutes=1)}


def render_report(project: Project, incidents: Iterable[tuple[str, datetime]] = ()) -> str:
    """Return the report's HTML, without writing to the warehouse. `incidents` are (description, start time) pairs."""
    is_engine_db_readable = True
    try:
        with EngineDb(project) as engine_db:
            project = engine_db.load_effective_project(project)
    except EtlcraftError:
        is_engine_db_readable = False
    exists = project.warehouse_path.exists()
    with warehouse.connect(project, read_only=True) if exists else warehouse.connect_in_memory(project) as connection:
        try:
            context = _build_template_context(project, connection, get_utc_now())
        except duckdb.Error as error:
            raise warehouse.WarehouseError(f"The report cannot be generated: {summarize_error(error)}") from None
    loader = PackageLoader(__package__, ".")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters |= {"number": "{:,}".format, "duration": _format_duration, "pluralize": _format_count}
    jinja.filters["timestamp"] = "{:%d %B %Y at %H:%M} UTC".format
    template = jinja.get_template("page.html")
    return template.render(context, incidents=list(incidents), is_engine_db_readable=is_engine_db_readable)


def _build_template_context(project: Project, connection: Connection, now: datetime) -> dict[str, Any]:
    time_series = metrics.build_flag_time_series(connection)
    rates = time_series and metrics.build_violation_rates(project, connection, time_series)
    runs = statistics.list_run_statistics(connection, _MAX_RUNS)
    table_ids = {table.id for table in project.tables}
    return {
        "project_name": project.root.name,
        "now": now,
        "recent_period": metrics.RECENT_PERIOD,
        "expiry_warning_date": (now + _EXPIRY_PERIOD).date(),
        "error_descriptions": ERROR_DESCRIPTIONS,
        "max_rows": _MAX_ROWS,
        "last_evaluated_at": statistics.get_last_evaluation_time(connection),
        "rules": metrics.list_rule_metrics(project, connection, now),
        "tables": metrics.list_table_metrics(project, connection),
        "waivers": statistics.list_active_waivers(connection),
        "controls": [total for total in statistics.list_control_totals(connection) if total.table_id in table_ids],
        "metric_charts": list(render_metric_charts(project, connection)),
        "history_chart": time_series and charts.render_history_chart(time_series),
        "rate_chart": time_series and rates and charts.render_rate_chart(time_series, rates),
        "runs_chart": time_series and runs and charts.render_runs_chart(runs),
    }


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_duration(duration: timedelta | None) -> str:
    if duration is None:
        return ""
    strings = (_format_count(duration // unit, name) for name, unit in _TIME_UNITS.items() if duration >= unit)
    return next(strings, "< 1 minute")
