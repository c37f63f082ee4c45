"""Applies the same steps to two projects, one of which always evaluates every row, and compares their ledgers."""

from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from etlcraft_dagster import warehouse
from etlcraft_dagster.business_rules import TaskFailedError
from etlcraft_dagster.business_rules.backends import duckdb_optimizer

RULES = {
    "unique_id": {"unique": "id"},
    "unique_amount": {"unique": ["amount"], "where": "t.amount < 2", "key": ["id", "parent"]},
    "orphan": {"references": {"column": "parent", "table": "shop.parents", "to": "id"}},
    "unknown_amount": {"references": {"column": "amount", "table": "shop.parents", "to": "amount"}, "type": "REPORT"},
    "above_parent": {"sql": "SELECT 1 FROM shop.parents p WHERE p.id = t.parent AND t.amount > p.amount", "wave": 2},
    "large_group": {
        "sql": """SELECT 1 FROM shop.orders o WHERE o.parent IS NOT DISTINCT FROM t.parent
            HAVING sum(o.amount) % 3 = 1""",
        "wave": 2,
        "fail_above": "60%",
    },
    "negative": {"broken_when": "t.amount < 0", "key": "parent"},
}
FAILING_RULE = {"name": "failing", "type": "REPORT", "scope": "table", "broken_when": "error('failure')"}
COLUMNS = dict.fromkeys(["id", "amount", "parent", "version"], "long")
LOAD_MODES = {
    "append": {"load": "append"},
    "overwrite": {"load": "overwrite"},
    "scd1": {"load": "scd1", "order_by": "version"},
    "scd2": {"load": "scd2"},
    "snapshot": {"load": "scd2", "missing_keys": "close"},
}
VALUES = st.sampled_from([0, 1, 2, 3, None])
FILES = st.lists(st.tuples(VALUES, st.sampled_from([-1, 0, 1, 2]), VALUES), min_size=1, max_size=3)
TABLES = st.sampled_from(["orders", "parents"])
LEDGER_QUERIES = (
    "SELECT rule, key, cleared_reason, waived FROM audit.flags",
    "SELECT rule, key, row_count, samples FROM audit.flag_evidence",
    "SELECT rule, key, status FROM audit.waivers",
    "SELECT rule, pipeline_run_id, status, flagged, cleared FROM audit.rule_runs",
    "SELECT * REPLACE (WAIVED_FLAG_ID IS NULL AS WAIVED_FLAG_ID) FROM audit.AUD_VIOLATIONS",
    "FROM audit.AUD_LOAD_THRESHOLDS",
    "SELECT id, amount, parent, version FROM shop.orders_clean",
)


