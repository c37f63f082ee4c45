"""Merges one load's rows into an SCD1 or SCD2 table with set operations."""

from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from functools import cached_property

from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.audit_columns import (
    ACTIVE_FLAG,
    ERR_COL,
    HISTORY_COLUMNS,
    LOAD_COLUMNS,
    RUN_ID,
    VALID_FROM,
    VALID_TO,
)
from etlcraft_dagster.errors import DataError, add_error_location
from etlcraft_dagster.loading.sort_keys import build_sort_key, require_sortable
from etlcraft_dagster.loading.storage.table_writer import TableWriter
from etlcraft_dagster.loading.strategies.rule_columns import is_read_by_rule
from etlcraft_dagster.sql.execution import fetch_scalar
from etlcraft_dagster.sql.identifiers import find_column_name, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal

_CHANGES = "temp.etlcraft_changes"
_MAX_LISTED_KEYS = 5
_MIN_KEYS_FOR_DEFAULT_LIMIT = 100


class Merge:
    """In all SQL here, `s` is a source row and `t` is a row of `target`."""

    def __init__(
        self, target: TableWriter, pipeline_run_id: int, keeps_history: bool, uncompared_names: Iterable[str]
    ) -> None:
        table = target.table
        self._target, self._table, self._connection = target, table, target.connection
        self._run_id, self._keeps_history = pipeline_run_id, keeps_history
        self._order_name = find_column_name(table.order_by, target.columns) if table.order_by else None
        self._order = self._order_name and quote_identifier(self._order_name)
        self._key = ", ".join(map(quote_identifier, table.key))
        self._is_same_key = " AND ".join(f"s.{name} = t.{name}" for name in map(quote_identifier, table.key))
        self._is_current = f"t.{ACTIVE_FLAG} = 'Y'" if keeps_history else "true"
        column_names = [name for name in target.columns if not (keeps_history and name in HISTORY_COLUMNS)]
        ignored = set(map(str.lower, (*table.key, self._order_name or "", *LOAD_COLUMNS, *uncompared_names)))
        self._compared_columns = [name for name in column_names if name.lower() not in ignored]
        self._select_list = _join_source_columns(column_names)
        self._values = f"row({_join_source_columns(self._compared_columns) or 'true'})"
        self._source_rank, self._target_rank = (
            build_sort_key(f"{alias}.{self._order}", target.columns[self._order_name]) if self._order_name else "NULL"
            for alias in "st"
        )

    def apply(self, source: str, record: LoadRecord, is_snapshot: bool, is_reloaded: bool) -> LoadRecord:
        """Merge the relation `source`, which has the target's columns, and return `record` with the row counts.

        `is_snapshot` means that `order_by` comes from the file's path, so that all rows share its value.
        `is_reloaded` means that an earlier load accepted these rows, so that `max_missing_keys` does not apply.
        """
        target, closes_missing_keys = self._target.sql, self._table.missing_keys == "close"
        with add_error_location(record.source_file or self._table.get_location("source")):
            if closes_missing_keys and not record.rows_read:
                message = f"there are no rows, so 'missing_keys: close' would close every key of {self._table.name}."
                raise DataError(message, hint="Remove or fix the input.")
            if has_duplicate_keys := self._validate_keys(source):
                source = self._deduplicate_rows(source)
        if is_snapshot and closes_missing_keys:
            is_late = f"{self._source_rank} < (SELECT max({self._target_rank}) FROM {target} t)"
            if fetch_scalar(self._connection, f"SELECT {is_late} FROM {source} s LIMIT 1"):
                return replace(record, late_rows=record.rows_read, rows_written=0, rows_added=0)
        load_time = f"TIMESTAMP {quote_literal(record.first_loaded_at)}"
        late_count = self._stage_changes(source, load_time)
        if has_versions := has_duplicate_keys and self._keeps_history and bool(self._order):
            self._collapse_equal_versions()
        [(new_key_count, changed_key_count)] = self._connection.execute(f"""
            SELECT count(DISTINCT ({self._key})) FILTER (__is_new), count(DISTINCT ({self._key})) FILTER (NOT __is_new)
            FROM {_CHANGES} WHERE __is_changed
        """).fetchall()
        is_missing = f"{self._is_current} AND NOT EXISTS (FROM {source} s WHERE {self._is_same_key})"
        current_count = (
            self._fetch_count(f"SELECT count(*) FROM {target} t WHERE {self._is_current}") if closes_missing_keys else 0
        )
        missing_count = 0
        updated_count, deleted_count = self._update_unchanged_rows(), 0
        if self._keeps_history:
            updated_count += self._close_changed_versions()
            inserted_count = self._insert_versions(load_time, has_versions)
            if closes_missing_keys:
                snapshot_time = f"(SELECT {self._build_valid_from(load_time)} FROM {source} s LIMIT 1)"
                missing_count = self._close_versions(snapshot_time if is_snapshot else load_time, f"WHERE {is_missing}")
                updated_count += missing_count
        else:
            deleted_count = self._fetch_count(
                f"DELETE FROM {target} t USING {_CHANGES} s WHERE {self._is_same_key} AND s.__is_changed"
            )
            inserted_count = self._fetch_count(
                f"INSERT INTO {target} BY NAME SELECT {self._select_list} FROM {_CHANGES} s WHERE __is_changed"
            )
            if closes_missing_keys:
                missing_count = self._fetch_count(f"DELETE FROM {target} t WHERE {is_missing}")
                deleted_count += missing_count
        if not is_reloaded:
            check_missing_keys(self._table, record.source_file, missing_count, current_count)
        self._connection.execute(f"DROP TABLE {_CHANGES}")
        return replace(
            record,
            late_rows=late_count,
            rows_written=inserted_count,
            rows_added=inserted_count + updated_count,
            rows_removed=deleted_count + updated_count,
            keys_inserted=new_key_count,
            keys_updated=changed_key_count,
            keys_removed=missing_count,
        )

    def has_values(self, source: str, column_name: str) -> bool:
        """Return whether a current row with a key of the relation `source` has a value in `column_name`."""
        condition = f"{self._is_current} AND t.{quote_identifier(column_name)} IS NOT NULL"
        query = (
            f"SELECT count(*) FROM {self._target.sql} t SEMI JOIN {source} s ON {self._is_same_key} WHERE {condition}"
        )
        return self._fetch_count(query) > 0

    def _validate_keys(self, source: str) -> bool:
        """Reject null keys and invalid `order_by` values in `source`, and return whether any key occurs twice."""
        is_null = " OR ".join(f"{quote_identifier(name)} IS NULL" for name in self._table.key)
        [(row_count, key_count, null_count)] = self._connection.execute(
            f"SELECT count(*), count(DISTINCT ({self._key})), count(*) FILTER ({is_null}) FROM {source}"
        ).fetchall()
        if null_count:
            null_keys = f"SELECT DISTINCT {self._key} FROM {source} WHERE {is_null}"
            self._reject_keys(null_keys, "some rows have a null key", "Give each row a key of the key's type.")
        if name := self._order_name:
            location = self._table.get_location("order_by")
            require_sortable(self._connection, source, name, self._target.columns[name], location)
            has_error = f"{quote_literal(name.lower())} IN [lower(__entry.errCol) FOR __entry IN {ERR_COL}]"
            invalid_keys = f"SELECT {self._key} FROM {source} WHERE {self._order} IS NULL AND {has_error}"
            self._reject_keys(invalid_keys, f"'{name}' cannot be parsed in some rows", "Fix those values.")
        return bool(key_count < row_count)

    def _deduplicate_rows(self, source: str) -> str:
        """Return `source` with one row for each key and `order_by` value, rejecting conflicting rows."""
        if self._order and not self._keeps_history:
            source = f"(FROM {source} s QUALIFY rank() OVER {self._build_key_window('DESC NULLS LAST')} = 1)"
        version = f"{self._key}, {self._order}" if self._order else self._key
        self._reject_keys(
            f"SELECT DISTINCT {self._key} FROM {source} s GROUP BY {version} HAVING count(DISTINCT {self._values}) > 1",
            "different rows have the same key" + (f" and the same '{self._order_name}'" if self._order else ""),
            f"Fix the rows, or in {self._table.get_location('key')} set 'order_by' to a column that orders them.",
        )
        return f"(SELECT DISTINCT ON ({version}) * FROM {source} ORDER BY {version}, {ERR_COL} DESC)"

    def _reject_keys(self, keys_query: str, message: str, hint: str) -> None:
        """Raise a `DataError` that lists the first keys of `keys_query`, if it returns any."""
        rows = self._connection.execute(f"""
            SELECT coalesce(COLUMNS(*)::VARCHAR, 'null') FROM ({keys_query} ORDER BY ALL LIMIT {_MAX_LISTED_KEYS + 1})
        """).fetchall()
        if keys := [", ".join(map("=".join, zip(self._table.key, row, strict=True))) for row in rows]:
            suffix = " and more" if len(keys) > _MAX_LISTED_KEYS else ""
            raise DataError(f"{message}: {'; '.join(keys[:_MAX_LISTED_KEYS])}{suffix}.", hint=hint)

    def _stage_changes(self, source: str, load_time: str) -> int:
        """Stage the rows with new values, a later `order_by` or other errors. Return the count of late rows."""
        is_new = f"t.{quote_identifier(self._table.key[0])} IS NULL"
        is_changed = " OR ".join([is_new, *map(_build_difference_condition, self._compared_columns)])
        is_late = f"coalesce({self._source_rank} < {self._target_rank}, {self._target_rank} IS NOT NULL)"
        errors = f"CASE WHEN len({ERR_COL}) > 0 THEN {ERR_COL}::VARCHAR END AS __errors"
        has_other_errors = _build_difference_condition("__errors")
        has_other_order = _build_difference_condition(self._order_name) if self._order_name else "false"
        self._connection.execute(f"""
            CREATE TEMP TABLE {_CHANGES} AS
            SELECT {self._select_list}, {is_new} AS __is_new, {is_changed} AS __is_changed, {is_late} AS __is_late,
                {has_other_errors} AS __has_other_errors, {self._build_valid_from(load_time)} AS __valid_from
            FROM (SELECT *, {errors} FROM {source}) s
            LEFT JOIN (SELECT *, {errors} FROM {self._target.sql} t WHERE {self._is_current}) t ON {self._is_same_key}
            WHERE {is_changed} OR {has_other_errors} OR {has_other_order}
        """)
        return self._fetch_count(f"DELETE FROM {_CHANGES} WHERE __is_late") if self._order else 0

    def _collapse_equal_versions(self) -> None:
        """Reduce a key's consecutive rows that differ only in `order_by` to the last one, valid from the first."""
        is_different = f"{self._values} IS DISTINCT FROM lag({self._values}) OVER by_key"
        by_key, by_version = self._build_key_window(), f"PARTITION BY {self._key}, __version"
        self._connection.execute(f"""
            CREATE OR REPLACE TEMP TABLE {_CHANGES} AS
            WITH compared AS (
                SELECT * REPLACE (if(row_number() OVER by_key = 1, __is_changed, {is_different}) AS __is_changed)
                FROM {_CHANGES} s WINDOW by_key AS {by_key}
            ), numbered AS (SELECT *, sum(__is_changed::INTEGER) OVER {by_key} AS __version FROM compared s)
            SELECT * REPLACE (__version > 0 AS __is_changed, min(__valid_from) OVER ({by_version}) AS __valid_from)
            FROM numbered s QUALIFY row_number() OVER ({by_version} ORDER BY {self._source_rank} DESC NULLS LAST) = 1
        """)

    @cached_property
    def _is_order_read_by_rules(self) -> bool:
        return any(is_read_by_rule(self._table, rule, self._order_name or "") for rule in self._table.active_rules)

    def _update_unchanged_rows(self) -> int:
        """Update `order_by` and `errCol` in place. A row gets this run's id only if a rule's result could change."""
        update, set_run_id = f"UPDATE {self._target.sql} t SET", f", {RUN_ID} = {self._run_id}"
        unchanged = f"FROM {_CHANGES} s WHERE {self._is_same_key} AND {self._is_current} AND NOT s.__is_changed"
        row_count = 0
        if self._order:
            assignments = f"{self._order} = s.{self._order}{set_run_id if self._is_order_read_by_rules else ''}"
            row_count = self._fetch_count(f"{update} {assignments} {unchanged}")
        if self._fetch_count(f"SELECT count(*) FROM {_CHANGES} WHERE __has_other_errors AND NOT __is_changed"):
            statement = f"{update} {ERR_COL} = s.{ERR_COL}{set_run_id} {unchanged} AND s.__has_other_errors"
            row_count = max(row_count, self._fetch_count(statement))
        return row_count

    def _close_changed_versions(self) -> int:
        first_changes = f"""
            SELECT {self._key}, min(__valid_from) AS __valid_from
            FROM {_CHANGES} WHERE __is_changed AND NOT __is_new GROUP BY ALL
        """
        clauses = f"FROM ({first_changes}) s WHERE {self._is_same_key} AND {self._is_current}"
        return self._close_versions("s.__valid_from", clauses)

    def _close_versions(self, valid_to: str, clauses: str) -> int:
        assignments = f"{ACTIVE_FLAG} = 'N', {VALID_TO} = greatest({valid_to}, t.{VALID_FROM})"
        return self._fetch_count(f"UPDATE {self._target.sql} t SET {assignments} {clauses}")

    def _insert_versions(self, load_time: str, has_versions: bool) -> int:
        """Insert versions that never overlap closed ones. A key that returns with an old date starts at `load_time`."""
        start = (
            f"greatest(if(s.__is_new AND s.__valid_from < t.__closed_at, {load_time}, s.__valid_from), t.__closed_at)"
        )
        end, by_key = "NULL", self._build_key_window()
        if has_versions:
            start, end = f"max({start}) OVER {by_key}", f"lead({VALID_FROM}) OVER {by_key}"
        return self._fetch_count(f"""
            INSERT INTO {self._target.sql} BY NAME
            SELECT *, {end} AS {VALID_TO}, if({VALID_TO} IS NULL, 'Y', 'N') AS {ACTIVE_FLAG} FROM (
                SELECT {self._select_list}, {start} AS {VALID_FROM}
                FROM {_CHANGES} s LEFT JOIN (
                    SELECT {self._key}, max({VALID_TO}) AS __closed_at
                    FROM {self._target.sql} WHERE {ACTIVE_FLAG} = 'N' GROUP BY ALL
                ) t ON {self._is_same_key}
                WHERE s.__is_changed
            ) s
        """)

    def _build_valid_from(self, load_time: str) -> str:
        if self._order_name and self._target.columns[self._order_name].id.startswith(("date", "timestamp")):
            return f"coalesce(s.{self._order}::TIMESTAMP, {load_time})"
        return load_time

    def _build_key_window(self, direction: str = "NULLS FIRST") -> str:
        return f"(PARTITION BY {_join_source_columns(self._table.key)} ORDER BY {self._source_rank} {direction})"

    def _fetch_count(self, statement: str) -> int:
        return int(fetch_scalar(self._connection, statement))


def check_missing_keys(table: Table, file_name: str | None, missing_count: int, current_count: int) -> None:
    """Raise a `DataError` if `missing_count` of `current_count` keys exceeds the `max_missing_keys` of `table`."""
    limit = table.max_missing_keys
    max_count = Decimal(limit[:-1]) * current_count / 100 if limit.endswith("%") else Decimal(limit)
    has_limit = "max_missing_keys" in table.model_fields_set or current_count >= _MIN_KEYS_FOR_DEFAULT_LIMIT
    if has_limit and missing_count > max_count:
        raise DataError(
            f"it lacks {missing_count:,} of the {current_count:,} current keys of {table.name}, "
            f"and 'max_missing_keys' is {limit}.",
            location=file_name or table.get_location("source"),
            hint=f"If the input is complete, raise that limit in {table.get_location('missing_keys')}.",
        )


def _join_source_columns(names: Iterable[str]) -> str:
    return ", ".join(f"s.{quote_identifier(name)}" for name in names)


def _build_difference_condition(name: str) -> str:
    return f"(s.{quote_identifier(name)} IS DISTINCT FROM t.{quote_identifier(name)})"
