"""The engines that evaluate rules: DuckDB, Spark, and other databases through SQLAlchemy."""
