"""`metric` and `row_count` on a whole table or on its groups."""

import json
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etlcraft_dagster.business_rules import TaskFailedError
from etlcraft_dagster.business_rules.backends.duckdb import DuckDbBackend
from etlcraft_dagster_tests.business_rules.evaluation.table_level.helpers import (
    build_rule,
    get_values,
    waive_flag,
    write_orders,
)
from etlcraft_dagster_tests.support.postgres import execute_sql

ORDERS = """SELECT * FROM (VALUES (1, 10.10, 'DE', 'Y'), (2, 19.91, 'DE', 'Y'), (3, 900, 'NO', 'Y'), (4, 5, NULL, 'Y'),
    (5, 7777, 'DE', 'N')) v(id, amount, country, active_flag)"""
SUM = "sum(t.amount)"
CASES = {
    "inclusive_bounds": ({"value": SUM, "min": 935.01, "max": 935.01}, []),
    "below_min": ({"value": SUM, "min": 935.02}, ["*"]),
    "above_max": ({"value": f"{SUM} -- a comment", "max": 935}, ["*"]),
    "null": ({"value": "max(nullif(t.id, t.id))", "min": 0}, ["*"]),
    "on_tolerance": ({"value": SUM, "equals": 935, "tolerance": 0.01}, []),
    "past_tolerance": ({"value": SUM, "equals": 935, "tolerance": 0.009}, ["*"]),
    "percentage": ({"value": "count(*)", "equals": 5, "tolerance": "20%"}, []),
    "large_integer": ({"value": "max(t.id + 9007199254740989)", "equals": 9007199254740992}, ["*"]),
    "tiny": ({"value": "min(t.id) * 1e-15", "max": 0}, ["*"]),
    "null_reference": ({"value": SUM, "equals": {"sql": "SELECT max(id) FROM shop.orders WHERE id < 0"}}, ["*"]),
    "groups": ({"value": "avg(t.amount)", "min": 6, "max": 80, "group_by": "country"}, ["NO", None]),
    "composite": ({"value": SUM, "max": 80, "group_by": ["country", "id"]}, ['["NO","3"]']),
    "own_query": ({"sql": "SELECT count(*) FROM (SELECT * FROM shop.orders) t;", "max": 4}, ["*"]),
    "group_reference": (
        {
            "value": "count(*)",
            "group_by": "country",
            "equals": {"sql": "SELECT * FROM (VALUES ('DE', 2), ('SE', 1), ('FI', 0), (NULL, 1)) v(country, n)"},
        },
        ["NO", "SE"],
    ),
}
RULES = [
    *({"name": name, "metric": metric} for name, (metric, _) in CASES.items()),
    {"name": "where", "row_count": {"equals": 2}, "where": "t.country LIKE 'D%'"},
]
EXPECTED_FLAGS = [(name, key) for name in sorted(CASES) for key in CASES[name][1]]


def test_limits_in_the_warehouse(project):
    project.define_external_orders(*RULES, query=ORDERS, key=[])
    project.evaluate_rules()
    assert project.get_open_flags() == EXPECTED_FLAGS
    assert project.get_clean_values() == [1, 2, 3, 4]
    assert project.evaluate_rules().flagged == 0


@pytest.mark.slow
def test_limits_in_postgres(project, postgres_url):
    execute_sql(postgres_url, f"CREATE SCHEMA shop; CREATE TABLE shop.orders AS {ORDERS}")
    project.write_settings(connections={"erp": postgres_url})
    project.define_table("orders", {"external": True, "connection": "erp"}, rules=RULES)
    project.evaluate_rules()
    assert project.get_open_flags() == EXPECTED_FLAGS


def test_metrics_share_one_scan(project, monkeypatch):
    queries, fetch_query = [], DuckDbBackend.fetch_query
    monkeypatch.setattr(DuckDbBackend, "fetch_query", lambda *args: queries.append(args[2]) or fetch_query(*args))
    rules = [build_rule("metric", f"rule_{index}", value=f"max(t.id) + {index}", max=20) for index in range(20)]
    project.define_external_orders(*rules, query=ORDERS)
    assert (project.evaluate_rules().flagged, len(queries)) == (3, 1)


