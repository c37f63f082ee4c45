import pytest

from etlcraft_dagster import warehouse
from etlcraft_dagster.audit.flag_import import import_open_flags
from etlcraft_dagster_tests.business_rules.helpers import load_files, waive_keys
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE


def get_statuses(project):
    return project.query_column("SELECT status FROM audit.waivers ORDER BY waived_at")


@pytest.mark.parametrize("load", ["overwrite", "scd2"])
def test_waiver_is_superseded_only_by_a_change_in_a_column_that_the_rule_reads(project, load):
    project.define_orders(NEGATIVE_RULE, load=load)
    load_files(project, "1,-5,a", header="id,amount,note")
    waive_keys(project, 1)
    load_files(project, "1,-5,b", header="id,amount,note")
    assert (get_statuses(project), project.get_clean_values()) == (["active"], [1])
    load_files(project, "1,-5000000,b", header="id,amount,note")
    assert (get_statuses(project), project.get_clean_values()) == (["superseded"], [])
    waive_keys(project, 1)
    assert (get_statuses(project), project.get_clean_values()) == (["superseded", "active"], [1])


def test_waiver_keeps_covering_its_row_after_an_equal_and_a_valid_row(project):
    project.define_orders(NEGATIVE_RULE, load="append")
    load_files(project, "1,-5,a", header="id,amount,note")
    waive_keys(project, 1)
    load_files(project, "1,-5,b", header="id,amount,note")
    assert (get_statuses(project), project.get_clean_values("note")) == (["superseded"], ["a"])
    load_files(project, "1,5,c", header="id,amount,note")
    project.evaluate_rules(force=True)
    assert project.get_clean_values("note") == ["a", "c"]
    project.query_rows("UPDATE audit.AUD_WAIVERS SET VALID_UNTIL = current_date - 2")
    assert project.get_clean_values("note") == ["c"]


@pytest.mark.parametrize(("interim_row", "expected_values"), [("2,2", [1]), ("1,1", [])], ids=["gone", "mended"])
def test_waiver_applies_again_only_if_its_violation_was_never_resolved(project, interim_row, expected_values):
    project.define_orders(NEGATIVE_RULE)
    load_files(project, "1,-5")
    waive_keys(project, 1)
    load_files(project, interim_row, "1,-5")
    assert project.get_clean_values() == expected_values
    assert project.query_column("SELECT waived FROM audit.flags WHERE cleared_at IS NOT NULL") == [True]


def test_waiver_does_not_cover_a_row_that_was_loaded_but_not_evaluated(project):
    project.define_orders(NEGATIVE_RULE, load="scd1")
    load_files(project, "1,-5")
    project.write_csv("1.csv", "id,amount / 1,-5000000")
    project.load_tables()
    waive_keys(project, 1)
    project.evaluate_rules()
    assert (get_statuses(project), project.get_clean_values()) == (["superseded"], [])


def test_waiver_follows_an_edit_that_reads_another_column(project):
    project.define_orders(NEGATIVE_RULE)
    load_files(project, "1,-5,a", header="id,amount,note")
    waive_keys(project, 1)
    project.define_orders({"name": "negative", "broken_when": "t.amount < 0 AND note <> 'refund'"})
    load_files(project, "1,-5,a / 2,2,a", header="id,amount,note")
    assert get_statuses(project) == ["active"]
    load_files(project, "1,-5,b", header="id,amount,note")
    assert get_statuses(project) == ["superseded"]


@pytest.mark.parametrize(("key", "old_key"), [("id", "10"), (["id", "day"], '["10","2026-01-01"]')])
def test_waiver_survives_wider_key_and_value_types(project, key, old_key):
    rule, query = {**NEGATIVE_RULE, "key": key}, "SELECT 10::{0} AS id, '2026-01-01'::{1} AS day, -5::{0} AS amount"
    project.define_external_orders(rule, query=query.format("INT", "DATE"))
    project.evaluate_rules()
    waive_keys(project, old_key)
    for dtype in ("DECIMAL(9,2)", "DOUBLE"):
        project.replace_table(query.format(dtype, "TIMESTAMP"))
        assert project.evaluate_rules().flagged == 0
        assert (get_statuses(project), project.get_clean_values()) == (["active"], [10])


