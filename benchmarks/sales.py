"""Twenty business rules on `orders` and `lineitem`, and TPC-H input files with injected violations."""

from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.data import export_query, generate_tpch_table
from benchmarks.harness import Benchmark
from benchmarks.project_directory import ProjectDirectory, execute_sql

KEY_COLUMNS = {"orders": "o_orderkey", "lineitem": "l_id"}
LOOKUP_TABLES = ("customer", "part", "partsupp")
HISTORY_RUN_ID, NEW_RUN_ID = "10", "20"
HISTORY_PARTITIONS = ("old", "recent")


class Rule(NamedTuple):
    """A business rule on bench.`table`."""

    table: str
    name: str
    wave: int
    definition: str
    """A condition on the row `t`, or a correlated SELECT."""

    @property
    def key(self) -> str:
        """The key column of `table`."""
        return KEY_COLUMNS[self.table]

    @property
    def sql(self) -> str:
        """The value of the rule's `sql` field."""
        return self.definition if self.definition.startswith("SELECT") else f"SELECT 1 WHERE {self.definition}"

    def build_config(self) -> dict[str, Any]:
        """Return the rule's entry in a table definition."""
        return {"name": self.name, "wave": self.wave, "sql": self.sql}

    def build_violations_query(self, row_filter: str = "true") -> str:
        """Return a standalone query for the violating keys among the rows that match `row_filter`."""
        condition = f"EXISTS ({self.definition})" if self.definition.startswith("SELECT") else self.definition
        return f"SELECT t.{self.key} FROM bench.{self.table} t WHERE {row_filter} AND ({condition})"


_ORDER_RULES = {
    "total_is_positive": "t.o_totalprice <= 0",
    "status_is_known": "t.o_orderstatus NOT IN ('F', 'O', 'P')",
    "priority_has_a_rank": "t.o_orderpriority NOT LIKE '_-%'",
    "clerk_is_named": "t.o_clerk IS NULL OR trim(t.o_clerk) = ''",
    "date_is_past": "t.o_orderdate > DATE '1998-12-31'",
    "customer_exists": "NOT EXISTS (SELECT 1 FROM bench.customer c WHERE c.c_custkey = t.o_custkey)",
    "customer_is_solvent": "SELECT 1 FROM bench.customer c WHERE c.c_custkey = t.o_custkey AND c.c_acctbal < -990",
    "total_covers_lines": """SELECT 1 FROM bench.lineitem l WHERE l.l_orderkey = t.o_orderkey
        HAVING sum(l.l_extendedprice) > 2 * t.o_totalprice""",
}
_LINE_ITEM_RULES = {
    "quantity_in_range": "t.l_quantity NOT BETWEEN 1 AND 50",
    "discount_is_allowed": "t.l_discount > 0.10",
    "tax_is_not_negative": "t.l_tax < 0",
    "received_after_shipping": "t.l_receiptdate < t.l_shipdate",
    "open_line_is_not_returned": "t.l_returnflag = 'R' AND t.l_linestatus = 'O'",
    "mode_is_known": "t.l_shipmode NOT IN ('AIR', 'FOB', 'MAIL', 'RAIL', 'REG AIR', 'SHIP', 'TRUCK')",
    "has_instructions": "t.l_shipinstruct IS NULL OR trim(t.l_shipinstruct) = ''",
    "order_exists": "NOT EXISTS (SELECT 1 FROM bench.orders o WHERE o.o_orderkey = t.l_orderkey)",
    "shipped_after_ordering": """SELECT 1 FROM bench.orders o
        WHERE o.o_orderkey = t.l_orderkey AND t.l_shipdate < o.o_orderdate""",
    "price_is_not_inflated": """SELECT 1 FROM bench.part p
        WHERE p.p_partkey = t.l_partkey AND t.l_extendedprice > p.p_retailprice * t.l_quantity""",
    "supplier_has_the_part": """NOT EXISTS (SELECT 1 FROM bench.partsupp s
        WHERE s.ps_partkey = t.l_partkey AND s.ps_suppkey = t.l_suppkey)""",
    "line_number_is_unique": """SELECT 1 FROM bench.lineitem l
        WHERE l.l_orderkey = t.l_orderkey AND l.l_linenumber = t.l_linenumber AND l.l_id <> t.l_id""",
}
RULES = [
    Rule(table, name, 2 if "SELECT" in definition else 1, " ".join(definition.split()))
    for table, rules in (("orders", _ORDER_RULES), ("lineitem", _LINE_ITEM_RULES))
    for name, definition in rules.items()
]

