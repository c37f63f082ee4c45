import gzip
import os
from shutil import copy2, copystat

import pytest

from etlcraft_dagster.errors import DataError


def move_file(project, old_name, new_name):
    return project.get_path(f"landing/orders/{old_name}").rename(project.get_path(f"landing/orders/{new_name}"))


def define_merge(project, pattern="**/*.csv", **source):
    project.define_table("orders", {"files": f"landing/orders/{pattern}", **source}, key="id", load="scd2")


def load_three_days(project):
    define_merge(project)
    for day in (1, 2, 3):
        project.write_csv(f"day{day}.csv", f"id,v / 1,{day}")
    project.load_table()


def get_history(project):
    return project.query_column("SELECT v::INT FROM shop.orders ORDER BY VALID_FROM")


@pytest.mark.parametrize("new_name", ["processed/day1.csv", "day1.done.csv"])
def test_moved_file_is_not_merged_again_and_keeps_its_position(project, new_name):
    load_three_days(project)
    move_file(project, "day1.csv", new_name)
    assert "moved from landing/orders/day1.csv" in project.load_table().warnings[0]
    assert (project.load_table().warnings, get_history(project)) == ((), [1, 2, 3])
    project.unload_file("day2.csv")
    project.load_table(reload=True)
    assert get_history(project) == [1, 3]


def test_moved_file_is_unloaded_by_its_new_path(project):
    load_three_days(project)
    move_file(project, "day3.csv", "done/day3.csv")
    project.load_table()
    project.unload_file("done/day3.csv")
    project.load_table()
    assert get_history(project) == [1, 2]


def test_rotated_file_is_not_merged_after_its_successor(project):
    define_merge(project)
    for day in (1, 2, 3):
        if day > 1:
            move_file(project, "today.csv", f"z{day}/today.csv")
        project.write_csv("today.csv", f"id,v / 1,{day}")
        project.load_table()
    assert get_history(project) == [1, 2, 3]
    project.load_table(reload=True)
    assert get_history(project) == [1, 2, 3]


@pytest.mark.parametrize(("policy", "expected_history"), [("skip", [1, 2, 3]), ("load", [1, 2, 3, 1])])
def test_moved_file_with_other_timestamp_follows_repeated_files(project, policy, expected_history):
    load_three_days(project)
    os.utime(move_file(project, "day1.csv", "processed/day1.csv"), (1, 1))
    project.assert_load_fails("processed/day1.csv", "repeated_files")
    define_merge(project, repeated_files=policy)
    project.load_table()
    assert get_history(project) == expected_history


def test_captured_directory_distinguishes_equal_files(project):
    define_merge(project, "{day}/all.csv")
    project.write_csv("1/all.csv", "id,v / 1,1")
    project.load_table()
    os.utime(move_file(project, "1/all.csv", "11/all.csv"), (1, 1))
    assert project.load_table().files == ("landing/orders/11/all.csv",)


def test_unloaded_file_stays_unloaded_in_renamed_directory(project):
    define_merge(project, "{day}/all.csv")
    project.write_csv("1/all.csv", "id,v / 1,1")
    project.write_csv("2/all.csv", "id,v / 1,2")
    project.load_table()
    project.unload_file("2/all.csv")
    move_file(project, "2/all.csv", "rejected/all.csv")
    for reload in (False, True):
        project.load_table(reload=reload)
        assert get_history(project) == [1]


@pytest.mark.parametrize(
    "dates",
    [
        ("31-01-2026", "01-02-2026"),
        ("31.12.2025", "1.1.2026"),
        ("12-31-2025", "01-01-2026"),
        ("31012026", "01022026"),
        ("31-Jan-2026", "01-Feb-2026"),
        ("2026-01-02-2030", "2026-02-01-2015"),
        ("20260131", "20260201"),
    ],
)
@pytest.mark.parametrize("in_one_load", [False, True])
def test_files_are_merged_in_order_of_their_dates(project, dates, in_one_load):
    define_merge(project)
    for index, date in enumerate(dates):
        project.write_csv(f"orders_{date}.csv", f"id,v / 1,{index}")
        if index or not in_one_load:
            assert project.load_table().warnings == ()
    assert get_history(project) == [0, 1]
    project.load_table(reload=True)
    assert get_history(project) == [0, 1]


@pytest.mark.parametrize(("date_format", "expected_history"), [("%d-%m-%Y", [1, 2]), ("%m-%d-%Y", [2, 1])])
def test_ambiguous_dates_in_names_need_a_format(project, date_format, expected_history):
    define_merge(project)
    project.write_csv("05-01-2026.csv", "id,v / 1,1")
    project.write_csv("01-02-2026.csv", "id,v / 1,2")
    with pytest.raises(DataError, match="'format'"):
        project.load_table()
    define_merge(project, "{day}.csv", columns={"day": {"type": "date", "format": date_format}})
    project.load_table()
    assert get_history(project) == expected_history


def test_copy_with_same_timestamp_is_rejected_and_stays_skipped_on_reload(project):
    load_three_days(project)
    copy2(project.get_path("landing/orders/day1.csv"), project.get_path("landing/orders/processed/day1.csv"))
    for reload in (False, True):
        project.assert_load_fails("processed/day1.csv", "repeated_files", reload=reload)
    define_merge(project, repeated_files="skip")
    for reload in (False, True, True, False):
        project.load_table(reload=reload)
        assert get_history(project) == [1, 2, 3]


def test_reload_merges_moved_file_once_after_its_path_is_restored(project):
    load_three_days(project)
    path = move_file(project, "day1.csv", "processed/day1.csv")
    project.load_table()
    project.write_file("landing/orders/day1.csv", path.read_bytes())
    project.load_table(reload=True)
    assert get_history(project) == [1, 2, 3]


def test_reload_does_not_take_moved_snapshot_for_the_latest(project):
    project.define_table("orders", {"files": "landing/orders/**/*.csv"}, key="id", load="scd1", missing_keys="close")
    project.write_csv("day1.csv", "id,v / 1,1")
    last_path = project.write_csv("day2.csv", "id,v / 1,2")
    project.load_table()
    move_file(project, "day1.csv", "processed/day1.csv")
    last_path.unlink()
    project.assert_load_fails("day2.csv", "would lose", reload=True)


def test_compressed_old_file_is_not_merged_again(project):
    load_three_days(project)
    define_merge(project, "*")
    path = project.get_path("landing/orders/day1.csv")
    copystat(path, project.write_file("landing/orders/day1.csv.gz", gzip.compress(path.read_bytes())))
    path.unlink()
    assert "moved from landing/orders/day1.csv" in project.load_table().warnings[0]
    project.assert_load_fails("day1.csv", "would lose", reload=True)
    assert get_history(project) == [1, 2, 3]
