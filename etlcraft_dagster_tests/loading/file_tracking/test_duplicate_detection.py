import gzip
from collections import Counter

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

FIRST_FILE = b'id,note\n1,a\n2,"b\nc"\n3,\n'
FIRST_IDS = ["1", "2", "3"]


def define_append_table(project, policy="refuse", **source):
    project.define_table("orders", {"repeated_files": policy, **source}, load="append")


@pytest.fixture(autouse=True)
def write_first_file(project):
    define_append_table(project)
    project.get_path("landing/orders/1.csv").write_bytes(FIRST_FILE)


@pytest.mark.parametrize("in_one_load", [False, True])
@pytest.mark.parametrize(
    ("content", "new_ids"),
    [
        pytest.param(gzip.compress(FIRST_FILE), [], id="gzipped"),
        pytest.param(b"\xef\xbb\xbf" + FIRST_FILE.replace(b"\n", b"\r\n"), [], id="from windows"),
        pytest.param(b'Note;ID\n;3\n"b\nc";2\na;1\n', [], id="reordered"),
        pytest.param(b"id,note\n1,a\n", [], id="truncated"),
        pytest.param(FIRST_FILE + b"4,d\n", ["4"], id="extended"),
        pytest.param(FIRST_FILE.replace(b"note\n", b"note\n0,z\n"), ["0"], id="extended at the top"),
        pytest.param(FIRST_FILE + b"1,a\n", ["1"], id="extended by an equal row"),
    ],
)
def test_duplicate_rows_under_new_name_are_rejected_until_policy_is_set(project, in_one_load, content, new_ids):
    if not in_one_load:
        project.load_table()
    project.get_path("landing/orders/2.csv").write_bytes(content)
    project.assert_load_fails("2.csv repeats landing/orders/1.csv", "repeated_files")
    define_append_table(project, "skip")
    result = project.load_table()
    assert ("2.csv" in result.warnings[0], result.rows_loaded) == (True, len(new_ids) + 3 * in_one_load)
    assert project.load_table().files == ()
    assert project.select_sorted() == sorted(FIRST_IDS + new_ids)
    assert project.query_rows("SELECT sum(ROWS_ADDED - ROWS_REMOVED) FROM audit.AUD_LOADS") == [(3 + len(new_ids),)]
    project.load_table(reload=True)
    assert project.select_sorted() == sorted(FIRST_IDS + new_ids)


def test_load_policy_keeps_duplicates(project):
    define_append_table(project, "load")
    project.get_path("landing/orders/2.csv.gz").write_bytes(gzip.compress(FIRST_FILE))
    assert project.load_table().total_rows == 6


def test_duplicates_are_detected_after_original_file_is_deleted(project):
    project.load_table()
    project.get_path("landing/orders/1.csv").unlink()
    pl.read_csv(FIRST_FILE, infer_schema=False).write_parquet(project.get_path("landing/orders/1.parquet"))
    project.assert_load_fails("3 of its 3 rows")


def test_cumulative_files_each_keep_their_new_rows(project):
    define_append_table(project, "skip")
    for day in range(2, 9):
        project.get_path(f"landing/orders/{day}.csv").write_bytes(
            FIRST_FILE + b"".join(b"%d,x\n" % n for n in range(4, day + 3))
        )
        if day % 3 == 2:
            project.load_table()
    assert project.select_sorted("id::INT, SOURCE_FILE[-5]::INT") == [(n, max(1, n - 2)) for n in range(1, 11)]
    project.unload_file("8.csv")
    assert project.select_sorted("id::INT") == list(range(1, 10))


def test_corrected_copy_is_rejected(project):
    rows = " / ".join(f"{n},x" for n in range(10, 30))
    project.write_csv("2.csv", f"id,note / {rows}")
    project.write_csv("3.csv", f"id,note / {rows.replace('15,x', '15,y')}")
    project.assert_load_fails("3.csv repeats landing/orders/2.csv", "19 of its 20 rows")


def test_resaved_file_is_not_appended_to_itself(project):
    define_append_table(project, changed_files="append")
    project.load_table()
    project.get_path("landing/orders/1.csv").write_bytes((FIRST_FILE + b"4,d\n").replace(b"\n", b"\r\n"))
    project.assert_load_fails("its earlier content")
    define_append_table(project, "skip", changed_files="append")
    project.load_table()
    assert project.select_sorted() == [*FIRST_IDS, "4"]
    project.unload_file("1.csv")
    assert project.select_sorted() == FIRST_IDS


def test_different_conf_values_do_not_hide_duplicates(project):
    project.define_table("orders", load="append", conformance=[{"rule": "session_conf", "key": "day", "output": "day"}])
    project.load_table(conf={"day": "1"})
    project.get_path("landing/orders/2.csv.gz").write_bytes(gzip.compress(FIRST_FILE))
    project.assert_load_fails("repeats", conf={"day": "2"})


@pytest.mark.parametrize(("first", "second"), [("x,x / 5,a", "x,x / 6,a"), ("y,y / n,n", "y,y / y,y / y,n")])
def test_coincidentally_equal_rows_are_loaded(project, first, second):
    project.write_csv("2.csv", f"id,note / {first}")
    project.write_csv("3.csv", f"id,note / {second}")
    assert len(project.load_table().files) == 3


def test_snapshots_with_path_column_are_not_duplicates(project):
    define_append_table(project, files="landing/orders/{day}.csv")
    project.get_path("landing/orders/2.csv").write_bytes(FIRST_FILE + b"4,d\n")
    assert project.load_table().total_rows == 7


