from etlcraft_dagster.conformance.lineage import UpstreamColumn, build_column_lineage
from etlcraft_dagster.conformance.mapping.versions import compute_conformance_fingerprint
from etlcraft_dagster_tests.conformance.helpers import build_mapping_rule, build_rule


def define_table(project, *rules, **fields):
    project.define_table("orders", conformance=rules, **fields)
    return project.load_config().tables[0]


def test_lineage_traces_outputs_through_earlier_rules_and_drops(project):
    rules = [
        build_rule("uppercase", input="country", output="Code"),
        build_mapping_rule(join={"code": "k"}, outputs={"name": "label"}),
        build_rule("literal", value="x", output="system"),
        build_rule("single_column", input="id", output="box", alias="id"),
        build_rule("concatenation", inputs=["name", "system", "box.id"]),
        {"rule": "drop", "column": "CODE"},
    ]
    name_upstream = (UpstreamColumn("country"), UpstreamColumn("label", "m"))
    assert build_column_lineage(define_table(project, *rules)) == {
        "name": name_upstream,
        "system": (),
        "box": (UpstreamColumn("id"),),
        "out": (*name_upstream, UpstreamColumn("id")),
    }


def test_lineage_lists_each_column_of_an_expression_once(project):
    rules = [
        build_rule("uppercase", input="country", output="code"),
        build_rule("expression", sql='code || "Net Amount" || address.town || code'),
    ]
    expected = tuple(map(UpstreamColumn, ["country", "Net Amount", "address.town"]))
    assert build_column_lineage(define_table(project, *rules))["out"] == expected


def test_fingerprint_depends_on_rule_semantics_not_formatting(project):
    first = compute_conformance_fingerprint(define_table(project, build_rule("casting", to="long")))
    assert (
        compute_conformance_fingerprint(define_table(project, build_rule("casting", to="BIGINT", control_measure=True)))
        == first
    )
    assert compute_conformance_fingerprint(define_table(project, build_rule("casting", to="integer"))) != first
    assert (
        compute_conformance_fingerprint(define_table(project, build_rule("casting", to="long"), casts="spark")) != first
    )
