"""Conformance for Polars frames, without a project or a warehouse."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

import polars as pl

from etlcraft_dagster.config.models.conformance_rule import ConformanceRule, MappingRule
from etlcraft_dagster.config.models.table import Casts
from etlcraft_dagster.config.yaml.reader import SourceMap
from etlcraft_dagster.config.yaml.validation_errors import parse_model
from etlcraft_dagster.conformance.compiler import PlanCompiler
from etlcraft_dagster.conformance.mapping.loader import MappingTable
from etlcraft_dagster.errors import DefinitionError, suggest_name


class _ArgumentLocations(SourceMap):
    def get_location(self, *path: str | int) -> str:
        return self.file + "".join(f"[{key!r}]" for key in path)


def conform[Frame: (pl.DataFrame, pl.LazyFrame)](
    frame: Frame,
    rules: Iterable[Mapping[str, Any]],
    *,
    mappings: Mapping[str, pl.DataFrame | pl.LazyFrame | MappingTable] | None = None,
    conf: Mapping[str, str] | None = None,
    casts: Casts = "strict",
) -> Frame:
    """Return `frame` with `rules` applied in order and `errCol` added. A LazyFrame stays lazy and streamable.

    Each rule is a dict of its YAML fields. `mappings` has the mapping tables by name, and `conf` the values for
    `session_conf`. An invalid rule raises `DefinitionError` immediately; an invalid value adds an entry to `errCol`.
    """
    tables_by_name = {name.lower(): table for name, table in (mappings or {}).items()}

    def load_mapping_table(rule: MappingRule) -> MappingTable:
        if (table := tables_by_name.get(rule.table.lower())) is None:
            hint = suggest_name(rule.table, tables_by_name)
            raise DefinitionError(f"the argument 'mappings' has no '{rule.table}'.", hint=hint)
        return table if isinstance(table, MappingTable) else MappingTable(table.lazy().collect())

    locations = _ArgumentLocations("rules")
    parsed_rules = parse_model(list[ConformanceRule], [_stringify_value(rule) for rule in rules], locations)
    if casts not in get_args(Casts):
        raise DefinitionError(f"unknown value '{casts}'.", location="casts", hint=suggest_name(casts, get_args(Casts)))
    conf = {key: str(value) for key, value in (conf or {}).items()}
    compiler = PlanCompiler(load_mapping_table, conf, spark=casts == "spark")
    plan = compiler.compile_rules(parsed_rules, frame.collect_schema(), locations.get_location)
    if isinstance(frame, pl.DataFrame):
        return plan.apply(frame)
    return frame.map_batches(
        plan.apply, schema=plan.schema, streamable=True, predicate_pushdown=False, projection_pushdown=False
    )


def _stringify_value(rule: Any) -> Any:
    """Return `rule` with its `value`, which may be a date or a boolean in Python, as the string that YAML gives."""
    if not isinstance(rule, Mapping) or rule.get("value") is None:
        return rule
    return {**rule, "value": str(rule["value"]).lower() if isinstance(rule["value"], bool) else str(rule["value"])}
