import pytest
from hypothesis import event, example, given
from hypothesis import strategies as st

from etlcraft_dagster import build_definitions
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster_tests.support.definitions import FAILING_RULE, LARGE_RULE, NEGATIVE_RULE, ORDERS_FIELDS

THRESHOLD_RULE = {**NEGATIVE_RULE, "fail_above": 0}
TABLES = "abcde"


def build_reference_rule(table, **fields):
    return {"name": f"not_in_{table}", "references": {"column": "id", "table": f"shop.{table}", "to": "id"}, **fields}


def get_loaded_tables(dagster):
    return {key for key, wave in dagster.get_materializations() if wave is None}


def test_threshold_blocks_only_downstream_tables(project, dagster):
    project.define_table("orders", **ORDERS_FIELDS, rules=[THRESHOLD_RULE])
    project.define_table("totals", {"sql": "SELECT sum(amount) AS total FROM shop.orders"})
    project.define_table("notes")
    project.write_input_file("orders/1.csv", "id,amount", "1,-1")
    project.write_input_file("notes/1.csv", "id", "1")
    assert "threshold exceeded" in project.invoke_cli("run", exit_code=1)
    assert get_loaded_tables(dagster) == {"shop/orders", "shop/notes"}
    assert dagster.get_check_evaluations()["negative"].severity.value == "ERROR"
    project.invoke_cli("run", "totals", exit_code=1)
    assert get_loaded_tables(dagster) == set()


def test_rules_may_read_each_others_tables_and_downstream_tables(project, dagster):
    project.define_table("a", key="id", rules=[build_reference_rule("b"), build_reference_rule("part")])
    project.define_table("b", key="id", rules=[build_reference_rule("a")])
    project.define_table("part", {"sql": "SELECT id FROM shop.a WHERE id = '1'"})
    project.define_table("good", {"sql": "SELECT id FROM shop.a_clean"})
    project.write_input_file("a/1.csv", "id", "1", "2")
    project.write_input_file("b/1.csv", "id", "1", "2", "3")
    project.invoke_cli("run")
    assert project.get_open_flags() == [("not_in_a", "3"), ("not_in_part", "2")]
    assert project.query_column("SELECT id FROM shop.good") == ["1"]


def test_failure_stops_later_waves_of_its_task_but_not_other_task_in_step(project, dagster):
    project.define_table("a", key="id", task="nightly", rules=[FAILING_RULE, build_reference_rule("c")])
    project.define_table("b", **ORDERS_FIELDS, task="nightly", rules=[LARGE_RULE])
    project.define_table("c", key="id", rules=[build_reference_rule("a")])
    project.write_input_file("a/1.csv", "id,note", "1,abc")
    project.write_input_file("b/1.csv", "id,amount", "1,500")
    project.write_input_file("c/1.csv", "id", "1", "2")
    project.invoke_cli("run", exit_code=1)
    assert project.get_open_flags() == [("not_in_a", "2")]


def test_threshold_that_cannot_block_is_rejected(project):
    project.define_table("a", key="id", rules=[build_reference_rule("part", fail_above=0)])
    project.define_table("part", {"sql": "SELECT id FROM shop.a"})
    with pytest.raises(DefinitionError, match=r"tables/a.yaml:\d+: 'fail_above'"):
        build_definitions(project.root)


@st.composite
def draw_tables(draw):
    """Return (name, upstream table, tables that its rules read, task, whether it has a threshold) for each table."""
    return [
        (
            name,
            draw(st.sampled_from([None, *TABLES[:index]])),
            draw(st.lists(st.sampled_from(TABLES), max_size=draw(st.sampled_from([0, 1, 2])), unique=True)),
            draw(st.sampled_from([name, name, name, "shared"])),
            draw(st.booleans()),
        )
        for index, name in enumerate(TABLES)
    ]


def find_ancestors(edges, node):
    ancestors, frontier = set(), {node}
    while frontier := {parent for child in frontier for parent in edges[child]} - ancestors:
        ancestors |= frontier
    return ancestors


def can_order_thresholds(tables):
    """Return whether the steps are acyclic if only the tables with a threshold and a downstream table block."""
    tasks = {name: task for name, _, _, task, _ in tables}
    task_inputs = {task: set() for task in tasks.values()}
    for name, _, rule_inputs, task, _ in tables:
        task_inputs[task] |= {name, *rule_inputs}
    task_edges = {task: {tasks[name] for name in names} for task, names in task_inputs.items()}
    steps = {
        name: frozenset(peer for peer in find_ancestors(task_edges, task) if task in find_ancestors(task_edges, peer))
        for name, task in tasks.items()
    }
    edges = {name: {upstream} - {None} for name, upstream, *_ in tables}
    blocking = {name for name, *_, has_threshold in tables if has_threshold} & set().union(*edges.values())
    edges |= {step: set().union(*map(task_inputs.get, step)) for step in steps.values()}
    edges = {node: inputs | ({steps[name] for name in inputs & blocking} - {node}) for node, inputs in edges.items()}
    return not any(node in find_ancestors(edges, node) for node in edges)


@given(tables=draw_tables())
@example(tables=[("a", None, [], "a", True), ("b", "a", [], "b", False)])
def test_project_is_rejected_or_every_threshold_blocks_its_downstream_loads(create_project, tables):
    project = create_project()
    for name, upstream, rule_inputs, task, has_threshold in tables:
        rules = [*map(build_reference_rule, rule_inputs), *([THRESHOLD_RULE] if has_threshold else [])]
        project.define_table(name, upstream and {"sql": f"FROM shop.{upstream}"}, key="id", rules=rules, task=task)
    if not can_order_thresholds(tables):
        event("rejected")
        with pytest.raises(DefinitionError, match="fail_above"):
            build_definitions(project.root)
        return
    job = build_definitions(project.root).resolve_job_def("pipeline")
    check_steps = {
        key.asset_key.path[-1]: definition.node_def.name
        for definition in job.asset_layer.asset_graph.assets_defs
        for key in definition.check_keys
    }
    assert len(job.graph.nodes) == len(tables) + len(set(check_steps.values()))
    thresholds = {name for name, *_, has_threshold in tables if has_threshold}
    for name, upstream, *_ in tables:
        if upstream in thresholds:
            inputs = job.graph.dependency_structure.all_upstream_outputs_from_node(f"shop__{name}")
            assert check_steps[upstream] in {output.node_name for output in inputs}
