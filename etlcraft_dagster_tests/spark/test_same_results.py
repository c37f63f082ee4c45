"""The same YAML gives the same rows and flags in DuckDB and on each type of Spark deployment."""

import json
import random
import re
import shutil

import pytest
import yaml

from etlcraft_dagster.business_rules import TaskFailedError
from etlcraft_dagster.spark.session import SparkError, open_spark_session
from etlcraft_dagster_tests.support.dagster_fixture import get_metadata_values
from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

NESTED_RULES = [
    {"rule": "uppercase", "input": "legs.to", "output": "legs.code"},
    {"rule": "casting", "input": "legs.price", "output": "legs.amount", "to": "decimal(6,2)"},
    {"rule": "negation", "input": "legs.amount", "output": "legs.refund"},
    {"rule": "mapping", "table": "places", "version": 1, "join": {"legs.code": "k"}, "outputs": {"legs.city": "city"}},
    {"rule": "expression", "sql": "legs.amount * 100 / (id % 3)", "output": "legs.share"},
    {"rule": "single_column", "input": "buyer.name", "output": "buyer.alias", "alias": "name"},
]
BUSINESS_RULES = [
    {"name": "rounded", "broken_when": "(t.seat / 2)::INT % 3 = 0 OR TRY_CAST(t.seat || '.5' AS BIGINT) % 5 = 0"},
    {"name": "empty", "broken_when": "t.legs IS NULL OR t.buyer.name IS NULL"},
    {"name": "expensive", "broken_when": "t.legs[1].amount > 5"},
    {"name": "in_range", "range": {"column": "seat", "min": "9.5"}, "where": "t.buyer.name = 'ann' OR t.id > 0"},
    {"name": "digits", "pattern": {"column": "seat", "regex": "[0-9]{3}"}},
    {"name": "listed", "query": "SELECT id FROM $$rows_in_scope WHERE seat > 300"},
    {"name": "short", "row_count": {"per": "file", "min": 50}, "where": "t.seat > 100", "type": "REPORT"},
    {"name": "total", "metric": {"value": "sum(t.seat)", "max": 1, "group_by": "id"}},
    {"name": "median", "metric": {"value": "median(t.seat)", "max": 1}},
    {"name": "unique_seat", "unique": ["seat"]},
    {"name": "unknown", "references": {"column": "seat", "table": "shop.seats", "to": "seat"}},
]


def assert_same_results(project, local, distributed):
    """Return the engine of each rule of `distributed` that has flags."""
    for name in (local, distributed):
        project.load_table(name, run_id=1, conf=project.load_config().settings.conf)
        result = project.evaluate_rules(project.load_config().get_table(name).task_name, pipeline_run_id=1)
    local, distributed = (project.load_config().get_table(name) for name in (local, distributed))
    rows = [
        project.query_rows(f"SELECT COLUMNS(*)::VARCHAR FROM {t.name.sql} ORDER BY ALL") for t in (local, distributed)
    ]
    flags = [
        project.query_rows(f"SELECT rule, key FROM audit.open_flags WHERE target_table = '{t.id}' ORDER BY ALL")
        for t in (local, distributed)
    ]
    assert rows[0] == rows[1]
    assert flags[0] == flags[1]
    return {outcome.rule: outcome.engine for outcome in result.outcomes if outcome.open}


def assert_same_nested_results(project):
    rng = random.Random(1)
    for part in range(3):
        trips = [
            {
                "id": part * 100 + number,
                "seat": rng.randrange(400),
                "buyer": {"name": rng.choice(["ann", None])},
                "legs": rng.choice([None, [], *[[{"to": rng.choice("abz"), "price": price}] * 2 for price in "19x"]]),
            }
            for number in range(50)
        ]
        project.write_input_file(f"trips/{part}.jsonl", *map(json.dumps, trips))
    project.write_file("mappings/places/v1.csv", "k,city\nA,Aarhus\nB,Bern\n")
    project.define_table("seats", {"sql": "SELECT range AS seat FROM range(300)"})
    project.load_table("seats")
    fields = {"key": "id", "load": "append", "conformance": NESTED_RULES, "rules": BUSINESS_RULES}
    project.define_table("trips", **fields)
    project.define_table("trips_on_spark", {"files": "landing/trips/*"}, engine="spark", **fields)
    expected_engines = {rule["name"]: "spark" for rule in BUSINESS_RULES} | {"rounded": "duckdb", "median": "duckdb"}
    assert assert_same_results(project, "trips", "trips_on_spark") == expected_engines


