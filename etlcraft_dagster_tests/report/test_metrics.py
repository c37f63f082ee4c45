from datetime import datetime, timedelta
from statistics import median
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etlcraft_dagster import warehouse
from etlcraft_dagster.audit import statistics
from etlcraft_dagster.report import charts, metrics, render_report
from etlcraft_dagster.sql.literals import quote_literal
from etlcraft_dagster_tests.support.definitions import LARGE_RULE, NEGATIVE_RULE

NOW = datetime(2026, 6, 1)


@st.composite
def draw_flags(draw, max_age_seconds):
    """Draw (flagged_at, cleared_at) pairs, in which `cleared_at` is None for an open flag."""
    timestamps = st.integers(0, max_age_seconds).map(lambda seconds: NOW - timedelta(seconds=seconds))
    open_flags = st.tuples(timestamps, st.none())
    resolved_flags = st.tuples(timestamps, timestamps).map(sorted)
    return draw(st.lists(open_flags, min_size=1, max_size=20)) + draw(st.lists(resolved_flags, min_size=1, max_size=20))


@pytest.mark.parametrize("max_age_seconds", [20, 5 * 3600, 400 * 86400, 20_000 * 86400])
@settings(max_examples=8)
@given(data=st.data())
def test_rule_metrics_and_time_series_match_python_oracle(create_project, max_age_seconds, data):
    flags, config = data.draw(draw_flags(max_age_seconds)), create_project().load_config()
    rows = ", ".join(f"({quote_literal(start)}::TIMESTAMP, {quote_literal(end)}::TIMESTAMP)" for start, end in flags)
    with warehouse.connect_in_memory(config) as connection:
        connection.execute(f"""INSERT INTO audit.AUD_BUSINESS_RULES_RESULTS
            (TARGET_TABLE, BUSINESS_RULE_NAME, STATUS, START_DATE, END_DATE, CLEARED_REASON)
            SELECT 'a.b', 'r', 'REJECT', a, b, if(b IS NULL, NULL, 'mended') FROM (VALUES {rows}) v(a, b)""")
        [rule] = metrics.list_rule_metrics(config, connection, NOW)
        time_series = metrics.build_flag_time_series(connection)

    ages = [NOW - start for start, end in flags if not end]
    resolution_times = [end - start for start, end in flags if end]
    assert (rule.open_count, rule.median_age, rule.max_age) == (len(ages), median(ages), max(ages))
    assert (rule.resolved_count, rule.median_resolution_time) == (len(resolution_times), median(resolution_times))
    assert rule.recently_opened_count == sum(start >= NOW - timedelta(days=7) for start, _ in flags)
    end_times = [start + time_series.interval for start in time_series.start_times]
    assert len(end_times) <= 33
    assert time_series.open_counts == {
        "REJECT": [sum(start < time <= (end or time) for start, end in flags) for time in end_times]
    }


def advance_one_day(project):
    """Move all recorded history one day into the past."""
    dates = ("START_DATE", "END_DATE")
    tables = {"LOADS": ("LOADED_AT", "DELIVERED_AT"), "BUSINESS_RULES_RUN_LOG": dates, "BUSINESS_RULES_RESULTS": dates}
    for table, columns in tables.items():
        assignments = ", ".join(f"{column} = {column} - INTERVAL 1 DAY" for column in columns)
        project.query_rows(f"UPDATE audit.AUD_{table} SET {assignments}")


@pytest.mark.parametrize(
    ("load", "expected_rates"), [("append", [0, 50, 25, 0]), ("scd1", [0, 50, 25, 0]), ("overwrite", [0, 25, 25, 30])]
)
def test_violation_rate_follows_quality_and_not_volume_or_new_rules(project, load, expected_rates):
    project.define_orders(NEGATIVE_RULE, load=load)
    for day, rows in enumerate(("1,100 / 2,2", "3,-1 / 4,4", "5,-1 / 6,6 / 7,7 / 8,8", "9,9 / 10,10")):
        project.write_csv(f"{day}.csv", f"id,amount / {rows}")
        project.load_and_evaluate()
        advance_one_day(project)
        if day == 2:
            project.define_orders(NEGATIVE_RULE, LARGE_RULE, load=load)
    with warehouse.connect(config := project.load_config()) as connection:
        rates = metrics.build_violation_rates(config, connection, metrics.build_flag_time_series(connection))
    assert [rate for rate in rates["shop.orders"] if rate is not None] == expected_rates


@pytest.mark.parametrize("load", ["append", "overwrite"])
def test_violation_rate_includes_wave_that_ran_in_later_interval(project, load):
    project.define_orders(NEGATIVE_RULE, LARGE_RULE, load=load)
    project.write_csv("1.csv", "id,amount / 1,-1 / 2,100 / 3,3 / 4,4")
    project.load_and_evaluate(waves=frozenset({1}))
    advance_one_day(project)
    project.evaluate_rules()
    with warehouse.connect(config := project.load_config()) as connection:
        rates = metrics.build_violation_rates(config, connection, metrics.build_flag_time_series(connection))
    assert [rate for rate in rates["shop.orders"] if rate is not None] == [50]


def test_run_statistics_omit_runs_that_changed_nothing(project):
    project.define_orders(NEGATIVE_RULE)
    project.write_csv("1.csv", "id,amount / 1,-1")
    for _ in range(2):
        project.load_and_evaluate()
    with warehouse.connect(project.load_config()) as connection:
        assert statistics.list_run_statistics(connection, limit=1) == [(1, 1, 0)]


def test_flag_cleared_by_rule_edit_is_not_resolved(project):
    project.write_csv("1.csv", "id,amount / 1,-1")
    for condition in ("t.amount < 0", "t.amount < -5"):
        project.define_orders(NEGATIVE_RULE | {"broken_when": condition})
        project.load_and_evaluate()
    with warehouse.connect(config := project.load_config()) as connection:
        [rule] = metrics.list_rule_metrics(config, connection, NOW)
    assert (rule.recently_cleared_count, rule.resolved_count) == (1, 0)


def test_line_chart_draws_limits_and_escapes_names():
    svg = ElementTree.fromstring(
        charts.render_line_chart("t", ["a", "b"], {"<b>&": [1, None]}, limits={"Maximum": [2, 3]})
    )
    legends = svg.iterfind(".//{*}g[@class='legends']//{*}text")
    assert [legend.text for legend in legends] == ["<b>&", "Maximum"]


def test_report_stays_small_with_many_flags(project):
    project.define_external_orders(NEGATIVE_RULE)
    project.replace_orders("SELECT range, -1 FROM range(100000)")
    project.evaluate_all_tasks()
    html = render_report(project.load_config())
    assert "100,000 flags are open" in html
    assert len(html) < 50_000


def test_report_command_does_not_overwrite_non_html_file(project):
    settings_file = project.get_path("etlcraft.yaml")
    assert "not replaced" in project.invoke_cli("report", "--output", settings_file, exit_code=2)
    assert settings_file.read_text() == ""
