"""Times etlcraft's Python API, excluding imports, on the project in the current directory.

Usage: call_api.py ACTION [ARGUMENT...], where ACTION is a key of `ACTIONS`. It prints its metrics as JSON.
"""

import json
import pkgutil
import sys
import time
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import entry_points

RULE_PACKAGES = ("etlcraft_dagster.business_rules", "etlcraft_dagster.engine_db", "sqlalchemy.dialects.sqlite")
RULE_LIBRARIES = ("sqlglot.dialects.duckdb", "sqlite3")
LOAD_PACKAGES = ("etlcraft_dagster.loading", "etlcraft_dagster.sources", "etlcraft_dagster.conformance")
LOAD_LIBRARIES = ("pyarrow.compute",)
COMMAND_PACKAGES = ("etlcraft_dagster.cli", "etlcraft_dagster.importers")

metrics = {"seconds": None}


def preload_modules(packages, libraries=()):
    """Import `libraries` and every module of `packages`, which would otherwise be imported lazily while timed."""
    for package in packages:
        for module in pkgutil.walk_packages(getattr(import_module(package), "__path__", []), f"{package}."):
            import_module(module.name)
    for library in libraries:
        import_module(library)


@contextmanager
def record_duration(durations=metrics, key="seconds"):
    """Store the duration of the block, in seconds, as `durations[key]`."""
    start_time = time.perf_counter()
    yield
    durations[key] = time.perf_counter() - start_time


def evaluate_rules(run_id, *options):
    """Evaluate the rules of every task for the pipeline run `run_id`. `options` may contain --force."""
    from etlcraft_dagster import business_rules, load_project, warehouse
    from etlcraft_dagster.engine_db import EngineDb

    driver_modules = ("psycopg", "sqlalchemy.dialects.postgresql") if load_project().settings.connections else ()
    preload_modules(RULE_PACKAGES, RULE_LIBRARIES + driver_modules)
    force = "--force" in options
    with record_duration():
        project = load_project()
        # The warehouse is opened once for all tasks, as in `etlcraft run` and in the reference implementation.
        with EngineDb(project) as engine_db, warehouse.connect(project, managed=True):
            for task in project.tasks:
                context = business_rules.TaskContext(project, task, pipeline_run_id=int(run_id), force=force)
                business_rules.run(context, engine_db)


def load_tables(run_id):
    """Load every table in the pipeline run `run_id`, and record the duration of each load."""
    from etlcraft_dagster import load_project, loading, warehouse

    preload_modules(LOAD_PACKAGES, LOAD_LIBRARIES)
    table_seconds = metrics["table_seconds"] = {}
    with record_duration():
        project = load_project()
        for table in project.tables:
            with (
                record_duration(table_seconds, str(table.name)),
                warehouse.connect(project, managed=True) as connection,
            ):
                loading.load_table(project, table, connection, pipeline_run_id=int(run_id), conf={})


def load_tables_twice():
    """Load every table twice, count the CSV files that each load opens, and time the second load."""

    def record_opened_path(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".csv"):
            opened_paths[-1].add(arguments[0])

    opened_paths = []
    sys.addaudithook(record_opened_path)
    for run_id in (10, 20):
        opened_paths.append(set())
        load_tables(run_id)
    metrics["opened_file_counts"] = [len(paths) for paths in opened_paths]


def load_definitions():
    """Load and validate the Dagster definitions, with Dagster already imported."""
    import dagster

    with record_duration():
        dagster.Definitions.validate_loadable(import_module("etlcraft_dagster.definitions").defs)


def read_step_durations():
    """Record the duration of each step of the latest Dagster run."""
    import dagster

    instance = dagster.DagsterInstance.get()
    steps = instance.get_run_step_stats(instance.get_runs(limit=1)[0].run_id)
    metrics["step_seconds"] = {step.step_key: step.end_time - step.start_time for step in steps}


def invoke_cli(*arguments):
    """Run `etlcraft` with `arguments` in this process."""
    main = entry_points(group="console_scripts")["etlcraft"].load()
    preload_modules(LOAD_PACKAGES + COMMAND_PACKAGES, LOAD_LIBRARIES)
    with record_duration():
        exit_code = main(arguments, standalone_mode=False)
    if exit_code:
        sys.exit(exit_code)


ACTIONS = {
    "evaluate": evaluate_rules,
    "load": load_tables,
    "load-twice": load_tables_twice,
    "load-definitions": load_definitions,
    "read-step-durations": read_step_durations,
    "invoke-cli": invoke_cli,
}

if __name__ == "__main__":
    ACTIONS[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(metrics))
