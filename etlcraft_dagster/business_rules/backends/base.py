"""The interface of the engines that evaluate rules."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from etlcraft_dagster.audit.flags import GONE, RESOLVED
from etlcraft_dagster.business_rules.backends.cancellation import CancellationToken
from etlcraft_dagster.business_rules.backends.conditions import RuleCondition
from etlcraft_dagster.business_rules.backends.table_schema import SAME_KEY, RowKey, TableSchema
from etlcraft_dagster.sql.execution import Connection
from etlcraft_dagster.sql.identifiers import TableName, quote_identifier
from etlcraft_dagster.sql.literals import join_conditions, quote_literal

_ROW_ID = re.compile(r"\bt\.rowid\b", re.IGNORECASE)

type Conditions = Mapping[str, RuleCondition]
"""The conditions of some rules, by rule name."""
FILTER_BARRIER = f"LIMIT {2**62 - 1}"
"""Removes no row, and keeps the outer query's filters out of a subquery."""


@dataclass(frozen=True)
class KeyQuery:
    """Selects the key and `values` (expressions on `t`, by alias) of the current rows that meet `condition`."""

    key: RowKey
    scope: str | None = None
    """The condition that limits the rows to evaluate."""
    key_filter: str | None = None
    """A DuckDB query whose column `key` has the only ledger keys to evaluate."""
    condition: str | None = None
    values: Mapping[str, str] = field(default_factory=dict)
    optimize: bool = True
    """If false, a rule runs exactly as written, and never on a row outside `scope` and `key_filter`. That is slower."""

    def replace_rule(self, rule: RuleCondition) -> "KeyQuery":
        return replace(self, condition=self.build_rule_condition(rule))

    def build_rule_condition(self, rule: RuleCondition) -> str:
        return replace(rule, scope=rule.scope or self.scope).build_sql(inline=self.optimize)

    def build_sql(self, key_condition: str | None = None, *, as_strings: bool = False) -> str:
        """Return the query in the table's dialect. `key_condition` is the backend's translation of `key_filter`."""
        select, row_filter = self.build_select_clause(as_strings=as_strings), self.build_row_filter(key_condition)
        if self.optimize:
            return f"{select} FROM {self.key.schema.sql} t WHERE {join_conditions(row_filter, self.condition)}"
        return f"{select} {self.build_barrier(row_filter)}"

    def build_select_clause(self, *, as_strings: bool = False) -> str:
        schema, columns = self.key.schema, dict(zip(self.key.aliases, self.key.expressions, strict=True))
        return "SELECT " + ", ".join(
            f"{schema.cast_to_string(value) if as_strings else value} AS {schema.quote_identifier(alias)}"
            for alias, value in {**columns, **self.values}.items()
        )

    def build_row_filter(self, key_condition: str | None = None) -> str:
        return join_conditions(self.key.schema.build_current_filter(), self.scope, key_condition)

    def build_barrier(self, row_filter: str) -> str:
        """Return FROM and WHERE clauses that apply `row_filter` first."""
        columns = "*, t.rowid" if _ROW_ID.search(self.condition or "") else "*"  # `*` omits that pseudocolumn
        rows = f"SELECT {columns} FROM {self.key.schema.sql} t WHERE {row_filter} {FILTER_BARRIER}"
        return f"FROM ({rows}) t WHERE {join_conditions(self.condition)}"

    def serialize_keys(self, relation: str) -> str:
        """Return a DuckDB subquery for the ledger `key` and the `values` of `relation`, this query's result."""
        ledger_key = self.key.serialize([quote_identifier(alias) for alias in self.key.aliases])
        return f"(SELECT {', '.join([f'{ledger_key} AS key', *map(quote_identifier, self.values)])} FROM {relation})"


class RuleBackend(Protocol):
    """An engine that evaluates rules. It returns rows as DuckDB SQL that is valid on the given `cursor`."""

    dialect: str

    def get_schema(self, name: TableName) -> TableSchema | None:
        """Return the schema of the table or view `name`, or None if there is none."""

    def list_tables(self) -> Iterable[TableName]: ...

    def is_readable(self, name: TableName) -> bool:
        """Return whether a rule may use `name` in a FROM clause."""

    def bind_query(self, sql: str) -> None:
        """Raise `DefinitionError` if the engine rejects `sql`, which must select no row."""

    def get_engine(self, cursor: Connection, rule: RuleCondition) -> tuple[str, str | None]:
        """Return the name of the engine that evaluates `rule`, and the reason if that is not its table's engine."""
        return self.dialect, None

    def find_violations(self, cursor: Connection, query: KeyQuery, rules: Conditions, token: CancellationToken) -> str:
        """Return a subquery with `rule`, `key` and the values of `query`, for each row and each rule it violates."""

    def fetch_rows(self, cursor: Connection, query: KeyQuery, token: CancellationToken) -> str:
        """Return a subquery with the `key` and the values of each row of `query`."""

    def fetch_query(self, cursor: Connection, sql: str, columns: Sequence[str], token: CancellationToken) -> str:
        """Run the complete query `sql`, and return a table with its first values as strings, named `columns`."""

    def get_query_engine(self, sql: str) -> tuple[str, str | None]:
        """Like `get_engine`, for the `sql` that `fetch_query` has run."""
        return self.dialect, None

    def find_clearable_keys(
        self, cursor: Connection, key: RowKey, key_filter: str, scope: str, token: CancellationToken
    ) -> str:
        """Return a query for each `key` of `key_filter` with a row in `scope` or no row, and its cleared `reason`."""
        query = KeyQuery(key, key_filter=key_filter, values={"in_scope": f"CASE WHEN {scope} THEN 1 ELSE 0 END"})
        return f"""SELECT a.key, if(in_scope IS NULL, {GONE}, {RESOLVED}) AS reason
            FROM (SELECT DISTINCT key FROM ({key_filter})) a LEFT JOIN (
                SELECT key, max(in_scope::INT) AS in_scope FROM {self.fetch_rows(cursor, query, token)} GROUP BY key
            ) b ON {SAME_KEY} WHERE in_scope IS DISTINCT FROM 0"""


def find_violations_in_one_scan(query: KeyQuery, rules: Conditions, fetch_rows: Callable[[KeyQuery], str]) -> str:
    """Implement `RuleBackend.find_violations` with one call of `fetch_rows`, for engines whose scans are expensive."""
    if len(rules) == 1:
        [(name, rule)] = rules.items()
        return f"(SELECT {quote_literal(name)} AS rule, * FROM {fetch_rows(query.replace_rule(rule))})"
    conditions = [query.build_rule_condition(rule) for rule in rules.values()]
    indicators = {f"rule {index}": f"CASE WHEN {sql} THEN 1 ELSE 0 END" for index, sql in enumerate(conditions)}
    rows = fetch_rows(replace(query, condition=" OR ".join(conditions), values={**query.values, **indicators}))
    names = ", ".join(f'if("rule {index}"::INT = 1, {quote_literal(name)}, NULL)' for index, name in enumerate(rules))
    columns = ", ".join(map(quote_identifier, ["key", *query.values]))
    return f"(FROM (SELECT unnest([{names}]) AS rule, {columns} FROM {rows}) WHERE rule IS NOT NULL)"
