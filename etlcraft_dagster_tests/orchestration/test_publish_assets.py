import pytest

from etlcraft_dagster_tests.pipeline.publishing.helpers import TargetFixture
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE

ASSET = "publish/published_duckdb"


@pytest.fixture
def target(project):
    project.define_orders(NEGATIVE_RULE)
    project.define_table("stores", {"columns": {"id": "long"}})
    project.write_csv("all.csv", "id,amount / 1,1 / 2,-2")
    project.write_csv("all.csv", "id / 7", "stores")
    return TargetFixture(project)


def count_materializations(dagster):
    return dagster.get_materializations().count((ASSET, None))


def test_target_is_materialized_once_also_after_a_failed_load(project, target, dagster):
    assert dagster.execute_job("pipeline").success
    assert (count_materializations(dagster), target.select_ids()) == (1, [1])

    project.write_csv("all.csv", "id,amount / 3,3")
    project.write_csv("all.csv", "code / 8", "stores")
    assert not dagster.execute_job("pipeline").success
    assert (count_materializations(dagster), target.select_ids(), target.select_ids("stores")) == (1, [3], [7])
    assert dagster.get_asset_metadata(ASSET)["withheld tables"] == "shop.stores"


def test_run_that_does_not_select_target_publishes_at_its_end(target, dagster):
    assert dagster.materialize_assets("shop/orders").success
    assert (count_materializations(dagster), target.select_ids()) == (1, [1])


def test_failed_publication_fails_run_sends_alerts_and_is_resumed(project, target, webhook):
    alerts = [{"webhook": webhook.url, "owners": ["team:billing"]}]
    project.write_settings(publish=[{"path": target.path.name}, {"path": "other.duckdb"}], alerts=alerts)
    target.path.write_text("another program's file")
    output = project.invoke_cli("run", "orders", exit_code=1)
    assert "Nothing was published to published.duckdb" in output
    assert "other.duckdb: updated shop.orders" in output

    target.path.unlink()
    output = project.invoke_cli("run", "--resume")
    assert "Loading" not in output
    assert target.select_ids() == [1]
    events = [
        (incident["kind"], incident["event"]) for message in webhook.messages for incident in message["stoppages"]
    ]
    assert events == [("publish", "began"), ("publish", "ended")]


@pytest.mark.slow
def test_multiprocess_executor_publishes_after_the_checks(project, target):
    project.get_path("tables/stores.yaml").unlink()
    selection = ("--select", f"shop/orders,{ASSET}", "-m", "etlcraft_dagster.definitions")
    project.run_program("dagster", "asset", "materialize", *selection)
    assert target.select_ids() == [1]
