"""The DuckDB warehouse: its connection, lock and catalog."""

from etlcraft_dagster.warehouse.catalog import Catalog, build_current_rows_query, get_column_types, require_table
from etlcraft_dagster.warehouse.connection import (
    WarehouseError,
    connect,
    connect_in_memory,
    has_unmanaged_connection,
    limit_memory,
    open_cursor,
)

__all__ = [
    "Catalog",
    "WarehouseError",
    "build_current_rows_query",
    "connect",
    "connect_in_memory",
    "get_column_types",
    "has_unmanaged_connection",
    "limit_memory",
    "open_cursor",
    "require_table",
]
