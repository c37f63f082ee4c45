"""Writes a table as Parquet, with an `_INFO` file that holds its checkpoints."""

from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from etlcraft_dagster.audit.control_measures import read_latest_measures
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.models.conformance_rule import Control
from etlcraft_dagster.errors import DataError, DefinitionError, EtlcraftError, summarize_error
from etlcraft_dagster.sources.discovery.finder import INFO_FILE
from etlcraft_dagster.sql.execution import Connection, fetch_scalar
from etlcraft_dagster.sql.identifiers import TableName, find_column_name, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal
from etlcraft_dagster.warehouse import Catalog, require_table

DATA_FILE = "part-00000.parquet"

# Parquet has no 128-bit integer, and DuckDB would write one as a rounded double.
_EXACT_COLUMNS = (
    "replace_type(replace_type(COLUMNS(*), NULL::HUGEINT, NULL::DECIMAL(38)), NULL::UHUGEINT, NULL::DECIMAL(38))"
)


def export_table(connection: Connection, table: Table, output_directory: Path, view: TableName | None = None) -> int:
    """Write `table`, or its `view`, into an empty or earlier `output_directory`, and return the row count."""
    catalog, name = Catalog.read(connection), view or table.name
    require_table(catalog, name)
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        file_names = {path.name for path in output_directory.iterdir() if not path.name.startswith(".")}
        if file_names and not (file_names <= {DATA_FILE, INFO_FILE} and _is_exported(output_directory / DATA_FILE)):
            message = f"{output_directory} contains other files, which {INFO_FILE} would not describe."
            raise DefinitionError(message, hint="Choose a new directory.")
        with TemporaryDirectory(dir=output_directory, prefix=".export") as temporary_directory:
            path = quote_literal(f"{temporary_directory}/{DATA_FILE}")
            options = f"FORMAT parquet, KV_METADATA {{etlcraft: {quote_literal(table.id)}}}"
            row_count = fetch_scalar(
                connection, f"COPY (SELECT {_EXACT_COLUMNS} FROM {name.sql}) TO {path} ({options})"
            )
            Path(temporary_directory, INFO_FILE).write_text(_build_info_file(catalog, table, name), encoding="utf-8")
            for file_name in (INFO_FILE, DATA_FILE):  # in this order, no reader sees the rows without their totals
                Path(temporary_directory, file_name).replace(output_directory / file_name)
    except duckdb.ConversionException as error:
        message = f"{name} cannot be exported: {summarize_error(error)}."
        raise DataError(message, hint="Cast integers of more than 38 digits to VARCHAR in the source.") from None
    except (OSError, duckdb.IOException) as error:
        message = f"{output_directory} cannot be written: {summarize_error(error)}."
        raise EtlcraftError(message, hint="Check the path and the free disk space.") from None
    return int(row_count)


def _is_exported(path: Path) -> bool:
    import pyarrow.parquet as pq

    try:
        return b"etlcraft" in (pq.read_metadata(path).metadata or {})
    except (OSError, ValueError):
        return False


def _build_info_file(catalog: Catalog, table: Table, name: TableName) -> str:
    """Return the checkpoints of the latest measured load of `table`, followed by one for the rows of `name`."""
    from etlcraft_dagster.conformance import ControlMeasurements, Measure, format_info_file, read_control_file
    from etlcraft_dagster.warehouse.arrow_stream import read_batches

    stored_measures, control_file_text = read_latest_measures(catalog.connection, table.id)
    load_measures = [Measure(*values) for _, *values in stored_measures]  # type: ignore[arg-type]
    controls = {
        measure.control: Control(name=measure.control, type=measure.type, column=measure.column)
        for measure in load_measures
        if measure.value != "N/A"
    }
    if not any(control.type == "count" for control in controls.values()):
        controls["recordCount"] = Control(name="recordCount", type="count")
    columns, measurements = catalog.get_columns(name), ControlMeasurements(list(controls.values()))
    paths = [path for control in controls.values() for path in (control.column, control.column.partition(".")[0])]
    measured_columns = {quote_identifier(column) for path in paths if (column := find_column_name(path, columns))}
    query = f"SELECT {', '.join(measured_columns) or 1} FROM {name.sql}"
    for batch in read_batches(catalog.connection, query, str(name)):
        measurements.measure_batch("Export", batch)
    control_file = read_control_file(control_file_text.encode(), INFO_FILE) if control_file_text else None
    return format_info_file(
        [*load_measures, *measurements.list_measures()], data_filename=DATA_FILE, incoming=control_file
    )
