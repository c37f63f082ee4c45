"""Builders and assertions shared by the conformance tests. Rules read the column `v` and write `out` by default."""

import polars as pl
import pytest

from etlcraft_dagster.conformance import compile_plan, conform
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sources import read_local_file

MISS, CAST, OVERFLOW = ["E00001"], ["E00003"], ["E00004"]


def build_rule(rule_type, **fields):
    has_one_input = rule_type in ("casting", "fill_nulls", "negation", "single_column", "uppercase")
    return {"rule": rule_type, **({"input": "v"} if has_one_input else {}), "output": "out", **fields}


def build_mapping_rule(**fields):
    return {"rule": "mapping", "table": "m", "version": 1, "join": {"v": "k"}, "outputs": {"out": "label"}, **fields}


def get_outputs(frame):
    """Return the value of `out` and the error codes of each row of `frame`."""
    return [(row["out"], [entry["errCode"] for entry in row["errCol"]]) for row in frame.to_dicts()]


def conform_columns(columns, *rules, **options):
    return get_outputs(conform(pl.DataFrame(columns), rules, **options))


def get_definition_error(columns, *rules, **options):
    with pytest.raises(DefinitionError) as raised:
        conform(pl.DataFrame(columns), rules, **options)
    return str(raised.value)


def compile_first_table(project, frame, warehouse_tables=None):
    """Return the plan of the first table of `project` for `frame`. `warehouse_tables` has frames by table id."""
    config = project.load_config()
    return compile_plan(
        config,
        config.tables[0],
        frame.schema,
        conf=config.settings.conf,
        read_table=lambda name: warehouse_tables[name.id],
        read_file=read_local_file,
    )
