"""Determines which rows a rule must evaluate, so that no row is ever skipped."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from etlcraft_dagster.audit import load_log, rule_runs, task_runs
from etlcraft_dagster.audit.rule_runs import RuleProgress, RuleState
from etlcraft_dagster.business_rules.backends.duckdb import DuckDbBackend
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule
from etlcraft_dagster.business_rules.compiler.shorthands import get_remote_connection_name
from etlcraft_dagster.business_rules.evaluation.incremental.affected_keys import AffectedKeys
from etlcraft_dagster.business_rules.evaluation.incremental.planner import IncrementalPlanner
from etlcraft_dagster.business_rules.results import TaskContext
from etlcraft_dagster.config import DefinitionOrigin, Table
from etlcraft_dagster.config.audit_columns import RUN_ID
from etlcraft_dagster.sql.execution import Connection, fetch_scalar

type _Recheck = Literal["flagged_keys", "latest_loads"] | None


@dataclass(frozen=True)
class Scope:
    run_ids: tuple[int, ...] | None = None
    """The pipeline runs whose rows are evaluated. None means all rows."""
    recheck: _Recheck = None
    """Further rows: all rows of flagged keys, or after an unload, the latest load of each key that ever violated."""
    may_have_deleted_keys: bool = True
    affected_keys: AffectedKeys | None = None
    """For the whole table: the only keys whose result can differ from the ledger, if they are known."""

    @property
    def is_whole_table(self) -> bool:
        return self.run_ids is None

    @property
    def covers_open_flags(self) -> bool:
        """Whether every flagged key is evaluated, so that a flag without a violation can be cleared."""
        return self.is_whole_table or self.recheck is not None


@dataclass(frozen=True, eq=False)
class RuleEvaluation:
    """A planned evaluation of `rule`, whose ledger `state` is from before this task run."""

    rule: CompiledRule
    state: RuleState
    scope: Scope
    last_load_id: int | None = None
    table_row_count: int | None = None
    new_run_ids: list[int] | None = None
    """For an external table, the runs that the rule evaluates for the first time. The clean view then shows them."""
    previous_rule: CompiledRule | None = None
    """The rule before its edit, if it has open flags and still compiles."""
    input_versions: str | None = None

    @cached_property
    def progress(self) -> RuleProgress:
        """The progress to record if this evaluation succeeds."""
        rule, key_columns = self.rule, json.dumps(self.rule.key_columns)
        is_inserted = rule.config.origin is DefinitionOrigin.ENGINE_DB
        counts = self.last_load_id, self.table_row_count
        return RuleProgress(rule.fingerprint, key_columns, *counts, is_inserted, rule.tracks_loads, self.input_versions)

    @property
    def scan_key(self) -> tuple[object, ...]:
        """Evaluations with equal values read the same rows, apart from their `affected_keys`."""
        if (config := self.rule.config).is_table_level:
            has_own_query = config.reads_load_log or (config.metric and config.metric.sql)
            return self.rule.key, self.scope, config.is_per_file, config.where, has_own_query and config.name
        keys = self.scope.affected_keys
        return self.rule.key, replace(self.scope, affected_keys=None), keys and (keys.is_empty, keys.includes_flagged)

    @property
    def can_share_queries(self) -> bool:
        """Whether the rule is fast enough for a batch: it reads only `t`, or a part of a table in the warehouse."""
        rule, scope = self.rule, self.scope
        is_partial = not scope.is_whole_table or scope.affected_keys is not None
        is_fast = rule.reads_only_evaluated_row or (is_partial and type(rule.backend) is DuckDbBackend)
        return is_fast and not scope.recheck and not self.has_new_key

    @property
    def has_new_key(self) -> bool:
        """Whether the open flags identify rows by other columns, so that all of them must be cleared."""
        return self.state.progress.key_columns not in (None, self.progress.key_columns)

    @property
    def is_edited(self) -> bool:
        return self.state.progress.fingerprint != self.rule.fingerprint

    @property
    def is_outdated(self) -> bool:
        return self.is_edited or self.state.progress.last_load_id != self.last_load_id


class ScopeResolver:
    """Plans the evaluations of the rules of one `table`."""

    def __init__(self, context: TaskContext, table: Table, connection: Connection, planner: IncrementalPlanner) -> None:
        self._planner = planner
        self._context = context
        self._table = table
        self._connection = connection

    def plan_evaluation(self, rule: CompiledRule, state: RuleState) -> RuleEvaluation:
        configured_scope = rule.config.effective_scope
        is_whole_table = self._context.force or configured_scope == "table" or not rule.schema.find_column(RUN_ID)
        is_whole_table |= state.progress.fingerprint != rule.fingerprint
        recheck: _Recheck = "flagged_keys" if configured_scope == "flagged" and state.open_count else None
        if self._table.source.external and rule.config.is_table_level and not rule.config.reads_rows_in_scope:
            return RuleEvaluation(rule, state, Scope())
        if self._table.source.external:
            run_ids = None if is_whole_table else self._list_pending_external_runs(state)
            scope = Scope(run_ids, recheck if run_ids else None)
            return RuleEvaluation(rule, state, scope, new_run_ids=self._list_new_run_ids(rule, run_ids))
        last_load_id = max((run.last_load_id for run in self._run_totals), default=0)
        if rule.config.is_table_level:  # it finds its own new loads, from its measurements
            return RuleEvaluation(
                rule, state, Scope(None if is_whole_table and rule.config.is_per_file else ()), last_load_id
            )
        versions, keys = self._planner.plan(rule, state.progress, self._context.force)
        scope = Scope(affected_keys=keys) if is_whole_table else self._resolve_load_scope(rule, state.progress, recheck)
        return RuleEvaluation(rule, state, scope, last_load_id, self._row_count, input_versions=versions)

    def _resolve_load_scope(self, rule: CompiledRule, progress: RuleProgress, recheck: _Recheck) -> Scope:
        """Return the scope that covers this run's load and all loads after `progress`."""
        new_runs = [run for run in self._run_totals if run.last_load_id > (progress.last_load_id or 0)]
        run_ids = {run.run_id for run in new_runs}
        run_ids |= {run.run_id for run in self._run_totals if run.run_id == self._context.pipeline_run_id}
        # The row count reveals manual inserts and deletes. Without deletes, no scan for missing keys is needed.
        expected_count = (progress.table_row_count or 0) + sum(run.rows_added for run in new_runs)
        if (self._table.is_overwritten and run_ids) or (self._row_count or 0) > expected_count:
            return Scope()
        has_removed_rows = any(run.rows_removed for run in new_runs)
        if has_removed_rows and self._table.is_appended:
            recheck = recheck or "latest_loads"
        has_versions = bool(rule.schema.build_current_filter())
        may_have_deleted_keys = has_removed_rows or has_versions or self._row_count != expected_count
        return Scope(tuple(sorted(run_ids)), recheck, may_have_deleted_keys)

    def _list_pending_external_runs(self, state: RuleState) -> tuple[int, ...] | None:
        """Return the ids of this run and of the runs that the rule missed, or None if one of them specified no id."""
        if self._context.specified_run_id is None:
            return None
        last_task_run_id = state.task_run_id or 0
        missed = {run_id for task_run_id, run_id in self._specified_run_ids.items() if task_run_id > last_task_run_id}
        run_ids = {self._context.specified_run_id, *(run_id for run_id in missed if run_id is not None)}
        return None if None in missed else tuple(sorted(run_ids))

    def _list_new_run_ids(self, rule: CompiledRule, run_ids: tuple[int, ...] | None) -> list[int] | None:
        if get_remote_connection_name(self._table) or not rule.schema.find_column(RUN_ID):
            return None
        query = rule_runs.build_evaluated_runs_query(self._table.id, {rule.name: rule.fingerprint})
        evaluated_ids = {run_id for (run_id,) in self._connection.execute(query).fetchall()}
        return sorted(set(run_ids or self._stored_run_ids) - evaluated_ids)

    @cached_property
    def _run_totals(self) -> list[load_log.RunTotals]:
        return load_log.list_run_totals(self._connection, self._table.id)

    @cached_property
    def _row_count(self) -> int | None:
        query = f"SELECT count(*) FROM {self._table.name.sql}"
        return fetch_scalar(self._connection, query) if self._table.is_appended else None

    @cached_property
    def _specified_run_ids(self) -> dict[int, int | None]:
        return task_runs.read_specified_run_ids(self._connection, self._table.task_name)

    @cached_property
    def _stored_run_ids(self) -> list[int]:
        run_id = f"TRY_CAST({RUN_ID} AS BIGINT)"
        query = f"SELECT list(DISTINCT {run_id}) FROM {self._table.name.sql} WHERE {run_id} IS NOT NULL"
        return fetch_scalar(self._connection, query) or []
