"""The `freshness` form."""

from datetime import UTC, datetime, timedelta

import pytest

from etlcraft_dagster.config.models.table_level_forms import Freshness
from etlcraft_dagster_tests.business_rules.evaluation.table_level.helpers import (
    build_rule,
    set_time,
    waive_flag,
    write_orders,
)


@pytest.mark.parametrize(
    ("deadline", "now", "expected"),
    [
        # Summer time starts on Sunday 2026-03-29 and ends on Sunday 2026-10-25.
        ("0 7 * * 1-5", "2026-03-27T06:59:59+01:00", "2026-03-25T07:00+01:00"),
        ("0 7 * * 1-5", "2026-03-27T07:00:00+01:00", "2026-03-26T07:00+01:00"),
        ("0 7 * * 1-5", "2026-03-29T12:00:00+02:00", "2026-03-26T07:00+01:00"),
        ("0 7 * * 1-5", "2026-03-30T06:59:59.9+02:00", "2026-03-26T07:00+01:00"),
        ("0 7 * * 1-5", "2026-03-30T07:00:00+02:00", "2026-03-27T07:00+01:00"),
        ("0 7 * * 1-5", "2026-10-26T06:30:00+01:00", "2026-10-22T07:00+02:00"),
        ("0 7 * * 1-5", "2026-10-26T07:00:00+01:00", "2026-10-23T07:00+02:00"),
        ("30 2 * * *", "2026-03-29T03:10:00+02:00", "2026-03-28T02:30+01:00"),
        ("30 2 * * *", "2026-03-30T02:40:00+02:00", "2026-03-29T03:00+02:00"),
        ("30 2 * * *", "2026-10-25T02:10:00+01:00", "2026-10-24T02:30+02:00"),
        ("30 2 * * *", "2026-10-25T02:40:00+01:00", "2026-10-24T02:30+02:00"),
        ("30 2 * * *", "2026-10-26T02:40:00+01:00", "2026-10-25T02:30+02:00"),
    ],
)
def test_deadline_across_a_weekend_and_daylight_saving_time(deadline, now, expected):
    freshness = Freshness(deadline=deadline, timezone="Europe/Berlin")
    oldest = freshness.get_oldest_timestamp(datetime.fromisoformat(now).astimezone(UTC))
    assert oldest == datetime.fromisoformat(expected)


def test_friday_file_is_fresh_until_the_deadline_on_monday(project, monkeypatch):
    rule = build_rule("freshness", deadline="0 7 * * 1-5", timezone="Europe/Berlin", column="placed", group_by="shop")
    rows = "VALUES ('a', TIMESTAMPTZ '2026-03-27 06:30:00+01'), ('b', TIMESTAMPTZ '2026-03-30 06:30:00+02')"
    project.define_external_orders(rule, query=f"FROM ({rows}) v(shop, placed)")
    for now, expected in [("2026-03-30T06:59+02:00", []), ("2026-03-30T07:00+02:00", ["a"])]:
        set_time(monkeypatch, now)
        project.evaluate_rules()
        assert project.get_flagged_keys() == expected


def test_only_a_load_of_new_rows_is_an_arrival(project):
    project.define_orders(build_rule("freshness", max_age="26h"), load="append")
    write_orders(project, "1.csv", [5])
    project.load_tables()
    project.query_rows("UPDATE audit.AUD_LOADS SET LOADED_AT = LOADED_AT - INTERVAL 27 HOUR")
    write_orders(project, "2.csv", [])
    project.load_table(reload=True)
    project.evaluate_rules()
    assert project.query_rows("SELECT round(value / 3600), passed FROM audit.metrics") == [(27, False)]
    write_orders(project, "3.csv", [5], 1)
    project.load_and_evaluate()
    assert project.get_flag_history() == [("*", "mended")]


def test_waiver_covers_the_latest_timestamp_while_it_ages(project, monkeypatch):
    project.define_external_orders(
        build_rule("freshness", max_age="1d", column="day"), query="SELECT DATE '2020-01-01' AS day"
    )
    project.evaluate_rules()
    waive_flag(project, "*")
    set_time(monkeypatch, (datetime.now(UTC) + timedelta(days=3)).isoformat())
    assert project.evaluate_rules().outcomes[0].waived == 1
    project.replace_table("SELECT DATE '2020-01-02' AS day")
    assert project.evaluate_rules().outcomes[0].waived == 0
