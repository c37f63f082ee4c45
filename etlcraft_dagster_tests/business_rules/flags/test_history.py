import getpass
import json

import pytest

from etlcraft_dagster import business_rules, warehouse
from etlcraft_dagster.audit.history import list_newest_flags
from etlcraft_dagster_tests.business_rules.helpers import load_files, waive_keys
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE


def read_evidence(project):
    rows = project.query_rows("SELECT key, row_count, samples FROM audit.flag_evidence ORDER BY key")
    return [(key, row_count, json.loads(samples)) for key, row_count, samples in rows]


@pytest.mark.parametrize("evidence", [True, False])
def test_evidence_has_the_row_count_and_five_samples_unless_disabled(project, evidence):
    project.define_orders(NEGATIVE_RULE, evidence=evidence)
    load_files(project, " / ".join(f"1,-{n},x" for n in range(1, 8)) + " / 1,1,x / 2,-2,x", header="id,amount,card")
    samples = [{"amount": -n} for n in range(1, 6) if evidence]
    assert read_evidence(project) == [("1", 7, samples), ("2", 1, samples[1:2])]


@pytest.mark.parametrize(
    ("sql", "expected_columns"),
    [
        ("SELECT 1", []),
        ("SELECT 1 WHERE AMOUNT < 0 AND t.address.city = 'x'", ["amount", "address"]),
        ("SELECT 1 FROM shop.orders o WHERE o.id = t.id HAVING sum(o.amount) < 0", ["id", "amount"]),
        ("SELECT 1 FROM shop.limits l WHERE l.id = 1 AND l.amount > t.amount", ["amount"]),
        ("SELECT 1 WHERE t::VARCHAR LIKE '%x%'", ["id", "amount", "address"]),
    ],
)
def test_evidence_has_only_the_columns_that_the_rule_reads(project, sql, expected_columns):
    query = "SELECT 1 AS id, -1 AS amount, {'city': 'x'} AS address"
    project.define_external_orders({"name": "rule", "sql": sql}, query=query)
    project.replace_table("SELECT 1 AS id, 0 AS amount", "limits")
    project.evaluate_rules()
    [(_, _, [sample])] = read_evidence(project)
    assert list(sample) == expected_columns


def test_history_lists_ended_flags_with_evidence_and_waivers(project):
    project.define_orders(NEGATIVE_RULE, load="scd1")
    load_files(project, "1,-853 / 2,-2")
    waive_keys(project, 1)
    load_files(project, "1,53", "1,-7")

    ended, current = json.loads(project.invoke_cli("history", "orders", "1", "--format", "json"))

    assert (ended["cleared_reason"], ended["waived"], ended["samples"]) == ("mended", True, [{"amount": -853}])
    assert (ended["sql"], ended["source_files"]) == ("SELECT 1 WHERE t.amount < 0", ["landing/orders/0.csv"])
    [waiver] = ended["waivers"]
    assert (waiver["waived_by"], waiver["login_name"], waiver["status"]) == ("finance", getpass.getuser(), "ended")
    assert (current["cleared_at"], current["samples"], current["waivers"]) == (None, [{"amount": -7}], [])
    assert "ended: agreed refund" in project.invoke_cli("history", "orders", "1")
    assert "never been flagged" in project.invoke_cli("history", "orders", "-3")
    assert "no table 'order'" in project.invoke_cli("history", "order", "1", exit_code=2)


def test_list_rule_flags_pages_through_unwaived_flags_first(project):
    project.define_orders(NEGATIVE_RULE)
    load_files(project, "1,-1 / 2,-2 / 3,-3")
    waive_keys(project, 1)
    with warehouse.connect(project.load_config(), read_only=True) as connection:
        flags = business_rules.list_rule_flags(connection, "shop.orders", "negative", 2, 1)
    assert [(flag["key"], flag["waived"], flag["waived_by"], flag["samples"]) for flag in flags] == [
        ("3", False, None, [{"amount": -3}]),
        ("1", True, "finance", [{"amount": -1}]),
    ]


def test_list_newest_flags_limits_unwaived_and_waived_flags_of_each_rule(project):
    project.define_orders(NEGATIVE_RULE, {"name": "large", "broken_when": "t.amount < -9"})
    load_files(project, "1,-1 / 2,-2 / 3,-3 / 4,-4 / 10,-10")
    waive_keys(project, 1, 2, 10)
    project.write_csv("9.csv", "id,amount / 11,-1")
    project.load_and_evaluate()
    with warehouse.connect(project.load_config(), read_only=True) as connection:
        flags = list_newest_flags(connection, ["shop.orders"], 2)
    assert {rule: [(flag["key"], flag["waived"]) for flag in items] for (_, rule), items in flags.items()} == {
        "negative": [("11", False), ("3", False), ("1", True), ("2", True)],
        "large": [("10", False)],
    }
