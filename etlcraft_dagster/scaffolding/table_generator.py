"""Generates a table's definition from sample files, and verifies it by reading them as a load does."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from etlcraft_dagster.config import Source, Table
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.config.yaml.reader import read_yaml
from etlcraft_dagster.config.yaml.validation_errors import parse_model
from etlcraft_dagster.config.yaml.writer import BlockMapping, dump_yaml, format_comment
from etlcraft_dagster.errors import AmbiguousFormatError
from etlcraft_dagster.scaffolding.column_declarations import ColumnDeclarations
from etlcraft_dagster.scaffolding.json_envelopes import find_records_path
from etlcraft_dagster.scaffolding.rule_suggestions import infer_key, suggest_rules
from etlcraft_dagster.sources import SourceFile, read_file
from etlcraft_dagster.sources.tabular.total_rows import TotalsRowError


def generate_table(name: str, files: Sequence[SourceFile], settings: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return the YAML of the table `name`, and what the user should check. `settings` are those of its source."""
    settings, notes = dict(settings), []
    if "records" not in settings:
        paths = filter(None, (find_records_path(file, Source.model_validate(settings)) for file in files))
        if path := next(paths, None):
            settings["records"] = path
            notes.append(f"Each item of '{path}' is a row. To load each document as one row, remove 'records'.")
    try:
        declarations = ColumnDeclarations(files, Source.model_validate(settings))
    except TotalsRowError as error:
        settings["totals_row"] = "skip"
        [problem] = error.problems
        notes.append(f"In {problem.location}, {problem.message} It is skipped. If it is data, set 'totals_row: load'.")
        declarations = ColumnDeclarations(files, Source.model_validate(settings))
    source, table = _build_verified_source(name, files, settings, declarations)
    notes += declarations.notes.values()
    read_batches = partial(_read_batches, table, files)
    sample = next((batch for batch in read_batches() if batch.height), pl.DataFrame())
    if not (key := infer_key(name.partition(".")[2], sample, read_batches)):
        notes.append("No column identifies a row. Rules need a 'key', which may be a list of columns.")
    content = dump_yaml({"table": name, "key": key[0] if len(key) == 1 else key, "source": source}, "\n".join(notes))
    if rules := suggest_rules(sample, key):
        content += "\n" + format_comment(f"Rules that the sample suggests:\n{dump_yaml({'rules': rules})}")
    return content, notes


def _build_verified_source(
    name: str, files: Sequence[SourceFile], settings: Mapping[str, Any], declarations: ColumnDeclarations
) -> tuple[BlockMapping, Table]:
    """Return the source's settings and the parsed table, once `files` are read with no `errCol` entry."""
    while True:  # each iteration makes at least one more column a string, which cannot be invalid
        source = BlockMapping({**settings, **declarations.build_settings()})
        table = _parse_table(dump_yaml({"table": name, "source": source}))
        try:
            entries = pl.concat(batch[ERR_COL].explode().drop_nulls() for batch in _read_batches(table, files))
            invalid_names = set(entries.struct.field("errCol").unique())
            reason = "its inferred type does not fit every value."
        except AmbiguousFormatError as error:
            # The samples were profiled together, but a load infers the formats that no setting gives for each file.
            invalid_names = declarations.list_ambiguous_columns(source["decimal"])
            reason = f"in {error.problems[0].location}, {error.problems[0].message}"
            if not invalid_names:
                raise
        if not invalid_names:
            return source, table
        for column in sorted(invalid_names):
            declarations.keep_as_string(column, reason)


def _parse_table(content: str) -> Table:
    with TemporaryDirectory() as directory:
        path = Path(directory, "table.yaml")
        path.write_bytes(content.encode())
        return parse_model(Table, *read_yaml(path, "the generated definition"))


def _read_batches(table: Table, files: Sequence[SourceFile]) -> Iterator[pl.DataFrame]:
    for file in files:
        yield from read_file(table, file)
