import json
from datetime import date

import polars as pl
import pytest

from etlcraft_dagster.conformance import compile_plan
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.importers.menas.importer import import_menas
from etlcraft_dagster.sources import read_local_file


def write_export(project, file, **item):
    project.write_file(f"exports/{file}.json", json.dumps({"metadata": {"exportVersion": 1}, "item": item}))


def write_dataset(project, *rules, name="Orders", **fields):
    items = [{"order": order, **rule} for order, rule in enumerate(rules)]
    write_export(
        project,
        "dataset",
        name=name,
        hdfsPath="/std",
        hdfsPublishPath="/out",
        schemaName="s",
        conformance=items,
        **fields,
    )


def write_mapping_table(project, rows, defaults=None, **fields):
    items = [{"columnName": column, "value": value} for column, value in (defaults or {}).items()]
    write_export(project, "table", name="m", description=None, hdfsPath="/map", defaultMappingValue=items, **fields)
    pl.DataFrame(rows).write_parquet(project.get_path("mappings/m/v3.parquet"))


def build_rule(type_name, output="out", **fields):
    return {"_t": f"{type_name}ConformanceRule", "outputColumn": output, "controlCheckpoint": False, **fields}


def build_mapping_rule(**fields):
    keys = {"mappingTable": "m", "mappingTableVersion": 3, "attributeMappings": {"k": "v"}, "mappingTableFilter": None}
    return build_rule("Mapping", **{**keys, "targetAttribute": "label", **fields})


def build_field(name, *children, element=None):
    return {"name": name, "type": "array" if element else "struct", "elementType": element, "children": children}


def run_import(project):
    return "\n".join(import_menas(project.load_config(), project.root / "exports")[1])


def conform_columns(project, columns):
    frame, config = pl.DataFrame(columns), project.load_config()
    plan = compile_plan(
        config, config.tables[0], frame.schema, conf=config.settings.conf, read_table={}.get, read_file=read_local_file
    )
    return plan.apply(frame)


def test_import_translates_all_eleven_rules_to_readable_yaml(project):
    write_dataset(
        project,
        build_rule("Uppercase", "big", inputColumn="label", order=99, controlCheckpoint=True),
        build_rule("Casting", "n", inputColumn="v", outputDataType="decimal"),
        build_rule("Coalesce", "first", inputColumns=["v", "n"]),
        build_rule("Concatenation", "both", inputColumns=["v", "n"]),
        build_rule("FillNulls", "filled", inputColumn="v", value="null"),
        build_rule("Literal", "code", value="121"),
        build_mapping_rule(outputColumn="label", additionalColumns={"key": "k"}, isNullSafe=True),
        build_rule("Negation", "minus", inputColumn="n"),
        build_rule("SingleColumn", "box", inputColumn="n", inputColumnAlias="id"),
        build_rule("SparkSessionConf", "zone", sparkConfKey="time.zone"),
        build_rule("Drop", "n"),
        description="Yesterday's orders",
    )
    write_export(project, "schema", name="s", fields=[build_field("v")])
    write_mapping_table(project, {"k": ["1"], "label": ["one"]})

    output = project.invoke_cli("import", "menas", "exports", cwd=project.root)

    assert "Wrote mappings/m/v3.yaml" in output
    assert "Give 'time.zone' a value" in output
    assert project.get_path("tables/menas/orders.yaml").read_text() == (
        """\
# From the Menas dataset Orders (/std, published to /out).
table: menas.Orders
description: Yesterday's orders
source:
  files: landing/Orders/*.parquet
casts: spark
conformance:
  - {rule: casting, input: v, output: n, to: "decimal(10,0)"}
  - {rule: coalesce, inputs: [v, n], output: first}
  - {rule: concatenation, inputs: [v, n], output: both}
  - {rule: fill_nulls, input: v, output: filled, value: "null"}
  - {rule: literal, output: code, value: "121", type: integer}
  - rule: mapping
    table: m
    version: 3
    join: {v: k}
    outputs: {key: k, label: label}
    null_safe: true
  - {rule: negation, input: n, output: minus}
  - {rule: single_column, input: n, output: box, alias: id}
  - {rule: session_conf, key: time.zone, output: zone}
  - {rule: drop, column: n}
  - {rule: uppercase, input: label, output: big, control_measure: true}
"""
    )
    project.write_settings(conf={"time.zone": "UTC"})
    expected = ("1", "1", "11", "1", 121, "1", "one", -1, {"id": 1}, "UTC", "ONE", [])
    assert conform_columns(project, {"v": ["1"]}).row(0) == expected


def test_import_parses_defaults_as_spark_sql(project):
    defaults = {
        "*": '"it\'s"',
        "none": "null",
        "n": "-1.5",
        "on": "TRUE",
        "day": "date '2024-01-02'",
        "long": "cast(7 as bigint)",
        "box": "named_struct('x', 2L)",
        "items": "array()",
        "other": "current_user()",
    }
    rows = {
        "k": "a",
        "label": "A",
        "none": "",
        "n": 0.0,
        "on": False,
        "day": date.min,
        "long": 0,
        "box": [{"x": 0}],
        "items": [[0]],
    }
    write_dataset(project, build_mapping_rule(additionalColumns={name: name for name in list(defaults)[1:-1]}))
    write_mapping_table(project, rows, defaults)
    assert "Skipped the default for 'other': current_user() is not a constant" in run_import(project)
    assert conform_columns(project, {"v": ["z"]}).row(0)[1:-1] == (
        None,
        -1.5,
        True,
        date(2024, 1, 2),
        7,
        {"x": 2},
        [],
        "it's",
    )


