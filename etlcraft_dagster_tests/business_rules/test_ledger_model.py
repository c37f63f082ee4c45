"""Compares a table, its ledger and its clean view with their models, under arbitrary loads, edits and waivers."""

from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from etlcraft_dagster.business_rules import TaskFailedError
from etlcraft_dagster_tests.business_rules.ledger_model import RuleModel
from etlcraft_dagster_tests.business_rules.table_model import Row, TableModel

WAVES = {"first": 1, "second": 1, "orphan": 1, "share": 2, "subquery": 2}
FAILING_RULE = {"name": "failing", "type": "REPORT", "scope": "table", "broken_when": "error('failure')"}
ORPHAN_RULE = {"name": "orphan", "references": {"column": "parent", "table": "shop.parents", "to": "id"}}
VALID_PARENT = 9
ROWS = st.tuples(st.sampled_from([0, 1, 2, None]), st.sampled_from([-2, -1, 0, 1, 3]), st.sampled_from([9, 9, 9, 1, 2]))
FILES = st.lists(ROWS, min_size=1, max_size=4)
ONE_IN_FOUR = st.sampled_from([False, False, False, True])
TABLE_FIELDS = [
    {"load": "append"},
    {"load": "overwrite"},
    {"load": "scd1", "order_by": "version"},
    {"load": "scd1", "missing_keys": "close"},
    {"load": "scd2", "order_by": "version"},
    {"load": "scd2", "missing_keys": "close"},
]


def build_rule(name, minimum):
    if name == "subquery":  # an equivalent rule that shares no scan
        return {"name": name, "wave": 2, "sql": f"SELECT 1 FROM (VALUES ({minimum})) v(n) WHERE t.amount < v.n"}
    threshold = {"fail_above": "25%"} if name == "share" else {}
    return {"name": name, "wave": WAVES[name], "broken_when": f"t.amount < {minimum}", **threshold}


