import pytest

from etlcraft_dagster import warehouse
from etlcraft_dagster.business_rules.compiler.rule_compiler import RuleCompiler

ORDERS = """SELECT 1 AS id, '{"Name": "a", "name": "b", "ID": "a"}'::JSON AS doc, {'Name': 'a'} AS buyer"""


@pytest.mark.parametrize(
    ("before", "after", "is_edit"),
    [
        ("t.doc.Name IS NULL", "t.doc.name IS NULL", True),
        ("t.doc.ID IS NULL", "t.doc.id IS NULL", True),
        ('doc."Name".x IS NULL', 'doc."NAME".x IS NULL', True),
        ("(t.buyer::JSON).Name IS NULL", "(t.buyer::JSON).name IS NULL", True),
        ("T.DOC.name IS NULL", "t.doc.name is null", False),
        ("t.buyer.Name IS NULL", "t.buyer.name IS NULL", False),
        ("(t.buyer.Name).UPPER() = t.doc", "(t.buyer.name).upper() = t.doc", False),
    ],
)
def test_fingerprint_depends_on_case_only_in_json_field_names(project, before, after, is_edit):
    fingerprints = []
    for condition in (before, after):
        project.define_external_orders({"name": "checked", "broken_when": condition}, query=ORDERS)
        config = project.load_config()
        with warehouse.connect(config) as connection, RuleCompiler(config, connection) as compiler:
            table = config.get_table("orders")
            fingerprints.append(compiler.compile_rule(table, table.rules[0]).fingerprint)
    assert (fingerprints[0] != fingerprints[1]) == is_edit