@pytest.mark.parametrize(
    ("metric", "fragment"),
    [
        ({"value": "sum(t.country::INT)", "max": 1}, "Could not convert"),
        ({"sql": "SELECT id FROM shop.orders", "max": 1}, "5 rows instead of one number"),
        (
            {"value": SUM, "group_by": "country", "equals": {"sql": "SELECT country, id FROM shop.orders"}},
            "several rows",
        ),
        ({"value": SUM, "equals": {"sql": "SELECT 1", "connection": "offline"}}, "connection 'offline'"),
    ],
)
def test_failing_metric_leaves_the_others_evaluated(project, metric, fragment):
    project.write_settings(connections={"offline": "sqlite:///missing/erp.db"})
    project.define_external_orders({"name": "broken", "metric": metric}, build_rule("row_count", max=1), query=ORDERS)
    with pytest.raises(TaskFailedError, match=fragment):
        project.evaluate_rules()
    assert project.get_open_flags() == [("checked", "*")]


def test_table_without_any_input_has_zero_rows_and_is_not_fresh(project):
    rules = build_rule("row_count", min=1), build_rule("freshness", "fresh", max_age="1d")
    project.define_orders(*rules, build_rule("metric", "mean", value="avg(t.amount)", min=1), load="append")
    project.get_path("landing/orders/1.csv")
    project.load_and_evaluate()
    assert project.get_open_flags() == [("checked", "*"), ("fresh", "*")]
    write_orders(project, "1.csv", [5])
    project.load_and_evaluate()
    assert project.get_flag_history() == [("*", "mended")] * 2


@pytest.mark.slow
@settings(max_examples=3)
@given(st.lists(st.tuples(st.sampled_from([4, 8, 10, 12, 15, 40]), st.booleans()), min_size=12, max_size=14))
def test_baseline_matches_a_plain_median(create_project, days):
    project, accepted = create_project(), []
    project.define_orders(build_rule("metric", value="max(t.amount)", max_change="50%"))
    for day, (amount, is_waived) in enumerate(days):
        write_orders(project, "orders.csv", [amount], day)
        project.load_and_evaluate()
        if is_waived:
            project.load_and_evaluate()  # a run without a new file adds nothing to the baseline
        passes = len(accepted) < 3 or abs(amount - median(accepted[-7:])) <= median(accepted[-7:]) / 2
        assert project.get_flagged_keys() == ([] if passes else ["*"])
        if not passes and is_waived:
            waive_flag(project, "*")
        if not project.query_rows("FROM audit.open_flags WHERE NOT waived"):
            accepted.append(amount)


def test_editing_limits_keeps_the_baseline_and_editing_the_value_resets_it(project):
    project.define_orders(build_rule("metric", value=SUM, max_change=5))
    for day, amount in enumerate([10, 10, 10, 20]):
        write_orders(project, "orders.csv", [amount], day)
        project.load_and_evaluate()
    project.define_orders(build_rule("metric", "renamed", value=SUM, max_change=9, options={"renamed_from": "checked"}))
    project.load_and_evaluate()
    assert project.get_open_flags() == [("renamed", "*")]
    project.define_orders(build_rule("metric", "renamed", value=f"{SUM} * 100", max_change=9))
    project.load_and_evaluate()
    assert project.get_flag_history() == [("*", "rule_changed")]


def test_waiver_covers_only_the_measured_value(project):
    project.define_orders(build_rule("row_count", min=5, options={"fail_above": 0}), load="append")
    write_orders(project, "1.csv", [1])
    with pytest.raises(TaskFailedError):
        project.load_and_evaluate()
    waive_flag(project, "*")
    project.load_and_evaluate(force=True)
    write_orders(project, "2.csv", [1], 1)
    with pytest.raises(TaskFailedError):
        project.load_and_evaluate()
    assert project.query_column("SELECT status FROM audit.waivers") == ["superseded"]


def test_vanished_group_has_zero_rows_until_it_is_waived(project):
    project.define_external_orders(build_rule("row_count", min=1, group_by="country"), query=ORDERS)
    project.evaluate_rules()
    project.replace_table(f"{ORDERS} WHERE country = 'DE'")
    for _ in range(2):
        project.evaluate_rules()
        assert project.get_flagged_keys() == ["NO", None]
    waive_flag(project, "NO")
    for _ in range(2):
        project.evaluate_rules()
        assert project.get_flag_history() == [("NO", "gone"), (None, None)]


def test_metric_over_rows_in_scope_keeps_its_result_until_the_next_load(project):
    project.define_orders(build_rule("metric", sql="SELECT sum(amount) FROM $$rows_in_scope", max=10), load="append")
    for day, amount in enumerate([8, 11]):
        write_orders(project, f"{day}.csv", [amount], day)
        project.load_and_evaluate()
    project.load_and_evaluate(force=True)
    project.unload_file("1.csv")
    project.evaluate_rules()
    assert get_values(project) == [(8, True), (11, False), (11, False), (8, True)]


