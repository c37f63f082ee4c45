"""Loads a source's conformed rows into its table, in one transaction."""

from etlcraft_dagster.loading.export import export_table
from etlcraft_dagster.loading.loader import load_table, unload_file
from etlcraft_dagster.loading.models import LoadResult

__all__ = ["LoadResult", "export_table", "load_table", "unload_file"]
