import pytest

from etlcraft_dagster.loading.strategies.rule_columns import is_read_by_rule


@pytest.mark.parametrize(
    ("rule_fields", "expected"),
    [
        ({"broken_when": "t.SEQ > 1 -- comment"}, True),
        ({"broken_when": "t.sequence = 'seq'", "description": "seq"}, False),
        ({"broken_when": "COLUMNS('s.*') IS NULL"}, True),
        ({"broken_when": "to_json(t) LIKE '%1%'"}, True),
        ({"sql": "SELECT count(*) FROM shop.seq WHERE id = t.id"}, False),
        ({"sql": "SELECT 1 FROM shop.a JOIN shop.orders USING (seq)"}, True),
        ({"sql": "SELECT t.* EXCEPT FROM shop.archive"}, True),
        ({"not_null": ["id", "seq"]}, True),
        ({"unique": ["seq"]}, True),
        ({"unique": ["id"], "key": "seq"}, True),
        ({"accepted_values": {"column": "id", "values": ["seq"]}}, False),
        ({"references": {"column": "id", "table": "shop.other", "to": "seq"}}, False),
        ({"references": {"column": "id", "table": "shop.orders", "to": "seq"}}, True),
    ],
)
def test_is_read_by_rule_uses_parsed_columns(project, rule_fields, expected):
    project.define_table("orders", key="id", rules=[{"name": "seq_rule", **rule_fields}])
    table = project.load_config().get_table("orders")
    assert is_read_by_rule(table, table.rules[0], "seq") is expected
