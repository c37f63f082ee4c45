"""Finds the rows that new loads share with other loads of the table, exactly and without a stored index.

Hashes only narrow the search within one transaction: first those of a few columns, then those of whole rows. The
remaining rows are compared by value. The earlier rows are scanned only within the value ranges of the new rows, so
DuckDB skips the row groups of other dates or ids.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from heapq import nlargest

from etlcraft_dagster.audit.json_rows import build_rows_query
from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.audit_columns import ERR_COL, RUN_ID, SOURCE_FILE
from etlcraft_dagster.loading.models import LoadContext
from etlcraft_dagster.loading.storage.base import TableStorage
from etlcraft_dagster.loading.storage.table_writer import Columns
from etlcraft_dagster.sql.execution import fetch_scalar
from etlcraft_dagster.sql.identifiers import find_column_name, quote_identifier
from etlcraft_dagster.sql.literals import join_conditions, quote_literal, quote_literal_list

_OCCURRENCES = "temp.etlcraft_occurrences"
_SAMPLE_ROWS = 10_000
_MAX_PROBE_COLUMNS = 3
_DATETIME_TYPES = ("date", "timestamp")
_RANGE_TYPES = (*_DATETIME_TYPES, "smallint", "integer", "bigint", "decimal", "varchar")


def select_compared_columns(table: Table, columns: Columns) -> Columns:
    """Return the `columns` whose values decide whether two rows of `table` are equal."""
    # Rule outputs can differ between loads, so they are compared only in the key, or if they may replace a column.
    rules = table.conformance
    if any(rule.rule == "drop" for rule in rules):
        rules = tuple(rule for rule in rules if rule.rule in ("literal", "mapping", "session_conf"))
    outputs = {name.lower() for rule in rules for name in rule.output_columns} - set(map(str.lower, table.key))
    ignored = outputs | set(map(str.lower, table.audit_columns))
    return {name: dtype for name, dtype in columns.items() if name.lower() not in ignored}


def build_raw_values(columns: Iterable[str]) -> str:
    """Return the SQL for a row's unparsed values of `columns`, which distinguish rows with the same nulls."""
    names = quote_literal_list(map(str.lower, columns))
    return f"list_sort([__entry.rawValues FOR __entry IN {ERR_COL} IF lower(__entry.errCol) IN {names}])"


def normalize_line_ends(expression: str) -> str:
    """Return the SQL string `expression` with Unix line ends."""
    return f"replace({expression}, chr(13) || chr(10), chr(10))"


