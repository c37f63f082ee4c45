"""Rejects values that the warehouse would truncate."""

import polars as pl

from etlcraft_dagster.errors import DataError


def require_microsecond_precision(batch: pl.DataFrame, location: str) -> None:
    """Raise a `DataError` at `location` if a time or duration in `batch` has nanoseconds."""
    for name, dtype in batch.schema.items():
        if dtype in (pl.Time(), pl.Duration("ns")) and (batch.get_column(name).to_physical() % 1000 != 0).any():
            raise DataError(
                f"the column '{name}' has digits below a microsecond, which the warehouse would lose.",
                location=location,
                hint="Declare it as a string under 'source.columns'.",
            )
