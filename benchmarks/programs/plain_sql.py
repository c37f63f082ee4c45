"""Executes SQL directly in the warehouse. Usage: plain_sql.py SQL"""

import json
import sys
import time

import duckdb

if __name__ == "__main__":
    start_time = time.perf_counter()
    with duckdb.connect("warehouse.duckdb", config={"preserve_insertion_order": False}) as connection:
        connection.execute("SET enable_progress_bar = false")
        rows = connection.execute(sys.argv[1]).fetchall()
    print(json.dumps({"seconds": time.perf_counter() - start_time, "rows": rows[:20]}, default=str))
