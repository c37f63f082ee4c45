"""A table's flags as an asset that is partitioned by wave. Materializing a partition evaluates that wave."""

import warnings
from collections.abc import Iterator
from typing import Any

import dagster as dg

from etlcraft_dagster.config import Table
from etlcraft_dagster.orchestration.definitions.check_events import (
    build_check_outputs,
    evaluate_tasks,
    group_rules_by_wave,
)
from etlcraft_dagster.orchestration.definitions.markdown import escape_text
from etlcraft_dagster.orchestration.names import FLAGS
from etlcraft_dagster.orchestration.private_api import get_check_keys
from etlcraft_dagster.orchestration.translator import ALL_WAVES, BUSINESS_RULES, DagsterTranslator


def build_flags_asset(translator: DagsterTranslator, table: Table) -> dg.AssetsDefinition:
    """Return the flags asset of `table`, with its checks `business_rules` and `all_waves`."""
    key, waves = translator.get_flags_key(table), group_rules_by_wave(table)
    partitions = dg.StaticPartitionsDefinition(list(waves))
    spec = dg.AssetSpec(
        key,
        deps=translator.get_asset_keys({table.id} | translator.graph.find_rule_inputs(table, *table.active_rules)),
        description=escape_text(f"The flags on {table.name}, by wave. Materializing a wave evaluates its rules."),
        group_name=FLAGS,
        owners=list(table.owners),
        partitions_def=partitions,
        skippable=True,
    )
    with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
        wave_check = dg.AssetCheckSpec(
            BUSINESS_RULES, asset=key, description="The wave's rules have no unwaived flags.", partitions_def=partitions
        )
    check_specs = [wave_check, dg.AssetCheckSpec(ALL_WAVES, asset=key, description="No wave has unwaived flags.")]

    @dg.multi_asset(
        name=key.to_python_identifier(),
        specs=[spec],
        check_specs=check_specs,
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.single_run(),
        required_resource_keys=translator.resource_keys,
        pool=translator.pool,
    )
    def evaluate_waves(context: dg.AssetExecutionContext) -> Iterator[Any]:
        is_partitioned = context.has_partition_key or context.has_partition_key_range
        # If a rule's own check is in this run, that check's step evaluates the rule and reports its wave.
        job_checks = get_check_keys(context.job_def)
        rules = frozenset(
            (table.id, rule.name)
            for wave in (context.partition_keys if is_partitioned else waves)
            for rule in waves[wave]
            if translator.get_check_key(table, rule.check_name) not in job_checks
        )
        yield from evaluate_tasks(context.op_execution_context, translator, {table.task_name: rules} if rules else {})
        yield from build_check_outputs(check_specs, context.op_execution_context)

    return evaluate_waves
