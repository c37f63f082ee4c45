"""The input, the results and the errors of a task run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal
from uuid import uuid4

from etlcraft_dagster.audit.flags import RuleId
from etlcraft_dagster.audit.metrics import Measurement
from etlcraft_dagster.config import Project
from etlcraft_dagster.errors import DefinitionError, EtlcraftError


@dataclass(frozen=True)
class TaskContext:
    """The options of one attempt at a task."""

    project: Project
    task: str
    """A table's `task`, or the name of a table that has none."""
    pipeline_run_id: int | None = None
    is_run_id_specified: bool = True
    """False if `pipeline_run_id` was generated for this run, so that no external loader wrote rows under it."""
    force: bool = False
    """Evaluate every row."""
    run_key: str = field(default_factory=lambda: uuid4().hex)
    """Attempts with the same key are retries, until one succeeds."""
    skip_succeeded_rules: bool = False
    """Skip a rule that has succeeded under `run_key`, even after the whole task has succeeded."""
    selected_rules: frozenset[RuleId] | None = None
    """Evaluate only these rules."""
    waves: frozenset[int] | None = None
    """Evaluate only these waves."""
    step_tasks: frozenset[str] = frozenset()
    """The other tasks of this step. A rule may read their clean views before they are evaluated."""
    on_progress: Callable[[str], None] | None = None

    @property
    def specified_run_id(self) -> int | None:
        return self.pipeline_run_id if self.is_run_id_specified else None


@dataclass(frozen=True)
class MetricSummary:
    """What a table-level rule measured."""

    measurements: tuple[Measurement, ...] = ()
    """Some of the current values: the newest files, or the failing groups first."""
    failed_count: int = 0
    oldest_fresh_timestamp: datetime | None = None
    """For `freshness`: the timestamp that passes now, and will be the first to fail."""


@dataclass(frozen=True)
class RuleOutcome:
    """The result of one rule in one attempt."""

    table: str
    rule: str
    wave: int | None = None
    status: Literal["SUCCESS", "FAILED", "RETIRED"] = "SUCCESS"
    already_ran: bool = False
    """The rule was skipped, because it succeeded in an earlier attempt."""
    flagged: int = 0
    cleared: int = 0
    open: int = 0
    """The number of open flags afterwards, including the `waived` ones."""
    waived: int = 0
    error: str | None = None
    threshold_error: str | None = None
    """How the rule exceeded its `fail_above`, if it did."""
    sql: str = ""
    engine: str | None = None
    """Where the rule ran: `duckdb`, `spark`, or the SQL dialect of another database."""
    engine_reason: str | None = None
    """Why DuckDB evaluated a rule of a Spark table."""
    is_incremental: bool = False
    """A rule with `scope: table` evaluated only the keys that the latest loads can affect."""
    seconds: float = 0.0
    metrics: MetricSummary | None = None

    @property
    def rule_id(self) -> RuleId:
        return self.table, self.rule

    @property
    def fails_task(self) -> bool:
        return bool(self.error or self.threshold_error)


@dataclass(frozen=True)
class HandlerResult:
    """The outcomes of a task's rules. Rules in waves that never started have none."""

    outcomes: tuple[RuleOutcome, ...]

    @property
    def flagged(self) -> int:
        return sum(outcome.flagged for outcome in self.outcomes)

    @property
    def cleared(self) -> int:
        return sum(outcome.cleared for outcome in self.outcomes)


class SqlGuardError(DefinitionError):
    """A rule's definition was rejected, and no rule ran."""


class TaskFailedError(EtlcraftError):
    """A rule failed, or exceeded its `fail_above`."""

    def __init__(self, result: HandlerResult) -> None:
        failures = [outcome for outcome in result.outcomes if outcome.fails_task]
        reasons = {outcome.rule_id: outcome.threshold_error or f"failed: {outcome.error}" for outcome in failures}
        super().__init__(*(f"Rule '{rule}' on {table} {reason}" for (table, rule), reason in reasons.items()))
        self.result = result
