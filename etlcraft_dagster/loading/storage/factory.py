"""Selects the storage implementation of a table."""

from collections.abc import Sequence

from etlcraft_dagster.errors import DataError
from etlcraft_dagster.loading.models import LoadContext
from etlcraft_dagster.loading.storage.base import TableStorage, is_managed
from etlcraft_dagster.loading.storage.duckdb import DuckDbStorage
from etlcraft_dagster.loading.storage.spark import SparkStorage
from etlcraft_dagster.spark.parquet_view import VIEW_COMMENT
from etlcraft_dagster.sql.identifiers import TableName
from etlcraft_dagster.warehouse import Catalog


def create_storage(context: LoadContext, engine: str, exists: bool = False) -> TableStorage:
    """Return the storage of `engine` for the table of `context`."""
    return SparkStorage(context, exists) if engine == "spark" else DuckDbStorage(context, exists)


def open_storage(context: LoadContext, catalog: Catalog, view_names: Sequence[TableName]) -> TableStorage:
    """Return the storage that holds the table now, unless another program owns it or one of `view_names`."""
    table = context.table
    for name in (table.name, *view_names):
        if name in catalog and not is_managed(catalog, name):
            raise DataError(
                f"the warehouse has a {name} that etlcraft did not create, and it is never replaced.",
                location=table.get_location("table"),
                hint="Choose another name, rename the existing one, or check it with 'external: true'. "
                "(Managed tables have a comment that starts with 'etlcraft'.)",
            )
    if table.name not in catalog:
        return create_storage(context, table.engine)
    is_parquet_view = (catalog.comments[table.name] or "").startswith(VIEW_COMMENT)
    return create_storage(context, "spark" if is_parquet_view else "duckdb", exists=True)
