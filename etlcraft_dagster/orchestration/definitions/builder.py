"""Assembles all definitions of a project."""

import dagster as dg

from etlcraft_dagster.orchestration.definitions import jobs
from etlcraft_dagster.orchestration.definitions.flag_assets import build_flags_asset
from etlcraft_dagster.orchestration.definitions.review_jobs import build_review_jobs
from etlcraft_dagster.orchestration.sensors.freshness import build_freshness_sensors
from etlcraft_dagster.orchestration.sensors.new_files import build_file_sensor
from etlcraft_dagster.orchestration.sensors.new_pipeline_runs import build_run_sensor
from etlcraft_dagster.orchestration.translator import BUSINESS_RULES, PIPELINE, DagsterTranslator


def build_all_definitions(translator: DagsterTranslator) -> dg.Definitions:
    """Return the assets, checks, resources, jobs, schedule and sensors of the project of `translator`."""
    pipeline_job, rules_job = (jobs.build_asset_job(translator, name) for name in (PIPELINE, BUSINESS_RULES))
    reconcile_job = jobs.build_reconcile_job(translator)
    tables = translator.project.tables if translator.wave_partitions else ()
    other_definitions = dg.Definitions(
        assets=[build_flags_asset(translator, table) for table in tables if table.active_rules],
        jobs=[pipeline_job, rules_job, reconcile_job, *build_review_jobs(translator)],
        schedules=jobs.build_schedules(translator),
        sensors=[
            build_run_sensor(translator, pipeline_job, rules_job, reconcile_job),
            build_file_sensor(translator, pipeline_job),
            *build_freshness_sensors(translator, rules_job),
        ],
    )
    return dg.Definitions.merge(jobs.build_table_definitions(translator), other_definitions)
