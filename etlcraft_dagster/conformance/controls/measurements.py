"""Measures controls at checkpoints, and compares them with the control file and between checkpoints."""

from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple, get_args

import polars as pl

from etlcraft_dagster.casting import format_type_name, normalize_dtype
from etlcraft_dagster.config.models.conformance_rule import Control, ControlType
from etlcraft_dagster.conformance.controls.aggregates import Aggregate, Sum, compute_aggregate
from etlcraft_dagster.conformance.controls.info_file import ControlFile, Measure
from etlcraft_dagster.conformance.nested_frame import NestedFrame
from etlcraft_dagster.errors import DataError, DefinitionError, Problem

_CONTROL_TYPES: tuple[str, ...] = get_args(ControlType)
_NOT_MEASURED = "N/A"


class _Control(NamedTuple):
    name: str
    type: str
    column: str
    expected: str | None = None


class ControlMeasurements:
    """The aggregates of a table's `controls` and of one `control_file`, over all batches that they describe."""

    def __init__(self, controls: Iterable[Control] = (), control_file: ControlFile | None = None) -> None:
        self._file_name = control_file.display_name if control_file else ""
        self._first_order = control_file.last_order + 1 if control_file else 1
        self._controls = [
            _Control(
                item.control_name, _normalize_control_type(item.control_type), item.control_col, item.control_value
            )
            for item in (control_file.controls if control_file else ())
        ] + [_Control(control.name, control.type, control.column) for control in controls]
        self._checkpoints: dict[str, dict[_Control, Aggregate]] = {}
        self._last_updates: dict[_Control, tuple[Aggregate | None, pl.Series, Aggregate]] = {}

    def __bool__(self) -> bool:
        return bool(self._controls)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_last_updates": {}}

    @property
    def warnings(self) -> list[str]:
        if self._file_name and all(control.expected is None for control in self._controls):
            return [str(Problem("the last checkpoint has no controls, so no total was checked.", self._file_name))]
        hint = f"It was not checked. Known types: {', '.join(_CONTROL_TYPES)}."
        return [
            str(Problem(f"the control '{control.name}' has the unknown type '{control.type}'.", self._file_name, hint))
            for control in self._controls
            if control.type not in _CONTROL_TYPES
        ]

    def measure_batch(self, checkpoint: str, batch: pl.DataFrame | NestedFrame) -> None:
        """Add `batch` to the aggregates of `checkpoint`, skipping controls whose column it lacks, as after a drop."""
        frame = batch if isinstance(batch, NestedFrame) else NestedFrame(batch)
        aggregates = self._checkpoints.setdefault(checkpoint, {})
        for control in dict.fromkeys(self._controls):
            previous = aggregates.get(control)
            if control.type == "count":
                aggregates[control] = _add_aggregates(previous, Sum(Fraction(frame.height), frame.height))
            elif control.type in _CONTROL_TYPES:
                try:
                    values = get_measured_column(control, frame)
                except DefinitionError as error:
                    if control.expected is not None and checkpoint == next(iter(self._checkpoints)):
                        raise DataError(f"control '{control.name}': {error}", location=self._file_name) from None
                    continue
                # Series are immutable, so checkpoints that measured the same objects can share an aggregate.
                update = self._last_updates.get(control)
                if not update or update[0] is not previous or update[1] is not values:
                    total = _add_aggregates(previous, compute_aggregate(control.type, values))
                    update = self._last_updates[control] = previous, values, total
                aggregates[control] = update[2]

    def merge(self, other: "ControlMeasurements") -> None:
        """Add the aggregates of `other`, which measured other batches for the same controls."""
        for checkpoint, other_aggregates in other._checkpoints.items():
            aggregates = self._checkpoints.setdefault(checkpoint, {})
            for control, aggregate in other_aggregates.items():
                aggregates[control] = _add_aggregates(aggregates.get(control), aggregate)

    def list_measures(self) -> list[Measure]:
        """Return the value of each control at each checkpoint."""
        return [
            Measure(checkpoint, order, *control[:3], str(aggregates.get(control, _NOT_MEASURED)), control.expected)
            for order, (checkpoint, aggregates) in enumerate(self._checkpoints.items(), start=self._first_order)
            for control in self._controls
            if control in aggregates or control.type not in _CONTROL_TYPES
        ]

    def verify_totals(self, read_raw_batches: Callable[[], Iterable[pl.DataFrame]] = tuple) -> None:
        """Raise `DataError` if a control differs from its expected value or changes between checkpoints.

        A producer may have hashed `12.5` as it is in the file, while a declared decimal is hashed as `12.50`. A
        mismatching `hashCrc32` is therefore computed again on `read_raw_batches()`, the rows without declared types.
        """
        problems = (next(self._find_mismatches(control, read_raw_batches), None) for control in self._controls)
        if mismatches := [problem for problem in problems if problem]:
            raise DataError(*mismatches)

    def _find_mismatches(
        self, control: _Control, read_raw_batches: Callable[[], Iterable[pl.DataFrame]]
    ) -> Iterator[Problem]:
        measured = {name: values[control] for name, values in self._checkpoints.items() if control in values}
        if not measured:
            return
        subject = f"the control '{control.name}' ({control.type} of {control.column})"
        first_checkpoint, first = next(iter(measured.items()))
        if control.expected is not None and not first.matches_expected(control.expected):
            batches = read_raw_batches() if control.type == "hashCrc32" else ()
            columns = (get_measured_column(control, NestedFrame(batch)) for batch in batches)
            actual = reduce(_add_aggregates, (compute_aggregate(control.type, raw) for raw in columns), None) or first
            if not actual.matches_expected(control.expected):
                values = f"should be {control.expected or 'empty'}, but is {str(actual) or 'empty'}"
                hint = "Request the data and its control file again."
                yield Problem(f"{subject} {values} at '{first_checkpoint}'.", self._file_name, hint)
            for checkpoint in measured:
                self._checkpoints[checkpoint][control] = actual  # the audit rows report the producer's form
        for checkpoint, aggregate in measured.items():
            if aggregate is not first and str(aggregate) != str(first) and not aggregate.matches_expected(str(first)):
                hint = f"A rule replaces '{control.column}'; give its output another name."
                yield Problem(
                    f"{subject} was {first} at '{first_checkpoint}', but is {aggregate} at '{checkpoint}'.", hint=hint
                )


def get_measured_column(control: Control | _Control, frame: NestedFrame) -> pl.Series:
    """Return the column of `frame` that `control` measures, or raise `DefinitionError` if it cannot be measured."""
    if control.type == "count":
        return pl.Series()
    values = frame.get_values(frame.resolve_normalized_path(control.column))
    dtype = normalize_dtype(values.dtype)
    if control.type.endswith("Total") and not dtype.is_numeric() and dtype not in (pl.String, pl.Null):
        raise DefinitionError(
            f"'{control.column}' ({format_type_name(dtype)}) cannot be summed.", hint="Use hashCrc32."
        )
    return values


def _normalize_control_type(raw_type: str) -> str:
    """Return the current name of `raw_type`, which older files write as in `controlType.Count`."""
    return next((name for name in _CONTROL_TYPES if name.lower() == raw_type.rpartition(".")[2].lower()), raw_type)


def _add_aggregates(total: Any, aggregate: Aggregate) -> Aggregate:
    return aggregate if total is None else total + aggregate
