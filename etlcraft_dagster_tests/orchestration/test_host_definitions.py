import dagster as dg
import polars as pl
import pytest
from dagster_duckdb import DuckDBResource

from etlcraft_dagster import build_definitions
from etlcraft_dagster.orchestration.component import EtlcraftProject
from etlcraft_dagster_tests.orchestration.helpers import SensorRunner
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE, ORDERS_FIELDS


def test_two_projects_merge_with_host_definitions(project, dagster, create_project):
    other = create_project()
    for fixture, amount in ((project, -1), (other, 1)):
        fixture.write_settings(schedule="@daily")
        fixture.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
        fixture.write_input_file("orders/1.csv", "id,amount", f"1,{amount}")
    host = dg.Definitions(resources={"duckdb": "host resource"}, executor=dg.multiprocess_executor)
    merged = dg.Definitions.merge(dagster.build_definitions(), build_definitions(other.root, name="south"), host)
    dg.Definitions.validate_loadable(merged)
    assert dagster.materialize_assets("shop/orders", "south/shop/orders", definitions=merged).success
    assert (project.get_open_flags(), other.get_open_flags()) == ([("negative", "1")], [])
    assert merged.resolve_job_def("south_pipeline").execute_in_process(instance=dagster.instance).success
    assert (project.get_run_log(), other.get_run_log()) == ([(1, "SUCCESS")], [(1, "SUCCESS"), (2, "SUCCESS")])


@pytest.mark.parametrize(("amount", "expected_keys"), [(1, ["model", "report"]), (-1, ["model"])])
def test_threshold_on_host_asset_blocks_downstream_assets(project, dagster, amount, expected_keys):
    project.define_table(
        "orders", {"external": True}, key="id", asset_key="model", rules=[{**NEGATIVE_RULE, "fail_above": 0}]
    )

    @dg.asset(required_resource_keys={"etlcraft_warehouse"})
    def model(context):
        with context.resources.etlcraft_warehouse.get_connection() as connection:
            connection.execute(f"CREATE SCHEMA shop; CREATE TABLE shop.orders AS SELECT 1 AS id, {amount} AS amount")

    @dg.asset(deps=[model])
    def report(): ...

    dagster.materialize_assets(
        "model",
        "report",
        definitions=dg.Definitions.merge(dagster.build_definitions(), dg.Definitions([model, report])),
    )
    assert [key for key, wave in dagster.get_materializations() if wave is None] == expected_keys


def test_rule_may_read_host_asset_downstream_of_its_table(project, dagster):
    project.define_table(
        "orders",
        key="id",
        rules=[{"name": "derived", "references": {"column": "id", "table": "shop.derived", "to": "id"}}],
    )
    project.define_table("derived", {"external": True}, asset_key="model")
    model = dg.asset(name="model", deps=[["shop", "orders"]])(lambda: None)
    merged = dg.Definitions.merge(dagster.build_definitions(), dg.Definitions([model]))
    order = [node.name for node in merged.resolve_implicit_global_asset_job_def().graph.nodes_in_topological_order]
    assert order.index("shop__orders") < order.index("model") < order.index("judge__shop__orders")


def test_all_assets_need_no_partition_and_host_asset_reads_python_frame(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1", "2,2")

    @dg.asset(deps=[["shop", "orders"]])
    def summary(etlcraft_warehouse: DuckDBResource):
        frame = pl.DataFrame({"label": ["clean"]})  # noqa: F841
        with etlcraft_warehouse.get_connection() as connection:
            connection.execute("CREATE TABLE shop.summary AS SELECT label, id FROM frame, shop.orders_clean")

    merged = dg.Definitions.merge(dg.Definitions([summary]), build_definitions(project.root, wave_partitions=False))
    assert dagster.materialize_assets(definitions=merged).success
    assert dagster.get_materializations() == [("shop/orders", None), ("summary", None)]
    assert project.query_rows("FROM shop.summary") == [("clean", 2)]


def test_external_table_named_like_host_asset_adds_its_checks(project, dagster):
    project.define_external_orders(NEGATIVE_RULE)
    project.replace_table("SELECT 1 AS id, -1 AS amount", "orders")
    host = dg.Definitions([dg.asset(key=["shop", "orders"])(lambda: None)])
    merged = dg.Definitions.merge(dagster.build_definitions(), host)
    assert dagster.materialize_assets("shop/orders", definitions=merged).success
    assert project.get_open_flags() == [("negative", "1")]


def test_component_subclass_changes_asset_specs(project, dagster):
    class FinanceProject(EtlcraftProject):
        def get_asset_spec(self, spec):
            return spec.replace_attributes(group_name="finance")

    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1")
    definitions = FinanceProject(path=str(project.root)).build_defs(dg.ComponentTree.for_test().load_context)
    assert {spec.group_name for spec in definitions.resolve_all_asset_specs()} == {"finance"}
    assert definitions.resolve_job_def("pipeline").execute_in_process(instance=dagster.instance).success
    assert project.get_open_flags() == [("negative", "1")]


def test_every_step_has_the_pool(project):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    jobs = build_definitions(project.root, pool="warehouse").resolve_all_job_defs()
    assert {node.definition.pool for job in jobs if job.name != "reconcile_runs" for node in job.graph.nodes} == {
        "warehouse"
    }


@pytest.mark.slow
@pytest.mark.parametrize("expected_status", ["SUCCESS", "FAILED"])
def test_multiprocess_run_stays_in_progress_between_steps(project, dagster, expected_status):
    project.define_table("orders", {"sql": "SELECT 1 AS id"})
    project.define_table("returns", {"external": True}, key="id", asset_key="model", rules=[NEGATIVE_RULE])
    project.query_rows("CREATE SCHEMA shop; CREATE TABLE shop.returns AS SELECT 1 AS id, -1 AS amount")
    project.write_file(
        "host.py",
        f"""
        import dagster as dg
        from etlcraft_dagster import build_definitions, load_project
        from etlcraft_dagster.engine_db import EngineDb

        @dg.asset(deps=[["shop", "orders"]])
        def model():
            assert not EngineDb(load_project()).runs.find_abandoned_runs()
            assert {expected_status == "SUCCESS"}

        defs = dg.Definitions.merge(
            dg.Definitions([model], executor=dg.multiprocess_executor), build_definitions(".", wave_partitions=False)
        )
        """,
    )
    command = ("dagster", "asset", "materialize", "-f", "host.py", "--select", "*")
    project.run_program(*command, exit_code=int(expected_status == "FAILED"))
    SensorRunner(dagster, "new_pipeline_runs").run_tick()
    assert project.get_run_log() == [(1, expected_status)]
