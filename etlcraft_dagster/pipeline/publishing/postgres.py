"""Publishes to PostgreSQL in one transaction, sending only the rows that changed."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy

from etlcraft_dagster.atomic_files import create_scratch_directory
from etlcraft_dagster.audit.replication import FLAGS_VIEW, ChangeSet, TrackedRows, build_change_set
from etlcraft_dagster.config.connections import open_database
from etlcraft_dagster.errors import DefinitionError, EtlcraftError
from etlcraft_dagster.pipeline.publishing.postgres_types import PostgresColumn, convert_column
from etlcraft_dagster.pipeline.publishing.snapshot import Snapshot, Source
from etlcraft_dagster.pipeline.publishing.transfer import Transfer
from etlcraft_dagster.sql.execution import Connection, fetch_scalar, transaction
from etlcraft_dagster.sql.identifiers import TableName, find_column_name, quote_identifier
from etlcraft_dagster.sql.literals import join_conditions, quote_literal

_MAX_NAME_BYTES = 63
_MANIFESTS = TableName(FLAGS_VIEW.schema, "etlcraft_published").sql
_TRIGGER = "etlcraft_published"
# The advisory lock waits for the transaction of a killed publication. Only ALTER TABLE can wait for a reader.
_BEGIN = """
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = {lock_timeout_ms}; SELECT pg_advisory_xact_lock(hashtext('etlcraft publish'));
    SET LOCAL lock_timeout = '3s'; SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL enable_nestloop = off;
    SET LOCAL standard_conforming_strings = on; SET LOCAL IntervalStyle = postgres; SET LOCAL jit = off
"""
# The trigger marks a table as etlcraft's. It deletes the manifest, so that another program's write is detected.
_CREATE_MANIFESTS = f"""
    CREATE TABLE {_MANIFESTS} (table_name text PRIMARY KEY, manifest jsonb NOT NULL);
    CREATE OR REPLACE FUNCTION {_MANIFESTS}() RETURNS trigger LANGUAGE plpgsql AS
    $$BEGIN DELETE FROM {_MANIFESTS} WHERE table_name = TG_ARGV[0]; RETURN NULL; END$$
