"""Times `expression` rules against the same Polars expressions, which do not check for failing rows.

Usage: `python benchmarks/expression_rule.py [ROW_COUNT]`. The exit code is 1 if a ratio exceeds `MAX_TIME_RATIO`.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import polars as pl

from etlcraft_dagster import conform

MAX_TIME_RATIO = 1.3
REPEAT_COUNT = 7
POLARS_EXPRESSIONS = {
    "lower(trim(code))": pl.col("code").str.strip_chars(" ").str.to_lowercase(),
    "CAST(quantity AS integer)": pl.col("quantity").cast(pl.Int32),
    "CASE WHEN kg > 500 THEN 'heavy' ELSE code END": (
        pl.when(pl.col("kg") > 500).then(pl.lit("heavy")).otherwise("code")
    ),
    "price * kg": pl.col("price") * pl.col("kg"),
    "kg * 1000": pl.col("kg") * 1000,
}


def build_frame(row_count: int) -> pl.DataFrame:
    index = pl.int_range(row_count)
    return pl.select(
        code=pl.format(" DE-{} ", index.hash(1) % 10_000),
        quantity=(index % 50).cast(pl.String),
        kg=(index.hash(2) % 1000).cast(pl.Int64),
        price=(index % 9973 / 100).cast(pl.Decimal(12, 2)),
    ).rechunk()


def measure_medians(*functions: Callable[[], object]) -> list[float]:
    """Return the median CPU seconds of each of `functions`, over `REPEAT_COUNT` interleaved calls."""
    durations: list[list[float]] = [[] for _ in functions]
    for _ in range(REPEAT_COUNT):
        for function, seconds in zip(functions, durations, strict=True):
            start = time.process_time()
            function()
            seconds.append(time.process_time() - start)
    return list(map(statistics.median, durations))


def main(row_count: int) -> int:
    """Print a Markdown table with the timings of each expression on `row_count` rows, and return the exit code."""
    frame, ratios = build_frame(row_count), []
    print("| expression | rule, CPU ms | Polars, CPU ms | ratio |\n|---|--:|--:|--:|")
    for sql, expression in POLARS_EXPRESSIONS.items():
        apply_rule = partial(conform, frame, [{"rule": "expression", "sql": sql, "output": "result"}])
        apply_polars = partial(frame.with_columns, result=expression)
        if not (apply_rule()["result"] == apply_polars()["result"]).all(ignore_nulls=False):
            raise AssertionError(f"the results of {sql} differ")
        rule_seconds, polars_seconds = measure_medians(apply_rule, apply_polars)
        ratios.append(rule_seconds / polars_seconds)
        print(f"| `{sql}` | {rule_seconds * 1000:.0f} | {polars_seconds * 1000:.0f} | {ratios[-1]:.2f} |")
    return max(ratios) > MAX_TIME_RATIO


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 6_000_000))
