"""Reads input files through the source readers, without loading them."""

import polars as pl
import pytest

from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources import find_files, read_file, read_file_schema


class SourceFixture:
    """Defines the table shop.t in `project`. Every `source_fields` parameter holds fields of its `source`."""

    def __init__(self, project):
        self.project = project

    def list_files(self, **source_fields):
        """Return the input files that the source matches."""
        self.project.define_table("t", source_fields)
        config = self.project.load_config()
        return find_files(config, config.get_table("t"))

    def read_batches(self, content, file_name="1.csv", **source_fields):
        """Write `content` to landing/t/<file_name> and return its batches, which must have the file schema."""
        path = f"landing/t/{file_name}"
        self.project.write_file(path, content.encode() if isinstance(content, str) else content)
        [file] = self.list_files(**{"files": path, **source_fields})
        table = self.project.load_config().get_table("t")
        batches = list(read_file(table, file))
        assert {str(batch.schema) for batch in batches} == {str(read_file_schema(table, file))}
        return batches

    def read_frame(self, content, file_name="1.csv", **source_fields):
        """Return the batches of `read_batches` as one frame."""
        return pl.concat(self.read_batches(content, file_name, **source_fields))

    def read_columns(self, content, file_name="1.csv", **source_fields):
        """Return the values by column name, asserting that errCol is empty."""
        frame = self.read_frame(content, file_name, **source_fields)
        assert get_cast_errors(frame) == []
        return frame.drop("errCol").to_dict(as_series=False)

    def get_read_error(self, content, file_name="1.csv", **source_fields):
        """Assert that reading raises a `DataError` that starts with the file's path, and return its message."""
        with pytest.raises(DataError, match=r"^landing/t/") as raised:
            self.read_batches(content, file_name, **source_fields)
        return str(raised.value)


def get_cast_errors(frame):
    """Return (column, *raw_values) for each errCol entry of `frame`."""
    return [(entry["errCol"], *entry["rawValues"]) for entries in frame["errCol"].to_list() for entry in entries]
