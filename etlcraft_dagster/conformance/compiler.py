"""Validates a table's conformance rules against a schema, and compiles them to a plan that is reused for each batch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from etlcraft_dagster.casting import ERR_COL_TYPE, add_errors
from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.config.models.conformance_rule import ConformanceRule, Drop, MappingRule, is_within_path
from etlcraft_dagster.conformance.controls.measurements import ControlMeasurements, get_measured_column
from etlcraft_dagster.conformance.mapping.loader import MappingTable, MappingTableLoader, ReadFile, ReadTable
from etlcraft_dagster.conformance.mapping.operation import build_mapping_operation
from etlcraft_dagster.conformance.nested_frame import ColumnPath, NestedFrame
from etlcraft_dagster.conformance.operations import build_operation
from etlcraft_dagster.conformance.steps import DeriveStep, DropStep, GetLocation, Step
from etlcraft_dagster.errors import DefinitionError, Problem, add_error_location, collect_problems

_INPUT_FIELDS = {"mapping": "join", "expression": "sql", "coalesce": "inputs", "concatenation": "inputs"}


@dataclass(frozen=True)
class ConformancePlan:
    """Compiled rules. A plan contains its mapping tables, so it can be pickled and sent to Spark executors."""

    steps: tuple[tuple[Step, str | None], ...]
    """Each step, with the name of the checkpoint that follows it, if any."""
    schema: pl.Schema
    """The schema of the frames that `apply` returns."""

    def apply(self, batch: pl.DataFrame, measurements: ControlMeasurements | None = None) -> pl.DataFrame:
        """Return `batch` conformed, in the same row order and with `errCol` last, and update `measurements`."""
        frame = NestedFrame(batch)
        error_column = _pop_error_column(frame)
        row_errors = []
        if measurements:
            measurements.measure_batch("Conformance - Start", frame)
        for step, checkpoint in self.steps:
            if step_errors := step.apply(frame):
                row_errors.append(step_errors)
            if measurements and checkpoint:
                measurements.measure_batch(checkpoint, frame)
        if measurements:
            measurements.measure_batch("Conformance - End", frame)
        frame.fields |= error_column
        return add_errors(frame.to_frame(), row_errors)


def compile_plan(
    project: Project,
    table: Table,
    schema: pl.Schema,
    *,
    conf: Mapping[str, str],
    read_table: ReadTable,
    read_file: ReadFile,
) -> ConformancePlan:
    """Compile the rules of `table` for batches of `schema`. This reads the mapping tables, so cache the result."""
    load_mapping_table = MappingTableLoader(project, read_table, read_file).load_table
    compiler = PlanCompiler(load_mapping_table, conf, table.casts == "spark", table.audit_columns)
    plan = compiler.compile_rules(table.conformance, schema, partial(table.get_location, "conformance"))
    for index, control in enumerate(table.controls):
        with add_error_location(table.get_location("controls", index, "column")):
            try:
                get_measured_column(control, NestedFrame(pl.DataFrame(schema=schema)))
            except DefinitionError:
                get_measured_column(control, NestedFrame(pl.DataFrame(schema=plan.schema)))
    return plan


@dataclass(frozen=True)
class PlanCompiler:
    """Binds each rule to its columns by applying the preceding rules to an empty frame."""

    load_mapping_table: Callable[[MappingRule], MappingTable]
    conf: Mapping[str, str]
    spark: bool
    reserved_names: Collection[str] = (ERR_COL,)

    def compile_rules(
        self, rules: Sequence[ConformanceRule], schema: pl.Schema, get_location: GetLocation
    ) -> ConformancePlan:
        """Return the plan for `rules` on `schema`, or raise one `DefinitionError` for all invalid rules."""
        frame = NestedFrame(pl.DataFrame(schema=schema))
        _pop_error_column(frame)
        steps = []
        problems: list[Problem] = []
        failed_outputs: set[str] = set()
        for index, rule in enumerate(rules):
            inputs = (rule.column,) if isinstance(rule, Drop) else rule.input_columns
            if all(map(frame.find_null_typed_parent, rule.output_columns or inputs)):
                continue  # the enclosing column has no values to conform
            step = None
            # A rule that depends on an invalid rule is not reported as well.
            if not any(
                is_within_path(name, output) for name in (*inputs, *rule.output_columns) for output in failed_outputs
            ):
                with collect_problems(problems), add_error_location(get_location(index)):
                    step = self._compile_rule(rule, frame, partial(get_location, index))
            if step is None:
                failed_outputs.update(rule.output_columns)
                continue
            step.apply(frame)
            checkpoint = f"Conformance ({index}) - {(rule.output_columns or inputs)[-1]}"
            steps.append((step, checkpoint if rule.control_measure else None))
        if problems:
            raise DefinitionError(*dict.fromkeys(problems))
        return ConformancePlan(tuple(steps), pl.Schema({**frame.to_frame().schema, ERR_COL: ERR_COL_TYPE}))

    def _compile_rule(self, rule: ConformanceRule, frame: NestedFrame, get_location: GetLocation) -> Step:
        if isinstance(rule, Drop):
            with add_error_location(get_location("column")):
                return _build_drop_step(frame, frame.resolve_path(rule.column))
        with add_error_location(get_location("outputs" if isinstance(rule, MappingRule) else "output")):
            outputs = self._resolve_outputs(rule.output_columns, frame)
        with add_error_location(get_location(_INPUT_FIELDS.get(rule.rule, "input"))):
            inputs = tuple(_resolve_input(frame, name, outputs[0]) for name in rule.input_columns)
        columns = [frame.get_values(path).alias(".".join(path)) for path in inputs]
        if isinstance(rule, MappingRule):
            with add_error_location(get_location("table")):
                table = self.load_mapping_table(rule)
            operation = build_mapping_operation(rule, columns, table, get_location, self.spark)
        else:
            operation = build_operation(rule, [column.dtype for column in columns], get_location, self.conf, self.spark)
        return DeriveStep(inputs, outputs, operation)

    def _resolve_outputs(self, names: Sequence[str], frame: NestedFrame) -> tuple[ColumnPath, ...]:
        used_names = {name.lower() for name in self.reserved_names}
        for name in names:
            if name.lower() in used_names:
                raise DefinitionError(f"'{name}' is reserved for an audit column or another output.", hint="Rename it.")
            used_names.add(name.lower())
        paths = tuple(map(frame.resolve_new_path, names))
        if len({frame.get_parent_struct(path).array_scope for path in paths}) > 1:
            raise DefinitionError("the outputs of a rule must be in the same array.", hint="Use one rule per array.")
        return paths


def _resolve_input(frame: NestedFrame, name: str, output: ColumnPath) -> ColumnPath:
    path = frame.find_null_typed_parent(name)
    if not path or frame.get_values(path).dtype != pl.Null:
        path = frame.resolve_path(name)
    parent = frame.get_parent_struct(path)
    if not frame.get_parent_struct(output).can_broadcast_from(parent):
        array = ".".join(parent.array_scope.path)
        raise DefinitionError(
            f"'{name}' has a value for each element of '{array}'.",
            hint=f"Put the output inside that array too, as in '{array}.{output[-1]}'.",
        )
    return path


def _build_drop_step(frame: NestedFrame, path: ColumnPath) -> DropStep:
    if len(frame.get_parent_struct(path).fields) == 1 and len(path) > 1:
        hint = f"Drop '{'.'.join(path[:-1])}'."
        raise DefinitionError(f"'{'.'.join(path)}' is the only field of its struct.", hint=hint)
    return DropStep(path)


def _pop_error_column(frame: NestedFrame) -> dict[str, pl.Series | NestedFrame]:
    """Remove `errCol` from `frame`, so that no rule can read or drop it, and return it."""
    return {name: frame.fields.pop(name) for name in list(frame.fields) if name.lower() == ERR_COL.lower()}
