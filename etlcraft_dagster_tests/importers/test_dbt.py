import json

import pytest

from etlcraft_dagster.business_rules import TaskFailedError
from etlcraft_dagster_tests.support.docs import extract_code_blocks
from etlcraft_dagster_tests.support.postgres import execute_sql


def build_model(name, **fields):
    location = {"database": "dwh", "schema": "main", "relation_name": f'"dwh"."main"."{name}"'}
    return {"name": name, "resource_type": "model", **location, **fields}


def build_test(name, generic_name=None, column=None, *, model="orders", sql="select 1", **config):
    metadata = generic_name and {"name": generic_name, "kwargs": {"column_name": column}}
    fields = {"test_metadata": metadata, "depends_on": {"nodes": [model]}, "compiled_code": sql, "config": config}
    return {"name": name, "resource_type": "test", **fields}


def run_import(project, *nodes, options=(), exit_code=0, **fields):
    nodes = (build_model("orders"), *nodes)
    ids = (f"test.{index}" if node["resource_type"] == "test" else node["name"] for index, node in enumerate(nodes))
    manifest = {"metadata": {"project_name": "shop"}, "nodes": dict(zip(ids, nodes, strict=True)), **fields}
    path = project.write_file("manifest.json", json.dumps(manifest))
    return project.invoke_cli("import", "dbt", path, *options, exit_code=exit_code)


def test_import_writes_documented_yaml(project):
    output = run_import(
        project,
        build_test("unique_orders_id", "unique", "id"),
        build_test("not_null_orders_amount", "not_null", "amount", where="status = 'paid'", severity="WARN"),
        build_test(
            "total_is_positive", sql='\nselect sum(amount) from "dwh"."main"."orders" \n\nhaving sum(amount) <= 0'
        ),
    )
    assert "Set 'warehouse' in etlcraft.yaml" in output
    expected = extract_code_blocks("from-dbt.md", "yaml")[0].content
    assert project.get_path("tables/main/orders.yaml").read_text() == expected


def test_import_selects_strictest_unique_test_as_key(project):
    run_import(
        project,
        build_test("filtered", "unique", "a", where="b > 0"),
        build_test("warning", "unique", "b", severity="warn"),
        build_test("nullable", "unique", "c"),
        build_test("primary", "unique", '"Order Id"'),
        build_test("required", "not_null", '"Order Id"', error_if=">= 3"),
    )
    table = project.load_config().get_table("orders")
    assert (table.key, table.rules[-1].fail_above) == (("Order Id",), "2")


def test_import_preserves_blank_lines_in_string_literals(project):
    run_import(project, build_test("literal", sql="select 1 -- it's\n\nwhere 'a \n\nb' = ''"))
    assert "-- it's\n  where 'a \n\nb' = ''" in project.load_config().get_table("orders").rules[0].metric.sql


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"config": {"schema": "marts"}}, "marts/model"),
        ({"version": 2, "alias": "model_v2"}, "model_v2"),
        ({"config": {"meta": {"dagster": {"asset_key": ["a", "b"]}}}}, "a/b"),
    ],
)
def test_import_uses_asset_key_of_dagster_dbt(project, fields, expected):
    run_import(project, build_model("model", **fields), build_test("singular", model="model"))
    assert project.load_config().tables[0].asset_key == (expected,)


def test_import_uses_compiled_sql_of_overridden_macro(project):
    tests = build_test("unique_id", "unique", "id"), build_test("not_null_id", "not_null", "id")
    run_import(project, *tests, macros={"macro.shop.duckdb__test_not_null": {}, "macro.dbt.test_unique": {}})
    assert [rule.form for rule in project.load_config().tables[0].rules] == ["unique", "metric"]


def test_import_lists_skipped_and_renamed_tests(project):
    output = run_import(
        project,
        build_model("remote", database="other"),
        build_model("lines"),
        build_test("disabled", enabled=False),
        build_test("no_table", model="missing"),
        build_test("second_database", model="remote"),
        build_test("not_compiled", sql=None),
        build_test("reads_file", sql="select * from read_csv('orders.csv')"),
        build_test("repeated"),
        build_test("repeated"),
        unit_tests={"unit_test.shop.orders.totals": {}},
    )
    assert [line.split("'")[1] for line in output.splitlines() if line.startswith(("Skipped", "Renamed"))] == [
        *("disabled", "no_table", "second_database", "not_compiled", "reads_file", "repeated", "totals")
    ]
    assert [rule.name for rule in project.load_config().tables[0].rules] == ["repeated", "repeated_2"]


def test_repeated_import_modifies_no_file(project):
    run_import(project, build_test("first"))
    content = project.get_path("tables/main/orders.yaml").read_text()
    output = run_import(project, build_test("first"), build_test("second"))
    assert "Skipped 'second': tables/main/orders.yaml:1 already defines main.orders" in output
    assert project.get_path("tables/main/orders.yaml").read_text() == content


def test_tests_of_other_adapter_run_on_connection(project, postgres_url):
    execute_sql(
        postgres_url, "CREATE SCHEMA main; CREATE TABLE main.orders AS SELECT 1 AS id FROM generate_series(1, 2)"
    )
    metadata, singular_sql = {"adapter_type": "postgres"}, 'select * from "dwh"."main"."orders" where id % 2 = 1'
    tests = build_test("unique_id", "unique", "ID"), build_test("singular", sql=singular_sql, error_if="= 2")
    assert "--connection" in run_import(project, *tests, metadata=metadata, exit_code=2)
    project.write_settings(connections={"dwh": postgres_url})
    run_import(project, *tests, metadata=metadata, options=("--connection", "dwh"))
    with pytest.raises(TaskFailedError):
        project.evaluate_all_tasks()
    assert project.get_open_flags() == [("singular", "*"), ("unique_id", "1")]


@pytest.mark.parametrize("content", ["", "[]", '{"results": []}', '{"nodes": {"a": {"metadata": {}}}}'])
def test_import_rejects_other_files(project, content):
    path = project.write_file("catalog.json", content)
    assert "catalog.json: it is not a dbt manifest" in project.invoke_cli("import", "dbt", path, exit_code=2)
