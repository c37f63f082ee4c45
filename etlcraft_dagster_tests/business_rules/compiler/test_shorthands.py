import pytest

from etlcraft_dagster.business_rules import SqlGuardError

REFERENCES_RULE = {"name": "known", "references": {"column": "depot", "table": "shop.depots", "to": "code"}}


@pytest.mark.parametrize(
    ("child_values", "parent_values", "expected_keys"),
    [
        ("[1, 2, 3]", "['01', '2.4', 'x']", ["2", "3"]),
        ("['1', '2.4', 'x']", "[1, 2]", ["2", "3"]),
        ("['1.10', '1.104', NULL]", "[1.10]", ["2"]),
        ("['2026-01-31', 'soon', '2026-02-01']", "[DATE '2026-01-31']", ["2", "3"]),
    ],
)
def test_references_casts_string_to_type_of_other_column(project, child_values, parent_values, expected_keys):
    project.define_external_orders(
        REFERENCES_RULE, query=f"SELECT unnest([1, 2, 3]) AS id, unnest({child_values}) AS depot"
    )
    project.query_rows(f"CREATE TABLE shop.depots AS SELECT unnest({parent_values}) AS code")
    project.evaluate_rules()
    assert project.get_flagged_keys() == expected_keys


def test_references_reports_unknown_parent_column(project):
    project.define_external_orders(REFERENCES_RULE, query="SELECT 1 AS id, 1 AS depot")
    project.query_rows("CREATE TABLE shop.depots (codes INT)")
    with pytest.raises(SqlGuardError, match=r"depots has no column 'code'\. Did you mean 'codes'"):
        project.evaluate_rules()


def test_accepted_values_does_not_treat_null_as_string(project):
    rules = [{"name": name, "accepted_values": {"column": name, "values": [1, None]}} for name in ("id", "note")]
    project.define_external_orders(*rules, query="FROM (VALUES (1, 'null'), (2, NULL)) v(id, note)")
    project.evaluate_rules()
    assert project.get_open_flags() == [("id", "2"), ("note", "1")]


def define_values(project, values, *rules):
    """Define `orders` with an `id` from 1 and a `value` for each item of the SQL list `values`."""
    query = f"SELECT generate_subscripts({values}, 1) AS id, unnest({values}) AS value"
    project.define_external_orders(*({"name": f"rule_{i}", **rule} for i, rule in enumerate(rules)), query=query)


@pytest.mark.parametrize(
    ("values", "accepted_values", "expected_keys"),
    [
        ("[1, 2, NULL]", ["1.5"], ["1", "2"]),
        ("[1, 2, 3]", ["1.0", "1.5", "25e-1"], ["2", "3"]),
        ("[1.00, 1.01, 1.10]", ["1.005", "1.100"], ["1", "2"]),
        ("[DATE '2026-01-01', DATE '2026-01-02']", ["2026-01-01 12:00", "2026-01-02T00:00"], ["1"]),
        ("['1.5', '2']", ["1.5"], ["2"]),
    ],
)
def test_accepted_values_are_not_rounded_to_column_type(project, values, accepted_values, expected_keys):
    define_values(project, values, {"accepted_values": {"column": "value", "values": accepted_values}})
    project.evaluate_rules()
    assert project.get_flagged_keys() == expected_keys


@pytest.mark.parametrize(
    ("values", "bounds", "expected_keys"),
    [
        ("[-1, 0, 100, 101, NULL]", {"min": 0, "max": 100}, ["1", "4"]),
        ("[1, 2, 3, 4]", {"min": "1.4", "max": "3.5"}, ["1", "4"]),
        ("[1.00, 1.01]", {"max": "1.005"}, ["2"]),
        ("[9007199254740992, 9007199254740993]", {"max": "9007199254740992"}, ["2"]),
        ("[0.1, 0.2]::FLOAT[]", {"min": "0.1", "max": "0.1"}, ["2"]),
        ("[1, 127]::TINYINT[]", {"min": "2", "max": "1e3"}, ["1"]),
        ("['9', '10', '101', 'n/a', NULL]", {"min": 9, "max": 100}, ["3", "4"]),
        ("[DATE '2026-01-01', DATE '2026-01-02']", {"min": "2026-01-01 12:00"}, ["1"]),
        ("[TIMESTAMP '2026-01-01 10:30', TIMESTAMP '2026-01-01 11:30']", {"max": "2026-01-01T12:00+01:00"}, ["2"]),
        ("['2026-01-01', '2025-12-31', 'soon']", {"min": "2026-01-01"}, ["2", "3"]),
        ("[TIME '08:00', TIME '10:00']", {"min": "9:00", "max": "17:00"}, ["1"]),
        ("['a', 'it''s', 'z']", {"min": "b", "max": "it's"}, ["1", "3"]),
    ],
)
def test_range_compares_exact_bounds(project, values, bounds, expected_keys):
    define_values(project, values, {"range": {"column": "value", **bounds}})
    project.evaluate_rules()
    assert project.get_flagged_keys() == expected_keys


