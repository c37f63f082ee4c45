"""Inserts rows into a DuckDB table by column name, and evolves the table's schema to hold them."""

from duckdb.sqltypes import DuckDBPyType

from etlcraft_dagster.config import Table
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.loading.storage.type_promotion import promote_type
from etlcraft_dagster.sql.execution import Connection, create_temp_table, fetch_scalar, get_query_columns
from etlcraft_dagster.sql.identifiers import find_column_name, quote_identifier

type Columns = dict[str, DuckDBPyType]


class TableWriter:
    """Writes to `table`, or to the temporary table `temp_name` that stages its rows. The first insert creates it."""

    def __init__(self, connection: Connection, table: Table, temp_name: str | None = None) -> None:
        self.connection, self.table, self._is_temporary = connection, table, temp_name is not None
        self.sql = f"temp.{temp_name}" if temp_name else table.name.sql
        self.columns: Columns = {}

    def count_rows(self, condition: str = "true") -> int:
        """Return the count of rows that satisfy the SQL `condition`."""
        query = f"SELECT count(*) FROM {self.sql} WHERE {condition}"
        return int(fetch_scalar(self.connection, query)) if self.columns else 0

    def drop(self) -> None:
        self.connection.execute(f"DROP TABLE IF EXISTS {self.sql}")

    def insert(self, query: str, location: str) -> int:
        """Insert the rows of `query` and return their count. A type conflict is reported at `location`."""
        source_columns = get_query_columns(self.connection, query)
        if not self.columns:
            self.columns = source_columns
            if not self._is_temporary:
                self.connection.execute(f"CREATE SCHEMA IF NOT EXISTS {quote_identifier(self.table.name.schema)}")
            return int(
                fetch_scalar(self.connection, f"CREATE {'TEMP ' * self._is_temporary}TABLE {self.sql} AS {query}")
            )
        # `query` may read a stream, which can be consumed only once, so values that need a check are staged.
        needs_staging = any(self._needs_value_check(*column) for column in source_columns.items())
        source = create_temp_table(self.connection, query) if needs_staging else f"({query})"
        select_list = self.evolve_schema(source, source_columns, location)
        row_count = fetch_scalar(self.connection, f"INSERT INTO {self.sql} BY NAME SELECT {select_list} FROM {source}")
        if needs_staging:
            self.connection.execute(f"DROP TABLE {source}")
        return int(row_count)

    def evolve_schema(self, source: str, source_columns: Columns, location: str) -> str:
        """Add and widen columns for the relation `source`, and return the select list that casts it to them."""
        expressions = []
        for name, source_type in source_columns.items():
            if stored_name := find_column_name(name, self.columns):
                self._promote_column(stored_name, source, source_type, location)
            else:
                self.add_column(stored_name := name, source_type)
            column, stored_type = quote_identifier(stored_name), self.columns[stored_name]
            expressions.append(column if stored_type == source_type else f"CAST({column} AS {stored_type}) AS {column}")
        return ", ".join(expressions)

    def add_column(self, name: str, column_type: DuckDBPyType) -> None:
        self.connection.execute(f"ALTER TABLE {self.sql} ADD COLUMN {quote_identifier(name)} {column_type}")
        self.columns[name] = column_type

    def apply_declared_type(self, name: str, declared_type: DuckDBPyType) -> None:
        """Change the column `name` to `declared_type`, provided that no stored value can be altered."""
        if not (stored_name := find_column_name(name, self.columns)) or self.columns[stored_name] == declared_type:
            return
        is_lossless = promote_type(self.columns[stored_name], declared_type) == (declared_type, True)
        if not is_lossless and self.count_rows(f"{quote_identifier(stored_name)} IS NOT NULL"):
            location = self.table.get_location("source", "columns", name)
            raise build_type_conflict_error(self.table, self.columns, stored_name, declared_type, location)
        self._set_column_type(stored_name, declared_type, keep_values=is_lossless)

    def _needs_value_check(self, name: str, source_type: DuckDBPyType) -> bool:
        promotion = promote_type(
            self.columns.get(find_column_name(name, self.columns) or name, source_type), source_type
        )
        return not (promotion and promotion.is_lossless)

    def _promote_column(self, name: str, source: str, source_type: DuckDBPyType, location: str) -> None:
        """Give the column `name` a type that holds its stored values and those of `source` exactly."""
        stored_type, column = self.columns[name], quote_identifier(name)
        promotion = promote_type(stored_type, source_type)
        if promotion and promotion.is_lossless:
            return self._set_column_type(name, promotion.type)
        # Without a common type, one side must be all null: the type of such a column carries no information.
        is_conflict, new_type = f"{column} IS NOT NULL", stored_type
        if not promotion and not self.count_rows(is_conflict):
            return self._set_column_type(name, source_type, keep_values=False)
        if promotion and not self.count_rows(_build_loss_condition(column, stored_type, promotion.type)):
            is_conflict, new_type = _build_loss_condition(column, source_type, promotion.type), promotion.type
        if fetch_scalar(self.connection, f"SELECT true FROM {source} WHERE {is_conflict} LIMIT 1"):
            raise build_type_conflict_error(self.table, self.columns, name, source_type, location)
        return self._set_column_type(name, new_type)

    def _set_column_type(self, name: str, new_type: DuckDBPyType, *, keep_values: bool = True) -> None:
        if self.columns[name] != new_type:
            column = quote_identifier(name)
            value = column if keep_values else "NULL"
            self.connection.execute(f"ALTER TABLE {self.sql} ALTER {column} TYPE {new_type} USING {value}")
            self.columns[name] = new_type


def build_type_conflict_error(
    table: Table, columns: Columns, name: str, new_type: DuckDBPyType, location: str
) -> DataError:
    """Return the error for a `new_type` that the column `name` of the stored `columns` cannot take."""
    return DataError(
        f"the column '{name}' is {new_type} here, but {columns[name]} in the earlier rows of {table.name}.",
        location=location,
        hint="Declare one type for it under 'source.columns'. "
        f"To change the stored type, rebuild the table with `etlcraft run --reload {table.name}`.",
    )


def _build_loss_condition(column: str, from_type: DuckDBPyType, to_type: DuckDBPyType) -> str:
    return f"TRY_CAST(TRY_CAST({column} AS {to_type}) AS {from_type}) IS DISTINCT FROM {column}"
