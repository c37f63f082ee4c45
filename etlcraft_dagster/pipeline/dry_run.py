"""Loads zero rows into an in-memory warehouse, to find each table's columns and the errors in its definition."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import duckdb

from etlcraft_dagster.audit.load_log import LoadLog
from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.config.audit_columns import AUDIT_SCHEMA, CLEAN_SUFFIX
from etlcraft_dagster.config.dependencies import find_load_inputs
from etlcraft_dagster.errors import DataError, DefinitionError, Problem, summarize_error
from etlcraft_dagster.loading.column_names import KnownColumns
from etlcraft_dagster.loading.models import LoadContext, LoadPlan, WriteResult
from etlcraft_dagster.loading.query_source.reader import QuerySource, validate_source_query
from etlcraft_dagster.loading.storage.audit_columns import FILE_NAME_COLUMN, add_audit_columns
from etlcraft_dagster.loading.storage.base import RowSource, is_managed
from etlcraft_dagster.loading.storage.duckdb import DuckDbStorage
from etlcraft_dagster.loading.storage.table_writer import Columns, TableWriter
from etlcraft_dagster.loading.strategies.factory import create_strategy
from etlcraft_dagster.sources.discovery.finder import find_files
from etlcraft_dagster.sql.execution import Connection, get_query_columns, transaction
from etlcraft_dagster.sql.identifiers import TableName, find_column_name, quote_identifier
from etlcraft_dagster.warehouse import Catalog, connect, connect_in_memory

if TYPE_CHECKING:
    import polars as pl

_MAX_SAMPLED_FILES = 10


def run_dry_run(project: Project) -> tuple[Connection, list[Problem]]:
    """Return an in-memory warehouse with an empty table wherever the columns are known, and the problems found."""
    dry_run = _DryRun(project)
    for table in project.tables:
        dry_run.visit_table(table)
    return dry_run.connection, dry_run.problems


class _DryRun:
    def __init__(self, project: Project) -> None:
        self._project = project
        self.connection = connect_in_memory(project)
        self.problems: list[Problem] = []
        self._visited_ids: set[str] = set()
        self._stored_columns = dict(_read_stored_columns(project))
        for name, columns in self._stored_columns.items():
            if (owner := project.find_owner(name)) is None or owner.source.external:
                self._create_table(name, columns)

    def visit_table(self, table: Table) -> None:
        """Create `table` and its clean view, after the tables that it reads."""
        if table.id in self._visited_ids:
            return
        self._visited_ids.add(table.id)
        upstream_tables = [owner for name in find_load_inputs(table) if (owner := self._project.find_owner(name))]
        for upstream in upstream_tables:
            self.visit_table(upstream)
        catalog = Catalog.read(self.connection)
        has_inputs = all(upstream.name in catalog for upstream in upstream_tables)
        if table.name in catalog if table.source.external else self._load_table(table, catalog, has_inputs):
            clean_view = table.name.with_suffix(CLEAN_SUFFIX).sql
            self.connection.execute(f"CREATE VIEW IF NOT EXISTS {clean_view} AS FROM {table.name.sql}")
            with suppress(duckdb.CatalogException):  # the user has a table of that name
                self.connection.execute(f"COMMENT ON VIEW {clean_view} IS 'etlcraft: dry run'")

    def _load_table(self, table: Table, catalog: Catalog, has_inputs: bool) -> bool:
        """Create `table` from its source and its stored columns, and return whether any column is known."""
        # A run can supply the values that the setting `conf` lacks.
        conf = {rule.key: "" for rule in table.conformance if rule.rule == "session_conf"}
        context = LoadContext(self._project, table, self.connection, 0, conf | self._project.settings.conf)
        storage, strategy = DuckDbStorage(context, exists=False), create_strategy(context)
        stored_columns = self._stored_columns.get(table.name, {})
        try:
            with transaction(self.connection):
                if has_inputs and (source := _create_empty_source(context, catalog, stored_columns)):
                    strategy.write_rows(storage, source, LoadPlan(LoadLog([])))
        except (DefinitionError, DataError) as error:
            self.problems += error.problems
            storage.columns = {}
        except duckdb.Error as error:
            self.problems.append(Problem(summarize_error(error), table.get_location("source")))
            storage.columns = {}
        if stored_columns and not storage.columns:
            self._create_table(table.name, stored_columns)
            storage.columns = stored_columns
        elif strategy.is_incremental:
            for name, column_type in stored_columns.items():
                if not find_column_name(name, storage.columns):
                    storage.add_column(name, column_type)
        if storage.columns:
            storage.publish()
            strategy.create_views(catalog, has_changed=True)
        return bool(storage.columns)

    def _create_table(self, name: TableName, columns: Columns) -> None:
        definitions = ", ".join(f"{quote_identifier(column)} {column_type}" for column, column_type in columns.items())
        self.connection.execute(
            f"CREATE SCHEMA IF NOT EXISTS {quote_identifier(name.schema)}; CREATE TABLE {name.sql} ({definitions})"
        )


@dataclass(frozen=True)
class _EmptySource:
    """A `RowSource` without load records, for the zero-row `query` or else for files with `schemas`."""

    context: LoadContext
    query: str | None = None
    schemas: "Sequence[pl.Schema]" = ()

    def write_to(self, writer: TableWriter) -> WriteResult:
        context, location = self.context, self.context.table.get_location()
        if self.query:
            QuerySource(context, self.query, None).write_to(writer)
            return WriteResult()
        import polars as pl

        from etlcraft_dagster.loading.batch_pipeline import BatchPipeline
        from etlcraft_dagster.warehouse.arrow_stream import write_batches

        plans = map(BatchPipeline(context).get_plan, self.schemas)
        batches = [pl.DataFrame(schema={**plan.schema, FILE_NAME_COLUMN: pl.String()}) for plan in plans]
        write_batches(
            context.connection, batches, lambda query: writer.insert(add_audit_columns(context, query), location)
        )
        return WriteResult()


def _create_empty_source(context: LoadContext, catalog: Catalog, stored_columns: Columns) -> RowSource | None:
    if not context.table.source.files:
        query = validate_source_query(context, catalog)
        return _EmptySource(context, query=f"FROM ({query} LIMIT 0)") if query else None
    from etlcraft_dagster.sources import read_file_schema

    files = find_files(context.project, context.table)
    schemas, known_columns = [], KnownColumns(context, stored_columns, files)
    for file in files[-_MAX_SAMPLED_FILES:]:
        with suppress(DataError):  # an invalid file is not an error in the definition
            schemas.append(read_file_schema(context.table, file, known_columns.build_read_options()))
            known_columns.register(schemas[-1])
    return _EmptySource(context, schemas=schemas) if schemas else None


def _read_stored_columns(project: Project) -> Iterator[tuple[TableName, Columns]]:
    if not project.warehouse_path.exists():
        return
    with connect(project, read_only=True, needs_audit=False) as connection:
        catalog = Catalog.read(connection)
        for name in catalog.comments:
            owner = project.find_owner(name)
            is_managed_view = owner and owner.name != name and is_managed(catalog, name)
            if name.schema.lower() != AUDIT_SCHEMA and not is_managed_view:
                with suppress(duckdb.Error):  # a view of a dropped table
                    yield name, get_query_columns(connection, f"FROM {name.sql}")
