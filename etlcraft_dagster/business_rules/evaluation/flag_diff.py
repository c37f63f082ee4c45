"""Computes the flags to open and to clear, with set operations in DuckDB."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from threading import Lock

import duckdb

from etlcraft_dagster.audit.flags import GONE, RESOLVED, RULE_CHANGED, build_open_keys_query
from etlcraft_dagster.audit.load_log import build_loads_query
from etlcraft_dagster.audit.violations import build_rule_violations_query, build_violations_query
from etlcraft_dagster.business_rules.backends.cancellation import CancellationToken
from etlcraft_dagster.business_rules.backends.conditions import Parameters
from etlcraft_dagster.business_rules.backends.table_schema import SAME_KEY
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule
from etlcraft_dagster.business_rules.evaluation.evidence import build_evidence_query
from etlcraft_dagster.business_rules.evaluation.scope import RuleEvaluation, Scope
from etlcraft_dagster.business_rules.evaluation.violations import SAME_LOAD, ViolationFinder
from etlcraft_dagster.business_rules.evaluation.waiver_coverage import compute_coverage
from etlcraft_dagster.business_rules.results import MetricSummary
from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.sql.execution import Connection, create_temp_table, fetch_scalar
from etlcraft_dagster.sql.literals import quote_literal

_SAME_FLAG = f"a.rule = b.rule AND {SAME_KEY}"
_SHARED_DATABASE = "etlcraft_scratch"  # holds the tables that several cursors read


@dataclass(frozen=True)
class FlagChanges:
    """The changes of one rule to the ledger. The queries are valid on the cursor that computed them."""

    flagged_count: int = 0
    cleared_count: int = 0
    flagged_query: str = ""
    """Selects the `key` and the evidence of each flag to open."""
    cleared_query: str = ""
    """Selects the `key`, `flag_id` and `reason` of each flag to clear."""
    rows_query: str | None = None
    """Selects the `key` and `run_id` of each violating row in scope, if there is one."""
    added_query: str | None = None
    """Selects those that the ledger lacks: the violations to record if the rule `tracks_loads`, else unflagged rows."""
    removed_query: str | None = None
    """Selects the `key` and `run_id` of each violation to delete."""
    coverage_query: str | None = None
    """The result of `compute_coverage`."""
    measurements_query: str | None = None
    """For a table-level rule, the argument of `metrics.insert_measurements`."""
    summary: MetricSummary | None = None
    is_incremental: bool = False
    engine: tuple[str, str | None] | None = None
    """For a table-level rule, the result of `RuleBackend.get_query_engine`."""


class FlagDiffer(ExitStack):
    """Serves all `evaluations` of one task run, from any thread, and caches the results that they share."""

    def __init__(self, connection: Connection, evaluations: Sequence[RuleEvaluation], parameters: Parameters) -> None:
        super().__init__()
        self._evaluations = evaluations
        self.parameters = parameters
        self._locks = {evaluation.scan_key: Lock() for evaluation in evaluations}
        self._clearable_tables: dict[object, str | None] = {}
        if any(item.state.open_count and not item.scope.covers_open_flags for item in evaluations):
            connection.execute(f"ATTACH OR REPLACE ':memory:' AS {_SHARED_DATABASE}")
            self.callback(connection.execute, f"DETACH {_SHARED_DATABASE}")

    def compute_changes(
        self, cursor: Connection, evaluations: Sequence[RuleEvaluation], token: CancellationToken, *, optimize: bool
    ) -> list[FlagChanges]:
        """Run `evaluations`, which have the same `scan_key`, and return the changes of each."""
        first, scope, rules = evaluations[0], evaluations[0].scope, [item.rule for item in evaluations]
        flagged_names = [item.rule.name for item in evaluations if item.state.open_count]
        flags = f"(SELECT rule, key, flag_id FROM ({build_open_keys_query(rules[0].table.id, *flagged_names)}))"
        is_partial = bool(flagged_names) and not scope.covers_open_flags
        finder = ViolationFinder(cursor, self.parameters, token)
        # Queried first: in another database, a violating row that arrives between the queries must not clear a flag.
        clearable = self._get_clearable_keys(finder, first) if is_partial else None
        if scope.run_ids == () and not scope.recheck and not clearable and not _has_stale_state(evaluations):
            return [FlagChanges() for _ in evaluations]
        affected_keys = scope.affected_keys if optimize else None
        if affected_keys and affected_keys.is_empty:
            return [_add_coverage(finder, evaluation, FlagChanges(is_incremental=True)) for evaluation in evaluations]
        evaluated_flags = None
        if affected_keys:
            rows, evaluated_flags = finder.find_incrementally(evaluations, flags)
        else:
            rows = finder.find_in_scope(rules, scope, optimize=optimize)
        violations = create_temp_table(cursor, f"FROM {rows}")
        unflagged, cleared = violations, None
        if flagged_names and first.has_new_key:
            cleared = create_temp_table(cursor, f"SELECT *, {GONE} AS reason FROM {flags}")
        elif flagged_names:
            unflagged = create_temp_table(cursor, f"FROM {violations} a ANTI JOIN {flags} b ON {_SAME_FLAG}")
            unmatched = f"FROM {evaluated_flags or flags} a ANTI JOIN {violations} b ON {_SAME_FLAG}"
            if not is_partial:
                cleared = _add_reasons(finder, first.rule, unmatched)
            elif clearable:
                query = f"SELECT a.*, b.reason FROM ({unmatched}) a JOIN {clearable} b ON {SAME_KEY}"
                cleared = create_temp_table(cursor, query)
            if cleared and not scope.is_whole_table:
                _keep_null_keys_flagged(finder, rules, cleared)
        query = f"SELECT rule, key, count(*) AS row_count FROM {unflagged} GROUP BY rule, key HAVING row_count > 1"
        repeated = create_temp_table(cursor, query)
        extra_rows = f"(SELECT rule, row_count - 1 AS row_count FROM {repeated})"
        tables = {"rows": violations, "unflagged": unflagged, "cleared": cleared}
        tables |= _diff_whole_table(cursor, evaluations, violations, evaluated_flags) if scope.is_whole_table else {}
        counts = _count_by_rule(cursor, tables, extra_rows)
        results = []
        for evaluation in evaluations:
            name, where = evaluation.rule.name, f"WHERE rule = {quote_literal(evaluation.rule.name)}"
            repeated_keys = f"FROM {repeated} {where}" if counts[name, "extra"] else None
            changes = FlagChanges(
                counts[name, "unflagged"] - counts[name, "extra"],
                counts[name, "cleared"],
                build_evidence_query(evaluation.rule, f"FROM {unflagged} {where}", repeated_keys),
                f"FROM {cleared} {where}",
                f"SELECT key, run_id FROM {violations} {where}" if counts[name, "rows"] else None,
                f"SELECT key, run_id FROM {unflagged} {where}" if counts[name, "unflagged"] else None,
                is_incremental=affected_keys is not None,
            )
            if changes.cleared_count and evaluation.is_edited and evaluation.state.sql and not evaluation.has_new_key:
                changes = replace(changes, cleared_query=_attribute_to_edit(finder, evaluation, changes.cleared_query))
            if "added" in tables and _has_violations(evaluation):
                added, removed = (
                    f"SELECT key, run_id FROM {tables[label]} {where}" if counts[name, label] else None
                    for label in ("added", "removed")
                )
                changes = replace(changes, added_query=added, removed_query=removed)
            elif evaluation.rule.tracks_loads:
                changes = _diff_violations(finder, evaluation, changes, has_repeated_keys=bool(repeated_keys))
            results.append(_add_coverage(finder, evaluation, changes))
        return results

    def _get_clearable_keys(self, finder: ViolationFinder, evaluation: RuleEvaluation) -> str | None:
        """Return a table of the flagged keys with a row in scope or no row at all, computed once per `scan_key`."""
        scan_key, rule = evaluation.scan_key, evaluation.rule
        with self._locks[scan_key]:
            if scan_key not in self._clearable_tables:
                names = [item.rule.name for item in self._evaluations if item.scan_key == scan_key]
                flags = build_open_keys_query(rule.table.id, *names)
                query = _find_clearable_keys(finder, rule, evaluation.scope, flags)
                table = f"{_SHARED_DATABASE}.clearable_{list(self._locks).index(scan_key)}"
                row_count = query and fetch_scalar(finder.cursor, f"CREATE OR REPLACE TABLE {table} AS {query}")
                self._clearable_tables[scan_key] = table if row_count else None
            return self._clearable_tables[scan_key]


def _find_clearable_keys(finder: ViolationFinder, rule: CompiledRule, scope: Scope, flags: str) -> str | None:
    run_filter = rule.schema.build_run_filter(scope.run_ids or ())
    if scope.may_have_deleted_keys:
        return rule.backend.find_clearable_keys(finder.cursor, rule.key, flags, run_filter, finder.token)
    if not scope.run_ids:
        return None
    rows = finder.fetch_rows(rule, scope=run_filter)
    return f"SELECT DISTINCT key, {RESOLVED} AS reason FROM ({flags}) a SEMI JOIN {rows} b ON {SAME_KEY}"


def _has_stale_state(evaluations: Sequence[RuleEvaluation]) -> bool:
    """Return whether rows may have been deleted that a waiver or a recorded violation refers to."""
    has_state = any(item.state.has_waivers or item.state.last_violating_run_id is not None for item in evaluations)
    return has_state and evaluations[0].scope.may_have_deleted_keys


def _add_reasons(finder: ViolationFinder, rule: CompiledRule, flags_query: str) -> str | None:
    """Return a table of the flags of `flags_query` with the `reason` for clearing each, or None if it has none."""
    flags = create_temp_table(finder.cursor, flags_query)
    if not fetch_scalar(finder.cursor, f"SELECT count(*) FROM {flags}"):
        return None
    rows = finder.fetch_rows(rule, key_filter=f"FROM {flags}")
    reason = f"if(EXISTS (FROM {rows} b WHERE {SAME_KEY}), {RESOLVED}, {GONE})"
    return create_temp_table(finder.cursor, f"SELECT *, {reason} AS reason FROM {flags} a")


def _keep_null_keys_flagged(finder: ViolationFinder, rules: Sequence[CompiledRule], cleared_table: str) -> None:
    """Delete from `cleared_table` each null key that has a violating row in any load, for the `rules` with a threshold.

    A threshold counts each such row as a key of its own, so another row with a null key does not resolve it.
    """
    for rule in rules:
        flags = f"FROM {cleared_table} a WHERE rule = {quote_literal(rule.name)}"
        null_keys = f"{flags} AND ({rule.key.build_null_condition('key')})"
        can_recheck = rule.tracks_loads or not rule.depends_on_scope
        if rule.config.fail_above and can_recheck and fetch_scalar(finder.cursor, f"SELECT count(*) {null_keys}"):
            rows = finder.find_for_keys(rule, null_keys)
            finder.cursor.execute(f"DELETE {flags} AND EXISTS (FROM {rows} b WHERE {SAME_KEY})")


def _attribute_to_edit(finder: ViolationFinder, evaluation: RuleEvaluation, cleared_query: str) -> str:
    """Return `cleared_query` with `rule_changed` for each key that has no new row and still violates the old rule."""
    rule, keys = evaluation.rule, f"FROM ({cleared_query}) WHERE reason = {RESOLVED}"
    if previous_rule := evaluation.previous_rule:
        with suppress(duckdb.DataError, EtlcraftError):  # the edit may have fixed a rule that fails
            keys = f"FROM {create_temp_table(finder.cursor, f'FROM {finder.find_for_keys(previous_rule, keys)}')}"
    if not rule.table.source.external and not rule.table.is_overwritten:  # an overwrite also renews unchanged rows
        new_loads = f"{build_loads_query(rule.table.id)} AND load_id > {evaluation.state.progress.last_load_id or 0}"
        new_rows = f"FROM {finder.fetch_rows(rule, key_filter=keys)} SEMI JOIN ({new_loads}) USING (run_id)"
        keys = f"FROM ({keys}) a ANTI JOIN ({new_rows}) b ON {SAME_KEY}"
    reason = f"if(EXISTS (FROM ({keys}) b WHERE {SAME_KEY}), {RULE_CHANGED}, reason)"
    query = f"SELECT * REPLACE ({reason} AS reason) FROM ({cleared_query}) a"
    return f"FROM {create_temp_table(finder.cursor, query)}"


def _has_violations(evaluation: RuleEvaluation) -> bool:
    return evaluation.rule.tracks_loads and evaluation.state.last_violating_run_id is not None


def _diff_whole_table(
    cursor: Connection, evaluations: Sequence[RuleEvaluation], rows: str, evaluated_flags: str | None
) -> dict[str, str]:
    """Return subqueries for the `added` and `removed` violations of the `evaluations` that have recorded some."""
    if not (names := [item.rule.name for item in evaluations if _has_violations(item)]):
        return {}
    stored = build_rule_violations_query(evaluations[0].rule.table.id, *names)
    is_same = f"a.rule = b.rule AND {SAME_LOAD}"
    # After an evaluation of the whole table, the key of every recorded violation is flagged.
    evaluated = f"FROM ({stored}) a SEMI JOIN {evaluated_flags} b ON {_SAME_FLAG}" if evaluated_flags else stored
    removed = f"FROM ({evaluated}) a ANTI JOIN {rows} b ON {is_same}"
    added = f"SELECT DISTINCT rule, key, run_id, true AS is_added FROM {rows} a ANTI JOIN ({stored}) b ON {is_same}"
    table = create_temp_table(cursor, f"{added} UNION ALL SELECT *, false FROM ({removed})")
    return {"added": f"(FROM {table} WHERE is_added)", "removed": f"(FROM {table} WHERE NOT is_added)"}


def _diff_violations(
    finder: ViolationFinder, evaluation: RuleEvaluation, changes: FlagChanges, *, has_repeated_keys: bool
) -> FlagChanges:
    """Return `changes` with the violations to record and to delete. A key that may have lost rows is evaluated anew."""
    rule, scope, state = evaluation.rule, evaluation.scope, evaluation.state
    rows, stored = changes.rows_query, build_violations_query(*rule.id)
    if state.last_violating_run_id is None:
        is_distinct = not rows or not (has_repeated_keys or state.open_count)
        return replace(changes, added_query=rows if is_distinct else f"SELECT DISTINCT * FROM ({rows})")
    assert scope.run_ids is not None, "`_diff_whole_table` handles the other scopes"
    rows, evaluated = rows or f"{stored} AND false", f"{stored} AND run_id IN {list(scope.run_ids)}"
    keys = f"SELECT key FROM ({changes.cleared_query})" if changes.cleared_count else None
    if keys := stored if scope.may_have_deleted_keys or scope.recheck else keys:
        rechecked = create_temp_table(finder.cursor, f"SELECT key, run_id FROM {finder.find_for_keys(rule, keys)}")
        rows += f" UNION ALL FROM {rechecked}"
        evaluated += f" UNION ALL FROM ({stored}) a SEMI JOIN ({keys}) b ON {SAME_KEY}"
    elif all(run_id > state.last_violating_run_id for run_id in scope.run_ids):
        return replace(changes, added_query=changes.rows_query and f"SELECT DISTINCT * FROM ({rows})")
    return replace(
        changes,
        added_query=f"SELECT DISTINCT * FROM ({rows}) a ANTI JOIN ({stored}) b ON {SAME_LOAD}",
        removed_query=f"FROM ({evaluated}) a ANTI JOIN ({rows}) b ON {SAME_LOAD}",
    )


def _add_coverage(finder: ViolationFinder, evaluation: RuleEvaluation, changes: FlagChanges) -> FlagChanges:
    """Return `changes` with the coverage of the waivers whose keys may have other violating rows than before."""
    queries = filter(None, (changes.rows_query, changes.cleared_query if changes.cleared_count else None))
    keys = " UNION ALL ".join(f"SELECT key FROM ({query})" for query in queries)
    affects_any_key = evaluation.scope.covers_open_flags or evaluation.scope.may_have_deleted_keys
    if not evaluation.state.has_waivers or not (keys or affects_any_key):
        return changes
    return replace(changes, coverage_query=compute_coverage(finder, evaluation, None if affects_any_key else keys))


def _count_by_rule(cursor: Connection, tables: Mapping[str, str | None], extra_rows: str) -> Counter[tuple[str, str]]:
    """Return the row counts of `tables` by rule and label, and the sum of `row_count` in `extra_rows` as `extra`."""
    queries = [f"SELECT rule, '{label}', count(*) FROM {name} GROUP BY rule" for label, name in tables.items() if name]
    queries.append(f"SELECT rule, 'extra', sum(row_count) FROM {extra_rows} GROUP BY rule")
    rows = cursor.execute(" UNION ALL ".join(queries)).fetchall()
    return Counter({(rule, label): count for rule, label, count in rows})
