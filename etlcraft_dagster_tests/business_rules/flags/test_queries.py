import json

from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE


def export_flags(project, *arguments):
    return json.loads(project.invoke_cli("flags", "--format", "json", *arguments))


def test_flags_command_lists_age_and_only_violating_rows(project):
    project.define_external_orders(
        NEGATIVE_RULE, query="FROM (VALUES (10, -1), (10, 5), (10, -2), (9, -3)) v(id, amount)"
    )
    project.evaluate_rules()
    project.query_rows("UPDATE audit.AUD_BUSINESS_RULES_RESULTS SET START_DATE = START_DATE - INTERVAL 3 DAY")
    project.query_rows("UPDATE shop.orders SET amount = 1 WHERE id = 9")
    assert [
        (flag["key"], flag["days_open"], sorted(row["amount"] for row in flag["rows"]))
        for flag in export_flags(project)
    ] == [
        ("9", 3, []),
        ("10", 3, [-2, -1]),
    ]
    assert "amount=-2, id=10" in project.invoke_cli("flags", "orders", "--rule", "negative")


def test_flags_command_lists_flags_of_removed_rule(project):
    project.define_external_orders(NEGATIVE_RULE, query="SELECT 1 AS id, -1 AS amount")
    project.evaluate_rules()
    project.define_external_orders(query="SELECT 1 AS id")
    assert [flag["key"] for flag in export_flags(project)] == ["1"]


def test_flags_table_is_truncated_and_escapes_control_characters(project):
    project.define_external_orders(
        NEGATIVE_RULE, query="SELECT '[red]' || chr(27) || n AS id, -1 AS amount FROM range(50) r(n)"
    )
    project.evaluate_rules()
    output = project.invoke_cli("flags")
    assert "[red]\\x1b0" in output
    assert "30 more" in output
    assert len(export_flags(project)) == 50


def test_flags_command_lists_conformance_errors(project):
    project.define_orders()
    project.write_input_file("orders/1.csv", "id,amount", "1,1", "2,two", "3,3")
    project.load_and_evaluate()
    [error] = export_flags(project, "--errors")
    assert (error["key"], error["errCode"], error["rawValues"], error["rows"][0]["id"]) == ("2", "E00000", "two", 2)
    assert "two" in project.invoke_cli("flags", "--errors")
    assert (export_flags(project), project.invoke_cli("flags")) == ([], "No open flags.\n")


def test_flags_command_rejects_unknown_rule(project):
    project.define_external_orders(NEGATIVE_RULE, query="SELECT 1 AS id, 1 AS amount")
    project.evaluate_rules()
    assert "Did you mean 'negative'" in project.invoke_cli("flags", "--rule", "negativ", exit_code=2)


def test_flags_table_limits_rows_per_key(project):
    project.define_external_orders(
        NEGATIVE_RULE, query="SELECT if(range = 0, 7, NULL) AS id, -1 AS amount FROM range(500)"
    )
    project.evaluate_rules()
    assert project.invoke_cli("flags").count("amount=-1") == 21
    assert "and 1 more" in project.invoke_cli("flags", "--limit", "1")
