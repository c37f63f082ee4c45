import dagster as dg
import pytest

from etlcraft_dagster_tests.support.dagster_fixture import build_run_config
from etlcraft_dagster_tests.support.definitions import ORDERS_FIELDS


def test_materialization_has_schema_and_counts(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, load="append")
    project.write_input_file("orders/1.csv", "id,amount", "1,5", "2,6", "3,many")
    project.invoke_cli("run")
    project.write_input_file("orders/2.csv", "id,amount", "4,5")
    project.invoke_cli("run")
    metadata = dagster.get_asset_metadata("shop/orders")
    assert (metadata["dagster/row_count"], metadata["rows loaded"], metadata["files loaded"]) == (4, 1, 1)
    columns = [(column.name, column.type) for column in metadata["dagster/column_schema"].columns]
    assert columns[:2] == [("id", "BIGINT"), ("amount", "INTEGER")]


def test_table_fields_and_schedule_are_translated(project, dagster):
    fields = {"group": "sales", "owners": ["team:billing", "data@example.org"], "tags": {"tier": "1"}}
    project.define_table("orders", description="One row per *order*.", **fields)
    project.write_settings(schedule="30 6 * * *")
    definitions = dagster.build_definitions()
    spec = definitions.resolve_assets_def(["shop", "orders"]).get_asset_spec()
    assert (spec.group_name, spec.owners, spec.tags["tier"]) == ("sales", fields["owners"], "1")
    assert spec.description == r"One row per \*order\*."
    schedule = definitions.resolve_schedule_def("pipeline_schedule")
    assert (schedule.cron_schedule, schedule.execution_timezone, schedule.job_name) == ("30 6 * * *", "UTC", "pipeline")


def test_query_and_mapping_inputs_are_upstream_assets(project, dagster):
    project.write_file("mappings/countries/v1.csv", "code,name\nNO,Norway\n")
    mapping_rule = {"rule": "mapping", "join": {"country": "code"}, "outputs": {"country_name": "name"}}
    project.define_table("orders", conformance=[{**mapping_rule, "table": "countries", "version": 1}])
    project.define_table("totals", {"sql": "SELECT count(*) AS n FROM shop.orders_clean"})
    graph = dagster.build_definitions().resolve_asset_graph()
    assert graph.get(dg.AssetKey(["shop", "totals"])).parent_keys == {dg.AssetKey(["shop", "orders"])}
    assert graph.get(dg.AssetKey(["shop", "orders"])).parent_keys == {dg.AssetKey(["mappings", "countries"])}


def test_run_conf_overrides_project_conf(project, dagster):
    project.write_settings(conf={"region": "north", "desk": "a"})
    project.define_table(
        "orders", conformance=[{"rule": "session_conf", "key": k, "output": k} for k in ("region", "desk")]
    )
    project.write_input_file("orders/1.csv", "id", "1")
    assert dagster.execute_job("pipeline", run_config=build_run_config(conf={"region": "south"})).success
    assert project.query_rows("SELECT region, desk FROM shop.orders") == [("south", "a")]


def test_materialization_warns_until_changed_conformance_is_reloaded(project, dagster):
    project.define_table("orders", load="append")
    project.write_input_file("orders/1.csv", "id", "a")
    project.invoke_cli("run")
    project.define_table("orders", load="append", conformance=[{"rule": "uppercase", "input": "id", "output": "upper"}])
    assert "--reload" in project.invoke_cli("run")
    assert "--reload" in dagster.get_asset_metadata("shop/orders")["warnings"]
    project.invoke_cli("run", "--reload", "orders")
    assert "warnings" not in dagster.get_asset_metadata("shop/orders")


def test_code_version_follows_load_definition_and_data_version_follows_loads(project, dagster):
    project.write_input_file("orders/1.csv", "id", "1")
    tags = []
    for fields in (
        {},
        {"description": "Orders."},
        {"conformance": [{"rule": "uppercase", "input": "id", "output": "x"}]},
    ):
        project.define_table("orders", **fields)
        project.invoke_cli("run")
        tags += [
            event.materialization.tags for event in dagster.get_event_data(dg.DagsterEventType.ASSET_MATERIALIZATION)
        ]
    first, second, third = (tag["dagster/code_version"] for tag in tags)
    assert first == second != third
    assert len({tag["dagster/data_version"] for tag in tags}) == 3


def test_run_config_cannot_override_warehouse_path(project, dagster):
    project.define_table("orders")
    project.write_input_file("orders/1.csv", "id", "1")
    run_config = {"resources": {"etlcraft_warehouse": {"config": {"database": str(project.get_path("other.duckdb"))}}}}
    with pytest.raises(dg.DagsterInvalidConfigError):
        dagster.execute_job("pipeline", run_config=run_config)
    assert not project.get_path("other.duckdb").exists()


def test_materialization_has_column_lineage(project, dagster):
    project.write_file("mappings/countries/v1.csv", "code,name\nNO,Norway\n")
    mapping_rule = {
        "rule": "mapping",
        "table": "countries",
        "version": 1,
        "join": {"upper": "code"},
        "outputs": {"country_name": "name"},
    }
    project.define_table(
        "orders", conformance=[{"rule": "uppercase", "input": "country", "output": "upper"}, mapping_rule]
    )
    project.write_input_file("orders/1.csv", "country", "no")
    project.invoke_cli("run")
    metadata = dagster.get_asset_metadata("shop/orders")
    sources = metadata["dagster/column_lineage"].deps_by_column["country_name"]
    assert {(source.asset_key.to_user_string(), source.column_name) for source in sources} == {
        ("shop/orders", "country"),
        ("mappings/countries", "name"),
    }
    descriptions = {column.name: column.description for column in metadata["dagster/column_schema"].columns}
    assert descriptions["country_name"] == "From country, name in countries."
