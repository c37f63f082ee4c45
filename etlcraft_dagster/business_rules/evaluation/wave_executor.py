"""Evaluates the rules of one wave in parallel, at most `max_parallel_tasks` at a time."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from datetime import datetime
from itertools import batched
from threading import Lock

import duckdb

from etlcraft_dagster.business_rules.backends.cancellation import CancellationToken
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule
from etlcraft_dagster.business_rules.evaluation.flag_diff import FlagChanges, FlagDiffer
from etlcraft_dagster.business_rules.evaluation.scope import RuleEvaluation
from etlcraft_dagster.business_rules.evaluation.table_level.changes import compute_metric_changes
from etlcraft_dagster.config import Settings
from etlcraft_dagster.errors import EtlcraftError, summarize_error
from etlcraft_dagster.sql.execution import Connection, get_utc_now
from etlcraft_dagster.warehouse import open_cursor

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class _Batch:
    """Evaluations that share one query. Each counts towards `max_parallel_tasks`, except that metrics count as one."""

    evaluations: Sequence[RuleEvaluation]
    optimize: bool = True

    @property
    def is_table_level(self) -> bool:
        return self.evaluations[0].rule.config.is_table_level

    @property
    def slot_count(self) -> int:
        return 1 if self.is_table_level else len(self.evaluations)

    def list_fallbacks(self, token: CancellationToken) -> list["_Batch"]:
        """Return the less optimized batches to run if this one fails, so that no optimization causes a failure."""
        if len(self.evaluations) > 1:
            return [_Batch([evaluation]) for evaluation in self.evaluations]
        can_retry = self.optimize and not self.is_table_level and not token.is_cancelled
        return [_Batch(self.evaluations, optimize=False)] if can_retry else []


@dataclass(frozen=True)
class WaveExecutor[Outcome]:
    """Calls `on_success` or `on_failure` for each rule, on its worker thread, with its cursor and start time."""

    settings: Settings
    connection: Connection
    differ: FlagDiffer
    on_success: Callable[[Connection, RuleEvaluation, FlagChanges, datetime], Outcome]
    on_failure: Callable[[Connection, CompiledRule, str, datetime], Outcome]
    _lock: Lock = field(default_factory=Lock)

    def run(self, evaluations: Sequence[RuleEvaluation]) -> list[Outcome]:
        """Return the outcomes when all `evaluations` have succeeded or failed."""
        free_slots = self.settings.max_parallel_tasks
        queue = deque(_build_batches(evaluations, free_slots))
        running: dict[Future[list[Outcome] | None], tuple[_Batch, CancellationToken]] = {}
        outcomes: list[Outcome] = []
        with ThreadPoolExecutor(free_slots) as pool:
            try:
                while queue or running:
                    while queue and queue[0].slot_count <= free_slots:
                        batch, token = queue.popleft(), CancellationToken(self.settings.rule_timeout)
                        running[pool.submit(self._run_batch, batch, token)] = batch, token
                        free_slots -= batch.slot_count
                    for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                        batch, token = running.pop(future)
                        free_slots += batch.slot_count
                        if (batch_outcomes := future.result()) is None:
                            queue.extend(batch.list_fallbacks(token))
                        outcomes += batch_outcomes or ()
                    for _, token in running.values():
                        if token.is_timed_out:
                            token.cancel()
            finally:  # Ctrl-C must not wait for a slow rule
                while running := {future: job for future, job in running.items() if not future.done()}:
                    for _, token in running.values():
                        token.cancel()
                    wait(running, _POLL_SECONDS)
        return outcomes

    def _run_batch(self, batch: _Batch, token: CancellationToken) -> list[Outcome] | None:
        """Return the outcomes of `batch`, or None if it failed and has fallbacks."""
        started_at, evaluations = get_utc_now(), batch.evaluations
        with self._lock:  # the connection serves one thread at a time
            cursor = open_cursor(self.connection)
        with cursor:
            try:
                token.register_cancel_callback(cursor.interrupt)
                if batch.is_table_level:
                    changes = compute_metric_changes(cursor, evaluations, self.differ.parameters, token)
                else:
                    changes = self.differ.compute_changes(cursor, evaluations, token, optimize=batch.optimize)
            except (duckdb.Error, EtlcraftError) as error:
                token.clear_callbacks()
                if batch.list_fallbacks(token):
                    return None
                return [self.on_failure(cursor, evaluations[0].rule, self._describe_error(error, token), started_at)]
            token.clear_callbacks()
            return [self.on_success(cursor, *pair, started_at) for pair in zip(evaluations, changes, strict=True)]

    def _describe_error(self, error: Exception, token: CancellationToken) -> str:
        if token.is_timed_out and token.is_cancelled:
            return (
                f"it timed out after {self.settings.rule_timeout:g} s. Increase 'rule_timeout' in etlcraft.yaml, "
                "or check whether `etlcraft validate` warns of a nested loop."
            )
        return "it was interrupted." if token.is_cancelled else summarize_error(error)


def _build_batches(evaluations: Sequence[RuleEvaluation], max_size: int) -> list[_Batch]:
    """Group the rules that can share queries. The others come first, since they take longest."""
    batches = []
    groups: dict[object, list[RuleEvaluation]] = {}
    metric_groups: dict[object, list[RuleEvaluation]] = {}
    for evaluation in evaluations:
        if evaluation.rule.config.is_table_level:
            metric_groups.setdefault(evaluation.scan_key, []).append(evaluation)
        elif evaluation.can_share_queries:
            groups.setdefault(evaluation.scan_key, []).append(evaluation)
        else:
            batches.append(_Batch([evaluation]))
    batches += map(_Batch, metric_groups.values())
    return batches + [_Batch(items) for group in groups.values() for items in batched(group, max_size, strict=False)]