"""
_READ_TABLES = f"""
    SELECT nspname, relname, EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = '{_TRIGGER}'),
        (SELECT json_object_agg(attname, format_type(atttypid, atttypmod)) FROM pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = ANY (%(schemas)s)
"""


type _Columns = dict[str, PostgresColumn]


class _StoredTable(NamedTuple):
    is_managed: bool
    column_types: dict[str, str]


def publish_to_postgres(snapshot: Snapshot, connection_name: str) -> None:
    """Update the database of `connection_name` to `snapshot`."""
    project = snapshot.project
    with (
        open_database(project, connection_name) as engine,
        engine.connect() as database,
        create_scratch_directory(project.publish_directory / "spool") as spool_directory,
    ):
        if engine.driver != "psycopg":
            raise DefinitionError(f"the driver {engine.driver} is not supported.", hint="Write postgresql://...")
        database.exec_driver_sql(_BEGIN.format(lock_timeout_ms=max(round(project.settings.lock_timeout * 1000), 1)))
        transfer = Transfer(database, spool_directory)
        updater = _DatabaseUpdater(snapshot, connection_name, database, transfer)
        with snapshot.open() as (connection, sources), transaction(connection):
            for source in sources:
                updater.add_table(connection, source)
        transfer.commit()


class _DatabaseUpdater:
    """Compares sources with the manifests of `database`, and adds the differences to `transfer`."""

    def __init__(self, snapshot: Snapshot, name: str, database: sqlalchemy.Connection, transfer: Transfer) -> None:
        self._publication, self._name, self._transfer = snapshot.publication, name, transfer
        self._schemas = set(database.exec_driver_sql("SELECT nspname FROM pg_namespace").scalars())
        rows = database.exec_driver_sql(_READ_TABLES, {"schemas": [name.schema for name in snapshot.table_names]})
        self._tables = {TableName(schema, table).sql: _StoredTable(*fields) for schema, table, *fields in rows}
        self._manifests: dict[str, Any] = {}
        if _MANIFESTS in self._tables:
            self._manifests.update(database.exec_driver_sql(f"TABLE {_MANIFESTS}").all())
        else:
            self._create_schema(FLAGS_VIEW.schema)
            transfer.add_statement(_CREATE_MANIFESTS)
        for table in sorted(self._manifests.keys() - {name.sql for name in snapshot.table_names}):
            self._publication.warnings.append(f"{table} is no longer published, and stays until you drop it.")
            transfer.add_statement(f"DELETE FROM {_MANIFESTS} WHERE table_name = {quote_literal(table)}")

    def add_table(self, connection: Connection, source: Source) -> None:
        """Add the changes that make the table `source.name` equal to `source.view`, if there are any."""
        table = source.name.sql
        columns = {name: convert_column(f"t.{quote_identifier(name)}", dtype) for name, dtype in source.columns.items()}
        key_names = filter(None, (find_column_name(name, columns) for name in source.key))
        key = {name: columns[name] for name in key_names if columns[name].is_comparable}
        types, manifest = {name: column.type for name, column in columns.items()}, self._manifests.get(table, {})
        rows = _add_locator(source.track_rows(source.view.sql, source.columns), key)
        layout = [rows.partition_id, *key]
        if not (is_known := self._tables.get(table) == (True, types) and manifest.get("layout") == layout):
            self._reset_table(source.name, types)
        checksums = dict(manifest["checksums"]) if is_known else {}
        if changes := build_change_set(connection, f"{self._name}/{source.name.id}", rows, checksums):
            self._delete_rows(connection, table, rows, changes, key)
        elif is_known:
            return
        row_count = self._insert_rows(connection, source.name, changes.inserted_rows, columns) if changes else 0
        self._publication.written_rows[source.name] = row_count
        manifest = {"layout": layout, "checksums": list(changes.checksums.items()) if changes else []}
        self._transfer.add_statement(f"""
            INSERT INTO {_MANIFESTS} VALUES ({quote_literal(table)}, {quote_literal(json.dumps(manifest))})
            ON CONFLICT (table_name) DO UPDATE SET manifest = excluded.manifest
        """)

    def _create_schema(self, schema: str) -> None:
        if schema not in self._schemas:  # IF NOT EXISTS would need the privilege to create schemas
            self._schemas.add(schema)
            self._transfer.add_statement(f"CREATE SCHEMA {quote_identifier(schema)}")

    def _reset_table(self, name: TableName, types: dict[str, str]) -> None:
        """Make `name` an empty table with `types`. It is never dropped, so that its grants, indexes and views stay."""
        for identifier in (name.schema, name.table, *types):
            if len(identifier.encode()) > _MAX_NAME_BYTES:
                message = f"{name}: PostgreSQL would truncate the name '{identifier}' to {_MAX_NAME_BYTES} bytes."
                raise EtlcraftError(message, hint="Rename it, or leave the table out of 'tables'.")
        stored_types, add_statement = {}, self._transfer.add_statement
        if not (stored := self._tables.get(name.sql)):
            self._create_schema(name.schema)
            add_statement(f"""
                CREATE TABLE {name.sql} ();
                CREATE TRIGGER {_TRIGGER} AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON {name.sql}
                EXECUTE FUNCTION {_MANIFESTS}({quote_literal(name.sql)})
            """)
        elif stored.is_managed:
            stored_types = stored.column_types
            add_statement(f"DELETE FROM {name.sql}")  # TRUNCATE would wait for readers, and empty their snapshots
        else:
            hint = "Rename or drop it, or publish to another database."
            raise EtlcraftError(f"it has a {name} that etlcraft did not create.", hint=hint)
        actions = [f"DROP COLUMN {quote_identifier(column)}" for column in stored_types if column not in types]
        for column, column_type in types.items():
            if column not in stored_types:
                actions.append(f"ADD COLUMN {quote_identifier(column)} {column_type}")
            elif stored_types[column] != column_type:
                actions.append(f"ALTER COLUMN {quote_identifier(column)} TYPE {column_type} USING NULL")
        if actions:
            add_statement(f"ALTER TABLE {name.sql} {', '.join(actions)}")

    def _delete_rows(
        self, connection: Connection, table: str, rows: TrackedRows, changes: ChangeSet, key: _Columns
    ) -> None:
        transfer = self._transfer
        if changes.deleted_partitions:
            transfer.add_statement(
                f"DELETE FROM {table} t WHERE {rows.build_partition_filter(changes.deleted_partitions)}"
            )
        if not fetch_scalar(connection, f"SELECT count(*) FROM {changes.deleted_rows}"):
            return
        expressions = [rows.partition_id, *(f"t.{quote_identifier(name)}" for name in key)]
        aliases = [f"c{index}" for index in range(len(expressions))]
        definition = f"({', '.join(aliases)}) AS SELECT {', '.join(expressions)} FROM {table} t LIMIT 0"
        transfer.add_statement(f"CREATE TEMP TABLE deleted_rows {definition}")
        values = ", ".join(["partition_id", *(f"locator[{index + 1}]" for index in range(len(key)))])
        transfer.add_copy(connection, f"SELECT {values} FROM {changes.deleted_rows}", "deleted_rows", aliases)
        # Array equality matches nulls, and unlike IS NOT DISTINCT FROM, it allows a hash join.
        matches = (f"ARRAY[{expression}] = ARRAY[d.c{index}]" for index, expression in enumerate(expressions))
        transfer.add_statement(f"""
            ANALYZE deleted_rows;
            DELETE FROM {table} t USING deleted_rows d WHERE {join_conditions(*matches)};
            DROP TABLE deleted_rows
        """)

    def _insert_rows(self, connection: Connection, name: TableName, relation: str, columns: _Columns) -> int:
        is_inexact = " OR ".join(column.loss_condition for column in columns.values())
        if inexact_count := fetch_scalar(connection, f"SELECT count(*) FROM {relation} t WHERE {is_inexact}"):
            self._publication.warnings.append(
                f"{inexact_count:,} rows of {name} have a NUL character, which became U+FFFD, or nanoseconds, "
                "which were rounded, because PostgreSQL stores neither."
            )
        query = f"SELECT {', '.join(column.value for column in columns.values())} FROM {relation} t"
        return self._transfer.add_copy(connection, query, name.sql, map(quote_identifier, columns))


def _add_locator(rows: TrackedRows, key: _Columns) -> TrackedRows:
    """Return `rows`, identified within their partition by the values that PostgreSQL stores for `key`."""
    strings = [f"({column.value})::VARCHAR" for column in key.values()]
    return replace(rows, id=f"(hash({', '.join(['1', *strings])}) >> 1)::BIGINT", locator=f"[{', '.join(strings)}]")
