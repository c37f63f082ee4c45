"""Finds the array of records inside a JSON document such as an API response."""

from collections.abc import Iterator
from itertools import islice

import polars as pl

from etlcraft_dagster.config import Source
from etlcraft_dagster.sources import SourceFile
from etlcraft_dagster.sources.formats.registry import read_raw_rows
from etlcraft_dagster.sources.formats.streams import get_content_extension, read_utf8_chunks
from etlcraft_dagster.sources.reader import locate_read_errors

_PROBE_BYTES = 4096
_RECORDS_NAMES = ("data", "results", "records", "rows", "value", "features", "hits")
_METADATA_NAMES = ("errors", "warnings", "messages", "links", "included", "meta", "metadata", "columns", "fields")


def find_records_path(file: SourceFile, source: Source) -> str | None:
    """Return the path of the likeliest array of objects, if `file` is one JSON object that is not itself a record."""
    with locate_read_errors(file.name, source):
        if get_content_extension(file) != ".json":
            return None
        if not next(read_utf8_chunks(file, source.encoding, _PROBE_BYTES)).lstrip().startswith(b"{"):
            return None
        batches = list(islice(read_raw_rows(file, source).read_batches(), 2))
    if sum(map(len, batches)) != 1:
        return None
    document = max(batches, key=len)
    is_record = any(name.lower() == "id" for name in document.columns)
    ranks = {
        ".".join(path): (path[-1].lower() in _RECORDS_NAMES, length)
        for path, length in _list_object_arrays(document)
        if path[-1].lower() in _RECORDS_NAMES or not (is_record or {*map(str.lower, path)} & {*_METADATA_NAMES})
    }
    return max(ranks, key=ranks.__getitem__, default=None)


def _list_object_arrays(document: pl.DataFrame, parents: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], int]]:
    """Yield the path and the length of each array of objects in the one row of `document`."""
    for values in document:
        if values.dtype == pl.Struct:
            yield from _list_object_arrays(values.struct.unnest(), (*parents, values.name))
        elif isinstance(values.dtype, pl.List) and values.dtype.inner == pl.Struct:
            yield (*parents, values.name), values.list.len().item()
