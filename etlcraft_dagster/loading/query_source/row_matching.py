"""Matches the rows that a cursor fetched again with the digests of the rows that it has loaded."""

import json
from dataclasses import asdict, dataclass

from etlcraft_dagster.config import Table
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.loading.storage.table_writer import TableWriter
from etlcraft_dagster.sql.execution import create_temp_table, fetch_scalar
from etlcraft_dagster.sql.identifiers import find_column_name, quote_identifier
from etlcraft_dagster.sql.literals import quote_literal


@dataclass(frozen=True)
class DigestSchema:
    """The columns of a row's digests. It is stored with them, so the query can gain or widen columns."""

    column_types: dict[str, str]
    key_names: list[str]
    """The cursor column, then the table's key."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def build_digest(self, is_key: bool) -> str:
        """Return the digest of a row's `key_names` if `is_key`, or else of all its columns."""
        names = self.key_names if is_key else self.column_types
        values = (f"TRY_CAST({quote_identifier(name)} AS {self.column_types[name]})::VARCHAR" for name in names)
        return f"md5(to_json([{', '.join(values)}]::VARCHAR[]))::UUID"

    def build_digests_query(self, rows_query: str) -> str:
        """Return the digests of the rows of `rows_query`, in the columns in which they are stored."""
        return f"""
            SELECT {quote_literal(self.to_json())} AS digest_schema,
                {quote_identifier(self.key_names[0])}::VARCHAR AS cursor_value,
                {self.build_digest(is_key=False)} AS row_digest, {self.build_digest(is_key=True)} AS key_digest
            FROM ({rows_query})
        """


class RowMatcher:
    """Pairs the rows of `staging` that satisfy `condition` with those of `digests_query`, one to one."""

    def __init__(self, staging: TableWriter, condition: str, digests_query: str) -> None:
        self._connection = connection = staging.connection
        self._rows = create_temp_table(
            connection, f"SELECT *, row_number() OVER () AS __row_id FROM {staging.sql} WHERE {condition}"
        )
        self._digests = create_temp_table(connection, digests_query)
        self._matches = create_temp_table(connection, "SELECT 0::BIGINT AS __row_id, 0::BIGINT AS digest_id LIMIT 0")
        schemas = connection.execute(f"SELECT DISTINCT digest_schema FROM {self._digests} ORDER BY ALL").fetchall()
        self.schemas = {schema: DigestSchema(**json.loads(schema)) for (schema,) in schemas}
        for schema in self.schemas.values():
            for name in schema.column_types:
                if not find_column_name(name, staging.columns):
                    raise _build_missing_column_error(staging.table, name)
        self._unmatched_rows = f"FROM {self._rows} ANTI JOIN {self._matches} USING (__row_id)"
        self.unmatched_rows_query = f"SELECT * EXCLUDE (__row_id) {self._unmatched_rows}"
        self.unmatched_digests_query = f"FROM {self._digests} d ANTI JOIN {self._matches} ON d.rowid = digest_id"

    def match_rows(self, *, by_key: bool, condition: str = "true") -> int:
        """Pair the unmatched rows that satisfy `condition` by their key digest or row digest. Return their count."""
        stored_digest, match_count = "key_digest" if by_key else "row_digest", 0
        for schema_json, schema in self.schemas.items():
            if by_key and not schema.key_names:  # format 1 stored only row digests
                continue
            rows = f"SELECT __row_id, {schema.build_digest(by_key)} AS digest {self._unmatched_rows} WHERE {condition}"
            digests = f"""
                SELECT d.rowid AS digest_id, {stored_digest} AS digest {self.unmatched_digests_query}
                WHERE digest_schema = {quote_literal(schema_json)}
            """
            numbered = "SELECT *, row_number() OVER (PARTITION BY digest) AS occurrence FROM"
            pairs = f"FROM ({numbered} ({rows})) JOIN ({numbered} ({digests})) USING (digest, occurrence)"
            insert = f"INSERT INTO {self._matches} SELECT __row_id, digest_id {pairs}"
            match_count += fetch_scalar(self._connection, insert)
        return match_count

    def drop_tables(self) -> None:
        for name in (self._rows, self._digests, self._matches):
            self._connection.execute(f"DROP TABLE {name}")


def _build_missing_column_error(table: Table, name: str) -> DataError:
    return DataError(
        f"the query no longer has the column '{name}', so the last fetched rows cannot be recognized.",
        location=table.get_location("source", "cursor"),
        hint=f"Restore the column, or rebuild the table with `etlcraft run --reload {table.name}`.",
    )
