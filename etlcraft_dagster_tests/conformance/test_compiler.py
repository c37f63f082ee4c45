import polars as pl
import pytest

from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster_tests.conformance.helpers import (
    build_mapping_rule,
    build_rule,
    compile_first_table,
    get_definition_error,
)

COLUMNS = {"v": ["a"], "price": [1.5], "legs": [[{"code": "a"}]], "stops": [[{"code": "a"}]], "tags": [["a"]]}


@pytest.mark.parametrize(
    ("invalid_rule", "message"),
    [
        (build_rule("uppercase", input="prize"), "no column 'prize'. Did you mean 'price'?"),
        (build_rule("uppercase", input="legs.cod"), "Did you mean 'legs.code'?"),
        (build_rule("uppercase", output="PRICE"), "'PRICE' already exists"),
        (build_rule("uppercase", output="legs.code"), "'legs.code' already exists"),
        (build_rule("uppercase", output="errcol"), "reserved for an audit column"),
        (build_rule("uppercase", output="leg.big"), "no column 'leg'. Did you mean 'legs'?"),
        (build_rule("uppercase", output="price.big"), "'price' (double) has no fields"),
        (build_rule("uppercase", output="legs."), "ends in a dot"),
        (build_rule("uppercase", input="legs.code"), "as in 'legs.out'"),
        (build_rule("uppercase", input="legs.code", output="stops.big"), "as in 'legs.big'"),
        (build_rule("uppercase", input="tags"), "whose type is array of string"),
        (build_rule("casting", input="price", to="long"), "cannot be cast from double to long"),
        (build_rule("casting", to="date", format="dd/MM/yyyy"), "strftime"),
        (build_rule("casting", to="long", format="%Y"), "'format' is for dates"),
        (build_rule("negation"), "whose type is string"),
        (build_rule("fill_nulls", input="price", value="none"), "'none' is not a valid double"),
        (build_rule("literal", value="1/2/2024", type="date"), "as in 2024-12-31"),
        (build_rule("coalesce", inputs=["v", "tags"]), "no common type"),
        (build_rule("session_conf", key="HOME"), "--conf HOME=VALUE"),
        ({"rule": "drop", "column": "legs.code"}, "Drop 'legs'"),
        ({"rule": "drop", "column": "errCol"}, "no column 'errCol'"),
        (build_mapping_rule(outputs={"a": "label", "legs.b": "label"}), "in the same array"),
        (build_mapping_rule(table="shop.m"), "has no versions"),
        (build_mapping_rule(version="newest"), "or latest"),
        (build_mapping_rule(filter=["a"]), "give an SQL condition"),
        (build_mapping_rule(), "'mappings' has no 'm'"),
    ],
)
def test_invalid_rule_is_rejected_with_location_and_hint(invalid_rule, message):
    error_message = get_definition_error(COLUMNS, invalid_rule)
    assert error_message.startswith("rules[0]")
    assert message in error_message
    assert "\n" not in error_message


def test_compile_plan_reports_all_invalid_rules_but_not_their_dependents(project):
    project.write_file(
        "tables/orders.yaml",
        """\
        table: shop.orders
        source: {files: "*.csv"}
        conformance:
          - rule: uppercase
            input: nope
            output: a
          - {rule: uppercase, input: a, output: b}
          - {rule: literal, value: x, output: pipeline_run_id}
        """,
    )
    with pytest.raises(DefinitionError) as raised:
        compile_first_table(project, pl.DataFrame(COLUMNS))
    assert [problem.location for problem in raised.value.problems] == [
        "tables/orders.yaml:5",
        "tables/orders.yaml:8",
    ]
