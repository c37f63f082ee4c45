"""A project in a temporary directory."""

import gc
import json
import os
import sqlite3
import subprocess
from contextlib import chdir, closing, nullcontext
from itertools import count
from textwrap import dedent
from unittest.mock import patch
from uuid import uuid4

import duckdb
import pytest
from click.testing import CliRunner

from etlcraft_dagster import business_rules, load_project, loading, pipeline, warehouse
from etlcraft_dagster.cli import main
from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.errors import DataError
from etlcraft_dagster_tests.support.definitions import ORDERS_FIELDS
from etlcraft_dagster_tests.support.environment import SCRIPTS_DIRECTORY

TERMINAL_ENV = {"NO_COLOR": "1", "COLUMNS": "250"}


class ProjectFixture:
    """Writes a project's files, runs the product on them and queries the results.

    Tables are in the schema `shop`. A `table` parameter is a name without the schema, and defaults to "orders".
    """

    def __init__(self, root):
        self.root = root
        self._run_ids = count(1)
        self.write_file("etlcraft.yaml", "")

    # Files

    def get_path(self, relative_path):
        """Return the absolute path of `relative_path`, creating its parent directory."""
        path = self.root / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write_file(self, relative_path, content):
        """Write `content` (bytes, or a string, which is dedented) and return the path."""
        path = self.get_path(relative_path)
        path.write_bytes(dedent(content).encode() if isinstance(content, str) else content)
        return path

    def write_settings(self, **settings):
        """Replace etlcraft.yaml with `settings`."""
        self.write_file("etlcraft.yaml", json.dumps(settings))

    def write_input_file(self, relative_path, *lines):
        """Write `lines` to landing/<relative_path> and return the path."""
        return self.write_file(f"landing/{relative_path}", "".join(f"{line}\n" for line in lines).encode())

    def write_csv(self, file_name, content, table="orders"):
        """Write an input file of `table` from `content`, whose lines are separated by " / ": "id,amount / 1,5"."""
        return self.write_input_file(f"{table}/{file_name}", *content.split(" / "))

    def define_table(self, table, source=None, **fields):
        """Define `table`, which reads landing/<table>/* unless `source` has `files`, `sql` or `external`."""
        source = source or {}
        if source.keys().isdisjoint({"files", "sql", "external"}):
            source = {"files": f"landing/{table}/*", **source}
        definition = {"table": f"shop.{table}", "source": source, **fields}
        self.write_file(f"tables/{table}.yaml", json.dumps(definition, indent=1))

    def define_orders(self, *rules, source=None, **fields):
        """Define shop.orders with the columns `id` (the key) and `amount`."""
        source = ORDERS_FIELDS["source"] | (source or {})
        self.define_table("orders", source, rules=list(rules), **{"key": "id", **fields})

    def define_external_orders(self, *rules, query=None, **fields):
        """Define shop.orders as an external table, and create it from the SQL `query` if one is given."""
        if query:
            self.replace_table(query)
        self.define_table("orders", {"external": True}, rules=list(rules), **{"key": "id", **fields})

    def load_config(self):
        """Parse the project's current files and return the `Project`."""
        return load_project(self.root)

    # Queries

    def query_rows(self, sql):
        """Execute `sql` in the warehouse and return its rows."""
        with duckdb.connect(self.root / "warehouse.duckdb") as connection:
            return connection.execute(sql).fetchall()

    def query_column(self, sql):
        """Return the first column of the result of `sql`."""
        return [value for value, *_ in self.query_rows(sql)]

    def select_sorted(self, columns="id", table="orders"):
        """Return the sorted `columns` of `table`: values for one column, tuples for several."""
        rows = self.query_rows(f"SELECT {columns} FROM shop.{table} ORDER BY ALL")
        return [row if len(row) > 1 else row[0] for row in rows]

    def replace_table(self, query, table="orders"):
        """Create or replace `table` from the SQL `query`, as an external loader would."""
        self.query_rows(f"CREATE SCHEMA IF NOT EXISTS shop; CREATE OR REPLACE TABLE shop.{table} AS {query}")

    def replace_orders(self, query):
        """Replace shop.orders with the two columns of the SQL `query`, named `id` (VARCHAR) and `amount`."""
        self.replace_table(f"SELECT id::VARCHAR AS id, amount FROM ({query}) v(id, amount)")

    def get_open_flags(self):
        """Return the sorted (rule, key) of each open flag."""
        return self.query_rows("SELECT rule, key FROM audit.open_flags ORDER BY ALL")

    def get_flagged_keys(self):
        """Return the key of each open flag, sorted by rule and key."""
        return [key for _, key in self.get_open_flags()]

    def get_flag_history(self):
        """Return (key, cleared_reason) for every flag, open or cleared."""
        return self.query_rows("SELECT key, cleared_reason FROM audit.flags ORDER BY key, flagged_at")

    def get_clean_values(self, column="id", table="orders"):
        """Return the sorted values of `column` in the clean view of `table`."""
        return self.select_sorted(column, f"{table}_clean")

    def query_engine_db(self, sql):
        """Execute and commit `sql` in the default SQLite Engine DB, and return its rows."""
        with closing(sqlite3.connect(self.root / "engine.db", timeout=30)) as connection, connection:
            return connection.execute(sql).fetchall()

    def get_run_log(self):
        """Return (id, status) for each pipeline run in the default Engine DB."""
        return self.query_engine_db("SELECT PIPELINE_RUN_ID, STATUS FROM AUD_PIPELINES_RUN_LOG ORDER BY 1")

    # Loads and rules, in this process and without Dagster

    def load_table(self, table="orders", *, run_id=None, conf=None, **options):
        """Load `table` under `run_id` (by default a new one) and return the result of `loading.load_table`."""
        config, run_id = self.load_config(), run_id or next(self._run_ids)
        with warehouse.connect(config, managed=True) as connection:
            business_rules.require_evaluated_inputs(config, config.get_table(table), connection)
            return loading.load_table(
                config, config.get_table(table), connection, pipeline_run_id=run_id, conf=conf or {}, **options
            )

    def load_tables(self, *tables):
        """Load `tables` (by default all) under one new run id, and return that id."""
        run_id = next(self._run_ids)
        for table in tables or [str(table.name) for table in self.load_config().tables]:
            self.load_table(table, run_id=run_id)
        return run_id

    def assert_load_fails(self, *expected_fragments, table="orders", error_type=DataError, **options):
        """Assert that loading `table` raises `error_type` with each of `expected_fragments` in its message."""
        with pytest.raises(error_type) as raised:
            self.load_table(table, **options)
        for fragment in expected_fragments:
            assert fragment in str(raised.value)

    def unload_file(self, file_name, table="orders", reason="wrong"):
        """Unload landing/<table>/<file_name> under a new run id."""
        config, path = self.load_config(), f"landing/{table}/{file_name}"
        with warehouse.connect(config, managed=True) as connection:
            return loading.unload_file(
                config, config.get_table(table), path, reason, connection, pipeline_run_id=next(self._run_ids), conf={}
            )

    def evaluate_rules(self, task="shop.orders", **options):
        """Evaluate the rules of `task` and return the `HandlerResult`. `options` are fields of `TaskContext`."""
        config = self.load_config()
        with EngineDb(config) as engine_db:
            return business_rules.run(business_rules.TaskContext(config, task, **options), engine_db)

    def load_and_evaluate(self, **options):
        """Load all tables, then call `evaluate_rules(**options)` under the same run id."""
        return self.evaluate_rules(pipeline_run_id=self.load_tables(), **options)

    def evaluate_all_tasks(self):
        """Evaluate every task in a new pipeline run, which is recorded in the Engine DB, and return its id."""
        config, run_key = self.load_config(), uuid4().hex
        with EngineDb(config) as engine_db:
            config = engine_db.load_effective_project(config)
            run_id = pipeline.start_run(config, engine_db, run_key=run_key)
            try:
                for task in config.tasks:
                    business_rules.run(
                        business_rules.TaskContext(config, task, run_id, is_run_id_specified=False), engine_db
                    )
            finally:
                pipeline.finish_run(engine_db, run_key, "SUCCESS")
        return run_id

    def prepare_engine_db(self):
        """Create the Engine DB and mirror the project's rules into it."""
        config = self.load_config()
        with EngineDb(config) as engine_db:
            pipeline.prepare_engine_db(config, engine_db)

    # Command line

    def invoke_cli(self, *arguments, exit_code=0, cwd=None, stdout_only=False):
        """Call `etlcraft` in this process, assert its `exit_code` and return its output.

        The command finds the project through ETLCRAFT_PROJECT, or runs in the directory `cwd` if one is given.
        """
        env = TERMINAL_ENV | {"ETLCRAFT_PROJECT": None if cwd else str(self.root)}
        # `etlcraft run` sets DAGSTER_HOME and disables garbage collection; neither may leak into other tests.
        with patch.dict(os.environ), chdir(cwd) if cwd else nullcontext():
            try:
                result = CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)
            finally:
                gc.enable()
        assert result.exit_code == exit_code, result.output
        return result.stdout if stdout_only else result.output

    def start_program(self, program, *arguments, **env):
        """Start the installed script `program` in the project, with stdout and stderr in one pipe."""
        return subprocess.Popen(
            [SCRIPTS_DIRECTORY / program, *arguments],
            cwd=self.root,
            env=os.environ | TERMINAL_ENV | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run_program(self, program, *arguments, exit_code=0, **env):
        """Run the installed script `program`, assert its `exit_code` and return its output."""
        with self.start_program(program, *arguments, **env) as process:
            try:
                output, _ = process.communicate()
            finally:
                process.kill()
        assert process.returncode == exit_code, output
        return output

    def run_cli(self, *arguments, exit_code=0, **env):
        """Run `etlcraft` in a subprocess, assert its `exit_code` and that it prints no traceback; return its output."""
        output = self.run_program("etlcraft", *arguments, exit_code=exit_code, **env)
        assert "Traceback" not in output, output
        return output
