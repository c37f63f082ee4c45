"""Writes the dbt manifest, the Menas exports and the etl-craft database that `etlcraft import` reads."""

import json
import sqlite3
from contextlib import closing

from benchmarks.project_directory import ProjectDirectory

DBT_MANIFEST = "manifest.json"
MENAS_DIRECTORY = "menas"
ETL_CRAFT_URL = "sqlite:///etl-craft.db"
RULES_PER_TABLE = 10


def write_menas_exports(project: ProjectDirectory, dataset_count: int) -> None:
    """Write `dataset_count` datasets to `project`, each with 20 columns and one conformance rule per column."""
    names = [f"column_{index}" for index in range(20)]
    field = {"type": "string", "path": "", "elementType": None, "containsNull": None, "nullable": True, "metadata": {}}
    fields = [{"name": name, **field, "children": [], "absolutePath": name} for name in names]
    uppercase = {"_t": "UppercaseConformanceRule", "controlCheckpoint": False}
    rules = [
        uppercase | {"order": index, "inputColumn": name, "outputColumn": f"{name}_up"}
        for index, name in enumerate(names)
    ]
    dataset = {"hdfsPath": "/in", "hdfsPublishPath": "/out", "schemaName": "wide", "schemaVersion": 1}
    datasets = [{"name": f"dataset_{index}", **dataset, "conformance": rules} for index in range(dataset_count)]
    for item in (*datasets, {"name": "wide", "fields": fields}):
        export = {"metadata": {"exportVersion": 1}, "item": item}
        project.write_file(f"{MENAS_DIRECTORY}/{item['name']}.json", json.dumps(export))


def write_dbt_manifest(project: ProjectDirectory, model_count: int) -> None:
    """Create `model_count` tables in `project`, and a manifest with 10 tests on each, of which 4 need compiled SQL."""
    project.query_warehouse(
        "".join(f"CREATE TABLE bench.model_{index} (id BIGINT, amount BIGINT);" for index in range(model_count))
    )
    generic_tests = [
        {"name": "unique", "kwargs": {"column_name": "id"}},
        {"name": "not_null", "kwargs": {"column_name": "id"}},
        {"name": "accepted_values", "kwargs": {"column_name": "amount", "values": [1, 2, 3]}},
        {"name": "relationships", "kwargs": {"column_name": "id", "to": "ref('model_0')", "field": "id"}},
        {"name": "accepted_range", "namespace": "dbt_utils", "kwargs": {"column_name": "amount", "min_value": 0}},
        {"name": "expression_is_true", "namespace": "dbt_utils", "kwargs": {"expression": "amount <> id"}},
    ]
    nodes: dict[str, object] = {}
    for name in (f"model_{index}" for index in range(model_count)):
        relation = f'"warehouse"."bench"."{name}"'
        location = {"database": "warehouse", "schema": "bench", "relation_name": relation}
        nodes[name] = {"name": name, "resource_type": "model", **location}
        for index in range(RULES_PER_TABLE):
            totals = f"select id, sum(amount) as total from {relation} group by id"
            nodes[f"{name}_{index}"] = {
                "name": f"test_{name}_{index}",
                "resource_type": "test",
                "test_metadata": generic_tests[index] if index < len(generic_tests) else None,
                "depends_on": {"nodes": [name, "model_0"] if index == 3 else [name]},
                "compiled_code": f"with totals as (\n{totals}\n)\n\nselect * from totals where total > {index}",
            }
    project.write_file(DBT_MANIFEST, json.dumps({"nodes": nodes}))


def write_etl_craft_database(project: ProjectDirectory, table_count: int, flag_count: int) -> None:
    """Create `table_count` tables in `project`, and an Engine DB with their rules and `flag_count` open flags."""
    project.query_warehouse(
        "".join(f"CREATE TABLE bench.legacy_{index} (id BIGINT, amount BIGINT);" for index in range(table_count))
    )
    rule_count = table_count * RULES_PER_TABLE
    numbers_cte = "WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers LIMIT {})"
    with closing(sqlite3.connect(project.root / "etl-craft.db")) as database:
        database.executescript(f"""
            CREATE TABLE CFG_BUSINESS_RULES AS {numbers_cte.format(rule_count)}
            SELECT n AS BUSINESS_RULE_ID, 'rule_' || n AS BUSINESS_RULE_NAME, 1 AS PIPELINE_ID,
                n / {RULES_PER_TABLE} AS TASK_ID, 'SELECT 1 WHERE t.amount = ' || n AS BUSINESS_RULE_SQL,
                'REJECT' AS BUSINESS_RULE_TYPE, 'id' AS BUSINESS_RULE_KEY_COLUMN,
                'bench.legacy_' || (n / {RULES_PER_TABLE}) AS TARGET_TABLE, 1 AS SEQUENCE_NUMBER, 'Y' AS ACTIVE_FLAG
            FROM numbers;
            CREATE TABLE AUD_BUSINESS_RULES_RESULTS AS {numbers_cte.format(flag_count)}
            SELECT n % {rule_count} AS BUSINESS_RULE_ID, '' || n AS BUSINESS_RULE_KEY, 'Y' AS ACTIVE_FLAG,
                '2024-01-01 00:00:00' AS START_DATE FROM numbers;
        """)
