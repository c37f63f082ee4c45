"""The jobs `pipeline`, `business_rules` and `reconcile_runs`, and the pipeline's schedule."""

from typing import Any

import dagster as dg

from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.orchestration.definitions.asset_checks import build_table_checks
from etlcraft_dagster.orchestration.definitions.publish_assets import build_publish_asset
from etlcraft_dagster.orchestration.definitions.table_assets import build_table_assets
from etlcraft_dagster.orchestration.reconciliation import reconcile_runs
from etlcraft_dagster.orchestration.resources import build_resources
from etlcraft_dagster.orchestration.run_context import convert_errors_to_failure
from etlcraft_dagster.orchestration.run_ownership import build_run_tags, claim_run
from etlcraft_dagster.orchestration.translator import BUSINESS_RULES, PIPELINE, RECONCILE_RUNS, DagsterTranslator
from etlcraft_dagster.pipeline import prepare_engine_db

_DESCRIPTIONS = {
    PIPELINE: "Loads each table's new rows and evaluates its rules.",
    BUSINESS_RULES: "Evaluates the rules without loading. With the option `force`, it evaluates every row.",
}


def build_table_definitions(translator: DagsterTranslator, *jobs: Any) -> dg.Definitions:
    """Return `jobs` with the assets, checks and resources that `pipeline` and `business_rules` need."""
    publish_assets = [build_publish_asset(translator, target) for target in translator.project.settings.publish]
    return dg.Definitions(
        assets=[*build_table_assets(translator), *publish_assets],
        asset_checks=[build_table_checks(translator, tables) for tables in translator.graph.evaluation_steps],
        resources=build_resources(translator),
        jobs=jobs,
    )


def build_asset_job(translator: DagsterTranslator, name: str) -> Any:
    """Return the job `pipeline` or `business_rules`. Neither selects the flags assets, so neither needs a partition."""
    tables = translator.project.tables
    assets, checks = translator.build_selection(tables if name == PIPELINE else (), tables)
    return dg.define_asset_job(
        translator.add_prefix(name),
        dg.AssetSelection.assets(*assets) | dg.AssetSelection.checks(*checks),
        description=_DESCRIPTIONS[name],
        executor_def=dg.in_process_executor,  # DuckDB allows one writing process
        run_tags=build_run_tags(translator),
    )


def build_schedules(translator: DagsterTranslator) -> list[dg.ScheduleDefinition]:
    """Return `pipeline_schedule` if the project sets `schedule`."""
    if not (cron := translator.project.settings.schedule):
        return []
    return [
        dg.ScheduleDefinition(
            translator.add_prefix("pipeline_schedule"),
            job_name=translator.add_prefix(PIPELINE),
            cron_schedule=cron,
            execution_timezone="UTC",
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )
    ]


def build_reconcile_job(translator: DagsterTranslator) -> dg.JobDefinition:
    """Return the job `reconcile_runs`, which makes the changes that a sensor must not make during a tick."""

    @dg.op(name=translator.add_prefix("correct_run_statuses"))  # no pool, because a dead run may hold its slots
    def correct_run_statuses(context: dg.OpExecutionContext) -> None:
        with convert_errors_to_failure(), EngineDb(translator.project) as engine_db:
            claim_run(context, translator)
            if not engine_db.exists():  # so that the first run can be queued
                prepare_engine_db(translator.project, engine_db)
            for description in reconcile_runs(context.instance, translator):
                context.log.warning(description)

    description = "Ends the runs that were killed, and creates the Engine DB. The sensor launches it when necessary."
    return build_op_job(translator, RECONCILE_RUNS, correct_run_statuses, description)


def build_op_job(
    translator: DagsterTranslator, name: str, op: dg.OpDefinition, description: str, config: dg.Config | None = None
) -> dg.JobDefinition:
    """Return the job `name` that executes `op`. The Launchpad opens with `config`."""
    return dg.GraphDefinition(translator.add_prefix(name), node_defs=[op]).to_job(
        description=description,
        config={"ops": {op.name: {"config": config.model_dump()}}} if config else None,
        executor_def=dg.in_process_executor,
        run_tags=build_run_tags(translator),
    )
