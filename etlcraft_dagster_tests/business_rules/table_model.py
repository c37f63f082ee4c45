"""A plain implementation of the documented behaviour of loads and unloads."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Row(NamedTuple):
    key: int | None
    amount: int
    parent: int
    version: int
    load_number: int = 0
    file_name: str = ""
    closed_by: str | None = None  # the file that ended an SCD2 version


@dataclass
class TableModel:
    """A table with `repeated_files: skip`. The other fields are those of its definition."""

    load: str
    order_by: str | None = None
    missing_keys: str = "keep"
    files: dict = field(default_factory=dict)  # the rows of each file, in the order of loading
    stored_rows: list = field(default_factory=list)
    load_count: int = 0

    @property
    def is_merged(self):
        return self.load.startswith("scd")

    @property
    def current_rows(self):
        return sorted((row for row in self.stored_rows if not row.closed_by), key=lambda row: row.load_number)

    def has_skipped_rows(self, name):
        return not self.is_merged and sum(row.file_name == name for row in self.stored_rows) < len(self.files[name])

    def load_file(self, name, rows):
        self.load_count += 1
        self.files[name] = rows
        self.apply_files(sorted(self.files) if self.load == "overwrite" else [name])

    def unload_file(self, name):
        self.load_count += 1
        later_names = list(self.files)[list(self.files).index(name) + 1 :]
        del self.files[name]
        if self.is_merged:
            self.replay_files(name)
        else:
            self.stored_rows = [row for row in self.stored_rows if row.file_name != name]
            is_overwritten = self.load == "overwrite"
            self.apply_files(sorted(self.files) if is_overwritten else list(filter(self.has_skipped_rows, later_names)))

    def apply_files(self, names):
        if not self.is_merged:
            self.stored_rows = [row for row in self.stored_rows if row.file_name not in names]
        for name in names:
            self.files[name] = self.files.pop(name)
            rows = [row._replace(load_number=self.load_count, file_name=name) for row in self.files[name]]
            self.merge_rows(name, rows) if self.is_merged else self.append_rows(rows)

    def append_rows(self, rows):
        earlier_counts = Counter(row[:4] for row in self.stored_rows)
        for row in rows:
            earlier_counts[row[:4]] -= 1
            if earlier_counts[row[:4]] < 0:
                self.stored_rows.append(row)

    def merge_rows(self, name, rows):
        new_rows, stored_rows = {row.key: row for row in rows}, []
        for old in self.stored_rows:
            new = None if old.closed_by else new_rows.get(old.key)
            if new and (new[:3] == old[:3] or new.version < old.version):
                stored_rows.append(old._replace(version=max(old.version, new_rows.pop(old.key).version)))
            elif old.closed_by or not (new or self.missing_keys == "close"):
                stored_rows.append(old)
            elif self.load == "scd2":
                stored_rows.append(old._replace(closed_by=name))
        self.stored_rows = [*stored_rows, *new_rows.values()]

    def replay_files(self, unloaded_name):
        """Merge the remaining files again, and rewrite the keys that differ or that `unloaded_name` wrote."""
        old_rows, self.stored_rows = self.stored_rows, []
        self.apply_files(list(self.files))
        old, new = (
            {row._replace(load_number=0, file_name=row.file_name * (self.load == "scd2")) for row in rows}
            for rows in (old_rows, self.stored_rows)
        )
        keys = {row.key for row in old ^ new} | {row.key for row in old_rows if row.file_name == unloaded_name}
        unchanged_rows = [row for row in old_rows if row.key not in keys]
        self.stored_rows = unchanged_rows + [row for row in self.stored_rows if row.key in keys]
