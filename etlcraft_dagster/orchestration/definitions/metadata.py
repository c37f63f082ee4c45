"""A table's column schema and column lineage as Dagster metadata."""

from collections.abc import Mapping
from typing import Any

import dagster as dg

from etlcraft_dagster.config import Table
from etlcraft_dagster.conformance.lineage import UpstreamColumn, build_column_lineage
from etlcraft_dagster.orchestration.definitions.markdown import escape_text
from etlcraft_dagster.orchestration.names import list_mapping_tables
from etlcraft_dagster.orchestration.translator import DagsterTranslator
from etlcraft_dagster.sql.identifiers import TableName


def build_column_metadata(translator: DagsterTranslator, table: Table, types: Mapping[str, str]) -> dict[str, Any]:
    """Return the metadata for the columns in `types`. Only Dagster+ draws lineage, so descriptions state it too."""
    lineage = {column: sources for column, sources in build_column_lineage(table).items() if sources}
    columns = [dg.TableColumn(name, dtype, _describe_sources(lineage.get(name, ()))) for name, dtype in types.items()]
    dependencies = {
        column: [dg.TableColumnDep(_get_source_key(translator, table, source), source.column) for source in sources]
        for column, sources in lineage.items()
    }
    metadata: dict[str, Any] = {"dagster/column_schema": dg.TableSchema(columns)}
    return metadata | ({"dagster/column_lineage": dg.TableColumnLineage(dependencies)} if dependencies else {})


def _describe_sources(sources: tuple[UpstreamColumn, ...]) -> str | None:
    labels = (f"{source.column} in {source.mapping}" if source.mapping else source.column for source in sources)
    return escape_text(f"From {', '.join(labels)}.") if sources else None


def _get_source_key(translator: DagsterTranslator, table: Table, source: UpstreamColumn) -> dg.AssetKey:
    """Return the asset that has `source`. A file is not an asset, so its columns belong to `table`."""
    if source.mapping is None:
        return translator.get_asset_key(table)
    if source.mapping.lower() in list_mapping_tables(table):
        return translator.get_mapping_key(source.mapping)
    name = TableName.parse(source.mapping)
    owner = translator.project.find_owner(name)
    return translator.get_asset_key(owner) if owner else dg.AssetKey([name.schema, name.table])
