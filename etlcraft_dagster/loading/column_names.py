"""Keeps one spelling for each column of a table's files."""

from collections.abc import Iterable
from dataclasses import replace

from etlcraft_dagster.config import Table
from etlcraft_dagster.config.audit_columns import ERR_COL, HISTORY_COLUMNS, RUN_ID, SOURCE_FILE
from etlcraft_dagster.config.models.conformance_rule import Drop
from etlcraft_dagster.sources.discovery.finder import SourceFile
from etlcraft_dagster.sources.parsing.column_matching import find_column_renames
from etlcraft_dagster.sql.identifiers import normalize_column_name


class ColumnNames:
    """The names that files have brought so far, starting with the table's own."""

    def __init__(self, table: Table, stored: Iterable[str]) -> None:
        self._declared = set(map(normalize_column_name, table.source.columns))
        self._names: dict[str, str] = {}
        self._added = _audit_columns(table)
        for rule in table.conformance:
            if isinstance(rule, Drop):  # the table cannot show how that was spelt
                self.learn([rule.column])
            self._added.update(map(str.lower, rule.writes))
        self.learn(stored)

    def learn(self, names: Iterable[str]) -> None:
        for name in names:
            if name.lower() not in self._added and normalize_column_name(name) not in self._declared:
                self._names.setdefault(name.lower(), name)

    def told_to(self, file: SourceFile) -> SourceFile:
        return replace(file, known_names=tuple(self._names.values()))


def newly_declared(table: Table, declared: Iterable[str], stored: Iterable[str]) -> dict[str, str]:
    """The declared name for each column that the table has under another spelling."""
    added = _audit_columns(table) | {name.lower() for rule in table.conformance for name in rule.writes}
    return find_column_renames([name for name in stored if name.lower() not in added], list(declared))


def _audit_columns(table: Table) -> set[str]:
    return {name.lower() for name in (ERR_COL, RUN_ID, SOURCE_FILE, *(HISTORY_COLUMNS if table.load == "scd2" else ()))}
