"""Builds SQL for a table's columns and key. The evaluated row always has the alias `t`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlglot import exp

from etlcraft_dagster.config.audit_columns import ACTIVE_FLAG, RUN_ID, build_current_row_condition
from etlcraft_dagster.sql.identifiers import TableName, find_column_name, quote_identifier

UNTYPED = "ANY"
"""The type of a column for which the database declares none."""
KEY_ORDER = "length(key), key"
"""Sorts ledger keys so that integers are in numeric order."""
SAME_KEY = "a.key IS NOT DISTINCT FROM b.key"
"""Joins the ledger keys of the relations `a` and `b`, including the null key."""


@dataclass(frozen=True, eq=False)
class TableSchema:
    """A table's columns, with their DuckDB types. `sql` is its quoted name in `dialect`."""

    name: TableName
    sql: str
    columns: Mapping[str, str]
    dialect: str = "duckdb"
    declared_types: Mapping[str, str] | None = None
    """In SQLite, the types that the table declares. `columns` has VARCHAR, since any column can hold a string."""

    def find_column(self, name: str) -> str | None:
        return find_column_name(name, self.columns)

    def get_type(self, column: str) -> str | None:
        return self.columns.get(self.find_column(column) or column)

    def quote_identifier(self, identifier: str) -> str:
        if self.dialect == "duckdb":
            return quote_identifier(identifier)
        return exp.to_identifier(identifier, quoted=True).sql(self.dialect)

    def qualify_column(self, name: str, alias: str = "t") -> str:
        return f"{alias}.{self.quote_identifier(self.find_column(name) or name)}"

    def cast_to_string(self, expression: str) -> str:
        if self.dialect == "duckdb":  # sqlglot would write TEXT, and change the fingerprints of shorthand rules
            return f"CAST({expression} AS VARCHAR)"
        return exp.cast(exp.var(expression), "text").sql(self.dialect)

    def build_current_filter(self, alias: str = "t") -> str | None:
        """Return the condition that excludes closed versions, or None if the table cannot have any."""
        if not self.find_column(ACTIVE_FLAG):
            return None
        return build_current_row_condition(self.cast_to_string(self.qualify_column(ACTIVE_FLAG, alias)))

    def build_run_filter(self, run_ids: Sequence[int]) -> str:
        """Return the condition that selects the rows of `run_ids`, which an external loader may store as strings."""
        quote = "'" if self.get_type(RUN_ID) == "VARCHAR" else ""
        literals = ", ".join(f"{quote}{run_id}{quote}" for run_id in run_ids)
        return f"{self.qualify_column(RUN_ID)} IN ({literals})" if run_ids else "1 = 0"


@dataclass(frozen=True)
class RowKey:
    """The columns that identify a row. The ledger key is one string: for several columns, a JSON array of strings."""

    schema: TableSchema
    columns: tuple[str, ...]

    @property
    def types(self) -> list[str]:
        return [self.schema.columns[column] for column in self.columns]

    @property
    def aliases(self) -> list[str]:
        return [f"key {index}" for index in range(len(self.columns))]

    @property
    def expressions(self) -> list[str]:
        return [self.schema.qualify_column(column) for column in self.columns]

    def serialize(self, expressions: Sequence[str]) -> str:
        """Return DuckDB SQL for the ledger key whose components are `expressions`."""
        strings = [f"CAST({expression} AS VARCHAR)" for expression in expressions]
        return strings[0] if len(strings) == 1 else f"CAST(to_json([{', '.join(strings)}]) AS VARCHAR)"

    def split(self, ledger_key: str) -> list[str]:
        """Return DuckDB SQL for each component of the expression `ledger_key`, as a string."""
        if len(self.columns) == 1:
            return [ledger_key]
        return [f"TRY(json_extract_string({ledger_key}, '$[{index}]'))" for index in range(len(self.columns))]

    def deserialize(self, ledger_key: str) -> list[str]:
        """Return each component of `ledger_key` in its column's type, since comparing keys as strings is slow."""
        return [f"TRY_CAST({part} AS {dtype})" for part, dtype in zip(self.split(ledger_key), self.types, strict=True)]

    def build_null_condition(self, ledger_key: str) -> str:
        """Return the condition that the expression `ledger_key` is null or has a null component."""
        return " OR ".join(f"{component} IS NULL" for component in self.split(ledger_key))

    def build_match_condition(self, ledger_key: str) -> str:
        """Return the condition that the row `t` has the key in the expression `ledger_key`."""
        pairs = zip(self.expressions, self.deserialize(ledger_key), strict=True)
        return " AND ".join(f"{column} IS NOT DISTINCT FROM {value}" for column, value in pairs)
