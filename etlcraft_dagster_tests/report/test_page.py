from datetime import timedelta

import pytest

from etlcraft_dagster import pipeline
from etlcraft_dagster.business_rules import TaskFailedError
from etlcraft_dagster.sql.execution import get_utc_now
from etlcraft_dagster_tests.support.definitions import LARGE_RULE, NEGATIVE_RULE
from etlcraft_dagster_tests.support.file_formats import build_info_file

MARKUP = "<img src=x>"
AMOUNT_SOURCE = {"columns": {"amount": "integer"}}


def get_cells(page, section):
    rows = page.locator(f"#{section} tbody tr:has(td)").all()
    return [[" ".join(text.split()) for text in row.locator("td").all_inner_texts()] for row in rows]


def load_and_evaluate(project, run_id, *lines):
    project.write_input_file("orders/all.csv", "id,amount,size", *lines)
    project.load_table(run_id=run_id)
    project.evaluate_all_tasks()


@pytest.fixture
def open_report(project, browser):
    """Yield a function that writes the report and opens it. The page must request nothing and log nothing."""
    file, unexpected_events = project.get_path("out/report.html"), []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("request", lambda request: request.url == file.as_uri() or unexpected_events.append(request.url))
        page.on("console", lambda message: unexpected_events.append(message.text))

        def open_report():
            project.invoke_cli("report", "--output", file)
            page.goto(file.as_uri())
            return page

        yield open_report
    assert unexpected_events == []


def test_page_states_that_no_rule_has_run(project, open_report):
    project.define_external_orders(NEGATIVE_RULE)
    page = open_report()
    assert "No rule has run yet" in page.inner_text(".summary")
    assert get_cells(page, "rules") == [["negative", "Reject", "not run", "", "0", "", ""]]
    assert not project.load_config().warehouse_path.exists()


def test_page_shows_exact_values_and_escapes_markup(project, open_report):
    project.define_table(
        "orders",
        {"columns": {"amount": "integer", "size": "integer"}},
        key="id",
        controls=[{"name": "total", "type": "aggregatedTotal", "column": "amount"}],
        rules=[NEGATIVE_RULE | {"description": MARKUP}],
    )
    load_and_evaluate(project, 1, "a,-1,1", "b,-2,1")
    load_and_evaluate(project, 3, "a,1,1", "b,-2,1", f"{MARKUP},-4,{MARKUP}")
    project.query_rows("UPDATE audit.AUD_BUSINESS_RULES_RESULTS SET START_DATE = START_DATE - INTERVAL 10 DAYS")
    last_day = (get_utc_now() + timedelta(days=3)).date()
    project.invoke_cli("waive", "orders", "negative", "b", "--reason", MARKUP, "--until", last_day)

    page = open_report()
    assert [text.split()[0] for text in page.locator("dd").all_inner_texts()] == ["2", "1", "0", "1", "1"]
    assert get_cells(page, "rules") == [
        [f"negative {MARKUP}", "Reject", "2 1 waived", "10 days", "1", "10 days", MARKUP]
    ]
    [[_, until, flags, _, reason, keys]] = get_cells(page, "waivers")
    assert (until, flags, reason, keys) == (f"{last_day} ends soon", "1", MARKUP, "b")
    assert get_cells(page, "errors") == [["size", "invalid for its type", "1", f"{MARKUP} (1)"]]
    assert get_cells(page, "controls") == [["total aggregatedTotal", "", "3", "not provided", "-5", "-5"]]
    assert page.locator("#runs .bar desc.value").all_text_contents() == ["2", "1", "0", "1"]
    assert page.locator("#history .bar desc.value").all_text_contents()[-1] == "2"
    chart, legend = (page.locator(part).first.bounding_box() for part in ("#runs svg", "#runs .legend"))
    assert legend["y"] + legend["height"] <= chart["y"] + chart["height"]
    assert page.locator("img, script").count() == 0
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("td").evaluate_all("cells => cells.every(cell => cell.getBoundingClientRect().right <= 390)")
    assert page.locator("svg").evaluate_all("charts => charts.every(svg => svg.getScreenCTM().a >= 1)")


def test_page_lists_permanent_waivers_and_headline_ignores_waived_flags(project, open_report):
    project.define_external_orders(NEGATIVE_RULE, LARGE_RULE)
    project.replace_orders("SELECT range, if(range = 0, 100, -1) FROM range(8)")
    project.evaluate_all_tasks()
    project.invoke_cli("waive", "orders", "negative", *range(1, 8), "--reason", "refunds", "--by", "finance")
    page = open_report()
    assert page.inner_text(".summary") == (
        "1 flag is open and not waived. The rule with the most is large on shop.orders, with 1."
    )
    page.click("summary")
    assert get_cells(page, "waivers") == [
        ["negative shop.orders", "no end date", "7", "finance", "refunds", "1 2 3 4 5 and 2 more 6 7"]
    ]
    project.invoke_cli("waive", "orders", "large", "0", "--reason", "bulk order")
    assert open_report().inner_text(".summary") == "Every open flag is waived."


