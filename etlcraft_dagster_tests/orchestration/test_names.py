import json
import subprocess
import sys

import dagster as dg
import pytest

from etlcraft_dagster import build_definitions
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE, ORDERS_FIELDS


@pytest.mark.parametrize(
    ("field", "invalid_value", "valid_value"),
    [
        ("group", "north sales", "north/sales_2"),
        ("owners", ["billing"], ["team:billing", "a.b+c@example.org"]),
        ("owners", ["a@localhost"], ["a@example.co.uk"]),
        ("tags", {"cost centre": "1"}, {"org/cost-centre": "a.1_b"}),
        ("tags", {"tier": "a b"}, {"tier": ""}),
        ("tags", {"tier": "x" * 64}, {"tier": "x" * 63}),
    ],
)
def test_label_validation_matches_dagster(project, field, invalid_value, valid_value):
    project.define_table("orders", **{field: invalid_value})
    with pytest.raises(DefinitionError, match=r"^tables/orders.yaml:[67]: "):
        build_definitions(project.root)
    with pytest.raises(dg.DagsterInvalidDefinitionError):
        dg.AssetSpec("orders", **{field.replace("group", "group_name"): invalid_value})
    project.define_table("orders", **{field: valid_value})
    dg.Definitions.validate_loadable(build_definitions(project.root))


@pytest.mark.parametrize("cron", ["daily", "61 * * * *", "* * * * * *", "0 0 31 2 *"])
def test_invalid_schedule_is_rejected_with_location(project, cron):
    project.write_file("etlcraft.yaml", f"lock_timeout: 5\nschedule: '{cron}'")
    with pytest.raises(DefinitionError, match=r"^etlcraft.yaml:2: .* not a five-field cron expression"):
        build_definitions(project.root)


@pytest.mark.parametrize("cron", ["@daily", "*/15 6-18 * * MON-FRI", "0 0 L * *", "0 9 * * 1#2"])
def test_dagster_accepts_valid_schedule(project, cron):
    project.write_settings(schedule=cron)
    assert build_definitions(project.root).resolve_schedule_def("pipeline_schedule").cron_schedule == cron


def test_tables_and_rules_with_special_names_run(project, dagster):
    for index, name in enumerate(["shop.open orders", "shop.注文", "shop.顧客", "in.class"]):
        rule = {**NEGATIVE_RULE, "name": "below 0?"}
        source = {"files": "landing/1.csv", **ORDERS_FIELDS["source"]}
        project.write_file(
            f"tables/{index}.yaml", json.dumps({"table": name, "key": "id", "source": source, "rules": [rule]})
        )
    project.write_input_file("1.csv", "id,amount", "1,-1")
    project.invoke_cli("run")
    assert project.get_open_flags() == [("below 0?", "1")] * 4
    assert ("shop/open_orders", None) in dagster.get_materializations()
    dg.Definitions.validate_loadable(dagster.build_definitions())


def test_colliding_asset_keys_are_rejected(project):
    project.define_table("open orders")
    project.define_table("open_orders")
    with pytest.raises(DefinitionError, match=r"shop\.open_orders would share a name with shop\.open orders"):
        build_definitions(project.root)


def test_name_validation_does_not_import_dagster():
    code = "import sys, etlcraft_dagster.orchestration.names; print('dagster' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_non_latin_rule_names_get_distinct_checks(project, dagster):
    project.define_orders(NEGATIVE_RULE | {"name": "цена"}, NEGATIVE_RULE | {"name": "дата"})
    project.write_csv("1.csv", "id,amount / 1,-1")
    project.invoke_cli("run")
    assert len(dagster.get_check_evaluations().keys() - {"errCol", "1", "all_waves"}) == 2
