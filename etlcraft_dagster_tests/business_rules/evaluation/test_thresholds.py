from functools import partial

import pytest

from etlcraft_dagster_tests.business_rules.helpers import capture_task_failure, load_files, waive_keys
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE


def test_count_threshold_stops_later_waves_on_every_attempt_until_waived(project):
    later = {**NEGATIVE_RULE, "name": "later", "wave": 2}
    project.define_external_orders(
        {**NEGATIVE_RULE, "fail_above": 1}, later, query="FROM (VALUES (1, -1), (2, -2)) v(id, amount)"
    )
    for _ in range(2):
        assert "has 2 open flags, above its fail_above of 1" in str(
            capture_task_failure(project.evaluate_rules, run_key="monday")
        )
    assert project.query_column("SELECT rule FROM audit.rule_runs") == ["negative"]
    project.invoke_cli("waive", "orders", "negative", "1", "--reason", "a refund")
    assert [(outcome.open, outcome.waived) for outcome in project.evaluate_rules(run_key="monday").outcomes] == [
        (2, 1),
        (2, 0),
    ]


def test_percentage_threshold_fails_until_the_load_is_fixed(project):
    project.define_orders({**NEGATIVE_RULE, "fail_above": "10%"}, load="append")
    project.write_input_file("orders/1.csv", "id,amount", *(f"{n},{n - 10}" for n in range(100)))
    assert project.load_and_evaluate().flagged == 10
    project.write_input_file("orders/2.csv", "id,amount", "101,1", "102,-1")
    for _ in range(2):
        assert "flags 1 of the latest load's 2 keys (50.0%)" in str(capture_task_failure(project.load_and_evaluate))
    project.write_input_file("orders/3.csv", "id,amount", "103,1")
    assert "flags 1 of run 2's 2 keys (50.0%)" in str(capture_task_failure(project.load_and_evaluate))
    assert project.get_clean_values()[-2:] == [99, 103]
    project.write_input_file("orders/4.csv", "id,amount", "102,1")
    assert project.load_and_evaluate().outcomes[0].open == 10
    assert project.get_clean_values()[-4:] == [99, 101, 102, 103]


@pytest.mark.parametrize(
    ("threshold", "expected"), [(2, "or 3 when each row"), ("50%", "3 of the latest load's 5 keys")]
)
def test_threshold_counts_each_row_with_a_null_key(project, threshold, expected):
    project.define_orders({**NEGATIVE_RULE, "fail_above": threshold})
    project.write_csv("0.csv", "id,amount / 1,1 / ,1 / ,-1 / ,-2 / ,-3")
    assert expected in str(capture_task_failure(project.load_and_evaluate))
    waive_keys(project, "")
    assert project.evaluate_rules().outcomes[0].waived == 1


def test_new_percentage_applies_only_from_the_newest_load(project):
    project.define_orders(NEGATIVE_RULE, load="append")
    load_files(project, "1,-1 / 2,2", "3,-3 / 4,4")
    project.define_orders({**NEGATIVE_RULE, "fail_above": "10%"}, load="append")
    project.write_csv("2.csv", "id,amount / 5,5")
    project.invoke_cli("run", "--force", exit_code=1)
    assert project.get_clean_values() == [2, 5]
    waive_keys(project, 3)
    assert project.get_clean_values() == [2, 3, 4, 5]


def test_exceeded_percentage_follows_a_renamed_rule(project):
    rule = {**NEGATIVE_RULE, "fail_above": "10%"}
    project.define_orders(rule, load="append")
    capture_task_failure(lambda: load_files(project, "1,-1 / 2,2"))
    project.define_orders({**rule, "name": "refund", "renamed_from": "negative"}, load="append")
    project.write_csv("1.csv", "id,amount / 3,-3 / 4,4")
    assert "Rule 'refund' on shop.orders flags" in project.invoke_cli("run", exit_code=1)
    assert project.get_clean_values() == []


@pytest.mark.parametrize("key", ["id", ["id", "depot"]])
@pytest.mark.parametrize("threshold", [2, "50%"])
def test_later_valid_row_with_a_null_key_does_not_lift_a_threshold(project, threshold, key):
    project.define_orders({**NEGATIVE_RULE, "fail_above": threshold}, load="append", key=key)
    for content in ("1,1,a / ,-1,a / ,-2,a / ,-3,a", ",5,a", "2,2,a"):
        assert "fail_above" in str(
            capture_task_failure(partial(load_files, project, content), header="id,amount,depot")
        )
    project.unload_file("0.csv")
    assert project.evaluate_rules().cleared == 1
    assert project.get_clean_values("amount") == [2, 5]


def test_percentage_is_exceeded_again_when_the_correction_is_unloaded(project):
    project.define_orders({**NEGATIVE_RULE, "fail_above": "10%"}, load="append")
    for content in ("1,-1 / 2,2", "3,3"):
        capture_task_failure(partial(load_files, project, content))
    load_files(project, "1,1")
    project.evaluate_rules(force=True)
    assert project.get_clean_values() == [1, 2, 3]
    load_files(project, "1,4")
    project.unload_file("2.csv")
    project.unload_file("3.csv")
    assert "flags 1 of run 1's 2 keys" in str(capture_task_failure(project.evaluate_rules))
    assert project.get_clean_values() == [3]