def test_changing_between_row_level_and_table_level_clears_the_flags(project):
    write_orders(project, "1.csv", [-1], 7)
    for rule in ({"broken_when": "t.amount < 0"}, {"row_count": {"min": 2, "group_by": "id"}}) * 2:
        project.define_orders({"name": "checked", **rule}, load="append")
        project.load_and_evaluate()
        assert project.get_clean_values() == ([7] if "row_count" in rule else [])
    assert project.get_flag_history() == [("7", "gone")] * 3 + [("7", None)]


def test_commands_show_the_value_and_its_limits(project):
    write_orders(project, "1.csv", [90, 100])
    project.define_orders(build_rule("metric", value="avg(t.amount)", max=80))
    project.load_tables()
    assert "flag *" in project.invoke_cli("preview")
    assert get_values(project) == []
    project.evaluate_rules()
    assert "value=95.0, min=null, max=80.0" in project.invoke_cli("flags")
    [flag] = json.loads(project.invoke_cli("history", "shop.orders", "*", "--format", "json"))
    assert flag["samples"] == [{"value": 95, "min": None, "max": 80}]
    assert flag["sql"] == 'SELECT avg(t.amount) FROM "shop"."orders" t'


def test_examples_are_measured_together(project):
    examples = {"breaks": [{"amount": 10}, {"amount": 200}], "passes": [{"amount": 10}, {"amount": 100}]}
    write_orders(project, "1.csv", [1])
    project.define_orders(
        build_rule("metric", value="avg(t.amount)", max=80, per="file", options={"examples": examples})
    )
    project.invoke_cli("test")
    project.define_orders(build_rule("metric", value="avg(t.amount)", max=50, options={"examples": examples}))
    assert "flags the rows listed in 'passes'" in project.invoke_cli("test", exit_code=1)


@pytest.mark.parametrize(
    ("rule", "line_text", "fragment"),
    [
        ("metric: {value: t.amount, max: 1}", "metric", "is not an aggregate"),
        ("metric: {value: sum(t.amount) + t.id, max: 1}", "metric", "is not an aggregate"),
        ("metric: {value: sum(t.amount) FROM shop.orders, max: 1}", "metric", "single expression"),
        ("metric: {value: sum(t.amout), max: 1}", "metric", "Did you mean 'amount'"),
        ("metric: {value: max(t.note), max: 1}", "metric", "not a number"),
        ("metric: {sql: 'SELECT 1, 2', max: 1}", "metric", "one number"),
        ("metric: {sql: SELECT count(*) FROM 'secrets.csv', max: 1}", "metric", "secrets"),
        ("row_count: {equals: {sql: SELECT count(*) FROM shop.order}}", "row_count", "shop.orders"),
        ("row_count: {equals: {sql: SELECT 1, connection: erp}}", "row_count", "erp"),
        ("row_count: {min: 1}\n    where: t.nope = 1", "row_count", "no column 'nope'"),
        ("row_count: {min: 1, group_by: notes}", "row_count", "Did you mean 'note'"),
        ("row_count:\n      max: 1\n      min: 2", "min", "Swap them"),
        ("row_count: {per: file}", "row_count", "no limit"),
        ("row_count: {min: 1}\n    fail_above: 5%", "fail_above", "Write a count"),
        ("freshness: {max_age: 26}", "freshness", "such as 90s"),
        ("freshness: {deadline: daily}", "freshness", "cron expression"),
        ("freshness:\n      deadline: 0 7 * * *\n      timezone: Europe/Berln", "timezone", "'Europe/Berlin'"),
        ("freshness: {max_age: 1d, column: note}", "freshness", "Declare it as a date"),
        ("freshness: {max_age: 1d}\n    examples: {passes: [{id: 1}]}", "examples", "Remove"),
    ],
)
def test_validate_locates_a_wrong_definition(project, rule, line_text, fragment):
    project.write_csv("1.csv", "id,amount,note / 1,5,a")
    source = "source: {files: landing/orders/*, columns: {id: long, amount: long}}"
    text = f"table: shop.orders\n{source}\nrules:\n  - name: checked\n    {rule}\n"
    project.write_file("tables/orders.yaml", text)
    line = next(number for number, line in enumerate(text.splitlines(), 1) if line.strip().startswith(line_text))
    output = project.invoke_cli("validate", exit_code=2)
    assert f"tables/orders.yaml:{line}" in output
    assert fragment in output
