"""Rules with `per: file`, and the files that they keep out of the clean view."""

import pytest

from etlcraft_dagster_tests.business_rules.evaluation.table_level.helpers import (
    build_rule,
    get_values,
    waive_flag,
    write_orders,
)

MEAN_RULE = build_rule("metric", value="avg(t.amount)", per="file", max_change="50%")


def write_days(project, amounts, first_day=0):
    for day, amount in enumerate(amounts, first_day):
        write_orders(project, f"{day}.csv", [amount], day)


@pytest.mark.parametrize(("load", "files_per_run"), [("append", 3), ("append", 8), ("overwrite", 2)])
def test_unusual_files_stay_out_of_the_baseline_and_the_view(project, load, files_per_run):
    project.define_orders(MEAN_RULE, load=load)
    amounts = [10, 11, 9, 100, 101, 102, 103, 12]
    for day in range(0, len(amounts), files_per_run):
        write_days(project, amounts[day : day + files_per_run], day)
        project.load_and_evaluate()
    for force in (False, True):
        project.load_and_evaluate(force=force)
        assert project.get_flagged_keys() == [f"landing/orders/{day}.csv" for day in (3, 4, 5, 6)]
        assert project.get_clean_values() == [0, 1, 2, 7]


def test_baseline_is_the_median_of_the_last_seven_files(project):
    project.define_orders(MEAN_RULE, load="append")
    write_days(project, range(10, 20))
    project.load_and_evaluate()
    write_days(project, [24, 26], 10)
    project.load_and_evaluate()
    assert project.query_column("SELECT BASELINE FROM audit.AUD_METRICS ORDER BY LOAD_ID")[-3:] == [15, 16, 17]
    assert project.get_flagged_keys() == ["landing/orders/11.csv"]


def test_waiver_releases_a_file_and_unload_clears_its_flag(project):
    project.define_orders(MEAN_RULE, load="append")
    write_days(project, [10, 11, 9, 100, 200])
    project.load_and_evaluate()
    waive_flag(project, "landing/orders/3.csv")
    assert project.get_clean_values() == [0, 1, 2, 3]
    project.unload_file("4.csv")
    project.evaluate_rules()
    assert project.get_flag_history() == [("landing/orders/3.csv", None), ("landing/orders/4.csv", "gone")]
    assert project.get_clean_values() == [0, 1, 2, 3]
    waive_flag(project, "landing/orders/3.csv", "--revoke")
    assert project.get_clean_values() == [0, 1, 2]


def test_waived_files_move_the_baseline(project):
    project.define_orders(MEAN_RULE, load="append")
    write_days(project, [10, 10, 10, 30, 31, 32, 33])
    project.load_and_evaluate()
    for day in (3, 4, 5, 6):
        waive_flag(project, f"landing/orders/{day}.csv")
    write_days(project, [34], 7)
    assert project.load_and_evaluate().flagged == 0


def test_only_new_files_are_measured_and_they_are_hidden_until_then(project):
    project.define_orders(MEAN_RULE, load="append")
    write_days(project, [10])
    project.load_and_evaluate()
    project.query_rows("UPDATE shop.orders SET amount = 99")
    write_days(project, [11], 1)
    project.load_tables()
    assert project.get_clean_values() == [0]
    project.evaluate_rules()
    project.load_and_evaluate()
    assert get_values(project) == [(10, True), (11, True)]


@pytest.mark.parametrize("changed_files", ["append", "replace"])
def test_later_file_with_the_same_path_does_not_release_earlier_rows(project, changed_files):
    project.define_orders(
        build_rule("row_count", per="file", min=2), load="append", source={"changed_files": changed_files}
    )
    for first_id, amounts in enumerate([[5], [6, 7]]):
        write_orders(project, "today.csv", amounts, first_id)
        project.load_and_evaluate()
    assert project.get_clean_values() == [1, 2]
    assert len(project.get_flagged_keys()) == (changed_files == "append")


def test_overwritten_path_has_a_baseline_of_its_earlier_contents(project):
    project.define_orders(build_rule("row_count", per="file", max_change="50%"))
    for day, row_count in enumerate([4, 5, 4, 1]):
        write_orders(project, "today.csv", [day] * row_count)
        project.load_and_evaluate()
    assert (project.get_flagged_keys(), project.get_clean_values()) == (["landing/orders/today.csv"], [])


def test_merged_table_counts_the_rows_that_were_read(project):
    project.define_orders(build_rule("row_count", per="file", min=2), load="scd1")
    write_orders(project, "1.csv", [1, 2])
    write_orders(project, "2.csv", [1, 3])
    write_orders(project, "3.csv", [9], 5)
    project.load_and_evaluate()
    assert get_values(project) == [(2, True), (2, True), (1, False)]
    assert project.get_clean_values() == [0, 1]


def test_file_without_rows_is_measured_and_a_report_rule_hides_nothing(project):
    count_rule = build_rule("metric", "count", value="count(*)", per="file", max=5)
    project.define_orders(
        count_rule,
        build_rule("metric", value="min(t.amount)", per="file", min=5, options={"type": "REPORT"}),
        load="append",
    )
    write_orders(project, "1.csv", [1])
    write_orders(project, "2.csv", [])
    project.load_and_evaluate()
    assert project.get_open_flags() == [("checked", "landing/orders/1.csv"), ("checked", "landing/orders/2.csv")]
    assert project.get_clean_values() == [0]
