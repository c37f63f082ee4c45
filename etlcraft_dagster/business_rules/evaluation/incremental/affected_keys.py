"""The keys that an incremental evaluation covers."""

from dataclasses import dataclass

from etlcraft_dagster.business_rules.backends.table_schema import RowKey
from etlcraft_dagster.sql.execution import Connection, create_temp_table
from etlcraft_dagster.sql.identifiers import quote_identifier


@dataclass(frozen=True)
class AffectedKeys:
    """Every key whose result can have changed. All rows of these keys are evaluated."""

    row_filters: tuple[str, ...] = ()
    """The clauses after `FROM <table> t` that select the new rows, and those that match a changed lookup row."""
    includes_flagged: bool = False
    """Whether the flagged keys count too, so that the evaluation finds every violation in the table."""

    @property
    def is_empty(self) -> bool:
        return not self.row_filters and not self.includes_flagged

    def create_table(self, cursor: Connection, key: RowKey, flags_query: str) -> str:
        """Return a table with the `aliases` of `key`, which may repeat. `flags_query` has the flagged keys."""
        selects = [f"SELECT {', '.join(key.expressions)} FROM {key.schema.sql} t {sql}" for sql in self.row_filters]
        if self.includes_flagged:
            selects.append(f"SELECT {', '.join(key.deserialize('key'))} FROM {flags_query}")
        aliases = ", ".join(map(quote_identifier, key.aliases))
        return create_temp_table(cursor, f"FROM ({' UNION ALL '.join(selects)}) keys({aliases})")
