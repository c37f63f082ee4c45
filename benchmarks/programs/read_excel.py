"""Reads a workbook with Polars and calamine into bench.orders. Usage: read_excel.py PATH"""

import sys

import duckdb
import polars as pl

if __name__ == "__main__":
    frame = pl.read_excel(sys.argv[1], engine="calamine")
    with duckdb.connect("warehouse.duckdb", config={"preserve_insertion_order": False}) as connection:
        connection.from_arrow(frame.to_arrow()).create("bench.orders")
