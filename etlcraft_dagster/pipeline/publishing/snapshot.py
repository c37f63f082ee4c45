"""Selects the relations that a target may receive, and describes what a publication did."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from duckdb.sqltypes import DuckDBPyType

from etlcraft_dagster import warehouse
from etlcraft_dagster.audit.replication import FLAG_IDENTITY_COLUMNS, FLAGS_VIEW, TrackedRows
from etlcraft_dagster.business_rules.compiler.rule_compiler import RuleCompiler
from etlcraft_dagster.business_rules.flags.readiness import describe_unchecked_table
from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.config.audit_columns import CLEAN_SUFFIX, RUN_ID, SOURCE_FILE
from etlcraft_dagster.spark import refresh_views
from etlcraft_dagster.sql.execution import Connection, get_query_columns
from etlcraft_dagster.sql.identifiers import TableName, find_column_name, quote_identifier

NESTED_TYPE_IDS = {"list", "array", "struct", "tuple", "map", "union"}

# DuckDB's `hash` is equal for some unequal values of other types, such as [] and NULL, or the HUGEINTs 0 and -1.
_HASHABLE_TYPE_IDS = {"boolean", "tinyint", "smallint", "integer", "bigint", "float", "double", "varchar", "blob"}
_HASHABLE_TYPE_IDS |= {"date", "time", "timestamp", "timestamp with time zone"}
_64_BIT_PRECISIONS = range(1, 19)

type Columns = Mapping[str, DuckDBPyType]


class Source(NamedTuple):
    """The warehouse's `view` with `columns`, which a target gets as the table `name`."""

    name: TableName
    view: TableName
    columns: Columns
    key: Sequence[str]
    """The columns that identify the rows that can change independently of the rest of their pipeline run."""
    ignores_run_id: bool = False
    """Whether each load gives all rows a new `PIPELINE_RUN_ID`, which then does not count as a change."""

    def track_rows(self, relation: str, columns: Columns) -> TrackedRows:
        """Return the rows of `relation`, which is `view` or a copy with `columns`, partitioned by pipeline run."""
        run_id, partition_id = find_column_name(RUN_ID, columns), "0"
        if self.ignores_run_id:
            columns = {name: dtype for name, dtype in columns.items() if name != run_id}
        elif run_id and columns[run_id].id in ("integer", "bigint"):
            partition_id = f"coalesce(t.{quote_identifier(run_id)}, -1)"
        values = ", ".join(_build_hash_input(f"t.{quote_identifier(name)}", dtype) for name, dtype in columns.items())
        # The seed keeps a row of zeros from hashing to 0. The outer call mixes the last column, which is only XORed.
        return TrackedRows(relation, f"hash(hash(1, {values}))", partition_id)


@dataclass
class Publication:
    """The result of publishing to one target."""

    written_rows: dict[TableName, int] = field(default_factory=dict)
    """The number of inserted rows of each table that changed."""
    withheld_tables: list[TableName] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def format_summary(self) -> str:
        """Return a sentence that lists the updated tables."""
        tables = ", ".join(f"{name} (rows written: {row_count:,})" for name, row_count in self.written_rows.items())
        return f"updated {tables}." if tables else "no table changed."


@dataclass(frozen=True)
class Snapshot:
    """The `tables` of a target, in the effective `project`."""

    project: Project
    tables: Sequence[Table]
    read_failed_loads: Callable[[], Collection[str]]
    """Returns the ids of the tables whose last load failed."""
    publication: Publication = field(default_factory=Publication)

    @property
    def table_names(self) -> list[TableName]:
        return [*(table.name for table in self.tables), FLAGS_VIEW]

    @contextmanager
    def open(self) -> Iterator[tuple[Connection, list[Source]]]:
        """Lock the warehouse, and yield it with the sources that passed their checks. Record the others as withheld."""
        with warehouse.connect(self.project, managed=True) as connection:
            refresh_views(self.project, connection)
            with RuleCompiler(self.project, connection) as compiler:
                sources = [_build_source(connection, table) for table in self._list_checked_tables(compiler)]
            flag_columns = get_query_columns(connection, f"FROM {FLAGS_VIEW.sql}")
            sources.append(Source(FLAGS_VIEW, FLAGS_VIEW, flag_columns, FLAG_IDENTITY_COLUMNS))
            with warehouse.limit_memory(connection):
                yield connection, sources

    def _list_checked_tables(self, compiler: RuleCompiler) -> Iterator[Table]:
        failed_loads = self.read_failed_loads()
        for table in self.tables:
            has_failed = table.id in failed_loads
            if reason := "its last load failed." if has_failed else describe_unchecked_table(compiler, table):
                self.publication.withheld_tables.append(table.name)
                self.publication.warnings.append(f"{table.name} is not updated: {reason}")
            else:
                yield table


def _build_hash_input(column: str, dtype: DuckDBPyType) -> str:
    precision = dict(dtype.children)["precision"] if dtype.id == "decimal" else None
    if dtype.id in _HASHABLE_TYPE_IDS or precision in _64_BIT_PRECISIONS:
        return column
    return f"if(len({column}) = 0, '', {column}::VARCHAR)" if dtype.id == "list" else f"{column}::VARCHAR"


def _build_source(connection: Connection, table: Table) -> Source:
    view = table.name.with_suffix(CLEAN_SUFFIX)
    key = table.key or [SOURCE_FILE, *(name for rule in table.active_rules for name in table.get_rule_key(rule))]
    return Source(table.name, view, get_query_columns(connection, f"FROM {view.sql}"), key, table.is_overwritten)
