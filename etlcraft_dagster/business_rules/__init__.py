"""Evaluates SQL rules on tables, and maintains the ledger of violating keys. It does not need Dagster."""

from etlcraft_dagster.audit.history import list_rule_flags
from etlcraft_dagster.business_rules.backends.key_batches import KEY_CHUNK
from etlcraft_dagster.business_rules.compiler.shorthands import build_rule_sql, list_rule_inputs
from etlcraft_dagster.business_rules.compiler.validation import BusinessRule, check_rule
from etlcraft_dagster.business_rules.evaluation.preparation import prepare_ledger
from etlcraft_dagster.business_rules.flags.clean_view import require_evaluated_inputs
from etlcraft_dagster.business_rules.flags.history import read_key_history
from etlcraft_dagster.business_rules.flags.waivers import WaiverRequest, apply_waivers
from etlcraft_dagster.business_rules.project_validation import ValidationResult, validate_rules
from etlcraft_dagster.business_rules.results import (
    HandlerResult,
    RuleOutcome,
    SqlGuardError,
    TaskContext,
    TaskFailedError,
)
from etlcraft_dagster.business_rules.task_runner import retire, run

__all__ = [
    "KEY_CHUNK",
    "BusinessRule",
    "HandlerResult",
    "RuleOutcome",
    "SqlGuardError",
    "TaskContext",
    "TaskFailedError",
    "ValidationResult",
    "WaiverRequest",
    "apply_waivers",
    "build_rule_sql",
    "check_rule",
    "list_rule_flags",
    "list_rule_inputs",
    "prepare_ledger",
    "read_key_history",
    "require_evaluated_inputs",
    "retire",
    "run",
    "validate_rules",
]
