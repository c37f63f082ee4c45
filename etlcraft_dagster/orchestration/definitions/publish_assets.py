"""An asset for each target of the setting `publish`. Materializing it updates the target."""

import dagster as dg

from etlcraft_dagster.config.models.settings import PublishTarget
from etlcraft_dagster.orchestration.definitions.markdown import escape_text
from etlcraft_dagster.orchestration.names import PUBLISH
from etlcraft_dagster.orchestration.run_context import RunContext, convert_errors_to_failure
from etlcraft_dagster.orchestration.translator import DagsterTranslator


def build_publish_asset(translator: DagsterTranslator, target: PublishTarget) -> dg.AssetsDefinition:
    """Return the asset of `target`. If its step does not run, `RunContext` publishes when the run ends."""
    spec = dg.AssetSpec(
        translator.get_target_key(target),
        deps=list(map(translator.get_asset_key, translator.project.get_target_tables(target))),
        description=escape_text(f"The rows that passed their rules, and the flags, in {target.name}."),
        group_name=PUBLISH,
        kinds={"postgres" if target.connection else "duckdb"},
    )

    @dg.multi_asset(
        name=spec.key.to_python_identifier(),
        specs=[spec],
        required_resource_keys=translator.resource_keys,
        pool=translator.pool,
        op_tags={"dagster/priority": -2},  # after the checks, which an asset cannot depend on unless they block
    )
    def publish_tables(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
        run_context: RunContext = getattr(context.resources, translator.run_resource_key)
        with convert_errors_to_failure():
            metadata = run_context.publish(context.op_execution_context, target).metadata
        return dg.MaterializeResult(metadata=metadata, data_version=dg.DataVersion(context.run.run_id))

    return publish_tables