class LedgerMachine(RuleBasedStateMachine):
    def __init__(self, project, fields):
        super().__init__()
        self.project, self.fields, self.table = project, fields, TableModel(**fields)
        self.minimums, self.parents = {"first": 0, "second": -1, "share": 0, "subquery": -1}, frozenset()
        self.rules = {name: RuleModel("amount") for name in WAVES}
        self.rules |= {
            "orphan": RuleModel("parent", is_whole_table=True),
            "share": RuleModel("amount", max_fraction=0.25),
        }

    @property
    def rows(self):
        return self.table.current_rows

    @property
    def valid_values(self):
        """The values that pass each active rule."""
        active = {name: frozenset(range(minimum, 10)) for name, minimum in self.minimums.items() if minimum is not None}
        return active | {"orphan": self.parents}

    def define_table(self, *extra_rules, repeated_files="skip"):
        rules = (build_rule(name, minimum) for name, minimum in self.minimums.items() if minimum is not None)
        source = {"files": "landing/orders/**/*.csv", "repeated_files": repeated_files}
        self.project.define_orders(*rules, ORPHAN_RULE, *extra_rules, source=source, **self.fields)

    def load_parents(self, parents):
        self.parents = frozenset({VALID_PARENT, *parents})
        self.project.write_input_file("parents/all.csv", "id", *map(str, self.parents))
        self.project.load_tables("parents")

    @initialize(values=FILES)
    def load_first_file(self, values):
        self.project.define_table("parents", {"files": "landing/parents/*.csv", "columns": {"id": "long"}})
        self.define_table()
        self.load_parents([1, 2])
        self.load_and_evaluate(values, is_late=False, force=False, fails=False)

    @rule(values=FILES, is_late=ONE_IN_FOUR)
    def load_file(self, values, is_late, repeated_rows=()):
        """Load without evaluating, like a run that is killed between the two. A late file sorts before the others."""
        table, number = self.table, self.table.load_count + 1
        version = 500 - number if is_late else 500 + number
        name = f"{number % 2 if table.load == 'overwrite' else version}.csv"
        if table.is_merged:
            values = [(key, *rest) for key, rest in {3 if key is None else key: rest for key, *rest in values}.items()]
            version *= bool(table.order_by)
        # A valid row with a new key makes each file's content distinct.
        rows = [*(Row(*row, version) for row in [*values, (100 + number, 9, VALID_PARENT)]), *repeated_rows]
        lines = (",".join("" if value is None else str(value) for value in row[:4]) for row in rows)
        self.project.write_input_file(f"orders/{name}", "id,amount,parent,version", *lines)
        table.load_file(name, rows)
        if repeated_rows and any(map(table.has_skipped_rows, table.files)):
            self.define_table(repeated_files="refuse")
            self.project.assert_load_fails("would be duplicated")
            self.define_table()
        self.project.load_tables("orders")

    @precondition(lambda self: not self.table.is_merged)
    @rule(values=FILES, data=st.data())
    def load_overlapping_file(self, values, data):
        rows = data.draw(st.lists(st.sampled_from(self.rows), min_size=1, max_size=3))
        self.load_file(values, is_late=False, repeated_rows=rows)
        self.evaluate_rules()

    @precondition(lambda self: self.table.load != "overwrite")
    @rule(data=st.data())
    def move_file(self, data):
        name = data.draw(st.sampled_from(sorted(self.table.files)))
        path = self.project.get_path(f"landing/orders/{name}")
        if path.exists() and not self.table.has_skipped_rows(name):
            path.rename(self.project.get_path(f"landing/orders/archive/{name}"))
            self.project.load_tables("orders")

    @rule(values=FILES, is_late=ONE_IN_FOUR, force=ONE_IN_FOUR, fails=ONE_IN_FOUR)
    def load_and_evaluate(self, values, is_late, force, fails):
        self.load_file(values, is_late)
        self.evaluate_rules(force, fails)

    @precondition(lambda self: len(self.table.files) > 1)
    @rule(data=st.data())
    def unload_file(self, data):
        self.evaluate_rules()
        name = data.draw(st.sampled_from(sorted(self.table.files)))
        self.project.unload_file(name)
        self.table.unload_file(name)
        self.evaluate_rules(is_unloaded=True)

    @rule(parents=st.sets(st.sampled_from([1, 2])))
    def change_parents(self, parents):
        self.load_parents(parents)
        self.evaluate_rules()

    @rule(name=st.sampled_from(["first", "subquery"]), minimum=st.sampled_from([-2, -1, 0, 1, None]), fails=ONE_IN_FOUR)
    def edit_and_evaluate(self, name, minimum, fails):
        self.minimums[name] = minimum
        self.evaluate_rules(fails=fails)

    @rule(data=st.data())
    def waive_key(self, data):
        """Waive all flags of a key, so that its rows can enter the view."""
        self.evaluate_rules()
        if keys := {key for model in self.rules.values() for key in model.open_flags}:
            key = data.draw(st.sampled_from(sorted(keys, key=str)))
            for name, model in self.rules.items():
                if key in model.open_flags:
                    self.project.invoke_cli("waive", "orders", name, "" if key is None else key, "--reason", "known")
                    model.waive(key, self.rows)

    @precondition(lambda self: any(model.waivers for model in self.rules.values()))
    @rule(data=st.data())
    def revoke_waiver(self, data):
        self.evaluate_rules()
        if waivers := [(name, key) for name, model in self.rules.items() for key in model.waivers]:
            name, key = data.draw(st.sampled_from(waivers))
            self.project.invoke_cli("waive", "orders", name, "" if key is None else key, "--revoke")
            self.rules[name].revoke(key, self.rows)

    @rule(force=st.booleans(), fails=ONE_IN_FOUR)
    def evaluate_rules(self, force=False, fails=False, is_unloaded=False):
        self.define_table(*[FAILING_RULE] * fails)
        try:
            result = self.project.evaluate_rules(force=force)
        except TaskFailedError as error:
            result = error.result
        options = {"force": force, "is_unloaded": is_unloaded, "is_overwritten": self.table.load == "overwrite"}
        for name, model in self.rules.items():
            if name not in self.valid_values:
                model.retire()
            elif not fails or WAVES[name] == 1:
                model.evaluate(self.rows, self.table.load_count, self.valid_values[name], **options)
        is_exceeded = "exceeded" in self.rules["share"].load_statuses.values()
        expected = ["failing"] if fails else ["share"] * is_exceeded
        assert [outcome.rule for outcome in result.outcomes if outcome.fails_task] == expected

    @invariant()
    def check_stored_rows(self):
        actual = self.project.query_rows("SELECT id, amount, parent::INT, version::INT FROM shop.orders")
        assert Counter(actual) == Counter(row[:4] for row in self.table.stored_rows)

    @invariant()
    def check_flags(self):
        flags = ((name, flag) for name, model in self.rules.items() for flag in model.flags)
        expected = Counter((name, flag.key, flag.cleared_reason, flag.waived) for name, flag in flags)
        actual = self.project.query_rows("SELECT rule, key::INT, cleared_reason, waived FROM audit.flags")
        assert Counter(actual) == expected

    @invariant()
    def check_clean_view(self):
        models = [(self.rules[name], values) for name, values in self.valid_values.items()]
        rows = [
            row
            for row in self.rows
            if all(model.valid_values == values and model.is_clean(row) for model, values in models)
        ]
        actual = self.project.query_rows("SELECT id, amount, parent::INT, version::INT FROM shop.orders_clean")
        assert Counter(actual) == Counter(row[:4] for row in rows)

    @invariant()
    def check_scd2_versions(self):
        if self.table.load == "scd2":
            assert self.project.query_rows("SELECT id FROM shop.orders_current GROUP BY id HAVING count(*) > 1") == []
            overlaps = """a.id = b.id AND a.rowid <> b.rowid
                AND b.VALID_FROM >= a.VALID_FROM AND b.VALID_FROM < coalesce(a.VALID_TO, 'infinity')"""
            assert self.project.query_rows(f"FROM shop.orders a JOIN shop.orders b ON {overlaps}") == []


@pytest.mark.slow
@pytest.mark.parametrize("fields", TABLE_FIELDS, ids=lambda fields: "-".join(fields.values()))
def test_ledger_and_clean_view_equal_model_after_every_step(create_project, fields):
    run_state_machine_as_test(
        lambda: LedgerMachine(create_project(), fields),
        settings=settings(max_examples=3, stateful_step_count=12, phases=[Phase.generate]),
    )
