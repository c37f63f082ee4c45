"""Selects the assets and checks of a sensor's run."""

import json
from collections.abc import Collection
from typing import Any

import dagster as dg

from etlcraft_dagster.config import load_project
from etlcraft_dagster.orchestration.private_api import find_unfinished_checks, find_unfinished_load
from etlcraft_dagster.orchestration.translator import COMPLETE_TASKS_TAG, DagsterTranslator
from etlcraft_dagster.pipeline import alert_on_definition_error


def build_run_request(
    translator: DagsterTranslator, ids_to_load: Collection[str], ids_to_evaluate: Collection[str], **options: Any
) -> dg.RunRequest:
    """Return a request for these tables, with the `options` of `RunRequest`, or raise `DefinitionError`.

    The daemon has the definitions of `translator`, but the run reads the files again, and a key that either lacks
    would crash it. So the request has only common keys, and a tag makes the run evaluate the other rules too.
    """
    root = translator.project.root
    with alert_on_definition_error(root, dg.get_dagster_logger().warning):  # no run starts that could send the alert
        current = DagsterTranslator.from_project(load_project(root), name=translator.name)
    tables, loaded_tables = current.project.tables, translator.project.tables
    assets, checks = current.build_selection(
        (table for table in tables if table.id in ids_to_load),
        (table for table in tables if table.id in ids_to_evaluate),
    )
    known_keys = {*map(translator.get_asset_key, loaded_tables), *translator.get_check_keys(loaded_tables)}
    known_keys.update(translator.target_keys)
    changed_assets = {key.asset_key for key in checks if key not in known_keys}
    changed_tables = [table for table in tables if current.get_asset_key(table) in changed_assets]
    checks = list(dict.fromkeys(checks + current.get_check_keys(changed_tables)))
    return dg.RunRequest(
        asset_selection=[key for key in assets if key in known_keys],
        asset_check_keys=[key for key in checks if key in known_keys],
        tags={COMPLETE_TASKS_TAG: json.dumps([table.task_name for table in changed_tables])} if changed_tables else {},
        **options,
    )


def find_unfinished_tables(
    instance: dg.DagsterInstance, translator: DagsterTranslator, table_ids: Collection[str]
) -> tuple[set[str], set[str]]:
    """Return the loads and the evaluations that wait for `table_ids`, and that an earlier run did not reach."""
    loads, evaluations = translator.graph.find_dependent_steps(table_ids)
    get_table, get_key = translator.project.get_table, translator.get_asset_key
    unfinished_checks = find_unfinished_checks(instance, translator.get_check_keys(map(get_table, evaluations)))
    unchecked_assets = {key.asset_key for key in unfinished_checks}
    return (
        {name for name in loads if find_unfinished_load(instance, get_key(get_table(name)))},
        {name for name in evaluations if get_key(get_table(name)) in unchecked_assets},
    )
