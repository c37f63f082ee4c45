"""Dagster definitions of empty assets, each with ten passing checks in one step, executed in one process."""

import dagster as dg

_CHECKS_PER_TABLE = 10


def build_asset_and_checks(name):
    """Return the empty asset `name` and its checks."""
    specs = [dg.AssetCheckSpec(f"rule_{index}", asset=name) for index in range(_CHECKS_PER_TABLE)]

    @dg.asset(name=name)
    def materialize_table() -> None:
        pass

    @dg.multi_asset_check(name=f"{name}_checks", specs=specs)
    def evaluate_checks():
        for spec in specs:
            yield dg.AssetCheckResult(passed=True, asset_key=name, check_name=spec.name)

    return materialize_table, evaluate_checks


def build_definitions(table_count, selection):
    """Return `table_count` assets with their checks, and the job `pipeline`, which executes `selection`."""
    tables, checks = zip(*(build_asset_and_checks(f"table_{index}") for index in range(table_count)), strict=True)
    logging_config = {"loggers": {"console": {"config": {"log_level": "WARNING"}}}}
    job = dg.define_asset_job("pipeline", selection, executor_def=dg.in_process_executor, config=logging_config)
    return dg.Definitions(assets=tables, asset_checks=checks, jobs=[job])


@dg.definitions
def build_many_tables():
    return build_definitions(50, dg.AssetSelection.all())


@dg.definitions
def build_daily_checks():
    return build_definitions(2, dg.AssetSelection.all_asset_checks())
