"""Records rule outcomes in the ledger. Each one commits separately, together with its flag changes."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from itertools import count

from etlcraft_dagster.audit import flags, metrics, rule_runs, task_runs, violations, waivers
from etlcraft_dagster.audit.flags import RETIRED, RuleId
from etlcraft_dagster.audit.rule_runs import RuleProgress, RuleRun
from etlcraft_dagster.business_rules.backends.table_schema import SAME_KEY
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule, TableLevelRule
from etlcraft_dagster.business_rules.evaluation.evidence import list_digest_columns
from etlcraft_dagster.business_rules.evaluation.flag_diff import FlagChanges
from etlcraft_dagster.business_rules.evaluation.scope import RuleEvaluation
from etlcraft_dagster.business_rules.evaluation.thresholds import mark_loads_exceeded
from etlcraft_dagster.business_rules.results import RuleOutcome, TaskContext
from etlcraft_dagster.sql.execution import Connection, get_utc_now, transaction


class OutcomeRecorder:
    """Serves one attempt at a task. It can generate ids, because the warehouse lock excludes other writers."""

    def __init__(self, context: TaskContext, connection: Connection, engine_db_ids: Mapping[RuleId, int]) -> None:
        self._context = context
        self._connection = connection
        self._engine_db_ids = engine_db_ids
        self._rule_run_ids = count(rule_runs.get_max_rule_run_id(connection) + 1)
        self.task_run_id, self._is_retry = task_runs.resolve_task_run(
            connection, context.task, context.run_key, reuse_succeeded=context.skip_succeeded_rules
        )

    def start_task_run(self) -> set[RuleId]:
        """Record the task run unless this is a retry, and return the rules that succeeded in earlier attempts."""
        if self._is_retry:
            return rule_runs.list_succeeded_rules(self._connection, self.task_run_id)
        connection, context = self._connection, self._context
        task_runs.insert_task_run(connection, self.task_run_id, context.task, context.run_key, context.specified_run_id)
        return set()

    def finish_task_run(self) -> None:
        task_runs.mark_succeeded(self._connection, self.task_run_id)

    def record_success(
        self, cursor: Connection, evaluation: RuleEvaluation, changes: FlagChanges, started_at: datetime
    ) -> RuleOutcome:
        rule, rule_run_id = evaluation.rule, next(self._rule_run_ids)
        rule_type, engine_db_id = rule.config.type, self._engine_db_ids.get(rule.id)
        outcome = RuleOutcome(
            *rule.id,
            rule.config.wave,
            flagged=changes.flagged_count,
            cleared=changes.cleared_count,
            sql=rule.sql,
            metrics=changes.summary,
            is_incremental=changes.is_incremental,
        )
        engine, engine_reason = changes.engine or rule.backend.get_engine(cursor, rule.build_condition())
        outcome = replace(outcome, engine=engine, engine_reason=engine_reason)
        with transaction(cursor):
            if changes.cleared_count:
                flags.clear_flags(cursor, rule_run_id, changes.cleared_query)
            if evaluation.is_edited and evaluation.state.open_count:
                flags.update_flag_type(cursor, rule.id, rule_type)
            if changes.flagged_count:
                flags.insert_flags(cursor, rule.id, engine_db_id, rule_type, rule_run_id, changes.flagged_query)
            if rule.config.threshold_fraction is not None and changes.rows_query:
                mark_loads_exceeded(cursor, rule, changes.rows_query, _build_new_rows_query(evaluation, changes))
            if changes.removed_query:
                violations.delete_violations(cursor, rule.id, changes.removed_query)
            if changes.added_query and rule.tracks_loads:
                violations.insert_violations(cursor, rule.id, changes.added_query)
            if changes.coverage_query:
                waivers.apply_coverage(cursor, rule.id, changes.coverage_query, list_digest_columns(rule))
            if changes.measurements_query and isinstance(rule, TableLevelRule):
                arguments = rule.id, rule_run_id, rule.measure_fingerprint, changes.measurements_query
                metrics.insert_measurements(cursor, *arguments, is_per_file=rule.config.is_per_file)
            return self._log_outcome(cursor, rule_run_id, outcome, started_at, evaluation)

    def record_failure(self, cursor: Connection, rule: CompiledRule, error: str, started_at: datetime) -> RuleOutcome:
        outcome = RuleOutcome(*rule.id, rule.config.wave, "FAILED", error=error, sql=rule.sql)
        return self._log_outcome(cursor, next(self._rule_run_ids), outcome, started_at, None)

    def record_outcome(self, outcome: RuleOutcome) -> RuleOutcome:
        """Log the `outcome` of a rule that was not evaluated."""
        return self._log_outcome(self._connection, next(self._rule_run_ids), outcome, get_utc_now(), None)

    def record_retirement(self, rule_id: RuleId, open_count: int) -> RuleOutcome:
        connection, rule_run_id, started_at = self._connection, next(self._rule_run_ids), get_utc_now()
        open_flags = f"SELECT flag_id, {RETIRED} AS reason FROM ({flags.build_open_keys_query(*rule_id)})"
        outcome = RuleOutcome(*rule_id, status="RETIRED", cleared=open_count)
        with transaction(connection):
            flags.clear_flags(connection, rule_run_id, open_flags)
            violations.delete_violations(connection, rule_id)
            return self._log_outcome(connection, rule_run_id, outcome, started_at, None)

    def _log_outcome(
        self, cursor: Connection, log_id: int, outcome: RuleOutcome, start: datetime, evaluation: RuleEvaluation | None
    ) -> RuleOutcome:
        """Append `outcome` to the run log, with the progress of a successful `evaluation`, and add its duration."""
        ended_at, status = get_utc_now(), "SKIPPED" if outcome.status == "RETIRED" else outcome.status
        ids = log_id, self._engine_db_ids.get(outcome.rule_id), self.task_run_id, self._context.pipeline_run_id
        definition = *outcome.rule_id, outcome.wave, outcome.sql or None
        run = RuleRun(*ids, *definition, start, ended_at, status, outcome.flagged, outcome.cleared, outcome.error)
        progress = evaluation.progress if evaluation else RuleProgress()
        rule_runs.insert_rule_run(cursor, run, progress, evaluation.new_run_ids if evaluation else None)
        return replace(outcome, seconds=(ended_at - start).total_seconds())


def _build_new_rows_query(evaluation: RuleEvaluation, changes: FlagChanges) -> str | None:
    """Return a query for the violations whose loads a percentage must check again, even if they have passed."""
    if not evaluation.state.task_run_id:  # it opens flags on every load, also on those from before the threshold
        return None
    if not changes.flagged_count or evaluation.scope.is_whole_table:  # `--force` alone must not change the clean view
        return changes.added_query
    # After an unload, a flag can open again on a violation that the ledger already has.
    flagged_rows = f"FROM ({changes.rows_query}) a SEMI JOIN ({changes.flagged_query}) b ON {SAME_KEY}"
    return f"FROM ({changes.added_query}) UNION ALL {flagged_rows}"
