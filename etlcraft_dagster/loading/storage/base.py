"""The interfaces between load strategies, sources and table storage."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

from duckdb.sqltypes import DuckDBPyType

from etlcraft_dagster.audit.load_log import LoadRecord
from etlcraft_dagster.loading.models import WriteResult
from etlcraft_dagster.loading.storage.table_writer import Columns, TableWriter
from etlcraft_dagster.sql.identifiers import TableName
from etlcraft_dagster.warehouse import Catalog

type ColumnEvolver = Callable[[str, DuckDBPyType, str], None]


class RowSource(Protocol):
    """Files or a query."""

    def write_to(self, writer: TableWriter) -> WriteResult:
        """Insert the conformed rows, with their audit columns, through `writer`."""


@runtime_checkable
class SparkSource(Protocol):
    """A source that Spark's workers can read."""

    def write_on_spark(self, evolve_column: ColumnEvolver) -> WriteResult:
        """Write the rows as Parquet, first calling `evolve_column(name, type, location)` for each column."""


class TableStorage(Protocol):
    """The rows of one table. The caller holds the transaction and writes the load log."""

    engine: str
    columns: Columns
    """Empty if the table does not exist."""

    def count_rows(self) -> int:
        """Return the table's row count."""

    def alter_columns(self, renames: Mapping[str, str], declared_types: Columns) -> None:
        """Apply `renames` (old name to new name) and then `declared_types`, or raise a `DataError`."""

    def append_rows(self, source: RowSource) -> WriteResult:
        """Add the rows of `source`, creating or widening the table as needed."""

    def build_table_query(self, loads: Sequence[LoadRecord]) -> str:
        """Return a query for the table's rows that includes those of `loads`, even before they are published."""

    def build_load_query(self, load: LoadRecord, loads: Sequence[LoadRecord], select_list: str) -> str:
        """Return a query for `select_list` over the rows of `load`, which is one of the table's `loads`."""

    def delete_load(self, load: LoadRecord, loads: Sequence[LoadRecord]) -> int:
        """Remove the rows of `load`, which is one of the table's `loads`, and return their count."""

    def replace_load(self, load: LoadRecord, loads: Sequence[LoadRecord], query: str) -> LoadRecord:
        """Replace the rows of `load`, one of the table's `loads`, by those of `query`, and return its record."""

    def truncate(self) -> None:
        """Remove all rows, and keep the columns."""

    def drop(self) -> None:
        """Remove the table from the warehouse."""

    def publish(self) -> None:
        """Expose the rows as a managed table or view. Called after the load is recorded."""

    def remove_unused_files(self) -> None:
        """Delete data that no active load refers to. Called after the commit."""


def is_managed(catalog: Catalog, name: TableName) -> bool:
    """Return whether etlcraft created the table or view `name`."""
    return (catalog.comments.get(name) or "").startswith("etlcraft")