@pytest.mark.parametrize("in_one_load", [False, True])
@pytest.mark.parametrize("step", [1, -1])
def test_overlapping_windows_load_each_row_once(project, in_one_load, step):
    project.get_path("landing/orders/1.csv").unlink()

    def write_window(day):
        project.write_csv(f"{day}.csv", "id / " + " / ".join(map(str, range(10 * day, 10 * day + 30)[::step])))

    write_window(0)
    write_window(1)
    project.assert_load_fails("20 of its 30 rows")
    define_append_table(project, "skip")
    for day in range(2, 6):
        if not in_one_load:
            project.load_table()
        write_window(day)
    project.load_table()
    assert project.select_sorted("id::INT") == list(range(80))


@pytest.mark.parametrize("mode", ["append", "overwrite"])
@pytest.mark.parametrize("shared_row", ["50,x", ",x"])
def test_one_equal_row_is_a_duplicate_in_keyed_table(project, mode, shared_row):
    source = {"columns": {"id": "long"}}
    project.define_table("orders", source, key="id", load=mode)
    project.write_csv("1.csv", f"id,rowid / 1,x / {shared_row} / 99,x")
    project.load_table()
    project.write_csv("2.csv", f"id,rowid / 1,changed / {shared_row} / 100,x")
    project.assert_load_fails("2.csv repeats landing/orders/1.csv: 1 of its 3 rows")
    project.define_table("orders", source | {"repeated_files": "skip"}, key="id", load=mode)
    result = project.load_table()
    assert (result.total_rows, result.rows_skipped, project.load_table().rows_loaded) == (5, 1, 0)


@pytest.mark.parametrize(
    ("shared_count", "row_count", "is_rejected"), [(9, 12, False), (10, 30, True), (10, 31, False)]
)
def test_overlap_without_key_needs_ten_rows_and_a_third(project, shared_count, row_count, is_rejected):
    project.write_csv("2.csv", "id,note / " + " / ".join(f"{n},x" for n in range(100, 200)))
    project.write_csv("3.csv", "id,note / 7,x")
    project.load_table()
    ids = [300, *range(150, 150 + shared_count), *range(301, 300 + row_count - shared_count)]
    project.write_csv("4.csv", "id,note / " + " / ".join(f"{n},x" for n in ids))
    if is_rejected:
        project.assert_load_fails("4.csv repeats landing/orders/2.csv")
    else:
        assert project.load_table().rows_loaded == row_count


@settings(max_examples=10)
@given(st.lists(st.lists(st.none() | st.integers(0, 9), min_size=1, max_size=3), min_size=2, max_size=4), st.booleans())
def test_skip_keeps_the_multiset_union_whatever_the_column_names(create_project, files, in_one_load):
    project, expected = create_project(), Counter()
    project.define_table("orders", {"repeated_files": "skip", "columns": {"low": "long"}}, key="low", load="append")
    for index, ids in enumerate(files):
        lines = (f"{'' if n is None else n},a,b,c,d" for n in ids)
        project.write_csv(f"{index}.csv", " / ".join(["low,content,row_count,load_index,e", *lines]))
        expected |= Counter(ids)
        if not in_one_load:
            project.load_table()
    project.load_table()
    assert Counter(project.select_sorted("low")) == expected


def test_rows_with_different_unparsed_values_are_not_equal(project):
    project.define_table("orders", {"columns": {"note": "long"}}, key="id", load="append")
    project.write_csv("1.csv", "id,note / 1,one / 2,2")
    project.write_csv("2.csv", "id,note / 1,uno / 3,3")
    assert project.load_table().total_rows == 4


def test_duplicates_are_detected_after_type_is_widened(project):
    project.define_table("orders", {"columns": {"id": "integer"}}, key="id", load="append")
    project.load_table()
    project.define_table("orders", {"columns": {"id": "decimal(12,2)"}}, key="id", load="append")
    project.write_csv("2.csv", "id,note / 1.00,a / 1.50,a")
    project.assert_load_fails("1 of its 2 rows")


def test_name_that_one_run_loads_twice_is_compared_with_itself(project):
    project.define_table("orders", {"changed_files": "append", "repeated_files": "skip"}, key="id", load="append")
    project.load_table(run_id=7)
    project.write_csv("1.csv", "id,note / 4,d / 1,a")
    project.load_table(run_id=7)
    assert project.select_sorted() == [*FIRST_IDS, "4"]


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_unload_restores_rows_that_later_files_skipped(project, mode):
    project.define_table("orders", {"repeated_files": "skip"}, load=mode)
    for name, content in {"1": "1", "2": "1 / 2", "3": "1 / 2 / 3", "4": "2 / 1"}.items():
        project.write_csv(f"{name}.csv", f"id / {content}")
    project.load_table()
    assert project.unload_file("2.csv").total_rows == 3
    assert project.select_sorted("id, SOURCE_FILE[-5]") == [("1", "1"), ("2", "3"), ("3", "3")]
    project.get_path("landing/orders/3.csv").unlink()
    assert "3.csv is gone" in project.unload_file("1.csv").warnings[0]
    assert project.select_sorted() == ["2", "3"]
    assert project.query_column("SELECT sum(ROWS_ADDED - ROWS_REMOVED) FROM audit.AUD_LOADS") == [2]


def test_correction_restores_rows_that_later_file_skipped(project):
    define_append_table(project, "skip", changed_files="replace")
    project.write_file("landing/orders/2.csv", FIRST_FILE + b"4,d\n")
    project.load_table()
    project.write_csv("1.csv", "id,note / 9,z")
    project.load_table()
    assert project.select_sorted() == [*FIRST_IDS, "4", "9"]
