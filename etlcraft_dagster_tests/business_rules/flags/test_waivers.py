import csv
import io

import pytest

from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE

KEYS = ["-5", "=1+1", "'=x", "007", "it's", None]
STATUSES = "SELECT status FROM audit.waivers ORDER BY waived_at"


@pytest.fixture
def flagged_project(project):
    literals = ", ".join("NULL" if key is None else "'" + key.replace("'", "''") + "'" for key in KEYS)
    project.define_external_orders(
        NEGATIVE_RULE, query=f"SELECT unnest([{literals}]) AS id, -1 AS amount, '@sum' AS reason"
    )
    project.evaluate_rules()
    return project


def get_waived_keys(project):
    return set(project.query_column("SELECT key FROM audit.open_flags WHERE waived"))


def test_waiver_records_author_reason_and_end_date(flagged_project):
    flagged_project.invoke_cli(
        "waive",
        "shop.orders",
        "negative",
        "-5",
        "",
        "--reason",
        "it's fine",
        "--by",
        "finance",
        "--until",
        "2999-01-31",
    )
    assert get_waived_keys(flagged_project) == {"-5", None}
    assert flagged_project.query_rows("SELECT DISTINCT waived_by, reason, until::TEXT FROM audit.waivers") == [
        ("finance", "it's fine", "2999-01-31")
    ]
    assert flagged_project.get_clean_values() == ["-5", None]


def test_waiver_ends_when_revoked_expired_or_flag_is_cleared(flagged_project):
    for key in ("007", "it's", "=1+1"):
        flagged_project.invoke_cli("waive", "orders", "negative", key, "--reason", key)
    flagged_project.invoke_cli("waive", "orders", "negative", "007", "--revoke")
    flagged_project.query_rows("UPDATE audit.AUD_WAIVERS SET VALID_UNTIL = current_date - 2 WHERE REASON = 'it''s'")
    for amount in (1, -1):
        flagged_project.query_rows(f"UPDATE shop.orders SET amount = {amount} WHERE id = '=1+1'")
        flagged_project.evaluate_rules()
    assert (get_waived_keys(flagged_project), flagged_project.query_column(STATUSES)) == (
        set(),
        ["revoked", "expired", "ended"],
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["007", "7", "--reason", "x"], "key '7' of rule 'negative' on orders has no open flag"),
        (["007", "--reason", " "], "needs a reason"),
        (["007", "--reason", "x", "--until", "2020-01-01"], "has passed"),
        (["007", "--revoke"], "no waiver to revoke"),
    ],
)
def test_invalid_request_changes_no_waiver(flagged_project, arguments, expected_message):
    assert expected_message in flagged_project.invoke_cli("waive", "orders", "negative", *arguments, exit_code=2)
    assert flagged_project.query_column(STATUSES) == []


def test_waive_normalizes_composite_key(project):
    project.define_external_orders(NEGATIVE_RULE, query="SELECT 1 AS id, 'a' AS part, -1 AS amount", key=["id", "part"])
    project.evaluate_rules()
    project.invoke_cli("waive", "orders", "negative", '[1, "a"]', "--reason", "known")
    assert get_waived_keys(project) == {'["1","a"]'}


@pytest.mark.parametrize("separator", [",", ";"])
def test_waive_reads_exported_csv_saved_by_spreadsheet(flagged_project, separator):
    rows = list(csv.DictReader(io.StringIO(flagged_project.invoke_cli("flags", "--format", "csv"))))
    assert {row["key"] for row in rows} == {"'-5", "'=1+1", "''=x", "007", "it's", ""}
    assert {(row["amount"], row["t.reason"]) for row in rows} == {("-1", "'@sum")}
    with flagged_project.get_path("waivers.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, [*rows[0], "Reason", "Until"], delimiter=separator)
        writer.writeheader()
        writer.writerows(
            {**row, "Reason": "" if row["key"] == "it's" else "agreed", "Until": "31.12.2999"} for row in rows
        )
    flagged_project.invoke_cli("waive", "--from", str(flagged_project.get_path("waivers.csv")))
    assert get_waived_keys(flagged_project) == set(KEYS) - {"it's"}
    assert flagged_project.query_column("SELECT DISTINCT until::TEXT FROM audit.waivers") == ["2999-12-31"]


@pytest.mark.parametrize("rule_name", ["BELOW zero", "below_zero"])
def test_waive_matches_rule_ignoring_case_and_by_check_name(project, rule_name):
    project.define_external_orders({**NEGATIVE_RULE, "name": "Below zero"}, query="SELECT 1 AS id, -1 AS amount")
    project.evaluate_rules()
    project.invoke_cli("waive", "Shop.Orders", rule_name, "1", "--reason", "known")
    assert get_waived_keys(project) == {"1"}


@pytest.mark.parametrize(
    ("names", "suggestion"), [("orders negatve", "negative"), ("shop.ordrs negative", "shop.orders")]
)
def test_waive_reports_unknown_table_or_rule_name(flagged_project, names, suggestion):
    assert f"Did you mean '{suggestion}'" in flagged_project.invoke_cli(
        "waive", *names.split(), "007", "--reason", "x", exit_code=2
    )


def test_waiver_file_revokes_the_flags_it_waived(flagged_project):
    rows = "target_table,rule,key,reason\nshop.orders,negative,007,known\nshop.orders,negative,-5,\n"
    path = str(flagged_project.write_file("waivers.csv", rows))
    assert "waived: 1" in flagged_project.invoke_cli("waive", "--from", path)
    assert "revoked: 1" in flagged_project.invoke_cli("waive", "--from", path, "--revoke")


def test_waive_before_first_run_creates_no_warehouse(project):
    project.define_orders(NEGATIVE_RULE)
    assert "no flags to waive" in project.invoke_cli("waive", "orders", "negative", "1", "--reason", "x", exit_code=2)
    assert not project.get_path("warehouse.duckdb").exists()


@pytest.mark.parametrize("rows", ["a,b\n1,2\n", "target_table,rule,reason\nshop.orders,negative,known\n", ""])
def test_waive_rejects_file_without_flag_columns(flagged_project, rows):
    assert "waivers.csv: " in flagged_project.invoke_cli(
        "waive", "--from", str(flagged_project.write_file("waivers.csv", rows)), exit_code=2
    )
    assert get_waived_keys(flagged_project) == set()
