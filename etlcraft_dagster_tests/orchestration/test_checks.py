import dagster as dg

from etlcraft_dagster.orchestration.private_api import find_check_target
from etlcraft_dagster_tests.support.dagster_fixture import build_run_config, get_metadata_values
from etlcraft_dagster_tests.support.definitions import FAILING_RULE, LARGE_RULE, NEGATIVE_RULE, ORDERS_FIELDS

WARN, ERROR = dg.AssetCheckSeverity.WARN, dg.AssetCheckSeverity.ERROR
ALL_WAVES_TAGS = {"dagster/asset_partition_range_start": "1", "dagster/asset_partition_range_end": "2"}
RULE_RUNS_QUERY = "SELECT rule FROM audit.rule_runs ORDER BY ALL"


def get_check_statuses(dagster):
    return {
        name: "passed" if check.passed else check.severity for name, check in dagster.get_check_evaluations().items()
    }


def test_rule_check_has_counts_sql_and_flags(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE, LARGE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1", "2,5")
    project.invoke_cli("run")
    assert get_check_statuses(dagster) == {
        "errCol": "passed",
        "negative": WARN,
        "1": WARN,
        "large": "passed",
        "2": "passed",
        "all_waves": WARN,
    }
    metadata = get_metadata_values(dagster.get_check_evaluations()["negative"])
    assert (metadata["flagged"], metadata["cleared"], metadata["open"], metadata["waived"]) == (1, 0, 1, 0)
    assert metadata["sql"] == "```sql\nSELECT 1 WHERE t.amount < 0\n```"
    assert [(row["key"], row["values"]) for row in metadata["unwaived flags"]] == [('"1"', "amount = -1")]


def test_errcol_check_lists_most_common_errors(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS)
    project.write_input_file("orders/1.csv", "id,amount", "1,many", "2,5", "3,6")
    project.invoke_cli("run")
    metadata = get_metadata_values(dagster.get_check_evaluations()["errCol"])
    assert get_check_statuses(dagster) == {"errCol": WARN}
    assert metadata["rows with errors"] == 1
    assert metadata["most common errors"] == [
        {"code": "E00000", "meaning": "invalid for its type", "column": "amount", "value": "many", "count": "1"}
    ]


def test_each_check_targets_latest_materialization(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE, LARGE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1")
    project.invoke_cli("run")
    project.invoke_cli("run", "--rules-only")
    for check in dagster.get_check_evaluations().values():
        latest = find_check_target(dagster.instance, check.asset_key, check.partition)
        assert check.target_materialization_data == latest
        assert latest.run_id == dagster.get_runs()[1 if check.asset_key.path[0] == "flags" else 0].run_id


def test_failed_rule_does_not_change_results_of_other_rules(project, dagster):
    rules = [NEGATIVE_RULE, {**FAILING_RULE, "wave": 2}, LARGE_RULE, {"name": "late", "not_null": "id", "wave": 3}]
    project.define_table("orders", **ORDERS_FIELDS, rules=rules)
    project.write_input_file("orders/1.csv", "id,amount,note", "1,1,abc")
    project.invoke_cli("run", exit_code=1)
    passed = dict.fromkeys(["errCol", "negative", "1", "large"], "passed")
    assert get_check_statuses(dagster) == passed | {"failing": ERROR, "2": ERROR, "all_waves": ERROR}
    assert dagster.get_materializations() == [("shop/orders", None), ("flags/shop/orders", "1")]
    assert "open" not in dagster.get_check_evaluations()["failing"].metadata


def test_partition_evaluates_only_its_wave(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE, LARGE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1", "2,500")
    project.invoke_cli("run")
    project.query_rows("UPDATE shop.orders SET amount = 1")
    assert dagster.materialize_assets(
        "flags/shop/orders", partition_key="2", run_config=build_run_config(force=True)
    ).success
    assert project.get_open_flags() == [("negative", "1")]
    assert get_check_statuses(dagster) == {"large": "passed", "2": "passed", "all_waves": WARN}
    assert dagster.get_materializations() == [("flags/shop/orders", "2")]


def test_selected_check_evaluates_only_its_rule(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE, {**LARGE_RULE, "wave": 1}])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1", "2,500")
    project.invoke_cli("run")
    selection = {dg.AssetCheckKey(dg.AssetKey(["shop", "orders"]), "large")}
    job = dagster.build_definitions().resolve_job_def("business_rules").get_subset(asset_check_selection=selection)
    assert job.execute_in_process(instance=dagster.instance).success
    assert project.query_column(RULE_RUNS_QUERY) == ["large", "large", "negative"]
    assert get_check_statuses(dagster) == {"large": WARN, "all_waves": WARN}


def test_materializing_all_assets_evaluates_each_rule_once(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE, LARGE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1")
    assert dagster.materialize_assets(tags=ALL_WAVES_TAGS).success
    assert project.query_column(RULE_RUNS_QUERY) == ["large", "negative"]
    assert dagster.get_materializations() == [
        ("shop/orders", None),
        ("flags/shop/orders", "1"),
        ("flags/shop/orders", "2"),
    ]


def test_failed_check_explains_type_threshold_and_jobs(project, dagster):
    rules = [NEGATIVE_RULE | {"fail_above": 5}, {"name": "noted", "not_null": "note", "type": "REPORT"}]
    project.define_table("orders", **ORDERS_FIELDS, rules=rules)
    project.write_input_file("orders/1.csv", "id,amount,note", "1,-1,")
    project.invoke_cli("run")
    checks = dagster.get_check_evaluations()
    for fragment in ("REJECT, so shop.orders_clean excludes", "Runs fail above 5.", "list_flags", "waive"):
        assert fragment in checks["negative"].description
    assert "REPORT, so shop.orders_clean keeps" in checks["noted"].description
    assert "SELECT\n  1\nWHERE\n" in get_metadata_values(checks["noted"])["sql"]


def test_flags_asset_reports_flags_of_all_waves_after_clean_wave(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE, LARGE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1")
    project.invoke_cli("run")
    assert dagster.materialize_assets("flags/shop/orders", partition_key="2").success
    metadata = dagster.get_asset_metadata("flags/shop/orders")
    assert (metadata["open"], metadata["wave 2 open"], "wave 1 open" in metadata) == (1, 0, False)
    assert get_check_statuses(dagster)["all_waves"] == WARN


def test_exceeded_threshold_fails_its_wave_and_stops_later_waves_of_backfill(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE | {"fail_above": 0}, LARGE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1")
    tags = {"dagster/backfill": "first"}
    assert not dagster.materialize_assets("shop/orders", tags=tags).success
    assert dagster.get_materializations() == [("shop/orders", None)]
    assert not dagster.materialize_assets("flags/shop/orders", tags=tags | ALL_WAVES_TAGS).success
    assert (dagster.get_materializations(), project.query_column(RULE_RUNS_QUERY)) == ([], ["negative"])
    assert get_check_statuses(dagster) == dict.fromkeys(["negative", "1", "all_waves"], ERROR)
    [observed] = dagster.get_event_data(dg.DagsterEventType.ASSET_OBSERVATION)
    assert get_metadata_values(observed.asset_observation) == {"open": 1, "waived": 0}


def test_backfill_evaluates_each_rule_once_across_runs(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[NEGATIVE_RULE])
    project.write_input_file("orders/1.csv", "id,amount", "1,-1")
    assert dagster.materialize_assets("shop/orders", tags={"dagster/backfill": "first"}).success
    assert dagster.materialize_assets(
        "flags/shop/orders", partition_key="1", tags={"dagster/backfill": "first"}
    ).success
    assert (project.query_column(RULE_RUNS_QUERY), get_check_statuses(dagster)["1"]) == (["negative"], WARN)
    assert dagster.materialize_assets(
        "flags/shop/orders", partition_key="1", tags={"dagster/backfill": "second"}
    ).success
    assert project.query_column(RULE_RUNS_QUERY) == ["negative", "negative"]