@pytest.mark.parametrize(
    ("rule", "expected_keys"),
    [
        ({"pattern": {"column": "value", "regex": r"\d|x"}}, ["3"]),
        ({"pattern": {"column": "id", "regex": "[12]"}, "where": "value IS NOT NULL"}, ["3", "4"]),
        ({"broken_when": "t.value::INT > 5 -- large", "where": "t.value <> 'x' -- numbers"}, ["3"]),
        ({"sql": "SELECT 1 WHERE t.value = '1' OR t.id = 3;", "where": "t.id = 2 OR t.id = 3"}, ["2", "3"]),
        ({"not_null": "value", "where": "t.id < 5"}, []),
        ({"unique": "value", "where": "t.id > 1"}, []),
        ({"unique": "value", "where": "id < 3"}, ["1", "2"]),
        ({"query": "SELECT max(id) AS id FROM shop.orders t WHERE t.value = '1';"}, ["2"]),
        ({"query": "WITH r AS (FROM $$rows_in_scope) FROM r WHERE value > '$$rows_in_scope' AND id > 3"}, ["4"]),
        ({"query": "SELECT value FROM shop.orders WHERE id = 5", "key": "value"}, [None]),
    ],
)
def test_form_flags_expected_keys(project, rule, expected_keys):
    define_values(project, "['1', '1', '12', 'x', NULL]", rule)
    project.evaluate_rules()
    assert project.get_flagged_keys() == expected_keys


def test_composite_references_needs_all_values_in_one_row(project):
    reference = {"column": ["company", "sku"], "table": "shop.products", "to": ["company", "code"]}
    query = "FROM (VALUES (1, 'A', 1), (2, 'A', 2), (3, NULL, 9), (4, 'C', NULL)) v(id, company, sku)"
    project.define_external_orders({"name": "known", "references": reference}, query=query)
    project.query_rows("CREATE TABLE shop.products AS FROM (VALUES ('A', '1'), ('B', '2')) v(company, code)")
    project.evaluate_rules()
    assert project.get_flagged_keys() == ["2"]


REPEATED_AMOUNTS = "SELECT id FROM $$rows_in_scope QUALIFY count(*) OVER (PARTITION BY amount) > 1"


def test_rows_in_scope_has_only_unevaluated_loads(project):
    project.define_orders({"name": "repeated", "query": REPEATED_AMOUNTS}, load="append")
    for index, rows in enumerate(["1,5", "2,5 / 3,6 / 4,6"]):
        project.write_csv(f"{index}.csv", f"id,amount / {rows}")
        project.load_and_evaluate()
    assert project.get_flagged_keys() == ["3", "4"]


def test_rows_in_scope_includes_flagged_keys_under_scope_flagged(project):
    project.define_orders({"name": "repeated", "query": REPEATED_AMOUNTS, "scope": "flagged"}, load="append")
    for index, rows in enumerate(["1,5 / 2,6 / 3,6", "4,5 / 5,6"]):
        project.write_csv(f"{index}.csv", f"id,amount / {rows}")
        project.load_and_evaluate()
    assert project.get_flagged_keys() == ["2", "3", "5"]


