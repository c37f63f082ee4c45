"""The dependencies between a project's loads and tasks, the order of steps that follows from them, and their cycles."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from etlcraft_dagster import business_rules
from etlcraft_dagster.config import Project, RuleConfig, Table
from etlcraft_dagster.config.dependencies import find_load_inputs
from etlcraft_dagster.errors import Problem


class _Node(NamedTuple):
    name: str
    """A table id for a load, or a task name."""
    is_task: bool = False


class DependencyGraph:
    """The loads and tasks of `project`. Tables are identified by id."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._load_inputs = {
            table.id: [
                (owner, name, location)
                for name, location in find_load_inputs(table).items()
                if (owner := project.find_owner(name))
            ]
            for table in project.tables
        }
        self._load_edges = {
            _Node(table_id): {_Node(owner.id) for owner, _, _ in inputs}
            for table_id, inputs in self._load_inputs.items()
        }
        self._upstream_ids = {table_id for table in project.tables for table_id in self.get_upstream_tables(table)}

    def get_upstream_tables(self, table: Table) -> set[str]:
        """Return the other tables that the load of `table` reads."""
        return {node.name for node in self._load_edges[_Node(table.id)]} - {table.id}

    def find_downstream_tables(self, table_ids: Iterable[str]) -> set[str]:
        """Return `table_ids` and every table whose load depends on one of them, directly or not."""
        nodes = set(map(_Node, table_ids))
        return {node.name for node in self._load_edges if not nodes.isdisjoint(_find_paths(self._load_edges, node))}

    def find_whole_table_readers(self, table_ids: set[str]) -> list[Table]:
        """Return the tables with a whole-table rule, such as `references`, that reads one of `table_ids`."""
        return [
            table
            for table in self._project.tables
            if table_ids
            & self.find_rule_inputs(table, *(rule for rule in table.active_rules if rule.effective_scope == "table"))
        ]

    def find_dependent_steps(self, table_ids: Iterable[str]) -> tuple[set[str], set[str]]:
        """Return the tables whose load, and those whose evaluation, a failed step of `table_ids` can block."""
        tables = self._project.tables
        steps = {table.id: _get_task_node(step[0]) for step in self.evaluation_steps for table in step}
        dependents: dict[_Node, set[_Node]] = {node: set() for node in self._edges}
        for table in tables:
            for node, reader in ((_Node(table.id), _Node(table.id)), (_get_task_node(table), steps[table.id])):
                for load in self._edges[node]:
                    dependents[load].add(reader)
                    dependents[steps[load.name]].add(reader)
        blocked = {node for table_id in table_ids for node in _find_paths(dependents, _Node(table_id))}
        return {name for name in steps if _Node(name) in blocked}, {name for name in steps if steps[name] in blocked}

    def find_rule_inputs(self, table: Table, *rules: RuleConfig) -> set[str]:
        """Return the other tables that `rules` of `table` read."""
        names = (name for rule in rules for name in business_rules.list_rule_inputs(self._project, table, rule))
        return {owner.id for name in names if (owner := self._project.find_owner(name))} - {table.id}

    @cached_property
    def _edges(self) -> dict[_Node, set[_Node]]:
        """The direct dependencies of every node. A task depends on its tables and on those that its rules read."""
        return self._load_edges | {
            _Node(task, is_task=True): {
                _Node(name)
                for table in tables
                for name in (table.id, *self.find_rule_inputs(table, *table.active_rules))
            }
            for task, tables in self._project.tasks.items()
        }

    @cached_property
    def evaluation_steps(self) -> list[list[Table]]:
        """The tables of each evaluation step: one task, or several tasks that read each other's tables."""
        project, tasks = self._project, {table.id: _get_task_node(table) for table in self._project.tables}
        edges = {task: {tasks[load.name] for load in self._edges[task]} for task in tasks.values()}
        paths = {task: _find_paths(edges, task) for task in edges}
        components = dict.fromkeys(tuple(sorted(peer for peer in paths[task] if task in paths[peer])) for task in edges)
        return [[table for task in component for table in project.tasks[task.name]] for component in components]

    @cached_property
    def blocking_tables(self) -> set[str]:
        """The tables that are evaluated before any step reads them.

        Dagster makes every reader of a table, including another table's checks, wait for its blocking checks. A table
        blocks unless that creates a cycle. Tables with a threshold, then those with a downstream load, have priority.
        """
        tables = self._project.tables
        steps = {table.id: _get_task_node(step[0]) for step in self.evaluation_steps for table in step}
        edges = {node: set(dependencies) for node, dependencies in self._load_edges.items()}
        for table in tables:
            edges.setdefault(steps[table.id], set()).update(self._edges[_get_task_node(table)])
        host_assets = {_Node(table.id) for table in tables if table.asset_key}
        blocking_tables = set()
        for table in sorted(tables, key=lambda table: (not list_thresholds(table), table.id not in self._upstream_ids)):
            load, step = _Node(table.id), steps[table.id]
            readers = {node for node, dependencies in edges.items() if load in dependencies} - {load, step}
            ancestors = _find_paths(edges, step).keys()
            # The dependencies of a host project's asset are unknown, so they may include this table.
            may_create_cycle = ancestors & (host_assets - {load}) and not list_thresholds(table)
            if not (ancestors & readers or may_create_cycle):
                blocking_tables.add(table.id)
                for reader in readers:
                    edges[reader].add(step)
        return blocking_tables

    def find_cycles(self) -> list[Problem]:
        """Return a problem for each cycle that prevents the steps from being ordered."""
        return [*self._find_load_cycles(), *self._find_task_cycles()] or list(self._find_nonblocking_thresholds())

    def _find_load_cycles(self) -> Iterator[Problem]:
        reported: set[_Node] = set()
        for table_id, inputs in self._load_inputs.items():
            for owner, _, location in inputs:
                path = _find_paths(self._load_edges, _Node(owner.id)).get(_Node(table_id))
                if path and _Node(table_id) not in reported:
                    reported.update(path)
                    cycle = ", which reads ".join(node.name for node in path)
                    yield Problem(f"{table_id} reads {cycle}, so it can never load.", location, "Break the cycle.")

    def _find_task_cycles(self) -> Iterator[Problem]:
        """Yield a problem for each task that depends on a load that must wait for that task."""
        dependencies = list(self._list_blocking_dependencies())
        if not dependencies:
            return
        edges = dict(self._edges)
        for load, task, _, _ in dependencies:
            edges[load] = edges[load] | {task}
        for load, task, reason, location in dependencies:
            if path := _find_paths(edges, task).get(load):
                required = load.name if len(path) == 2 else f"{path[1].name}, which depends on {load.name}"
                yield Problem(
                    f"{reason} until the task {task.name} has run, but that task's rules need {required}.",
                    location,
                    "To break the cycle, move those rules to the table that they read, in a separate task.",
                )

    def _list_blocking_dependencies(self) -> Iterator[tuple[_Node, _Node, str, str]]:
        """Yield each load that must wait for a task, with that task, the reason and its location."""
        for table_id, inputs in self._load_inputs.items():
            for owner, name, location in inputs:
                load, task = _Node(table_id), _get_task_node(owner)
                if thresholds := list_thresholds(owner):
                    rule, rule_location = thresholds[0]
                    yield load, task, f"'fail_above' on rule '{rule.name}' blocks {table_id}", rule_location
                elif self._project.find_clean_view_owner(name) and any(rule.hides_rows for rule in owner.active_rules):
                    yield load, task, f"{table_id} cannot read {name}", location

    def _find_nonblocking_thresholds(self) -> Iterator[Problem]:
        """Yield a problem for each threshold whose table has downstream loads but cannot be in `blocking_tables`."""
        for table in self._project.tables:
            for rule, location in list_thresholds(table):
                if table.id in self._upstream_ids and table.id not in self.blocking_tables:
                    yield Problem(
                        f"'fail_above' on rule '{rule.name}' cannot block the tables downstream of {table.name}, "
                        "because its task depends on one of them.",
                        location,
                        "Remove 'fail_above', or move the rules that read the downstream table to that table's task.",
                    )


def list_thresholds(table: Table) -> list[tuple[RuleConfig, str]]:
    """Return the active rules of `table` that have `fail_above`, each with the location of that field."""
    return [
        (rule, table.get_location("rules", index, "fail_above"))
        for index, rule in enumerate(table.rules)
        if rule.active and rule.fail_above
    ]


def reads_clean_view(project: Project, table: Table) -> bool:
    """Return whether the load of `table` reads the clean view of a table of `project`."""
    return any(map(project.find_clean_view_owner, find_load_inputs(table)))


def _get_task_node(table: Table) -> _Node:
    return _Node(table.task_name, is_task=True)


def _find_paths(edges: Mapping[_Node, set[_Node]], start: _Node) -> dict[_Node, list[_Node]]:
    """Return the shortest path to each node that is reachable from `start`, including both ends."""
    paths, queue = {start: [start]}, deque([start])
    while queue:
        node = queue.popleft()
        for dependency in sorted(edges[node].difference(paths)):
            paths[dependency] = [*paths[node], dependency]
            queue.append(dependency)
    return paths
