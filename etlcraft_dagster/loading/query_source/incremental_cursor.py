"""Decides where a `cursor` resumes, and which of the fetched rows are new."""

from collections.abc import Iterator
from dataclasses import replace

from etlcraft_dagster.audit import cursor_boundaries
from etlcraft_dagster.audit.cursor_boundaries import Boundary
from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.config.audit_columns import LOAD_COLUMNS
from etlcraft_dagster.config.dependencies import find_query_inputs
from etlcraft_dagster.loading.models import LoadContext
from etlcraft_dagster.loading.query_source.cursor_column import CursorColumn
from etlcraft_dagster.loading.query_source.row_matching import DigestSchema, RowMatcher
from etlcraft_dagster.loading.storage.table_writer import TableWriter
from etlcraft_dagster.sql.execution import fetch_scalar, get_query_columns
from etlcraft_dagster.sql.identifiers import find_column_name, quote_identifier
from etlcraft_dagster.warehouse import Catalog


class IncrementalCursor:
    """The state of a table's cursor after `previous_load`. Create it before the fetch."""

    def __init__(self, context: LoadContext, previous_load: LoadRecord | None) -> None:
        self.context, self.is_first_load, table = context, previous_load is None, context.table
        self.value = previous_load.cursor_value if previous_load else None
        stored = cursor_boundaries.read_boundary(context.connection, table.id) if previous_load else None
        self.boundary = stored or Boundary(self.value, self.value)
        # A waiver or an edited rule can add a row to a clean view at any cursor value.
        self.is_unbounded = _reads_clean_view(context.project, Catalog.read(context.connection), table)
        self._activity = None
        if table.source.connection:
            from etlcraft_dagster.sources.database.transactions import read_activity

            self._activity = read_activity(context.project, table.source.connection)

    @property
    def fetch_start(self) -> str | None:
        """The least cursor value to fetch, or None for all rows. An edited `lookback` needs the column's type first."""
        is_valid = not self.is_unbounded and self.boundary.lookback == self.context.table.source.lookback
        return self.boundary.lower_bound if is_valid else None

    def advance_boundary(self, value: str | None) -> Boundary:
        """Return the boundary with the committed value that follows from a finished fetch up to `value`."""
        boundary, name, pending = self.boundary, self.context.table.source.connection, None
        if name and self._activity:
            from etlcraft_dagster.sources.database.transactions import advance_checkpoint, read_activity

            activity = read_activity(self.context.project, name)
            assert activity is not None
            value, pending = advance_checkpoint(
                boundary.committed_value, boundary.pending_checkpoint, value, self._activity, activity
            )
        return replace(boundary, committed_value=value, pending_checkpoint=pending)


