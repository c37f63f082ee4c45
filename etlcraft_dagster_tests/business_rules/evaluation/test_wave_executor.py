from etlcraft_dagster_tests.business_rules.helpers import capture_task_failure
from etlcraft_dagster_tests.support.definitions import FAILING_RULE, NEGATIVE_RULE

ROW = "SELECT 1 AS id, -1 AS amount, 'abc' AS note"
ENDLESS_RULE = {"name": "endless", "sql": "SELECT 1 FROM range(1000000000000) r(n) WHERE hash(n) = t.id"}


def build_slow_rule(name, wave):
    return {"name": name, "wave": wave, "sql": "SELECT 1 FROM range(1) WHERE sleep_ms(200 + t.id) IS NULL"}


def test_rules_of_a_wave_overlap_up_to_the_limit_and_waves_are_sequential(project):
    project.write_settings(max_parallel_tasks=3)
    fast_rules = [{**NEGATIVE_RULE, "name": f"fast_rules{n}", "wave": 9} for n in range(7)]
    project.define_external_orders(
        *(build_slow_rule(f"slow{n}", 9 if n < 5 else 10) for n in range(7)), *fast_rules, query=ROW
    )
    project.evaluate_rules()
    runs = project.query_rows("SELECT wave, started_at, ended_at FROM audit.rule_runs")
    assert max(sum(start <= timestamp < end for _, start, end in runs) for _, timestamp, _ in runs) == 3
    first, second = ([run for run in runs if run[0] == wave] for wave in (9, 10))
    assert max(end for _, _, end in first) <= min(start for _, start, _ in second)
    assert max(start for _, start, _ in second) < min(end for _, _, end in second)


def test_failed_rule_lets_its_wave_finish_and_stops_the_next(project):
    project.define_external_orders(
        FAILING_RULE,
        NEGATIVE_RULE,
        {**FAILING_RULE, "name": "also"},
        {**NEGATIVE_RULE, "name": "late", "wave": 2},
        query=ROW,
    )
    error = capture_task_failure(project.evaluate_rules)
    assert [line.split(" failed: ")[0] for line in str(error).splitlines()] == [
        "Rule 'failing' on shop.orders",
        "Rule 'also' on shop.orders",
    ]
    assert project.query_rows("SELECT rule, status, error LIKE '%abc%' FROM audit.rule_runs ORDER BY rule") == [
        ("also", "FAILED", True),
        ("failing", "FAILED", True),
        ("negative", "SUCCESS", None),
    ]
    assert project.get_open_flags() == [("negative", "1")]


def test_timeout_cancels_only_the_slow_rule(project):
    project.write_settings(rule_timeout=1.5)
    project.define_external_orders(ENDLESS_RULE, NEGATIVE_RULE, query=ROW)
    assert "rule_timeout" in str(capture_task_failure(project.evaluate_rules))
    assert dict(project.query_rows("SELECT rule, status FROM audit.rule_runs")) == {
        "endless": "FAILED",
        "negative": "SUCCESS",
    }


def test_later_wave_reads_flags_of_another_table_in_the_task(project):
    project.define_external_orders(NEGATIVE_RULE, query=ROW, task="Nightly")
    project.query_rows("CREATE TABLE shop.lines AS SELECT 5 AS id, 1 AS order_id")
    sql = "SELECT 1 FROM audit.open_flags f WHERE f.rule = 'negative' AND f.key = t.order_id::TEXT"
    project.define_table(
        "lines", {"external": True}, key="id", task="nightly", rules=[{"name": "tainted", "wave": 2, "sql": sql}]
    )
    assert project.evaluate_rules("nightly").flagged == 2
    assert project.get_open_flags() == [("negative", "1"), ("tainted", "5")]


def test_retry_skips_succeeded_rules_until_the_task_succeeds(project):
    project.define_external_orders(NEGATIVE_RULE, FAILING_RULE, query=ROW)
    capture_task_failure(project.evaluate_rules, run_key="monday")
    project.query_rows("UPDATE shop.orders SET note = '5', amount = 1")
    retried = project.evaluate_rules(run_key="monday")
    assert [(outcome.already_ran, outcome.flagged, outcome.open) for outcome in retried.outcomes] == [
        (True, 0, 1),
        (False, 1, 1),
    ]
    again = project.evaluate_rules(run_key="monday")
    assert [(outcome.already_ran, outcome.cleared) for outcome in again.outcomes] == [(False, 1), (False, 0)]
    assert [
        outcome.already_ran for outcome in project.evaluate_rules(run_key="monday", skip_succeeded_rules=True).outcomes
    ] == [
        True,
        True,
    ]


def test_retry_evaluates_rule_that_was_edited_or_has_new_rows(project):
    large = {"name": "large", "broken_when": "t.amount > 99"}
    project.define_orders(NEGATIVE_RULE, large, FAILING_RULE, load="append")
    project.write_input_file("orders/1.csv", "id,amount,note", "1,50,abc")
    capture_task_failure(project.load_and_evaluate, run_key="monday")
    project.define_orders(NEGATIVE_RULE, {**large, "broken_when": "t.amount > 9"}, FAILING_RULE, load="append")
    retried = capture_task_failure(project.evaluate_rules, run_key="monday").result
    assert [outcome.already_ran for outcome in retried.outcomes] == [True, False, False]
    project.write_input_file("orders/2.csv", "id,amount,note", "2,-1,0")
    capture_task_failure(project.load_and_evaluate, run_key="monday")
    assert project.get_open_flags() == [("large", "1"), ("negative", "2")]
