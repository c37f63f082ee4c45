import pytest

from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.pipeline import validate_before_run
from etlcraft_dagster.pipeline.dependency_graph import DependencyGraph
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE

THRESHOLD_RULE = NEGATIVE_RULE | {"fail_above": 0}


def build_rule_reading(table):
    return {"name": "reads_table", "sql": f"SELECT 1 FROM shop.{table} x WHERE x.id = t.id"}


def define_derived_table(project, name, source, **fields):
    project.define_table(name, {"sql": f"SELECT * FROM shop.{source}"}, key="id", **fields)


def get_error_messages(project):
    with pytest.raises(DefinitionError) as raised:
        validate_before_run(project.load_config())
    return list(map(str, raised.value.problems))


def test_upstream_tables_include_query_and_mapping_inputs(project):
    mapping_rule = {"rule": "mapping", "join": {"a": "a"}, "outputs": {"b": "b"}}
    define_derived_table(
        project,
        "a",
        "b_clean",
        conformance=[mapping_rule | {"table": "shop.c"}, mapping_rule | {"table": "m", "version": 1}],
    )
    for name in "bc":
        project.define_table(name)
    config = project.load_config()
    assert DependencyGraph(config).get_upstream_tables(config.get_table("a")) == {"shop.b", "shop.c"}


def test_each_load_cycle_is_reported_once(project):
    for name, source in (("a", "b"), ("b", "c"), ("c", "a"), ("d", "d"), ("e", "a")):
        define_derived_table(project, name, source)
    assert [problem.partition(", so")[0] for problem in get_error_messages(project)] == [
        "tables/a.yaml:4: shop.a reads shop.b, which reads shop.c, which reads shop.a",
        "tables/d.yaml:4: shop.d reads shop.d",
    ]


@pytest.mark.parametrize("rule_input", ["totals", "summary"])
def test_threshold_that_blocks_input_of_its_task_is_rejected(project, rule_input):
    project.define_table("orders", key="id", rules=[THRESHOLD_RULE, build_rule_reading(rule_input)])
    define_derived_table(project, "totals", "orders")
    define_derived_table(project, "summary", "totals")
    [problem] = get_error_messages(project)
    assert problem.startswith("tables/orders.yaml:11: 'fail_above' on rule 'negative' blocks shop.totals")
    assert f"need shop.{rule_input}" in problem


def test_threshold_that_blocks_table_of_its_task_is_rejected(project):
    project.define_table("orders", key="id", task="nightly", rules=[THRESHOLD_RULE])
    define_derived_table(project, "totals", "orders", task="nightly", rules=[NEGATIVE_RULE])
    [problem] = get_error_messages(project)
    assert "the task nightly" in problem


def test_thresholds_that_block_each_other_are_rejected(project):
    for name, other in ("ab", "ba"):
        project.define_table(name, key="id", rules=[THRESHOLD_RULE, build_rule_reading(f"after_{other}")])
        define_derived_table(project, f"after_{name}", name)
    assert len(get_error_messages(project)) == 2


def test_rule_may_read_downstream_table_unless_it_reads_clean_view(project):
    project.define_table("orders", key="id", rules=[build_rule_reading("totals")])
    define_derived_table(project, "totals", "orders")
    validate_before_run(project.load_config())
    define_derived_table(project, "totals", "orders_clean")
    [problem] = get_error_messages(project)
    assert "cannot read shop.orders_clean" in problem
