"""Moves batches between Polars and DuckDB as Arrow streams, so that memory stays bounded."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby

import polars as pl
import pyarrow as pa

from etlcraft_dagster.errors import DataError, summarize_error
from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.sql.identifiers import quote_identifier

BATCH_ROWS = 122_880  # one DuckDB row group

_STREAM_NAME = "etlcraft_stream"


def write_batches(connection: Connection, batches: Iterable[pl.DataFrame], write: Callable[[str], object]) -> None:
    """Call `write` with a query that streams `batches`, once for each group of consecutive batches with one schema."""
    producer_errors: list[BaseException] = []

    def convert_to_arrow(frames: Iterable[pl.DataFrame]) -> Iterator[pa.RecordBatch]:
        try:
            for frame in frames:
                yield from pa.RecordBatchReader.from_stream(frame)
        except GeneratorExit:
            raise
        except BaseException as error:  # DuckDB would keep only its message
            producer_errors.append(error)
            raise

    for frames in (group for _, group in groupby(batches, key=lambda batch: list(batch.schema.items()))):
        first = next(frames)
        schema = pa.RecordBatchReader.from_stream(first).schema
        connection.register(
            _STREAM_NAME, pa.RecordBatchReader.from_batches(schema, convert_to_arrow(chain([first], frames)))
        )
        del first
        try:
            write(f"FROM {_STREAM_NAME}")
        except Exception:
            if not producer_errors:
                raise
        if producer_errors:
            raise producer_errors[0] from None
        connection.unregister(_STREAM_NAME)


def read_batches(connection: Connection, query: str, display_name: str) -> Iterator[pl.DataFrame]:
    """Yield the rows of `query` in at least one batch. `connection` is busy until all of them have been read."""
    relation = connection.sql(query)
    # Polars cannot import an interval, whose months have no fixed length.
    intervals = [name for name, dtype in zip(relation.columns, relation.types, strict=True) if dtype.id == "interval"]
    if replacements := ", ".join(f"epoch_us({name}) AS {name}" for name in map(quote_identifier, intervals)):
        relation = relation.project(f"* REPLACE ({replacements})")
    try:
        reader = relation.to_arrow_reader(BATCH_ROWS)
        for batch in chain([next(iter(reader), pa.Table.from_batches([], reader.schema))], reader):
            yield pl.DataFrame(batch).cast(dict.fromkeys(intervals, pl.Duration("us")))
    except (OSError, pa.ArrowException, pl.exceptions.PolarsError) as error:
        raise DataError(f"the rows cannot be read: {summarize_error(error)}", location=display_name) from None