# At most one column of a row is replaced by its invalid value.
_INVALID_VALUES = {
    "orders": {
        "o_totalprice": "0",
        "o_orderstatus": "'X'",
        "o_orderpriority": "'SOON'",
        "o_clerk": "' '",
        "o_orderdate": "DATE '2099-01-01'",
        "o_custkey": "-o_custkey",
    },
    "lineitem": {
        "l_quantity": "99",
        "l_discount": "0.5",
        "l_tax": "-0.01",
        "l_receiptdate": "l_shipdate - 1",
        "l_returnflag": "'R'",
        "l_shipmode": "'PIGEON'",
        "l_shipinstruct": "NULL",
        "l_orderkey": "-l_id",
        "l_extendedprice": "l_extendedprice + 10",
        "l_suppkey": "0",
        "l_linenumber": "1",
    },
}


def generate_input_files(benchmark: Benchmark, scale_multiplier: float = 1, violation_period: int = 1400) -> Path:
    """Generate <table>/<partition>.parquet at `scale_multiplier` times the scale of `benchmark`; return the directory.

    The partition `new` has 1% of the rows, `recent` a tenth of the rest, and `old` the remainder.
    One row in `violation_period` has each invalid value.
    """

    def generate_files(directory: ProjectDirectory) -> None:
        orders, line_items = (generate_tpch_table(benchmark, table, scale_multiplier) for table in KEY_COLUMNS)
        [(max_key,)] = execute_sql(f"SELECT max(o_orderkey) FROM {orders}")
        key_ranges = {"old": (0, 0.891), "recent": (0.891, 0.99), "new": (0.99, 1)}
        for table, relation, order_key in (
            ("orders", orders, "o_orderkey"),
            ("lineitem", f"(SELECT l_orderkey * 8 + l_linenumber AS l_id, * FROM {line_items})", "l_orderkey"),
        ):
            bucket = f"hash({KEY_COLUMNS[table]}) % {violation_period}"
            replacements = ", ".join(
                f"CASE WHEN {bucket} = {index} THEN {value} ELSE {column} END AS {column}"
                for index, (column, value) in enumerate(_INVALID_VALUES[table].items())
            )
            for partition, (start, end) in key_ranges.items():
                key_filter = f"{order_key} > {int(max_key * start)} AND {order_key} <= {int(max_key * end)}"
                query = f"SELECT * REPLACE ({replacements}) FROM (FROM {relation} WHERE {key_filter})"
                export_query(query, directory.prepare_path(f"{table}/{partition}.parquet"))

    return benchmark.prepare_data(f"sales-{scale_multiplier:g}-{violation_period}", generate_files)


def build_partition_query(input_directory: Path, table: str, run_id: str, *partitions: str) -> str:
    """Return a query for the `partitions` of `table` in `input_directory`, with `run_id` as their run id."""
    paths = [f"{input_directory}/{table}/{partition}.parquet" for partition in partitions]
    return f"SELECT *, {run_id}::BIGINT AS pipeline_run_id FROM read_parquet({paths})"


def link_input_files(benchmark: Benchmark, project: ProjectDirectory, *partitions: str) -> None:
    """Link the `partitions` of both tables, at the scale of `benchmark`, into the landing directory of `project`."""
    for table in KEY_COLUMNS:
        for partition in partitions:
            relative_path = f"{table}/{partition}.parquet"
            project.link_file(f"landing/{relative_path}", generate_input_files(benchmark) / relative_path)


def define_tables(
    project: ProjectDirectory, rules: list[Rule], source: dict[str, Any] | None = None, **fields: Any
) -> None:
    """Define `orders` and `lineitem` in `project` with their `rules`, and with `source` and `fields`."""
    for table, key in KEY_COLUMNS.items():
        rule_configs = [rule.build_config() for rule in rules if rule.table == table]
        project.define_table(table, source, key=key, rules=rule_configs, **fields)
