"""Publishes to a target within a Dagster run, and describes the result as a materialization."""

import dagster as dg

from etlcraft_dagster.config.models.settings import PublishTarget
from etlcraft_dagster.orchestration.translator import DagsterTranslator

SUMMARY = "summary"


def materialize_target(
    context: dg.OpExecutionContext, translator: DagsterTranslator, target: PublishTarget
) -> dg.AssetMaterialization:
    """Publish to `target`, log its warnings, and return the materialization of its asset."""
    from etlcraft_dagster.pipeline.publisher import publish_target

    context.log.info(f"Publishing to {target.name}")
    publication = publish_target(translator.project, target)
    for warning in publication.warnings:
        context.log.warning(warning)
    metadata: dict[str, str | int] = {
        SUMMARY: publication.format_summary(),
        "rows written": sum(publication.written_rows.values()),
        "withheld tables": ", ".join(map(str, publication.withheld_tables)),
    }
    return dg.AssetMaterialization(translator.get_target_key(target), metadata=metadata)