class CursorFetch:
    """The rows that `cursor` fetched into `staging`, matched with those that it loaded earlier."""

    def __init__(self, cursor: IncrementalCursor, staging: TableWriter) -> None:
        self._cursor, self._staging, self._table = cursor, staging, staging.table
        self._column = column = CursorColumn(self._table, staging.columns)
        self.value = column.find_maximum(staging, cursor.value)
        # SQLite's columns are typed by their values, so `lookback` cannot be applied to a fetch without any.
        self._has_values = bool(staging.count_rows(f"{column.sql} IS NOT NULL"))
        key_names = [name for key in self._table.key if (name := find_column_name(key, staging.columns))]
        self._key_names = key_names if len(key_names) == len(self._table.key) else []
        self._schema = DigestSchema(
            {
                name: str(dtype)
                for name, dtype in staging.columns.items()
                if name in (column.name, *self._key_names) or not find_column_name(name, LOAD_COLUMNS)
            },
            [column.name, *self._key_names],
        )
        self._is_in_range = column.build_fetch_condition(self._compute_lower_bound(cursor.boundary.committed_value))
        self._is_extension = f"{self._is_in_range} AND {column.build_is_below(cursor.boundary.lower_bound)}"
        is_above = "true" if cursor.is_first_load else column.build_is_above(cursor.value)
        self._matcher = RowMatcher(staging, f"{self._is_in_range} AND NOT ({is_above})", self._build_loaded_query())
        self._matcher.match_rows(by_key=False)
        # A merge compares the values itself, so a changed row is new to it.
        self._changed_count = 0
        if not self._table.is_merged:
            self._changed_count = self._matcher.match_rows(by_key=True, condition=self._build_key_match_condition())
        self._unmatched_query = f"FROM {staging.sql} WHERE {is_above} UNION ALL {self._matcher.unmatched_rows_query}"
        self.new_rows_query = f"FROM ({self._unmatched_query}) n WHERE NOT {self._build_is_superseded()}"

    def list_warnings(self) -> Iterator[str]:
        """Yield the counts of the rows that were added below the cursor, and of those that were left out."""
        table, column, value = self._table, self._column, self._cursor.value
        below_cursor = f"FROM ({self._matcher.unmatched_rows_query}) n WHERE {column.build_is_below(value)}"
        counts = f"SELECT count(*), count(*) FILTER ({self._build_is_superseded()}) {below_cursor}"
        [(late_count, superseded_count)] = self._staging.connection.execute(counts).fetchall()
        for count, description in (
            (late_count - superseded_count, f"added below the cursor ({column.name} < {value})"),
            (superseded_count, "not merged, because their keys have rows with greater cursor values"),
            (self._changed_count, "not loaded again, although they have changed in the source"),
        ):
            if count:
                yield f"Rows of {table.name} that were {description}: {count:,}."

    def save_boundary(self) -> None:
        """Store the next boundary and its digests in the load's transaction, and drop the temporary tables."""
        cursor, table = self._cursor, self._table
        connection, boundary = cursor.context.connection, cursor.advance_boundary(self.value)
        lower_bound = self._compute_lower_bound(boundary.committed_value)
        lookback = table.source.lookback if self._has_values else boundary.lookback
        boundary = replace(boundary, lower_bound=lower_bound, lookback=lookback)
        if cursor.is_first_load or boundary != cursor.boundary:
            cursor_boundaries.replace_boundary(connection, table.id, boundary)
        self._save_digests(lower_bound)
        self._matcher.drop_tables()

    def _save_digests(self, lower_bound: str | None) -> None:
        """Store the digests from `lower_bound` on. Only those of new rows are written, unless others are outdated."""
        connection, matcher, table, staging = self._cursor.context.connection, self._matcher, self._table, self._staging
        # An append keeps the digest of a row that left the source, in case it returns. A merge must then apply it.
        has_absent_rows = fetch_scalar(staging.connection, f"SELECT true {matcher.unmatched_digests_query} LIMIT 1")
        is_outdated = (
            self._cursor.is_first_load
            or self._changed_count
            or (table.is_merged and has_absent_rows)
            or set(matcher.schemas) - {self._schema.to_json()}
            or staging.count_rows(self._is_extension)
        )
        rows = f"FROM {staging.sql} WHERE {self._is_in_range}" if is_outdated else self._unmatched_query
        is_retained = self._column.build_fetch_condition(lower_bound)
        query = self._schema.build_digests_query(f"FROM ({rows}) WHERE {is_retained}")
        is_expired = self._column.build_is_below(lower_bound, "cursor_value")
        if is_outdated and not table.is_merged:
            query += f" UNION ALL {matcher.unmatched_digests_query} WHERE NOT {is_expired}"
        cursor_boundaries.delete_digests(connection, table.id, "true" if is_outdated else is_expired)
        digests = staging.connection.sql(query)
        if staging.connection is not connection:
            digests = connection.from_arrow(digests.to_arrow_reader())
        cursor_boundaries.insert_digests(connection, table.id, digests)

    def _compute_lower_bound(self, committed_value: str | None) -> str | None:
        if not self._has_values:
            return self._cursor.boundary.lower_bound
        lower_bound = self._column.subtract_lookback(self._staging.connection, committed_value)
        return None if self._cursor.is_unbounded else lower_bound

    def _build_loaded_query(self) -> str:
        """Return the digests of the loaded rows, also for the range by which this fetch extends the stored ones."""
        table, staging, schema, boundary = self._table, self._staging, self._schema, self._cursor.boundary
        stored = cursor_boundaries.build_digests_query(table.id)
        if self._cursor.is_first_load:
            return f"{stored} LIMIT 0"
        if boundary.lower_bound in (None, self._compute_lower_bound(boundary.committed_value)):
            return stored
        dropped_names = [*LOAD_COLUMNS, *(rule.column for rule in table.conformance if rule.rule == "drop")]
        target_columns = get_query_columns(staging.connection, f"FROM {table.name.sql}")
        copied_types = {
            name: dtype
            for name, dtype in schema.column_types.items()
            if find_column_name(name, target_columns) and not find_column_name(name, dropped_names)
        }
        rows = f"FROM {staging.sql}"  # if the loaded rows cannot be identified, all count as loaded
        if table.is_merged and self._key_names and set(self._key_names) <= set(copied_types):
            rows += f" SEMI JOIN {table.name.sql} USING ({', '.join(map(quote_identifier, self._key_names))})"
        elif not table.is_merged and set(schema.key_names) <= set(copied_types):
            rows, schema = f"FROM {table.name.sql}", replace(schema, column_types=copied_types)
        return f"{stored} UNION ALL {schema.build_digests_query(f'{rows} WHERE {self._is_extension}')}"

    def _build_key_match_condition(self) -> str:
        """Return the condition for the rows that are identified by their key digest.

        Without a key, that digest holds only the cursor value. It keeps an updated row from being added again where
        the row is fetched only to find late commits, or is compared with the table's own rows.
        """
        if self._key_names:
            return "true"
        requested_bound = self._compute_lower_bound(self._cursor.value)
        return f"({self._is_extension}) OR {self._column.build_is_below(requested_bound)}"

    def _build_is_superseded(self) -> str:
        """Return the condition that merging the row `n`, which is below the cursor, would revert its key."""
        column = self._column
        if not (self._table.is_merged and self._key_names) or self._table.order_by:
            return "false"
        is_same_key = " AND ".join(f"s.{name} = n.{name}" for name in map(quote_identifier, self._key_names))
        is_later = f"{column.build_sort_key(f's.{column.sql}')} > {column.build_sort_key(f'n.{column.sql}')}"
        has_later_row = f"EXISTS (FROM {self._staging.sql} s WHERE {is_same_key} AND {is_later})"
        return f"({column.build_is_below(self._cursor.value, f'n.{column.sql}')} AND {has_later_row})"


def _reads_clean_view(project: Project, catalog: Catalog, table: Table, path: tuple[str, ...] = ()) -> bool:
    """Return whether the query of `table` reads a clean view, directly or through views and other tables."""
    return table.id not in path and any(
        project.find_clean_view_owner(name) or _reads_clean_view(project, catalog, owner, (*path, table.id))
        for name in catalog.expand_views(find_query_inputs(table))
        if (owner := project.find_owner(name))
    )
