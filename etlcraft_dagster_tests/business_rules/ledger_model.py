"""A plain implementation of the documented behaviour of flags, waivers, percentages and the clean view."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Flag:
    key: int | None
    cleared_reason: str | None = None
    waived: bool = False


@dataclass
class Waiver:
    flag: Flag
    values: Counter


@dataclass
class RuleModel:
    """A rule that a row violates if the value in its `column` is not in a set of valid values."""

    column: str
    is_whole_table: bool = False
    max_fraction: float | None = None
    valid_values: frozenset | None = None  # at the last evaluation
    last_load_number: int = 0
    flags: list = field(default_factory=list)
    violations: dict = field(default_factory=dict)  # (key, load number): whether a waiver covers its rows
    waivers: dict = field(default_factory=dict)  # by key
    load_statuses: dict = field(default_factory=dict)  # by load number

    @property
    def open_flags(self):
        return {flag.key: flag for flag in self.flags if flag.cleared_reason is None}

    def list_violating(self, rows, valid_values=None):
        return [row for row in rows if getattr(row, self.column) not in (valid_values or self.valid_values)]

    def evaluate(self, rows, load_count, valid_values, *, force, is_unloaded, is_overwritten):
        old_values, self.valid_values = self.valid_values, valid_values
        is_edited = not self.is_whole_table and old_values not in (None, valid_values)
        new_rows = [row for row in rows if row.load_number > self.last_load_number]
        scope = rows if force or self.is_whole_table or old_values != valid_values else new_rows
        if is_unloaded and scope is not rows:
            latest_loads = {row.key: row.load_number for row in rows}
            scope = [row for row in rows if row.load_number == latest_loads[row.key]]
        violating_keys, flagged_keys = {row.key for row in self.list_violating(scope)}, set(self.open_flags)
        for key, flag in self.open_flags.items():
            key_rows = [row for row in rows if row.key == key]
            if not key_rows:
                flag.cleared_reason = "gone"
            elif key is None and self.max_fraction and self.list_violating(key_rows):
                continue
            elif key in {row.key for row in scope} - violating_keys:
                is_unchanged = is_overwritten or not set(key_rows) & set(new_rows)
                is_loosened = is_edited and is_unchanged and self.list_violating(key_rows, old_values)
                flag.cleared_reason = "rule_changed" if is_loosened else "mended"
        self.flags += map(Flag, violating_keys - flagged_keys)
        old_violations, self.last_load_number = self.violations, load_count
        self.violations = {(row.key, row.load_number): False for row in self.list_violating(rows)}
        for key in list(self.waivers):
            self.apply_waiver(key, rows)
        if self.max_fraction:
            load_numbers = {number for _, number in self.violations.keys() - old_violations.keys()}
            if scope is not rows:
                load_numbers |= {row.load_number for row in self.list_violating(scope) if row.key not in flagged_keys}
            self.check_percentages(rows, load_numbers | {row.load_number for row in rows[-1:]})

    def retire(self):
        for flag in self.open_flags.values():
            flag.cleared_reason = "retired"
        self.valid_values, self.last_load_number, self.violations = None, 0, {}

    def waive(self, key, rows):
        values = Counter(getattr(row, self.column) for row in self.list_violating(rows) if row.key == key)
        self.waivers[key] = Waiver(self.open_flags[key], values)
        self.apply_waiver(key, rows)
        self.check_percentages(rows, set())

    def revoke(self, key, rows):
        if (flag := self.waivers.pop(key).flag).cleared_reason is None:
            flag.waived = False
        self.violations |= {violation: False for violation in self.violations if violation[0] == key}
        self.check_percentages(rows, set())

    def apply_waiver(self, key, rows):
        waiver, uncovered_loads = self.waivers[key], set()
        remaining, violating_rows = waiver.values.copy(), [row for row in self.list_violating(rows) if row.key == key]
        for row in violating_rows:
            if remaining[getattr(row, self.column)]:
                remaining[getattr(row, self.column)] -= 1
            else:
                uncovered_loads.add(row.load_number)
        self.violations |= {(key, row.load_number): row.load_number not in uncovered_loads for row in violating_rows}
        if key in self.open_flags and not uncovered_loads:
            waiver.flag = self.open_flags[key]
        if waiver.flag.cleared_reason is None:
            waiver.flag.waived = not uncovered_loads
        elif waiver.flag.cleared_reason in ("mended", "rule_changed") and remaining == waiver.values:
            del self.waivers[key]

    def check_percentages(self, rows, load_numbers):
        for number in load_numbers | {number for number, status in self.load_statuses.items() if status != "passed"}:
            load = [row for row in rows if row.load_number == number]
            flagged = [row for row in load if row.key in self.open_flags]
            unwaived = [
                row
                for row in self.list_violating(flagged)
                if not self.open_flags[row.key].waived and not self.violations[row.key, number]
            ]
            limit = self.max_fraction * count_keys(load)
            is_exceeded, is_pending = count_keys(unwaived) > limit, count_keys(flagged) > limit
            self.load_statuses[number] = "exceeded" if is_exceeded else "pending" if is_pending else "passed"

    def is_clean(self, row):
        return (
            row.load_number <= self.last_load_number
            and self.violations.get((row.key, row.load_number), True)
            and self.load_statuses.get(row.load_number) != "exceeded"
        )


def count_keys(rows):
    return len({row.key for row in rows} - {None}) + sum(row.key is None for row in rows)