def test_clean_view_of_external_table_excludes_a_waived_row_as_soon_as_it_changes(project):
    project.define_external_orders(NEGATIVE_RULE, query="SELECT 1 AS id, -5 AS amount")
    project.evaluate_rules()
    waive_keys(project, 1)
    assert project.get_clean_values() == [1]
    project.query_rows("UPDATE shop.orders SET amount = -6")
    assert project.get_clean_values() == []


def test_waiver_of_a_rule_on_rows_in_scope_outlasts_later_loads(project):
    query = "SELECT id FROM $$rows_in_scope WHERE amount = (SELECT max(amount) FROM $$rows_in_scope)"
    project.define_orders({"name": "greatest", "query": query}, load="append")
    load_files(project, "1,1 / 2,2 / 3,0", "4,9 / 5,5")
    waive_keys(project, 2, rule="greatest")
    project.unload_file("1.csv")
    project.evaluate_rules()
    assert project.query_rows("SELECT key, waived FROM audit.open_flags") == [("2", True)]
    assert project.get_clean_values() == [1, 2, 3]


def test_waiver_of_an_imported_flag_survives_the_first_evaluation(project):
    project.define_orders(NEGATIVE_RULE, load="append")
    project.write_csv("0.csv", "id,amount / 1,-5")
    project.load_tables()
    with warehouse.connect(project.load_config()) as connection:
        values = "VALUES ('shop.orders', 'negative', 'REJECT', '1', DATE '2026-01-01')"
        import_open_flags(connection, f"FROM ({values}) v(table_id, rule_name, rule_type, key, flagged_at)")
    waive_keys(project, 1)
    project.evaluate_rules()
    assert (get_statuses(project), project.get_clean_values()) == (["active"], [1])


@pytest.mark.parametrize("load", ["append", "scd1"])
def test_waiver_applies_again_when_its_retired_rule_is_reactivated(project, load):
    project.define_orders(NEGATIVE_RULE, load=load)
    load_files(project, "1,-5 / 2,-6")
    waive_keys(project, 1)
    for is_active in (False, True):
        project.define_orders({**NEGATIVE_RULE, "active": is_active}, load=load)
        project.evaluate_rules()
    assert (get_statuses(project), project.get_clean_values()) == (["active"], [1])


@pytest.mark.parametrize(
    ("query", "reads_all_columns"),
    [
        ("SELECT id FROM (SELECT * FROM shop.orders) x WHERE x.amount < 0", False),
        ("WITH x AS (SELECT * FROM $$rows_in_scope) SELECT id FROM x WHERE x.amount < 0", False),
        ("SELECT id FROM shop.orders JOIN shop.blocked USING (amount)", False),
        ("SELECT id FROM shop.orders NATURAL JOIN shop.blocked", True),
        ("SELECT a AS id FROM (SELECT * FROM shop.orders) x(a, b) WHERE b < 0", True),
        ("SELECT id FROM shop.refunds", True),
    ],
)
def test_waiver_is_superseded_by_a_value_that_the_rule_reads_indirectly(project, query, reads_all_columns):
    project.define_orders(load="scd1")
    load_files(project, "1,-5,a", header="id,amount,note")
    project.replace_table("FROM (VALUES (-5), (-5000)) v(amount)", "blocked")
    project.query_rows("CREATE VIEW shop.refunds AS SELECT id FROM shop.orders WHERE amount < 0")
    project.define_orders({"name": "negative", "query": query}, load="scd1")
    project.evaluate_rules()
    waive_keys(project, 1)
    load_files(project, "1,-5,b", header="id,amount,note")
    assert project.get_clean_values() == ([] if reads_all_columns else [1])
    load_files(project, "1,-5000,a", header="id,amount,note")
    assert project.get_clean_values() == []


def test_waiver_is_superseded_by_a_merged_change_in_a_column_that_an_edit_added(project):
    project.define_orders(NEGATIVE_RULE, load="scd1")
    load_files(project, "1,-5,paid / 2,-5,paid", header="id,amount,state")
    waive_keys(project, 1, 2)
    project.define_orders({"name": "negative", "broken_when": "t.amount < 0 OR t.state = 'fraud'"}, load="scd1")
    load_files(project, "1,-5,fraud", header="id,amount,state")
    assert project.get_clean_values() == [2]
