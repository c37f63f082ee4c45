"""The sensor `freshness`. Evaluations store their timestamps in the instance, so no tick opens the warehouse."""

import json
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from etlcraft_dagster.business_rules import RuleOutcome
from etlcraft_dagster.config import Project
from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.orchestration.file_state import compute_digest
from etlcraft_dagster.orchestration.private_api import read_stored_value, write_stored_value
from etlcraft_dagster.orchestration.run_ownership import get_project_id
from etlcraft_dagster.orchestration.sensors.new_files import TICK_SECONDS
from etlcraft_dagster.orchestration.sensors.selection import build_run_request
from etlcraft_dagster.orchestration.translator import DagsterTranslator

_FLAGGED = "flagged"  # stored instead of a timestamp if none passes, so that nothing can expire


def build_freshness_sensors(translator: DagsterTranslator, rules_job: Any) -> list[dg.SensorDefinition]:
    """Return the sensor that launches `rules_job` when data becomes too old, if the project has `freshness` rules."""
    project = translator.project
    limits = {
        (table.id, rule.name): rule.freshness
        for table in project.tables
        for rule in table.active_rules
        if rule.freshness
    }

    @dg.sensor(
        name=translator.add_prefix("freshness"),
        description="Evaluates a table's rules once its data is older than a freshness rule allows.",
        job=rules_job,
        minimum_interval_seconds=TICK_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def evaluate_tick(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        now, previous = datetime.now(UTC), json.loads(context.cursor or "{}")
        first_ticks, expired, table_ids = {}, [], set()
        for rule_id, freshness in limits.items():
            key = _get_storage_key(project, rule_id)
            # A rule that has never been evaluated counts from the first tick that saw it.
            first_ticks[key] = previous.get("first_ticks", {}).get(key, now.isoformat())
            timestamp = read_stored_value(context.instance, key) or first_ticks[key]
            if timestamp != _FLAGGED and datetime.fromisoformat(timestamp) < freshness.get_oldest_timestamp(now):
                expired.append(compute_digest(key, timestamp, freshness.model_dump_json()))
                table_ids |= set() if expired[-1] in previous.get("expired", ()) else {rule_id[0]}
        cursor = json.dumps({"first_ticks": first_ticks, "expired": expired})
        if not table_ids:
            return dg.SensorResult(skip_reason="No further freshness limit has passed.", cursor=cursor)
        try:
            request = build_run_request(translator, (), table_ids, run_key=compute_digest(expired, now))
        except EtlcraftError as error:  # the cursor does not advance, so the rules stay pending
            return dg.SensorResult(skip_reason=str(error))
        return dg.SensorResult([request], cursor=cursor)

    return [evaluate_tick] if limits else []


def record_freshness(instance: dg.DagsterInstance, project: Project, outcome: RuleOutcome) -> None:
    """Store the timestamp that the `freshness` rule of `outcome` will flag next, unless the rule was not evaluated."""
    if outcome.metrics:
        timestamp = outcome.metrics.oldest_fresh_timestamp
        value = timestamp.isoformat() if timestamp else _FLAGGED
        write_stored_value(instance, _get_storage_key(project, outcome.rule_id), value)


def _get_storage_key(project: Project, rule_id: tuple[str, str]) -> str:
    return f"etlcraft/freshness/{compute_digest(get_project_id(project), *rule_id)}"
