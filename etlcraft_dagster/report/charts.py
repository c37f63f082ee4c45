"""Renders the report's charts as SVG without scripts."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from math import ceil
from typing import Any
from xml.etree.ElementTree import Element

import pygal
from markupsafe import Markup

from etlcraft_dagster.audit.statistics import RunStatistics
from etlcraft_dagster.report.metrics import FlagTimeSeries

_TYPE_COLORS = {"REJECT": "#c2413b", "INCOMPLETE": "#e0a030", "REPORT": "#6b8cae"}
_LINE_COLORS = ("#2f6fb0", "#c9772b", "#3f9b6e", "#8a5cb0", "#3d4a5c")
_BOUND_COLOR = "#c2413b"
_BASELINE_COLOR = "#8b95a3"
_MAX_LABELS = 4
_WIDTH = 330  # fits a phone unscaled, so that the labels keep their size

type _Values = Sequence[float | None]


def render_history_chart(time_series: FlagTimeSeries) -> Markup:
    """Return a stacked bar chart of the open flags in `time_series`, by rule type."""
    counts = time_series.open_counts
    series = [(name.title(), color, counts[name]) for name, color in _TYPE_COLORS.items() if name in counts]
    return _render_bar_chart(pygal.StackedBar, "Open flags over time", _format_labels(time_series), series)


def render_rate_chart(time_series: FlagTimeSeries, rates: Mapping[str, _Values]) -> Markup:
    """Return a line for each table in `rates`, which has a percentage for each interval of `time_series`."""
    return render_line_chart("Violation rate", _format_labels(time_series), rates, format_value="{:,.3g}%".format)


def render_runs_chart(runs: Sequence[RunStatistics]) -> Markup:
    """Return a bar chart of the flags that each of `runs` opened and cleared."""
    series = [
        ("Opened", "#3d4a5c", [run.opened_count for run in runs]),
        ("Cleared", "#3f9b6e", [run.cleared_count for run in runs]),
    ]
    return _render_bar_chart(pygal.Bar, "Opened and cleared in each run", [f"run {run.run_id}" for run in runs], series)


def render_line_chart(
    title: str,
    labels: list[str],
    lines: Mapping[str, _Values],
    *,
    limits: Mapping[str, _Values] | None = None,
    format_value: Callable[[float], str] = "{:,.10g}".format,
) -> Markup:
    """Return a chart of the first five `lines`, with dashed lines for `limits`: a minimum, maximum or baseline."""
    colors, limits = _LINE_COLORS[: len(lines)], limits or {}
    limit_colors = [_BASELINE_COLOR if name == "Baseline" else _BOUND_COLOR for name in limits]
    options = {"include_x_axis": True, "dots_size": 2, "value_formatter": format_value}
    chart = _create_chart(pygal.Line, labels, [*colors, *limit_colors], **options)
    for name in list(lines)[: len(colors)]:
        chart.add(name, list(lines[name]), stroke_style={"width": 2})
    for name, values in limits.items():
        is_one_point = sum(value is not None for value in values) == 1
        chart.add(name, list(values), show_dots=is_one_point, stroke_style={"width": 1, "dasharray": "4, 3"})
    return _render_svg(chart, title)


def _render_bar_chart(
    chart_type: type[pygal.Bar], title: str, labels: list[str], series: list[tuple[str, str, list[int]]]
) -> Markup:
    options = {"order_min": 0, "value_formatter": "{:,.0f}".format}
    chart = _create_chart(chart_type, labels, [color for _, color, _ in series], **options)
    for name, _, values in series:
        chart.add(name, values)
    return _render_svg(chart, title)


def _format_labels(time_series: FlagTimeSeries) -> list[str]:
    formats = {timedelta(minutes=1): "%H:%M:%S", timedelta(days=1): "%d %b %H:%M", timedelta(days=28): "%d %b"}
    date_format = next((pattern for limit, pattern in formats.items() if time_series.interval < limit), "%b %Y")
    return [start.strftime(date_format) for start in time_series.start_times]


def _create_chart(chart_type: type[pygal.Graph], labels: list[str], colors: list[str], **options: Any) -> pygal.Graph:
    style = pygal.style.Style(
        background="transparent",
        plot_background="transparent",
        foreground="#5b6573",
        foreground_strong="#5b6573",
        guide_stroke_color="#e3e6ea",
        major_guide_stroke_color="#e3e6ea",
        guide_stroke_dasharray="none",
        major_guide_stroke_dasharray="none",
        colors=colors,
        opacity=1,
        font_family="system-ui, sans-serif",
        label_font_size=12,
        major_label_font_size=12,
        legend_font_size=12,
    )
    label_count = _MAX_LABELS - (len(labels[0]) > len("00:00:00"))
    label_overhang = 4 * max(map(len, labels))  # pixels; a label is centered on its point, which may be at the edge
    return chart_type(
        style=style,
        js=[],
        width=_WIDTH,
        height=270,
        margin=6,
        margin_left=max(6, label_overhang - 24),
        margin_right=max(16, label_overhang - 8),
        disable_xml_declaration=True,
        legend_at_bottom=True,
        legend_at_bottom_columns=1,  # with more, pygal clips an incomplete last row
        truncate_legend=44,
        max_scale=6,
        x_labels=labels,
        x_labels_major_every=ceil(len(labels) / label_count),
        show_minor_x_labels=False,
        truncate_label=-1,
        **options,
    )


def _render_svg(chart: pygal.Graph, title: str) -> Markup:
    def prepare_inline_svg(svg: Element) -> Element:
        for definitions in svg.findall("defs"):
            for script in definitions.findall("script"):
                definitions.remove(script)
        for element in svg.findall("title"):
            element.text = title
        svg.set("role", "img")
        return svg

    chart.add_xml_filter(prepare_inline_svg)
    return Markup(chart.render(is_unicode=True))
