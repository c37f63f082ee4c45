"""Column lineage of conformance rules. This module does not import Polars."""

from typing import NamedTuple

from etlcraft_dagster.config import Table
from etlcraft_dagster.config.models.conformance_rule import Drop, MappingRule, is_within_path


class UpstreamColumn(NamedTuple):
    column: str
    mapping: str | None = None
    """The rule's `table` (a directory name or schema.table), or None for a source column."""


def build_column_lineage(table: Table) -> dict[str, tuple[UpstreamColumn, ...]]:
    """Return the source and mapping columns that each output of `table` derives from, omitting dropped outputs."""
    lineage: dict[str, tuple[UpstreamColumn, ...]] = {}

    def find_upstream_columns(column: str) -> tuple[UpstreamColumn, ...]:
        return next((lineage[name] for name in lineage if is_within_path(column, name)), (UpstreamColumn(column),))

    for rule in table.conformance:
        if isinstance(rule, Drop):
            lineage = {name: columns for name, columns in lineage.items() if not is_within_path(name, rule.column)}
        inputs = [upstream for column in rule.input_columns for upstream in find_upstream_columns(column)]
        for output in rule.output_columns:
            mapped = [UpstreamColumn(rule.outputs[output], rule.table)] if isinstance(rule, MappingRule) else []
            lineage[output] = tuple(dict.fromkeys(inputs + mapped))
    return lineage