def test_page_shows_failed_rule_until_it_is_removed(project, open_report):
    project.define_external_orders({"name": "numbered", "broken_when": "CAST(t.id AS INTEGER) < 0"})
    project.replace_orders("VALUES ('x', 1)")
    with pytest.raises(TaskFailedError):
        project.evaluate_all_tasks()
    page = open_report()
    assert "1 rule failed to run" in page.inner_text(".summary")
    assert get_cells(page, "rules")[0][2] == "failed to run"
    project.define_external_orders()
    assert open_report().inner_text(".summary") == "No flag is open."


def test_page_warns_of_unevaluated_rows_and_incidents(project, open_report):
    project.define_table("orders", AMOUNT_SOURCE, key="id", rules=[NEGATIVE_RULE])
    load_and_evaluate(project, 1, "a,1,1")
    project.load_table(run_id=2)
    assert open_report().inner_text(".summary") == "No flag is open."
    project.write_input_file("orders/all.csv", "id,amount", "a,-1")
    project.load_table(run_id=3)
    pipeline.send_notifications(project.load_config(), (), {pipeline.Incident("load", "shop.orders"): True})
    page = open_report()
    assert (
        page.inner_text(".summary") == "No flag is open. 1 rule has unevaluated rows. Part of the pipeline is stopped."
    )
    assert get_cells(page, "rules")[0][2] == "new rows not evaluated"
    assert "The load of shop.orders failed" in page.inner_text("#incidents")


def test_page_does_not_count_retired_flags_as_resolved_and_shows_reactivated_rule_as_not_run(project, open_report):
    project.replace_orders("VALUES (1, -1), (2, -1)")
    project.define_external_orders(NEGATIVE_RULE)
    project.evaluate_all_tasks()
    project.define_external_orders(NEGATIVE_RULE | {"type": "REPORT"})
    assert open_report().locator("dd").nth(1).inner_text().split()[0] == "2"  # rejects until it runs again
    project.define_external_orders(NEGATIVE_RULE | {"active": False})
    project.evaluate_all_tasks()
    project.define_external_orders(NEGATIVE_RULE)
    page = open_report()
    assert page.locator("dd").last.inner_text() == "2\nin the last 7 days; 0 of them resolved"
    assert get_cells(page, "rules")[0][2] == "not run"


def test_page_shows_control_totals_of_active_loads_from_latest_run(project, open_report):
    source = AMOUNT_SOURCE | {"files": "landing/orders/*.csv", "control_file": "{stem}.ctl"}
    project.define_table("orders", source, load="append", conformance=[{"rule": "drop", "column": "amount"}])
    for run_id, amounts in enumerate(([1], [2, 3, 4]), 1):
        for amount in amounts:
            project.write_input_file(f"orders/{amount}.csv", "id,amount", f"{amount},{amount}")
            project.write_input_file(f"orders/{amount}.ctl", build_info_file(amount))
        project.load_table(run_id=run_id)
    project.invoke_cli("unload", "orders", "landing/orders/4.csv", "--reason", "Sent by mistake.")
    page = open_report()
    assert [row[1:] for row in get_cells(page, "controls")] == [
        [f"landing/orders/{amount}.ctl", "2", amount, amount, "no such column"] for amount in "32"
    ]
    assert "has no rules yet" in page.inner_text(".summary")


def test_page_plots_each_metric_with_its_limits_and_baseline(project, open_report):
    project.define_orders(
        {"name": "by_file", "metric": {"value": "avg(t.amount)", "per": "file", "max_change": "50%"}},
        {"name": "by_group", "row_count": {"group_by": "note", "min": 2}},
        {"name": "fresh", "freshness": {"max_age": "26h"}},
        {"name": "null", "metric": {"value": "max(nullif(t.id, t.id))", "min": 1}},
        load="append",
    )
    for day, amount in enumerate([10, 11, 9, 30, 12]):
        project.write_csv(f"{day}.csv", f"id,amount,note / {day},{amount},{MARKUP if day else 'a'}")
    project.load_and_evaluate()
    charts = open_report().locator(".metric").all()
    assert [chart.locator(".legend text").all_text_contents() for chart in charts] == [
        ["Value", "Minimum", "Maximum", "Baseline"],
        ["a", MARKUP, "Minimum"],
        ["Age in hours", "Maximum"],
    ]
    assert charts[0].locator(".serie-0 .value").all_text_contents() == ["10", "11", "9", "30", "12"]