def test_forms_work_with_examples_preview_and_flags(project):
    examples = {"breaks": [{"id": 1, "amount": 5}, {"id": 2, "amount": 5}], "passes": [{"id": 1, "amount": 1}]}
    forms = {
        "by_query": {"query": REPEATED_AMOUNTS},
        "by_range": {"range": {"column": "amount", "max": 4}},
        "by_pattern": {"pattern": {"column": "amount", "regex": "[1-4]"}},
        "by_unique": {"unique": "amount", "where": "t.id < 3"},
    }
    project.define_orders(*({"name": name, **form, "examples": examples} for name, form in forms.items()))
    project.write_csv("1.csv", "id,amount / 71,1 / 1,5 / 2,5")
    assert "warning" not in project.invoke_cli("validate").lower()
    project.invoke_cli("test")
    project.load_tables()
    assert all(name in project.invoke_cli("preview") for name in forms)
    project.evaluate_rules()
    assert project.get_open_flags() == [(name, key) for name in sorted(forms) for key in "12"]
    assert project.invoke_cli("flags").count("amount") >= len(forms)
    project.invoke_cli("run")
    assert 'SELECT 1 WHERE t."amount" > 4' in str(project.query_engine_db('SELECT * FROM "CFG_BUSINESS_RULES"'))


@pytest.mark.parametrize(
    ("definition", "line", "fragments"),
    [
        ("range:\n      column: amount\n      min: 10\n      max: 9", 8, ["'min' (10) is above 'max' (9)", "Swap"]),
        ("range: {column: amount}", 6, ["Add 'min', 'max' or both"]),
        ("range: {column: amount, min: 0, max: '1,000'}", 6, ["different types"]),
        ("range: {column: amount, max: ten}", 6, ["'ten' is not a number"]),
        ("range: {column: amont, max: 1}", 6, ["no column 'amont'", "Did you mean 'amount'"]),
        ("pattern: {column: id, regex: '[0-9'}", 6, ["not a valid regular expression", "backslash"]),
        ("references: {column: [id, amount], table: shop.orders, to: id}", 6, ["'to' has 1"]),
        ("query: SELECT amount FROM shop.orders", 6, ["key column 'id'", "Select it"]),
        ("query: SELECT * EXCLUDE (id) FROM $$rows_in_scope", 6, ["key column 'id'"]),
        ("query: SELECT id FROM (SELECT 1 AS id) WHERE amount < 0", 6, ["amount"]),
        ("query: SELECT id FROM 'orders.csv'", 6, ["no table 'orders.csv'"]),
        ("query: SELECT id FROM shop.orders\n    where: t.id > 1", 7, ["Move the condition"]),
        ("not_null: id\n    where: t.amont > 1", 7, ["no column 'amont'"]),
        ("not_null: id\n    where: 'true) OR (true'", 7, ["cannot be parsed"]),
        ("not_null: id\n    where: true LIMIT 1", 7, ["single condition"]),
        ("sql: SELECT t.amount < 0\n    where: t.id > 1", 6, ["every key would be flagged"]),
        ("sql: SELECT 1 FROM $$rows_in_scope r WHERE r.id = t.id", 6, ["Use 'query'"]),
        ("sql: SELECT 1 FROM shop.orders WHERE amount < 0", 6, ["'query'", "'metric'"]),
        ("not_null: id\n    owners: nobody", 7, ["e-mail address"]),
    ],
)
def test_validate_reports_invalid_form_with_line_and_fix(project, definition, line, fragments):
    source = "source: {files: landing/orders/*.csv, columns: {id: long, amount: long}}"
    project.write_file(
        "tables/orders.yaml", f"table: shop.orders\nkey: id\n{source}\nrules:\n  - name: r\n    {definition}"
    )
    project.write_csv("1.csv", "id,amount / 1,5")
    output = " ".join(project.invoke_cli("validate", exit_code=2).split())
    assert all(fragment in output for fragment in [f"tables/orders.yaml:{line}:", *fragments]), output


@pytest.mark.parametrize("sql", ["SELECT 1", "SELECT 1 FROM shop.limits WHERE value > maximum"])
def test_constant_or_implicitly_correlated_rule_is_accepted(project, sql):
    define_values(project, "[7]", {"sql": sql})
    project.query_rows("CREATE TABLE shop.limits AS SELECT 5 AS maximum")
    project.evaluate_rules()
    assert project.get_flagged_keys() == ["1"]