def test_nested_data_matches_duckdb_on_local_master(project):
    assert_same_nested_results(project)


def test_engine_is_chosen_for_each_rule_and_shown_in_its_check(project, dagster):
    conditions = {
        "listed": "t.id > 1",
        "unlisted": "left(t.code, -1) = '12'",
        "rejected_by_spark": "EXISTS (SELECT 1 FROM shop.orders o WHERE o.id = 1 HAVING max(o.id + t.id) = 3)",
    }
    rules = [{"name": name, "broken_when": condition} for name, condition in conditions.items()]
    project.define_table("orders", {"columns": {"id": "long"}}, key="id", engine="spark", rules=rules)
    project.write_csv("1.csv", "id,code / 1,123 / 2,12")
    project.invoke_cli("run")
    assert project.get_open_flags() == [("listed", "2"), ("rejected_by_spark", "2"), ("unlisted", "1")]
    listed, unlisted, rejected = (get_metadata_values(dagster.get_check_evaluations()[name]) for name in conditions)
    assert (listed["engine"], unlisted["engine"], rejected["engine"]) == ("spark", "duckdb", "duckdb")
    assert "Spark failed" in rejected["engine reason"]
    assert "LEFT(t.code, -1)" in unlisted["engine reason"]


def test_spark_rule_is_cancelled_at_timeout(project):
    project.write_settings(rule_timeout=5)
    # Slow for each of many rows, since Spark notices a cancellation only between the batches that it reads.
    endless = f"SELECT 1 WHERE t.id || '{'a' * 700}' LIKE '%a%b'"
    project.define_table("orders", key="id", engine="spark", rules=[{"name": "endless", "sql": endless}])
    project.write_input_file("orders/1.csv", "id", *range(1_000_000))
    project.load_table()
    with pytest.raises(TaskFailedError, match="rule_timeout"):
        project.evaluate_rules()


def test_nested_data_matches_duckdb_on_spark_connect(project, connect_server):
    project.write_settings(spark={**connect_server, "conf": {"spark.executor.memory": "4g"}})
    assert_same_nested_results(project)


@pytest.mark.parametrize(
    "url",
    [
        "sc://127.0.0.1:Secret",
        "sc://127.0.0.1:1/;token=a;Secret",
        "Secret://127.0.0.1",
        "sc://[Secret",
        "sc://127.0.0.1:1/Secret",
    ],
)
def test_malformed_spark_connect_url_is_not_echoed(project, url):
    project.write_settings(spark={"remote": url})
    with pytest.raises(SparkError, match=r"spark\.remote") as raised, open_spark_session(project.load_config()):
        pass
    assert not re.search("secret|127", str(raised.value), re.IGNORECASE) and raised.value.__context__ is None


def test_nested_data_matches_duckdb_on_two_workers(project, cluster):
    settings, directory = cluster
    project.write_settings(spark=settings)
    assert_same_nested_results(project)
    assert all("Finished task" in next(directory.glob(f"{name}/*/*/stderr")).read_text() for name in ("one", "two"))


def test_example_flights_match_duckdb_on_two_workers(project, cluster):
    for directory in ("landing", "mappings", "tables"):
        shutil.copytree(REPOSITORY_ROOT / "data" / directory, project.root / directory)
    project.write_settings(**yaml.safe_load((REPOSITORY_ROOT / "data/etlcraft.yaml").read_text()), spark=cluster[0])
    flights = project.load_config().get_table("flights")
    definition = project.get_path("tables/flights.yaml").read_text().replace("load: scd1", "load: append")
    project.write_file("tables/flights.yaml", definition)
    definition = definition.replace(str(flights.name), f"{flights.name}_on_spark")
    project.write_file("tables/flights_on_spark.yaml", f"{definition}\nengine: spark\n")
    project.load_table("airlines")
    project.load_table("planes")
    assert "spark" in assert_same_results(project, "flights", "flights_on_spark").values()
