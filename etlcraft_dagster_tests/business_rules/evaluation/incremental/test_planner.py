"""Which rules are evaluated incrementally, and which fall back to the full query."""

import pytest

from etlcraft_dagster import warehouse

COLUMNS = {"columns": dict.fromkeys(["id", "parent", "amount"], "long")}
ORPHAN = {"references": {"column": "parent", "table": "shop.parents", "to": "id"}}
PARENTS = "SELECT 1 FROM shop.parents p"
INCREMENTAL_RULES = [
    f"{PARENTS} WHERE p.id = t.parent",
    f"{PARENTS} WHERE (t.amount > 0 AND (t.parent = id))",
    f"{PARENTS} WHERE p.id = t.parent GROUP BY p.amount HAVING sum(p.amount) > t.amount",
    f"{PARENTS} WHERE lower(p.id::VARCHAR) = trim(t.parent::VARCHAR) AND year(DATE '2020-01-01') > nullif(p.id, 0)",
    f"{PARENTS} JOIN shop.orders o ON o.id = t.id WHERE p.id = t.parent",
    f"{PARENTS} LEFT JOIN (VALUES (1)) v(n) ON n = p.id WHERE p.id = t.parent",
    "SELECT 1 WHERE t.amount < (SELECT max(p.amount) FROM shop.parents p WHERE p.id IS NOT DISTINCT FROM t.parent)",
]
FULL_RULES = [
    f"{PARENTS} WHERE p.id = t.parent OR p.amount = t.amount",
    f"{PARENTS} WHERE NOT (p.id = t.parent AND true)",
    f"{PARENTS} WHERE p.id > t.parent",
    f"{PARENTS} WHERE p.id = t.parent + p.amount",
    f"{PARENTS} WHERE p.id = t.parent AND p.amount >= (SELECT max(amount) FROM shop.parents)",
    f"{PARENTS} JOIN shop.parents q ON q.id = p.parent WHERE p.id = t.parent",
    "SELECT 1 FROM (VALUES (2)) v(n) LEFT JOIN shop.parents p ON p.id = n WHERE p.id IS NOT DISTINCT FROM t.parent",
    "SELECT 1 FROM (VALUES (2)) v(n) ASOF JOIN shop.parents p ON n >= p.id WHERE p.id = t.parent",
    "SELECT 1 FROM (SELECT * FROM shop.parents ORDER BY id DESC LIMIT 1) p WHERE p.id = t.parent",
    "SELECT 1 FROM shop.parents p(amount, parent, id) WHERE p.id = t.parent",
    f"SELECT 1 WHERE t.id > 0 AND EXISTS ({PARENTS}, (SELECT {{parent: 2}} AS t) v WHERE p.id = t.parent)",
    "SELECT 1 WHERE t.parent NOT IN (SELECT id FROM shop.parents)",
    "SELECT 1 FROM shop.parents_clean p WHERE p.id = t.parent",
    "SELECT 1 FROM shop.manual p WHERE p.id = t.parent",
    "SELECT 1 FROM shop.parents_view p WHERE p.id = t.parent",
    "SELECT 1 WHERE t.id > day(current_date)",
    "SELECT 1 WHERE t.id > epoch(now /* clock */ ())",
    "SELECT 1 WHERE t.id > epoch(age(TIMESTAMP '2020-01-01'))",
    "SELECT 1 WHERE t.id > epoch(ago(INTERVAL 1 DAY))",
    "SELECT 1 WHERE t.id < random()",
    "SELECT 1 WHERE t.id > count_parents()",
    "SELECT 1 WHERE t.id > :task_run_id",
]


def create_tables(project, *rules, orders=None, parents=None):
    """Load and evaluate two orders, of which the second has no parent."""
    configs = [{"name": f"rule_{index}", "scope": "table", **fields} for index, fields in enumerate(rules)]
    project.define_table("orders", COLUMNS, key="id", rules=configs, **orders or {"load": "append"})
    project.define_table("parents", COLUMNS, key="id", **parents or {"load": "append"})
    project.write_csv("1.csv", "id,parent,amount / 1,1,5 / 2,2,6")
    project.write_csv("1.csv", "id,parent,amount / 1,1,7", "parents")
    project.load_tables()


def evaluate_rule(project, **options):
    """Return whether the only rule was evaluated incrementally, and the flagged keys."""
    [outcome] = project.evaluate_rules(**options).outcomes
    assert outcome.status == "SUCCESS"
    return outcome.is_incremental, project.get_flagged_keys()


def load_file(project, table, rows):
    project.write_csv("2.csv", f"id,parent,amount / {rows}", table)
    project.load_table(table)


