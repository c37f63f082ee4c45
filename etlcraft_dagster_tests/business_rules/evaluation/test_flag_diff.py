import pytest

from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE


@pytest.mark.parametrize(
    ("value", "expected_key"),
    [
        ("NULL::INT", None),
        ("'None'", "None"),
        ("''", ""),
        ("'007'", "007"),
        ("'o''clock \"x\"'", 'o\'clock "x"'),
        ("1.50::DECIMAL(5,2)", "1.50"),
        ("0.1::FLOAT", "0.1"),
        ("DATE '2026-03-01'", "2026-03-01"),
        ("TIMESTAMPTZ '2026-03-01 12:00:00+02'", "2026-03-01 10:00:00+00"),
        ("'\\xFF'::BLOB", "\\xFF"),
        ("{'a': 'x, y'}", "{'a': 'x, y'}"),
    ],
)
def test_flag_with_key_of_any_type_stays_open_until_resolved(project, value, expected_key):
    project.define_external_orders(
        NEGATIVE_RULE,
        {**NEGATIVE_RULE, "name": "composite", "key": ["id", "part"]},
        query=f"SELECT {value} AS id, 'x' AS part, -1 AS amount, 1 AS PIPELINE_RUN_ID",
    )
    project.evaluate_rules()
    assert project.evaluate_rules(pipeline_run_id=2).cleared == 0
    assert project.query_rows("SELECT if(rule = 'composite', key->>0, key) FROM audit.open_flags") == [
        (expected_key,),
        (expected_key,),
    ]
    assert project.query_rows("SELECT part FROM shop.orders_clean") == []
    project.query_rows("UPDATE shop.orders SET amount = 1, PIPELINE_RUN_ID = 3")
    project.evaluate_rules(pipeline_run_id=3)
    assert project.query_column("SELECT cleared_reason FROM audit.flags") == ["mended", "mended"]


def test_changed_key_type_does_not_match_a_different_string(project):
    project.define_external_orders(NEGATIVE_RULE, query="FROM (VALUES ('07', -1), ('8', -1), ('x', -1)) v(id, amount)")
    project.evaluate_rules()
    project.define_external_orders(NEGATIVE_RULE, query="FROM (VALUES (7, 1), (8, -1)) v(id, amount)")
    project.evaluate_rules()
    assert project.get_flag_history() == [("07", "gone"), ("8", None), ("x", "gone")]
