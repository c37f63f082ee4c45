"""Stores the rows of a table, in DuckDB or in Parquet files that Spark writes."""
