"""An asset for each table and each mapping table. Materializing a table loads it."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from etlcraft_dagster.config import Table
from etlcraft_dagster.config.dagster_names import build_dagster_identifier
from etlcraft_dagster.conformance.mapping.versions import list_mapping_versions
from etlcraft_dagster.orchestration.definitions.markdown import escape_text, format_code_block
from etlcraft_dagster.orchestration.definitions.metadata import build_column_metadata
from etlcraft_dagster.orchestration.file_state import compute_digest, record_loaded_files
from etlcraft_dagster.orchestration.names import MAPPINGS, list_mapping_tables
from etlcraft_dagster.orchestration.run_context import convert_errors_to_failure, execute_step
from etlcraft_dagster.orchestration.translator import DagsterTranslator
from etlcraft_dagster.pipeline.dependency_graph import reads_clean_view
from etlcraft_dagster.pipeline.steps import StepResult, build_load_step

ROW_COUNT = "dagster/row_count"
ROWS_READ = "rows read"
ROWS_LOADED = "rows loaded"
ROWS_WITH_ERRORS = "rows loaded with errors"
ROWS_SKIPPED = "rows skipped"
KEYS_INSERTED, KEYS_UPDATED, KEYS_REMOVED = "keys inserted", "keys updated", "keys removed"

_LOAD_FIELDS = {"source", "load", "key", "order_by", "missing_keys", "conformance", "casts", "engine"}


def build_table_assets(translator: DagsterTranslator) -> Iterator[dg.AssetsDefinition | dg.AssetSpec]:
    """Yield an executable asset for each loaded table, and a spec for each mapping table and external table."""
    project = translator.project
    for mapping in sorted({mapping for table in project.tables for mapping in list_mapping_tables(table)}):
        yield dg.AssetSpec(
            translator.get_mapping_key(mapping),
            description=escape_text(f"The mapping table in mappings/{mapping}."),
            group_name=MAPPINGS,
            metadata={"versions": ", ".join(map(str, list_mapping_versions(project, mapping)))},
        )
    for table in project.tables:
        if not table.source.external:
            yield _build_load_asset(translator, table)
        elif not (table.asset_key or _may_be_host_asset(translator, table)):
            yield _build_table_spec(translator, table)


def _may_be_host_asset(translator: DagsterTranslator, table: Table) -> bool:
    """Return whether to omit the spec of the external `table`. Dagster adds a stub unless the host defines its key."""
    has_labels = table.description or table.group or table.owners or table.tags or table.source.columns
    return translator.has_host and not (translator.name or has_labels)


def _build_table_spec(translator: DagsterTranslator, table: Table) -> dg.AssetSpec:
    source = table.source
    metadata: dict[str, Any] = {"dagster/table_name": str(table.name), "defined in": table.get_location()}
    if translator.warning:
        metadata["warning"] = translator.warning
    if not source.external:
        metadata["load"] = table.load
    if source.files:
        metadata["files"] = source.files
    if source.sql:
        metadata["sql"] = dg.MetadataValue.md(format_code_block(source.sql, "sql"))
    if source.external and source.columns:
        types = {name: column.type for name, column in source.columns.items()}
        metadata |= build_column_metadata(translator, table, types)
    mapping_keys = map(translator.get_mapping_key, sorted(list_mapping_tables(table)))
    return dg.AssetSpec(
        translator.get_asset_key(table),
        deps=[*translator.get_asset_keys(translator.graph.get_upstream_tables(table)), *mapping_keys],
        description=table.description and escape_text(table.description),
        group_name=table.group or build_dagster_identifier(table.name.schema),
        owners=list(table.owners),
        tags=table.tags,
        kinds=None if source.external and source.connection else {table.engine},
        metadata=metadata,
        code_version=None if source.external else compute_digest(table.model_dump_json(include=_LOAD_FIELDS)),
    )


def _build_load_asset(translator: DagsterTranslator, table: Table) -> dg.AssetsDefinition:
    spec = _build_table_spec(translator, table)

    @dg.multi_asset(
        name=spec.key.to_python_identifier(),
        specs=[spec],
        required_resource_keys=translator.resource_keys,
        pool=translator.pool,
        # With the lowest priority, a clean view is read after its table is evaluated, even if no check can block.
        op_tags={"dagster/priority": -1} if reads_clean_view(translator.project, table) else None,
    )
    def load_table(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
        with convert_errors_to_failure():
            result = execute_step(context.op_execution_context, translator, build_load_step(table))
            result.raise_for_error()
        if table.source.files:
            record_loaded_files(context.instance, translator.project, table, result.source_files)
        # Dagster would derive a constant data version from `code_version`, and never mark downstream assets as stale.
        data_version = dg.DataVersion(context.run.run_id)
        return dg.MaterializeResult(metadata=_build_load_metadata(translator, table, result), data_version=data_version)

    return load_table


def _build_load_metadata(translator: DagsterTranslator, table: Table, result: StepResult) -> dict[str, Any]:
    load = result.load
    assert load is not None
    metadata = {
        ROW_COUNT: load.total_rows,
        ROWS_READ: load.rows_read,
        ROWS_LOADED: load.rows_loaded,
        ROWS_WITH_ERRORS: load.rows_with_errors,
        "pipeline run id": str(result.run_id),
        **build_column_metadata(translator, table, load.columns),
    }
    if table.source.files:
        metadata["files loaded"] = len(load.files)
        metadata[ROWS_SKIPPED] = load.rows_skipped
    if table.is_merged:
        metadata |= {
            KEYS_INSERTED: load.keys_inserted,
            KEYS_UPDATED: load.keys_updated,
            KEYS_REMOVED: load.keys_removed,
        }
    if table.order_by:
        metadata["late rows"] = load.late_rows
    if load.warnings:
        metadata["warnings"] = "\n".join(load.warnings)
    return metadata