class RowComparison:
    """Compares the stored rows of `loads`, which are all the table's loads, and are identified by their index."""

    def __init__(self, context: LoadContext, storage: TableStorage, loads: Sequence[LoadRecord]) -> None:
        self._connection, self._storage, self._loads = context.connection, storage, loads
        self._run_id = context.pipeline_run_id
        columns = select_compared_columns(context.table, storage.columns)
        self._types = {quote_identifier(name): dtype for name, dtype in columns.items()}
        key = [find_column_name(name, columns) for name in context.table.key]
        self.key = [quote_identifier(name) for name in key if name] if all(key) else []
        values = [normalize_line_ends(name) if dtype.id == "varchar" else name for name, dtype in self._types.items()]
        fields = (f"c{index} := {value}" for index, value in enumerate([*values, build_raw_values(columns)]))
        self._content = f"struct_pack({', '.join(fields)})"
        # A resumed run can load one name twice. The audit columns do not distinguish those loads.
        identity_counts = Counter((load.pipeline_run_id, load.source_file) for load in loads)
        self._ambiguous_indexes = {
            index for index, load in enumerate(loads) if identity_counts[load.pipeline_run_id, load.source_file] > 1
        }

    def count_matching_rows(self) -> dict[int, int]:
        """Find the rows that this run's loads share with any other load, and return their count by load index."""
        if not (condition := self._narrow_rows()):
            return {}
        select_list = f"{self._content} AS content"
        labels = [
            {"__index": index, "__run_id": load.pipeline_run_id, "__file": load.source_file}
            for index, load in enumerate(self._loads)
            if index not in self._ambiguous_indexes
        ]
        queries = [
            f"SELECT {select_list}, {index} AS load_index FROM ({self._select_load(index, '*')}) WHERE {condition}"
            for index in self._ambiguous_indexes
        ]
        if labels:
            queries.append(f"""
                SELECT {select_list}, __index::INTEGER AS load_index
                FROM ({self._storage.build_table_query(self._loads)}) JOIN ({build_rows_query(labels)})
                ON {RUN_ID} = __run_id::BIGINT AND {SOURCE_FILE} = __file WHERE {condition}
            """)
        self._connection.execute(f"""
            CREATE OR REPLACE TEMP TABLE {_OCCURRENCES} AS
            SELECT content, load_index, count(*) AS row_count FROM ({" UNION ALL ".join(queries)})
            GROUP BY content, load_index QUALIFY count(*) OVER (PARTITION BY content) > 1 ORDER BY load_index
        """)
        query = f"SELECT load_index, sum(row_count) FROM {_OCCURRENCES} GROUP BY ALL"
        return dict(self._connection.execute(query).fetchall())

    def count_shared_by_load(self, index: int) -> dict[int, int]:
        """Return the size of the multiset intersection of the load `index` with each earlier load, by its index."""
        query = f"""
            SELECT old.load_index, sum(least(old.row_count, new.row_count))
            FROM {_OCCURRENCES} old JOIN {_OCCURRENCES} new USING (content)
            WHERE new.load_index = {index} AND old.load_index < {index} AND old.row_count > 0 GROUP BY ALL ORDER BY ALL
        """
        return dict(self._connection.execute(query).fetchall())

    def subtract_shared(self, index: int, earlier_indexes: Sequence[int]) -> tuple[int, str]:
        """Return the count of rows that the load `index` shares with `earlier_indexes`, and a query for its others."""
        self._connection.execute(f"""
            CREATE OR REPLACE TEMP TABLE etlcraft_shared AS
            SELECT content AS __content, least(sum(old.row_count), new.row_count) AS __count
            FROM {_OCCURRENCES} old JOIN {_OCCURRENCES} new USING (content)
            WHERE new.load_index = {index} AND old.load_index IN (SELECT unnest({list(earlier_indexes)}))
            GROUP BY content, new.row_count;
            UPDATE {_OCCURRENCES} SET row_count = row_count - __count
            FROM etlcraft_shared WHERE load_index = {index} AND content = __content
        """)
        query = f"""
            SELECT * EXCLUDE (__content, __count) FROM ({self._select_load(index, f"*, {self._content} AS __content")})
            LEFT JOIN etlcraft_shared USING (__content)
            QUALIFY row_number() OVER (PARTITION BY __content) > coalesce(__count, 0)
        """
        return int(fetch_scalar(self._connection, "SELECT sum(__count) FROM etlcraft_shared")), query

    def drop_temp_tables(self) -> None:
        for name in (_OCCURRENCES, "temp.etlcraft_shared", "temp.etlcraft_probe_hashes", "temp.etlcraft_row_hashes"):
            self._connection.execute(f"DROP TABLE IF EXISTS {name}")

    def _narrow_rows(self) -> str | None:
        """Return a condition that holds for every shared row, or None if there can be none."""
        run_loads = [load for load in self._loads if load.pipeline_run_id == self._run_id]
        has_old_rows = len(run_loads) < len(self._loads)
        new_rows = f"FROM ({self._storage.build_table_query(run_loads)}) WHERE {RUN_ID} = {self._run_id}"
        old_rows = f"FROM ({self._storage.build_table_query(self._loads)}) WHERE {RUN_ID} <> {self._run_id}"
        probe_columns, condition, may_overlap = self._measure_ranges(new_rows, self._choose_probe_columns(new_rows))
        stages = {"etlcraft_probe_hashes": ", ".join(probe_columns) or "0", "etlcraft_row_hashes": self._content}
        for name, values in stages.items():
            new, old = (f"SELECT hash({values}) AS __hash {rows} AND {condition}" for rows in (new_rows, old_rows))
            queries = [f"FROM ({old}) SEMI JOIN ({new}) USING (__hash)"] if has_old_rows else []
            if may_overlap or self._ambiguous_indexes:  # sorting distinct hashes is faster than grouping them
                is_other_load = "true" if self._ambiguous_indexes else "__file <> lag(__file) OVER by_hash"
                queries.append(f"""
                    SELECT __hash
                    FROM (SELECT hash({values}) AS __hash, hash({SOURCE_FILE}) AS __file {new_rows} AND {condition})
                    WINDOW by_hash AS (ORDER BY __hash) QUALIFY __hash = lag(__hash) OVER by_hash AND {is_other_load}
                """)
            statement = f"CREATE OR REPLACE TEMP TABLE {name} AS {' UNION ALL '.join(queries)}"
            if not (queries and fetch_scalar(self._connection, statement)):
                return None
            condition += f" AND hash({values}) IN (FROM {name})"
        return condition

    def _choose_probe_columns(self, new_rows: str) -> list[str]:
        """Return the key, or else the most selective columns, and the first dates. The choice affects only speed."""
        names = self.key
        if self._types and not names:
            counts = ", ".join(f"approx_count_distinct({name})" for name in self._types)
            [row] = self._connection.execute(f"SELECT {counts} FROM ({new_rows} LIMIT {_SAMPLE_ROWS})").fetchall()
            names = [name for _, name in nlargest(_MAX_PROBE_COLUMNS, zip(row, self._types, strict=True))]
        dates = [name for name, dtype in self._types.items() if dtype.id in _DATETIME_TYPES]
        return list(dict.fromkeys([*names, *dates[:_MAX_PROBE_COLUMNS]]))

    def _measure_ranges(self, new_rows: str, names: Sequence[str]) -> tuple[list[str], str, bool]:
        """Return the hashable `names`, a condition on their ranges in `new_rows`, and whether its files may overlap."""
        hashable_names, ranges, may_overlap = [], [], True
        for name in names:
            dtype = self._types[name]
            [(minimum, maximum, null_count, has_newline, is_overlapping)] = self._connection.execute(f"""
                SELECT min(__low)::VARCHAR, max(__high)::VARCHAR, count_if(has_null), bool_or(has_newline),
                    bool_or(is_within)
                FROM (
                    SELECT min({name}) AS __low, max({name}) AS __high, count({name}) < count(*) AS has_null,
                        {f"bool_or(contains({name}, chr(10)))" if dtype.id == "varchar" else "false"} AS has_newline,
                        __low <= lag(__high) OVER (ORDER BY __low) AS is_within
                    {new_rows} GROUP BY {SOURCE_FILE}
                )
            """).fetchall()
            if has_newline:  # equal strings may then have different bytes
                continue
            hashable_names.append(name)
            if dtype.id in _RANGE_TYPES:
                bounds = " AND ".join(f"CAST({quote_literal(value)} AS {dtype})" for value in (minimum, maximum))
                ranges.append(f"{name} BETWEEN {bounds}" + (f" OR {name} IS NULL" if null_count else ""))
                may_overlap = may_overlap and (is_overlapping or null_count > 1)
        return hashable_names, join_conditions(*ranges), may_overlap

    def _select_load(self, index: int, select_list: str) -> str:
        return self._storage.build_load_query(self._loads[index], self._loads, select_list)
