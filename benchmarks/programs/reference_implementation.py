"""A direct implementation of etl-craft's rule algorithm. Usage: reference_implementation.py RUN_ID [--force]

The rules of a wave run in parallel, one query each. Keys pass through Python, and the ledger is in SQLite.
reference.json contains the rules, and a PostgreSQL URL if the tables are not in the warehouse.
"""

import json
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path

KEYS_PER_QUERY = 500
MAX_PARALLEL_TASKS = 8
LEDGER_SCHEMA = """
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS run_log (id INTEGER PRIMARY KEY, rule_id, run_id, started, ended, status);
    CREATE TABLE IF NOT EXISTS flags (
        id INTEGER PRIMARY KEY, rule_run_id, rule_id, key TEXT, target, type, active DEFAULT 'Y', started, ended
    );
    CREATE INDEX IF NOT EXISTS open_flags ON flags (rule_id) WHERE active = 'Y';
"""


def evaluate_rule(connect, run_id, force, rule):
    """Update the flags of `rule` from the rows of `run_id`, or all rows if `force`, in the database of `connect`."""
    with closing(connect()) as database, closing(sqlite3.connect("ledger.db", timeout=600)) as ledger:
        with ledger:
            insert_log = "INSERT INTO run_log VALUES (NULL, ?, ?, datetime(), NULL, 'IN-PROGRESS')"
            rule_run_id = ledger.execute(insert_log, (rule["id"], run_id)).lastrowid

        def select_keys(condition):
            """Return the keys of the rows that match `condition`."""
            query = f"SELECT DISTINCT t.{rule['key']} FROM {rule['table']} t WHERE {condition}"
            return {key for (key,) in database.execute(query).fetchall()}

        def filter_keys(keys, condition):
            """Return the subset of `keys` that have a row that matches `condition`."""
            sorted_keys = sorted(keys)  # typed and in order, so that an index or a zone map can serve each chunk
            chunks = (
                sorted_keys[start : start + KEYS_PER_QUERY] for start in range(0, len(sorted_keys), KEYS_PER_QUERY)
            )
            conditions = (f"{condition} AND t.{rule['key']} IN ({', '.join(map(str, chunk))})" for chunk in chunks)
            return set().union(*map(select_keys, conditions))

        scope = "true" if force else f"t.PIPELINE_RUN_ID = {run_id}"
        violating_keys = select_keys(f"{scope} AND EXISTS ({rule['sql']})")
        open_flags = ledger.execute("SELECT key, id FROM flags WHERE rule_id = ? AND active = 'Y'", (rule["id"],))
        flag_ids = {int(key): flag_id for key, flag_id in open_flags}
        cleared_keys = flag_ids.keys() - violating_keys
        if not force:
            out_of_scope_keys = cleared_keys - filter_keys(cleared_keys, scope)
            cleared_keys -= filter_keys(out_of_scope_keys, "true")
        now = time.strftime("%F %T")
        with ledger:
            ledger.executemany(
                "INSERT INTO flags (rule_run_id, rule_id, key, target, type, started) VALUES (?, ?, ?, ?, 'REJECT', ?)",
                ((rule_run_id, rule["id"], str(key), rule["table"], now) for key in violating_keys - flag_ids.keys()),
            )
            ledger.executemany(
                "UPDATE flags SET active = 'N', ended = ? WHERE id = ?",
                ((now, flag_id) for flag_id in sorted(flag_ids[key] for key in cleared_keys)),
            )
            ledger.execute("UPDATE run_log SET status = 'SUCCESS', ended = ? WHERE id = ?", (now, rule_run_id))


def run_waves(connect, rules):
    """Evaluate `rules` wave by wave, each on a connection from `connect`."""
    with closing(sqlite3.connect("ledger.db")) as ledger, ThreadPoolExecutor(MAX_PARALLEL_TASKS) as executor:
        ledger.executescript(LEDGER_SCHEMA)
        for _, wave in groupby(rules, key=lambda rule: (rule["table"], rule["wave"])):
            list(executor.map(partial(evaluate_rule, connect, int(sys.argv[1]), "--force" in sys.argv), wave))


if __name__ == "__main__":
    settings = json.loads(Path("reference.json").read_text())
    if settings["url"]:
        import psycopg

        start_time = time.perf_counter()
        run_waves(partial(psycopg.connect, settings["url"]), settings["rules"])
    else:
        import duckdb

        start_time = time.perf_counter()
        with duckdb.connect(
            "warehouse.duckdb", read_only=True, config={"preserve_insertion_order": False}
        ) as connection:
            run_waves(connection.cursor, settings["rules"])
    print(json.dumps({"seconds": time.perf_counter() - start_time}))
