"""The data quality report: one self-contained HTML page."""

from etlcraft_dagster.report.renderer import render_report

__all__ = ["render_report"]
