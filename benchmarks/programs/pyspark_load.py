"""Applies the twelve conformance rules in native PySpark, and writes output/. Usage: pyspark_load.py PATH SCHEMA"""

import sys

from pyspark.sql import SparkSession
from pyspark.sql import functions as f

MAPPINGS_TYPE = "array<struct<mappingTableColumn: string, mappedDatasetColumn: string>>"


def build_error(has_failed, error_type, code, message, output, source, mapping_column=None):
    """Return the `errCol` entry for the rule from `source` to `output`, or null where `has_failed` is false."""
    pair = f.struct(f.lit(mapping_column).alias("mappingTableColumn"), f.lit(source).alias("mappedDatasetColumn"))
    entry = f.struct(
        f.lit(error_type).alias("errType"),
        f.lit(code).alias("errCode"),
        f.lit(f"Conformance Error - {message} conformance rule").alias("errMsg"),
        f.lit(output).alias("errCol"),
        f.array(f.col(source).cast("string")).alias("rawValues"),
        (f.array(pair) if mapping_column else f.array().cast(MAPPINGS_TYPE)).alias("mappings"),
    )
    return f.when(has_failed, entry)


def build_cast_error(output, source):
    """Return the `errCol` entry for a failed cast from the column `source` to `output`."""
    has_failed = f.col(output).isNull() & f.col(source).isNotNull()
    return build_error(has_failed, "confCastError", "E00003", "Null returned by casting", output, source)


def build_mapping_error(output, source, mapping_column):
    """Return the `errCol` entry for `output` where the column `source` has no match in `mapping_column`."""
    return build_error(
        f.col(mapping_column).isNull(),
        "confMapError",
        "E00001",
        "Null produced by mapping",
        output,
        source,
        mapping_column,
    )


def conform_rows(line_items, modes, suppliers):
    """Return `line_items` conformed with the mapping tables `modes` and `suppliers`."""
    errors = f.array(
        build_cast_error("units", "units_text"),
        build_cast_error("due", "due_text"),
        build_mapping_error("carrier", "l_shipmode", "mode"),
        build_mapping_error("supplier", "l_suppkey", "s_suppkey"),
    )
    return (
        line_items.join(f.broadcast(modes), line_items.l_shipmode == modes["mode"], "left")
        .join(f.broadcast(suppliers), line_items.l_suppkey == suppliers.s_suppkey, "left")
        .withColumnsRenamed({"carried_by": "carrier", "s_name": "supplier"})
        .withColumns(
            {
                "units": f.col("units_text").try_cast("int"),
                "due": f.col("due_text").try_cast("date"),
                "comment_upper": f.upper("l_comment"),
                "line_ref": f.concat("l_orderkey", f.lit("-"), "l_linenumber"),
                "settled": f.coalesce("l_receiptdate", "l_shipdate"),
                "instructions": f.coalesce("l_shipinstruct", f.lit("NONE")),
                "origin": f.lit("tpch"),
                "credit": -f.col("l_extendedprice"),
                "part": f.struct(f.col("l_partkey").alias("id")),
            }
        )
        .withColumn("errCol", f.array_compact(errors))
        .drop("mode", "s_suppkey", "l_tax")
    )


if __name__ == "__main__":
    path, schema = sys.argv[1:]
    settings = {"spark.ui.enabled": False, "spark.driver.host": "127.0.0.1", "spark.driver.memory": "2g"}
    spark = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
    reader = spark.read.schema(schema)
    line_items = reader.csv(path, header=True) if path.endswith(".csv") else reader.parquet(path)
    modes = spark.read.schema("mode string, carried_by string").parquet("mappings/modes/v1.parquet")
    suppliers = spark.read.schema("s_suppkey long, s_name string").parquet("mappings/suppliers/v1.parquet")
    conform_rows(line_items, modes, suppliers).write.parquet("output")
    spark.stop()
