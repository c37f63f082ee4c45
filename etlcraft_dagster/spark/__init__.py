"""Supports tables with `engine: spark`. PySpark is imported only when a job runs."""

from etlcraft_dagster.spark.parquet_view import refresh_views

__all__ = ["refresh_views"]
