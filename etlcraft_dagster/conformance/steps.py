"""Rules bound to column paths. Every rule reads inputs, writes outputs and reports errors through a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from etlcraft_dagster.casting import ErrorKind, RowErrors, build_positional_frame
from etlcraft_dagster.conformance.nested_frame import ColumnPath, NestedFrame

type GetLocation = Callable[..., str]
"""Returns `file:line` for the keys and indices that lead to a YAML field."""


class OperationResult(NamedTuple):
    outputs: Sequence[pl.Series]
    """Each has one value per input value, or a single value to broadcast."""
    error_mask: pl.Series | None = None


@dataclass(frozen=True)
class Operation:
    """A rule's computation on flat series, and the error that it reports."""

    compute: Callable[..., OperationResult]
    error_type: ErrorKind = ErrorKind.CAST
    mappings: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class DeriveStep:
    inputs: tuple[ColumnPath, ...]
    outputs: tuple[ColumnPath, ...]
    operation: Operation

    def apply(self, frame: NestedFrame) -> RowErrors | None:
        """Add the outputs to `frame`, and return the errors, if any."""
        parent = frame.get_parent_struct(self.outputs[0])
        inputs = [
            parent.broadcast_values(frame.get_values(path), frame.get_parent_struct(path)) for path in self.inputs
        ]
        outputs, error_mask = self.operation.compute(*inputs)
        for path, values in zip(self.outputs, outputs, strict=True):
            if self.operation.error_type is ErrorKind.MAPPING_MISS:
                frame.get_parent_struct(path).fill_null_structs()  # Enceladus does this for mappings only
            frame.get_parent_struct(path).add_field(path[-1], values)
        if error_mask is None or not error_mask.any():
            return None
        if len(error_mask) != parent.height:
            error_mask = error_mask.new_from_index(0, parent.height)
        indices = (error_mask if parent.validity is None else error_mask & parent.validity).arg_true()
        errors = build_positional_frame([parent.get_row_indices(indices), *(values[indices] for values in inputs)])
        if parent.array_scope.parent:
            errors = errors.unique(maintain_order=True)  # a row's elements with equal invalid values share one entry
        row_indices, *raw_values = errors
        names = ",".join(".".join(path) for path in self.outputs)
        return RowErrors(self.operation.error_type, names, row_indices, raw_values, self.operation.mappings)


@dataclass(frozen=True)
class DropStep:
    column: ColumnPath

    def apply(self, frame: NestedFrame) -> None:
        del frame.get_parent_struct(self.column).fields[self.column[-1]]


Step = DeriveStep | DropStep
