"""Compares each load mode with a plain Python model, over generated sequences of files, moves, reloads and unloads."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

INVALID_VERSIONS_QUERY = """
    FROM shop.orders
    WINDOW history AS (PARTITION BY id ORDER BY VALID_FROM, VALID_TO NULLS LAST)
    QUALIFY VALID_TO < VALID_FROM OR (VALID_TO IS NULL) <> (ACTIVE_FLAG = 'Y')
        OR lead(VALID_FROM) OVER history < coalesce(VALID_TO, 'infinity')
"""


@dataclass
class Version:
    value: str | None
    day: int
    is_active: bool = True


@dataclass
class InputFile:
    number: int
    rows: list
    name: str


def merge_files(files, mode, is_ordered, closes_missing_keys):
    """Return the rows of a merged table after `files`."""
    versions_by_key = defaultdict(list)

    def close_key(key):
        for version in versions_by_key[key]:
            version.is_active = False

    for file in files:
        for key, value, day in sorted(file.rows, key=lambda row: row[2]):
            current = next((version for version in versions_by_key[key] if version.is_active), None)
            if current and is_ordered and day < current.day:
                continue
            if current and current.value == value and (is_ordered or current.day == day):
                current.day = day
                continue
            close_key(key)
            versions_by_key[key].append(Version(value, day))
        for key in versions_by_key.keys() - {row[0] for row in file.rows} if closes_missing_keys else ():
            close_key(key)
    rows = [(key, *vars(version).values()) for key, versions in versions_by_key.items() for version in versions]
    return Counter(rows if mode == "scd2" else [row[:3] for row in rows if row[3]])


@st.composite
def file_rows(draw, is_ordered):
    """Generate (key, value, day) rows with exact duplicates. Only ordered files have several versions of a key."""
    row = st.tuples(st.integers(0, 4), st.sampled_from(["a", "b", None]), st.integers(1, 19 if is_ordered else 2))
    rows = draw(st.lists(row, min_size=1, max_size=8, unique_by=lambda row: (row[0], is_ordered and row[2])))
    return draw(st.permutations(rows + draw(st.lists(st.sampled_from(rows), max_size=2))))


class LoadMachine(RuleBasedStateMachine):
    """`files` are the loaded files in the order of loading, and `unloaded` holds the rows of each unloaded one."""

    def __init__(self, project, mode, is_ordered, closes_missing_keys):
        super().__init__()
        self.project, self.mode, self.is_merged = project, mode, mode.startswith("scd")
        self.is_ordered, self.closes_missing_keys = is_ordered, closes_missing_keys
        self.files, self.unloaded, self.used_numbers, self.has_table = [], [], set(), False
        source = {"files": "landing/orders/**/*.csv", "columns": {"id": "long", "day": "date"}}
        source |= {"changed_files": "replace", "repeated_files": "refuse" if self.is_merged else "skip"}
        options = {"order_by": "day"} if is_ordered else {}
        options |= {"missing_keys": "close"} if closes_missing_keys else {}
        project.define_table("orders", source, key="id", load=mode, **options)

    def write_file(self, name, rows):
        lines = (f"{'' if key is None else key},{value or ''},2020-01-{day:02}" for key, value, day in rows)
        return self.project.write_csv(name, " / ".join(["id,v,day", *lines]))

    def create_file(self, data, rows):
        """Return a file with a number that may precede those of the loaded files."""
        number = data.draw(st.sampled_from(sorted(set(range(99)) - self.used_numbers)))
        self.used_numbers.add(number)
        return InputFile(number, rows, f"{number}.csv")

    @rule(data=st.data(), file_count=st.integers(1, 2))
    def load_new_files(self, data, file_count):
        files = [self.create_file(data, data.draw(file_rows(self.is_ordered))) for _ in range(file_count)]
        for file in sorted(files, key=lambda file: file.number):
            self.write_file(file.name, file.rows)
            if Counter(file.rows) not in self.unloaded:
                self.files.append(file)
        self.project.load_table()
        self.has_table = True

    @precondition(lambda self: self.files)
    @rule(data=st.data(), has_null_key=st.booleans())
    def load_overlapping_file(self, data, has_null_key):
        rows = data.draw(st.sampled_from(self.files)).rows
        extra_row = (None if has_null_key else 10 + len(self.used_numbers), "a", 1)
        file = self.create_file(data, [*rows[data.draw(st.integers(0, len(rows) - 1)) :], extra_row])
        path = self.write_file(file.name, file.rows)
        if has_null_key and self.is_merged:
            self.project.assert_load_fails("null key")
            path.unlink()
            return
        self.project.load_table()
        if Counter(file.rows) not in self.unloaded:
            self.files.append(file)

    @precondition(lambda self: self.files and not self.is_merged)
    @rule(data=st.data())
    def correct_file(self, data):
        file = data.draw(st.sampled_from(self.files))
        self.create_file(data, [])  # makes the last row unique
        file.rows = [*data.draw(file_rows(is_ordered=False)), (10 + len(self.used_numbers), "a", 1)]
        self.write_file(file.name, file.rows)
        self.project.load_table()

    @precondition(lambda self: self.files and self.is_merged)
    @rule(data=st.data())
    def move_file(self, data):
        file = data.draw(st.sampled_from(self.files))
        old_path, file.name = self.project.get_path(f"landing/orders/{file.name}"), f"done/{file.name}"
        old_path.rename(self.project.get_path(f"landing/orders/{file.name}"))
        assert self.project.load_table().files == ()

    @precondition(lambda self: self.files)
    @rule()
    def reload_table(self):
        query = "SELECT SOURCE_FILE FROM audit.AUD_LOADS WHERE ACTION = 'load' AND REPLACED_BY IS NULL"
        if len({name.count("/") for name in self.project.query_column(query)}) == 1:
            self.files.sort(key=lambda file: file.number)
        self.project.load_table(reload=True)

    @precondition(lambda self: len(self.files) > 1)
    @rule(data=st.data())
    def unload_file(self, data):
        file = data.draw(st.sampled_from(self.files))
        has_copy = sum(Counter(other.rows) == Counter(file.rows) for other in self.files) > 1
        if has_copy or not (
            self.is_merged or f"landing/orders/{file.name}" in self.project.select_sorted("SOURCE_FILE")
        ):
            return
        self.project.unload_file(file.name)
        self.files.remove(file)
        self.unloaded.append(Counter(file.rows))

    @precondition(lambda self: self.unloaded)
    @rule(data=st.data())
    def resend_unloaded_rows(self, data):
        rows = data.draw(st.permutations(list(data.draw(st.sampled_from(self.unloaded)).elements())))
        self.write_file(self.create_file(data, rows).name, rows)
        self.project.load_table()

    @precondition(lambda self: self.has_table)
    @invariant()
    def check_rows(self):
        columns = "id, v, day(day)" + (", ACTIVE_FLAG = 'Y'" if self.mode == "scd2" else "")
        rows, expected = self.project.select_sorted(columns), Counter()
        if self.is_merged:
            expected = merge_files(self.files, self.mode, self.is_ordered, self.closes_missing_keys)
        for file in () if self.is_merged else self.files:
            expected |= Counter(file.rows)
        assert Counter(rows) == expected
        assert self.project.query_column("SELECT sum(ROWS_ADDED - ROWS_REMOVED) FROM audit.AUD_LOADS") == [len(rows)]
        if self.mode == "scd2":
            assert self.project.query_rows(INVALID_VERSIONS_QUERY) == []


@pytest.mark.parametrize(
    ("mode", "is_ordered", "closes_missing_keys"),
    [
        ("overwrite", False, False),
        ("append", False, False),
        *(
            (mode, ordered, closes)
            for mode in ("scd1", "scd2")
            for ordered in (False, True)
            for closes in (False, True)
        ),
    ],
)
def test_loaded_table_matches_model(create_project, mode, is_ordered, closes_missing_keys):
    run_state_machine_as_test(
        lambda: LoadMachine(create_project(), mode, is_ordered, closes_missing_keys),
        settings=settings(max_examples=2, stateful_step_count=10),
    )
