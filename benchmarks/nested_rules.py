"""Times the same conformance rules on rows that contain arrays, and on flat rows with the same number of values.

Usage: `python benchmarks/nested_rules.py [ROW_COUNT]`. The exit code is 1 if the ratio exceeds `MAX_TIME_RATIO`.
"""

import statistics
import sys
import time
from typing import Any

import polars as pl

from etlcraft_dagster import conform

ARRAY_LENGTH = 5
MAX_TIME_RATIO = 3
REPEAT_COUNT = 5
COUNTRIES = pl.DataFrame(
    {"code": [f"C{index}" for index in range(200)], "name": [f"Country {index}" for index in range(200)]}
)


def build_flat_frame(row_count: int) -> pl.DataFrame:
    """Return `row_count` rows, of which 1% fail the cast and 0.5% fail the mapping."""
    index = pl.int_range(row_count)
    return pl.select(
        code=pl.format("c{}", index.hash(1) % 201),
        price=pl.when(index.hash(2) % 100 == 0)
        .then(pl.lit("n/a"))
        .otherwise(pl.format("{}.{}", index % 1000, index % 97)),
        quantity=pl.when(index % 7 > 0).then(index % 50).cast(pl.Int32),
        note=pl.when(index % 3 == 0).then(pl.lit("by hand")),
    )


def build_rules(prefix: str) -> list[dict[str, Any]]:
    """Return all eleven rules, applied to the columns whose paths start with `prefix`."""
    return [
        {"rule": "uppercase", "input": f"{prefix}code", "output": f"{prefix}upper"},
        {
            "rule": "mapping",
            "table": "countries",
            "join": {f"{prefix}upper": "code"},
            "outputs": {f"{prefix}country": "name"},
        },
        {"rule": "casting", "input": f"{prefix}price", "output": f"{prefix}amount", "to": "decimal(12,2)"},
        {"rule": "negation", "input": f"{prefix}amount", "output": f"{prefix}refund"},
        {"rule": "fill_nulls", "input": f"{prefix}quantity", "output": f"{prefix}units", "value": 1},
        {"rule": "coalesce", "inputs": [f"{prefix}note", f"{prefix}code"], "output": f"{prefix}label"},
        {
            "rule": "concatenation",
            "inputs": [f"{prefix}upper", f"{prefix}units"],
            "output": f"{prefix}lot",
            "separator": "-",
        },
        {"rule": "literal", "output": f"{prefix}system", "value": "shop"},
        {"rule": "session_conf", "key": "region", "output": f"{prefix}region"},
        {"rule": "single_column", "input": f"{prefix}units", "output": f"{prefix}pack", "alias": "size"},
        {"rule": "drop", "column": f"{prefix}note"},
    ]


def measure_conform(frame: pl.DataFrame, prefix: str) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds of conforming the columns of `frame` under `prefix`."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    conform(frame, build_rules(prefix), mappings={"countries": COUNTRIES}, conf={"region": "emea"})
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def measure_medians(frame: pl.DataFrame, prefix: str) -> list[float]:
    """Return the medians of `REPEAT_COUNT` calls of `measure_conform` with `frame` and `prefix`."""
    measurements = [measure_conform(frame, prefix) for _ in range(REPEAT_COUNT)]
    return [statistics.median(seconds) for seconds in zip(*measurements, strict=True)]


def main(row_count: int) -> int:
    """Print the timings of `row_count` nested rows and of the equivalent flat rows, and return the exit code."""
    flat = build_flat_frame(row_count * ARRAY_LENGTH).rechunk()
    nested = flat.group_by(id=pl.int_range(pl.len()) // ARRAY_LENGTH, maintain_order=True).agg(legs=pl.struct(pl.all()))
    # The runs are not interleaved, because the second of each pair would reuse memory that the first allocated.
    flat_wall, flat_cpu = measure_medians(flat, "")
    nested_wall, nested_cpu = measure_medians(nested, "legs.")
    print(f"flat    {len(flat):>10,} rows  {flat_wall:6.2f} s  (CPU {flat_cpu:.2f} s)")
    print(f"nested  {len(nested):>10,} rows  {nested_wall:6.2f} s  (CPU {nested_cpu:.2f} s)")
    print(f"ratio   {nested_wall / flat_wall:.2f}  (CPU {nested_cpu / flat_cpu:.2f}), medians of {REPEAT_COUNT}")
    return nested_wall > MAX_TIME_RATIO * flat_wall


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000))