def test_only_proven_shapes_are_incremental(project):
    rules = [*INCREMENTAL_RULES, *FULL_RULES]
    create_tables(project, *({"sql": sql} for sql in rules))
    project.query_rows("""CREATE TABLE shop.manual AS SELECT 1 AS id;
        CREATE VIEW shop.parents_view AS FROM shop.parents;
        CREATE MACRO count_parents() AS (SELECT count(*) FROM shop.parents)""")
    assert not any(outcome.is_incremental for outcome in project.evaluate_rules().outcomes)
    load_file(project, "parents", "2,1,9")
    outcomes = project.evaluate_rules().outcomes
    assert [sql for sql, outcome in zip(rules, outcomes, strict=True) if outcome.is_incremental] == INCREMENTAL_RULES
    assert all(outcome.flagged == 1 for outcome in outcomes if outcome.is_incremental)
    forced = project.evaluate_rules(force=True)
    assert (forced.flagged, forced.cleared) == (0, 0)
    assert not any(outcome.is_incremental for outcome in forced.outcomes)


def test_unchanged_inputs_run_no_query_for_any_shape(project, monkeypatch):
    create_tables(project, {"query": "SELECT id FROM shop.orders WHERE parent NOT IN (SELECT id FROM shop.parents)"})
    assert evaluate_rule(project) == (False, ["2"])
    monkeypatch.delattr("etlcraft_dagster.business_rules.evaluation.violations.ViolationFinder._find")
    assert evaluate_rule(project) == (True, ["2"])
    assert project.query_column("SELECT status FROM audit.rule_runs") == ["SUCCESS"] * 2


@pytest.mark.parametrize(("load_mode", "is_incremental"), [("scd1", False), ("scd2", True)])
def test_update_of_referenced_value_flags_old_row(project, load_mode, is_incremental):
    rule = {"references": {"column": "parent", "table": "shop.parents", "to": "parent"}}
    create_tables(project, rule, parents={"load": load_mode})
    project.evaluate_rules()
    load_file(project, "parents", "1,2,7")
    assert evaluate_rule(project) == (is_incremental, ["1"])


def test_update_of_order_column_alone_is_evaluated(project):
    rule = {"sql": f"{PARENTS} WHERE p.id = t.parent AND p.amount > 7"}
    create_tables(project, rule, parents={"load": "scd1", "order_by": "amount"})
    project.evaluate_rules()
    load_file(project, "parents", "1,1,8")
    assert evaluate_rule(project) == (False, ["1"])


def test_update_of_duplicate_clears_flag_of_other_row(project):
    create_tables(project, {"unique": "amount"}, orders={"load": "scd1"})
    project.evaluate_rules()
    load_file(project, "orders", "3,1,5")
    assert evaluate_rule(project) == (True, ["1", "3"])
    load_file(project, "orders", "3,1,6")
    assert evaluate_rule(project) == (True, ["2", "3"])


def test_row_count_that_differs_from_load_log_causes_one_full_evaluation(project):
    create_tables(project, ORPHAN)
    project.evaluate_rules()
    project.query_rows("DELETE FROM shop.parents")
    assert evaluate_rule(project) == (False, ["1", "2"])
    assert evaluate_rule(project) == (True, ["1", "2"])


def test_unmanaged_connection_causes_full_evaluations_until_it_closes(project):
    create_tables(project, ORPHAN)
    project.evaluate_rules()
    with warehouse.connect(project.load_config()) as connection:
        connection.execute("UPDATE shop.parents SET id = 2")
        assert evaluate_rule(project) == (False, ["1"])
        connection.execute("UPDATE shop.parents SET id = 3")
    assert evaluate_rule(project) == (False, ["1", "2"])
    assert evaluate_rule(project) == (True, ["1", "2"])


def test_evaluation_with_run_scope_is_no_baseline(project):
    create_tables(project, ORPHAN)
    project.evaluate_rules()
    project.define_table(
        "orders", COLUMNS, key="id", load="append", rules=[{"name": "rule_0", "scope": "run", **ORPHAN}]
    )
    load_file(project, "parents", "2,1,9")
    assert evaluate_rule(project) == (False, ["2"])
    create_tables(project, ORPHAN)
    assert evaluate_rule(project) == (False, [])


def test_pipeline_run_is_incremental_after_waiver(project, dagster):
    create_tables(project, ORPHAN)
    dagster.execute_job("pipeline")
    project.invoke_cli("waive", "orders", "rule_0", "2", "--reason", "known")
    project.write_csv("2.csv", "id,parent,amount / 3,3,1")
    dagster.execute_job("pipeline")
    assert dagster.get_check_evaluations()["rule_0"].metadata["incremental"].value is True
    assert project.get_flagged_keys() == ["2", "3"]