class EquivalenceMachine(RuleBasedStateMachine):
    def __init__(self, projects, load_modes, incremental_flag_counts):
        super().__init__()
        self.projects, self.load_modes, self.incremental_flag_counts = projects, load_modes, incremental_flag_counts
        self.version, self.file_names = 0, {"orders": [], "parents": []}

    def define_tables(self, *extra_rules):
        rules = [{"name": name, "scope": "table", **fields} for name, fields in RULES.items()]
        for project in self.projects:
            for table, table_rules in (("orders", [*rules, *extra_rules]), ("parents", [])):
                fields = LOAD_MODES[self.load_modes[table]]
                project.define_table(table, {"columns": COLUMNS}, key="id", rules=table_rules, **fields)

    @initialize(orders=FILES, parents=FILES)
    def load_first_files(self, orders, parents):
        self.define_tables()
        self.load_file("parents", parents)
        self.load_and_evaluate("orders", orders)
        self.load_and_evaluate("orders", [*orders, (4, -1, 4)])

    @rule(table=TABLES, rows=FILES)
    def load_file(self, table, rows):
        self.version += 1
        if self.load_modes[table] in ("append", "overwrite"):
            rows = set(rows)
        else:
            rows = {key or 0: (key or 0, *values) for key, *values in rows}.values()
        lines = [",".join("" if value is None else str(value) for value in (*row, self.version)) for row in rows]
        self.file_names[table].append(f"{self.version:03}.csv")
        for project in self.projects:
            project.write_input_file(f"{table}/{self.file_names[table][-1]}", ",".join(COLUMNS), *lines)
            project.load_table(table)

    @rule(table=TABLES, rows=FILES)
    def load_and_evaluate(self, table, rows):
        self.load_file(table, rows)
        self.evaluate_rules()

    @rule(orders=FILES, parents=FILES, fails=st.booleans())
    def load_both_and_evaluate(self, orders, parents, fails):
        self.load_file("parents", parents)
        self.load_file("orders", orders)
        self.evaluate_rules(fails)

    @rule(table=TABLES, data=st.data())
    def unload_file(self, table, data):
        if len(names := self.file_names[table]) > 1 and self.load_modes[table] != "overwrite":
            name = names.pop(data.draw(st.integers(0, len(names) - 1)))
            for project in self.projects:
                project.unload_file(name, table)
            self.evaluate_rules()

    @rule(table=TABLES)
    def reload_table(self, table):
        for project in self.projects:
            project.load_table(table, reload=True)
        self.evaluate_rules()

    @precondition(lambda self: self.version > 3)
    @rule(table=TABLES, key=VALUES)
    def update_manually(self, table, key):
        for project in self.projects:
            with warehouse.connect(project.load_config()) as connection:
                connection.execute(f"UPDATE shop.{table} SET errCol = [] WHERE id = ?", [key])
                if self.load_modes[table] == "append":  # a merged table could no longer unload its files
                    connection.execute(f"UPDATE shop.{table} SET amount = amount + 1 WHERE id = ?", [key])
        self.evaluate_rules()

    @rule(data=st.data())
    def waive_flags(self, data):
        if flags := self.projects[0].get_open_flags():
            for name, key in data.draw(st.lists(st.sampled_from(flags), min_size=1, max_size=3, unique=True)):
                for project in self.projects:
                    project.invoke_cli("waive", "orders", name, key or "", "--reason", "known")

    @rule(fails=st.booleans())
    def evaluate_rules(self, fails=False):
        self.define_tables(*[FAILING_RULE] * fails)
        incremental, full = (evaluate_task(*pair) for pair in zip(self.projects, (False, True), strict=True))
        assert not any(outcome.is_incremental for outcome in full)
        assert [item.threshold_error for item in incremental] == [item.threshold_error for item in full]
        self.incremental_flag_counts.update({item.rule: item.flagged for item in incremental if item.is_incremental})
        assert read_ledger(self.projects[0]) == read_ledger(self.projects[1])


def evaluate_task(project, force):
    try:
        return project.evaluate_rules(force=force).outcomes
    except TaskFailedError as error:
        assert {outcome.rule for outcome in error.result.outcomes if outcome.error} <= {"failing"}
        return error.result.outcomes


def read_ledger(project):
    with warehouse.connect(project.load_config(), read_only=True) as connection:
        return [Counter(connection.execute(query).fetchall()) for query in LEDGER_QUERIES]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("orders_mode", "parents_mode"),
    [("append", "append"), ("append", "scd2"), ("scd1", "scd1"), ("scd2", "overwrite"), ("snapshot", "snapshot")],
)
def test_incremental_evaluation_equals_full_evaluation(create_project, monkeypatch, orders_mode, parents_mode):
    # One case takes the rewrites for large tables.
    monkeypatch.setattr(duckdb_optimizer, "LARGE_TABLE_ROWS", 0 if parents_mode == "scd2" else 10**6)
    monkeypatch.setattr(duckdb_optimizer, "_MAX_SIZE_RATIO", 0.5)
    load_modes, incremental_flag_counts = {"orders": orders_mode, "parents": parents_mode}, Counter()
    run_state_machine_as_test(
        lambda: EquivalenceMachine([create_project(), create_project()], load_modes, incremental_flag_counts),
        settings=settings(max_examples=2, stateful_step_count=12, phases=[Phase.generate]),
    )
    assert {"orphan", "negative"} <= (+incremental_flag_counts).keys()