def build_comparison(column, value, type_name=None, name="EqualsFilter"):
    return {"_t": name, "columnName": column, "value": value, "valueType": type_name}


def join_filters(type_name, *items):
    return {"_t": f"{type_name}JoinedFilters", "filterItems": items}


IS_NULL = {"_t": "IsNullFilter", "columnName": "the group"}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (build_comparison("the group", "x' OR 'a"), "a"),
        (build_comparison("the group", "y", name="DiffersFilter"), "a"),
        (build_comparison("order", "7", "integer"), "b"),
        (build_comparison("day", "2024-01-01", "date"), "abc"),
        ({"_t": "NotFilter", "inputFilter": build_comparison("the group", "y")}, "a"),
        (
            join_filters(
                "And", join_filters("Or", build_comparison("k", "1"), IS_NULL), build_comparison("order", "9")
            ),
            "c",
        ),
        (join_filters("Or"), "abc"),
    ],
)
def test_import_translates_filters(project, condition, expected):
    rows = {"k": [1, 2, 3], "label": [*"abc"], "the group": ["x' OR 'a", "y", None], "order": ["1", "07", "9"]}
    write_mapping_table(project, {**rows, "day": date(2024, 1, 1)}, filter=build_comparison("label", "none"))
    write_dataset(project, build_mapping_rule(mappingTableFilter=condition, overrideMappingTableOwnFilter=True))
    run_import(project)
    assert conform_columns(project, {"v": [1, 2, 3]})["out"].str.join().item() == expected


@pytest.mark.parametrize(
    ("keys", "expected"), [({}, ("A", [])), ({"s^k": "v"}, ("A", [])), ({"s.k": "v", "label": "v"}, (None, ["E00001"]))]
)
def test_import_translates_empty_nested_and_repeated_join_keys(project, keys, expected):
    write_mapping_table(project, {"s": [{"k": "a"}], "label": "A"})
    write_dataset(project, build_mapping_rule(attributeMappings=keys))
    run_import(project)
    [row] = conform_columns(project, {"v": ["a"]}).to_dicts()
    assert (row["out"], [entry["errCode"] for entry in row["errCol"]]) == expected


def test_import_reports_skipped_items_in_output_and_file(project):
    write_dataset(
        project,
        build_rule("Drop", "gone"),
        build_rule("Drop", "grid.x"),
        build_rule("Drop", "grid.x"),
        build_rule("Custom"),
        build_rule("Casting", inputColumn="v", outputDataType="interval"),
        build_rule("Uppercase", "v", inputColumn="v"),
        build_rule("Concatenation", inputColumns=["v"]),
        properties={"owner": "sales\nrules: []"},
    )
    grid = build_field(
        "grid", build_field("grid", build_field("x"), build_field("y"), element="struct"), element="array"
    )
    write_export(project, "schema", name="s", fields=[build_field("v"), grid])
    project.write_file("exports/notes.json", "[]")
    warnings, content = run_import(project), project.get_path("tables/menas/orders.yaml").read_text()
    for fragment in (
        "rule 0 (Drop, gone)",
        "rule 2 (Drop, grid.x)",
        "rule 3 (Custom",
        "'interval'",
        "v_conformed",
        "owner=sales",
    ):
        assert fragment in warnings
        assert fragment in content
    assert "notes.json: skipped" in warnings
    assert conform_columns(project, {"v": ["a"], "grid": [[[{"x": 1, "y": 2}]]]}).row(0) == (
        "a",
        [[{"y": 2}]],
        "A",
        "A",
        [],
    )


def test_import_reports_missing_mapping_table(project):
    write_dataset(project, build_mapping_rule())
    warnings = run_import(project)
    assert "'m' was not exported" in warnings
    assert "mappings/m/v3.parquet" in warnings


def test_import_sanitizes_names_in_paths_and_patterns(project):
    write_dataset(project, name="../a.b*{c}")
    write_export(project, "table", name="../../m", hdfsPath="")
    files, _ = import_menas(project.load_config(), project.root / "exports")
    assert files == ["tables/menas/_a.b_c_.yaml", "mappings/______m/v1.yaml"]
    (table,) = project.load_config().tables
    assert (table.name.table, table.source.files) == ("../a.b*{c}", "landing/_._a.b__c_/*.parquet")


def test_import_is_idempotent_and_never_overwrites_edited_file(project):
    write_dataset(project)
    assert run_import(project) == run_import(project)
    edited = project.write_file("tables/menas/orders.yaml", "table: menas.orders\nsource: {files: mine}\n")
    write_mapping_table(project, {"k": [1]})
    with pytest.raises(DefinitionError, match=r"tables/menas/orders.yaml (exists already|already exists)"):
        run_import(project)
    assert "mine" in edited.read_text()
    assert not list(project.root.glob("mappings/*/*.yaml"))
    edited.rename(project.get_path("tables/moved.yaml"))
    with pytest.raises(DefinitionError, match=r"tables/moved.yaml:1: menas.Orders already exists"):
        run_import(project)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{}", "has no exported dataset"),
        ('{"item":\n{', "invalid.json:2: this is not valid JSON"),
        ('{"item": {"name": "a", "conformance": [{"_t": "DropConformanceRule"}]}}', "item.conformance.0.order"),
    ],
)
def test_import_rejects_invalid_export(project, content, message):
    project.write_file("exports/invalid.json", content)
    with pytest.raises(DefinitionError, match=message):
        run_import(project)


def test_import_keeps_dataset_name_in_files_pattern(project):
    write_dataset(project, name="eu.Orders (2)")
    run_import(project)
    assert project.load_config().tables[0].source.files == "landing/eu.Orders (2)/*.parquet"
