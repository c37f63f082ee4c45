"""Queries a table's backend for the violations in a scope."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from etlcraft_dagster.audit.flags import build_open_keys_query
from etlcraft_dagster.audit.load_log import build_loads_query
from etlcraft_dagster.audit.violations import build_violations_query
from etlcraft_dagster.business_rules.backends.base import KeyQuery
from etlcraft_dagster.business_rules.backends.cancellation import CancellationToken
from etlcraft_dagster.business_rules.backends.conditions import Parameters
from etlcraft_dagster.business_rules.backends.duckdb import build_key_condition
from etlcraft_dagster.business_rules.backends.table_schema import SAME_KEY
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule
from etlcraft_dagster.business_rules.evaluation.evidence import build_row_query, build_run_id
from etlcraft_dagster.business_rules.evaluation.incremental.affected_keys import AffectedKeys
from etlcraft_dagster.business_rules.evaluation.scope import RuleEvaluation, Scope
from etlcraft_dagster.sql.execution import Connection, create_temp_table
from etlcraft_dagster.sql.literals import quote_literal, quote_literal_list

SAME_LOAD = f"{SAME_KEY} AND a.run_id = b.run_id"
"""Joins the relations `a` and `b` on the rows that one load has of one key."""


@dataclass(frozen=True)
class ViolationFinder:
    """Returns subqueries that are valid on `cursor`, with the `run_id` and the columns of `build_row_query`."""

    cursor: Connection
    parameters: Parameters = field(default_factory=dict)
    token: CancellationToken = field(default_factory=CancellationToken)

    def find_in_scope(self, rules: Sequence[CompiledRule], scope: Scope, *, optimize: bool) -> str:
        """Return each violating row once, with its `rule`. `rules` share one key; a recheck needs a single rule."""
        first = rules[0]
        query = replace(build_row_query(rules), optimize=optimize)
        run_filter = None if scope.run_ids is None else first.schema.build_run_filter(scope.run_ids)
        if scope.recheck == "flagged_keys" and first.config.reads_rows_in_scope:
            # `$$rows_in_scope` must contain both the new rows and the rows of flagged keys.
            flags = f"FROM ({build_open_keys_query(*first.id)}) f WHERE {first.key.build_match_condition('f.key')}"
            return self._find(rules, replace(query, scope=f"{run_filter} OR EXISTS ({flags})"))
        rows = self._find(rules, replace(query, scope=run_filter))
        if scope.recheck == "flagged_keys":
            rechecked = self._find(rules, replace(query, key_filter=build_open_keys_query(*first.id)))
        elif scope.recheck == "latest_loads":
            rechecked = self._find_in_latest_loads(first)
        else:
            return rows
        rechecked = f"SELECT {quote_literal(first.name)} AS rule, COLUMNS(lambda name: name <> 'rule') FROM {rechecked}"
        return f"(FROM {rows} UNION ALL BY NAME {rechecked} WHERE run_id NOT IN {list(scope.run_ids or ())})"

    def find_incrementally(self, evaluations: Sequence[RuleEvaluation], flags_query: str) -> tuple[str, str]:
        """Like `find_in_scope` for each rule's `affected_keys`. Also return a table of the evaluated flags."""
        rules = [item.rule for item in evaluations]
        groups: dict[AffectedKeys, list[CompiledRule]] = {}
        for item in evaluations:
            assert item.scope.affected_keys
            groups.setdefault(item.scope.affected_keys, []).append(item.rule)
        query, row_queries, flag_queries = build_row_query(rules), [], []
        for affected_keys, group in groups.items():
            keys_table = affected_keys.create_table(self.cursor, query.key, flags_query)
            condition = build_key_condition(self.cursor, query.key, keys_table)
            row_queries.append(f"FROM {self._find(group, replace(query, scope=condition))}")
            keys = KeyQuery(query.key).serialize_keys(keys_table)
            names = quote_literal_list(rule.name for rule in group)
            flag_queries.append(f"FROM {flags_query} a SEMI JOIN {keys} b ON {SAME_KEY} WHERE rule IN {names}")
        flags = create_temp_table(self.cursor, " UNION ALL ".join(flag_queries))
        return f"({' UNION ALL '.join(row_queries)})", flags

    def find_for_keys(self, rule: CompiledRule, key_filter: str) -> str:
        """Return each violating row of the keys of `key_filter`, in any load."""
        rows = self.find_waivable_rows(rule, key_filter, ())
        if rule.depends_on_scope and rule.tracks_loads:
            return f"(FROM {rows} a SEMI JOIN ({build_violations_query(*rule.id)}) b ON {SAME_LOAD})"
        return rows

    def find_waivable_rows(self, rule: CompiledRule, key_filter: str, columns: Iterable[str]) -> str:
        """Like `find_for_keys`, with `columns`. If `rule.depends_on_scope`, every row of the keys counts."""
        query = replace(build_row_query([rule], columns), key_filter=key_filter, optimize=False)
        if rule.depends_on_scope:
            return _add_run_id(rule.backend.fetch_rows(self.cursor, query, self.token))
        return self._find([rule], query)

    def fetch_rows(self, rule: CompiledRule, *, scope: str | None = None, key_filter: str | None = None) -> str:
        """Return the `key` and `run_id` of the rows of the table of `rule`, whether they violate it or not."""
        values = {"raw_run_id": build_row_query([rule]).values["raw_run_id"]}
        query = KeyQuery(rule.key, scope, key_filter, values=values)
        return _add_run_id(rule.backend.fetch_rows(self.cursor, query, self.token))

    def _find_in_latest_loads(self, rule: CompiledRule) -> str:
        """Evaluate each key that has violated `rule` on its latest remaining load, since a later one may be gone."""
        flagged, violations = build_open_keys_query(*rule.id), build_violations_query(*rule.id)
        keys = f"SELECT key FROM ({flagged}) UNION SELECT key FROM ({violations})"
        return f"""(FROM {self.find_for_keys(rule, keys)} a SEMI JOIN (
            SELECT key, arg_max(run_id, load_id) AS run_id
            FROM {self.fetch_rows(rule, key_filter=keys)} JOIN ({build_loads_query(rule.table.id)}) USING (run_id)
            GROUP BY key
        ) b ON {SAME_LOAD})"""

    def _find(self, rules: Sequence[CompiledRule], query: KeyQuery) -> str:
        conditions = {rule.name: rule.build_condition(self.parameters) for rule in rules}
        return _add_run_id(rules[0].backend.find_violations(self.cursor, query, conditions, self.token))


def _add_run_id(rows: str) -> str:
    return f"(SELECT * EXCLUDE (raw_run_id), {build_run_id('raw_run_id')} AS run_id FROM {rows})"
