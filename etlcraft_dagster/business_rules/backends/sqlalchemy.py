"""Evaluates rules inside another database, in its dialect and in read-only transactions."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from threading import Lock

import sqlalchemy
from sqlalchemy.dialects.postgresql.base import PGInspector
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlglot import exp

from etlcraft_dagster.audit.flags import RESOLVED
from etlcraft_dagster.business_rules.backends.base import Conditions, KeyQuery, RuleBackend, find_violations_in_one_scan
from etlcraft_dagster.business_rules.backends.cancellation import CancellationToken
from etlcraft_dagster.business_rules.backends.key_batches import build_comparable_columns, create_key_batches
from etlcraft_dagster.business_rules.backends.table_schema import SAME_KEY, UNTYPED, RowKey, TableSchema
from etlcraft_dagster.config import Project
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.connections import DatabaseError, create_engine, open_read_only_session
from etlcraft_dagster.sql.execution import Connection, create_temp_table
from etlcraft_dagster.sql.identifiers import TableName, quote_identifier
from etlcraft_dagster.sql.literals import join_conditions

type _Rows = list[Sequence[object]]
type _RowSink = Callable[[_Rows], None]

_ROWS_PER_INSERT = 50_000
_MAX_READER_THREADS = 4
_QUERY_CANCELED = "57014"
_SERVER_TIMEOUT_MARGIN_SECONDS = 0.5  # lets the wave executor cancel a rule first
_DUCKDB_TYPES = {
    sqlalchemy.Integer: "BIGINT",
    sqlalchemy.Numeric: "DOUBLE",
    sqlalchemy.Float: "DOUBLE",
    sqlalchemy.Date: "DATE",
    sqlalchemy.DateTime: "TIMESTAMP",
    sqlalchemy.Boolean: "BOOLEAN",
    sqlalchemy.Uuid: "UUID",
    sqlalchemy.types.NullType: UNTYPED,
}


class SqlAlchemyBackend(RuleBackend):
    """Returns all values as strings."""

    def __init__(self, project: Project, connection_name: str, dialect: str) -> None:
        self.dialect = dialect
        url = project.settings.connections[connection_name].get_secret_value()
        display_name, parallelism = f"connection '{connection_name}'", project.settings.max_parallel_tasks
        self._engine = create_engine(url, project.root, display_name, pool_size=parallelism + _MAX_READER_THREADS)
        self._open_session = partial(_open_session, self._engine, display_name, project.settings.rule_timeout)
        empty_string = sqlalchemy.literal("", sqlalchemy.Unicode)
        self._opening_quote = str(empty_string.compile(self._engine, compile_kwargs={"literal_binds": True}))[:-1]
        self._reader_count = min(parallelism, _MAX_READER_THREADS)
        self._readers = ThreadPoolExecutor(self._reader_count)
        self._schemas: dict[TableName, TableSchema | None] = {}

    def close(self) -> None:
        self._readers.shutdown()
        self._engine.dispose()

    def get_schema(self, name: TableName) -> TableSchema | None:
        if name not in self._schemas:
            with self._open_session() as session:
                self._schemas[name] = self._reflect_schema(sqlalchemy.inspect(session), name)
        return self._schemas[name]

    def list_tables(self) -> Iterable[TableName]:
        with self._open_session() as session:
            inspector = sqlalchemy.inspect(session)
            return [name for schema in inspector.get_schema_names() for name in _list_relations(inspector, schema)]

    def is_readable(self, name: TableName) -> bool:
        # An unqualified name follows the database's search path and cannot be a file, so `bind_query` checks it.
        return True

    def bind_query(self, sql: str) -> None:
        is_rejected = False
        try:
            with self._open_session() as session:
                try:
                    # Without a limit, PostgreSQL starts parallel workers only to find no row.
                    session.exec_driver_sql(f"{sql} LIMIT 0" if self.dialect == "postgres" else sql).close()
                except DBAPIError as error:  # an OperationalError is an outage, except in SQLite
                    is_rejected = not isinstance(error, OperationalError) or self.dialect == "sqlite"
                    raise
        except DatabaseError as error:
            raise DefinitionError(*error.problems) if is_rejected else error from None

    def find_violations(self, cursor: Connection, query: KeyQuery, rules: Conditions, token: CancellationToken) -> str:
        return find_violations_in_one_scan(query, rules, partial(self.fetch_rows, cursor, token=token))

    def fetch_rows(self, cursor: Connection, query: KeyQuery, token: CancellationToken) -> str:
        columns = [*query.key.aliases, *query.values]
        if not query.key_filter:
            statements = [query.build_sql(as_strings=True)]
            return query.serialize_keys(self._copy_rows(cursor, statements, columns, token, stream=True))
        batches, conditions = create_key_batches(cursor, query.key, query.key_filter, self._opening_quote)
        statements = [query.build_sql(condition, as_strings=True) for condition in conditions]
        rows = query.serialize_keys(self._copy_rows(cursor, statements, columns, token, stream=False))
        return f"(FROM {rows} a SEMI JOIN {batches} b ON {SAME_KEY})"

    def fetch_query(self, cursor: Connection, sql: str, columns: Sequence[str], token: CancellationToken) -> str:
        strings = ", ".join(exp.cast(exp.var(name), "text").sql(self.dialect) for name in columns)
        statement = f"WITH result({', '.join(columns)}) AS ({sql}) SELECT {strings} FROM result"
        return self._copy_rows(cursor, [statement], list(columns), token, stream=False)

    def find_clearable_keys(
        self, cursor: Connection, key: RowKey, key_filter: str, scope: str, token: CancellationToken
    ) -> str:
        """Fetch only a count for keys outside `scope`, the majority. Query a batch again if it has missing keys."""
        if len(key.columns) > 1:
            return super().find_clearable_keys(cursor, key, key_filter, scope, token)
        schema, [column] = key.schema, build_comparable_columns(key)
        batches, conditions = create_key_batches(cursor, key, key_filter, self._opening_quote)
        select = f"SELECT {column} AS k, max(CASE WHEN {scope} THEN 1 ELSE 0 END) AS in_scope FROM {schema.sql} t"
        groups = f"in_scope, CASE WHEN in_scope = 1 THEN {schema.cast_to_string('k')} END"
        statements = [
            f"SELECT {index}, {groups}, count(*) FROM ({select} "
            f"WHERE {join_conditions(schema.build_current_filter(), condition)} GROUP BY {column}) g GROUP BY {groups}"
            for index, condition in enumerate(conditions)
        ]
        counts = self._copy_rows(cursor, statements, ["batch", "in_scope", "key", "key_count"], token, stream=False)
        incomplete_keys = f"""FROM {batches} WHERE batch IN (SELECT batch FROM (
            SELECT batch, count(*) FROM {batches} GROUP BY batch
            EXCEPT SELECT batch::INT, sum(key_count::INT) FROM {counts} GROUP BY 1))"""
        rechecked = super().find_clearable_keys(cursor, key, incomplete_keys, scope, token)
        return f"SELECT key, {RESOLVED} AS reason FROM {counts} WHERE in_scope = '1' UNION {rechecked}"

    def _copy_rows(
        self, cursor: Connection, statements: list[str], columns: list[str], token: CancellationToken, stream: bool
    ) -> str:
        """Run `statements` on several connections, and return a temporary table of `cursor` with their rows."""
        definitions = ", ".join(f"NULL::VARCHAR AS {quote_identifier(column)}" for column in columns)
        table = create_temp_table(cursor, f"SELECT {definitions} WHERE false")
        cells = ", ".join(f"cells[{index + 1}]" for index in range(len(columns)))
        # JSON, since building Arrow arrays imports pandas if it is installed, which takes longer than a daily run.
        insert = f"""INSERT INTO {table} SELECT {cells} FROM (SELECT unnest(from_json(?, '[["VARCHAR"]]')) AS cells)"""
        cursor_lock = Lock()

        def insert_rows(rows: _Rows) -> None:
            with cursor_lock:
                cursor.execute(insert, [json.dumps(rows, default=str)])

        if len(statements) == 1:
            self._read_rows(statements, insert_rows, token, stream)
            return table
        shards = filter(None, (statements[index :: self._reader_count] for index in range(self._reader_count)))
        futures = [self._readers.submit(self._read_rows, shard, insert_rows, token, stream) for shard in shards]
        wait(futures)  # no thread may still use the cursor when another thread's error is raised
        for future in futures:
            future.result()
        return table

    def _read_rows(self, statements: list[str], sink: _RowSink, token: CancellationToken, stream: bool) -> None:
        buffer: _Rows = []
        with self._open_session() as session:
            driver = session.connection.driver_connection
            cancel = getattr(driver, "cancel", None) or getattr(driver, "interrupt", session.invalidate)
            token.register_cancel_callback(cancel)
            for statement in statements:
                result = session.exec_driver_sql(statement, execution_options={"stream_results": stream})
                for rows in result.partitions(_ROWS_PER_INSERT):
                    buffer.extend(map(tuple, rows))
                    if len(buffer) >= _ROWS_PER_INSERT:
                        sink(buffer)
                        buffer.clear()
                token.raise_if_cancelled()
        if buffer:
            sink(buffer)

    def _reflect_schema(self, inspector: sqlalchemy.Inspector, name: TableName) -> TableSchema | None:
        """Return the schema of `name`, ignoring case unless a table matches exactly."""
        schemas = [schema for schema in inspector.get_schema_names() if schema.lower() == name.schema.lower()]
        matches = [match for schema in schemas for match in _list_relations(inspector, schema) if match == name]
        if not matches:
            return None
        table = max(matches, key=lambda match: str(match) == str(name))
        types = {
            column["name"]: next(
                (dtype for cls, dtype in _DUCKDB_TYPES.items() if isinstance(column["type"], cls)), "VARCHAR"
            )
            for column in inspector.get_columns(table.table, table.schema)
        }
        sql = exp.table_(table.table, table.schema, quoted=True).sql(self.dialect)
        if self.dialect != "sqlite":
            return TableSchema(name, sql, types, self.dialect)
        columns = {column: UNTYPED if dtype == UNTYPED else "VARCHAR" for column, dtype in types.items()}
        return TableSchema(name, sql, columns, self.dialect, types)


@contextmanager
def _open_session(engine: sqlalchemy.Engine, display_name: str, timeout: float) -> Iterator[sqlalchemy.Connection]:
    """Yield a read-only session, in which PostgreSQL ends each statement or lock wait after `timeout` seconds."""
    with open_read_only_session(engine, display_name) as session:
        if engine.name == "postgresql":
            session.exec_driver_sql(f"SET LOCAL statement_timeout = '{timeout + _SERVER_TIMEOUT_MARGIN_SECONDS:f}s'")
        try:
            yield session
        except DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) != _QUERY_CANCELED:
                raise
            message = f"a query was cancelled, or timed out after {timeout:g} s."
            hint = "Check whether another session has locked a table, or increase 'rule_timeout' in etlcraft.yaml."
            raise DatabaseError(message, location=display_name, hint=hint) from None


def _list_relations(inspector: sqlalchemy.Inspector, schema: str) -> list[TableName]:
    names = inspector.get_table_names(schema) + inspector.get_view_names(schema)
    if isinstance(inspector, PGInspector):
        names += inspector.get_materialized_view_names(schema) + inspector.get_foreign_table_names(schema)
    return [TableName(schema, name) for name in names]
