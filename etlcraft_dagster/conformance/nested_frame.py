"""Gives rules flat access to fields inside structs and arrays.

A nested column is unpacked, without copying, into one flat series per field, with one value per array element.
A rule therefore costs the same at any depth. Packing restores the original arrays around the fields.
"""

import polars as pl

from etlcraft_dagster.casting import build_lists, flatten_lists, format_type_name, get_parent_indices, mask_values
from etlcraft_dagster.errors import DefinitionError, suggest_name
from etlcraft_dagster.sql.identifiers import find_column_name, normalize_column_name

type ColumnPath = tuple[str, ...]
"""A column's name at each depth, in the letter case of the data."""


class NestedFrame:
    """The rows of a batch, or all structs at one path inside those rows."""

    def __init__(self, frame: pl.DataFrame, parent: "NestedFrame | None" = None, path: ColumnPath = ()) -> None:
        # The series are unnamed because Polars treats a name such as ^a$ as a regular expression.
        self.fields: dict[str, pl.Series | NestedFrame] = {column.name: column.alias("") for column in frame}
        self.height, self.parent, self.path = frame.height, parent, path
        self.validity: pl.Series | None = None
        """False where the struct is null, or None if no struct is null."""
        self._array_lengths: list[pl.Series] = []
        """The lengths of the arrays between `parent` and these structs, outermost first."""

    @property
    def array_scope(self) -> "NestedFrame":
        """The frame of the innermost enclosing array's elements, or the root frame outside any array."""
        return self.parent.array_scope if self.parent and not self._array_lengths else self

    def resolve_path(self, name: str) -> ColumnPath:
        """Return the path of the existing column with the dotted `name`, ignoring case."""
        parent, remainder = self._descend_path(name)
        if field_name := find_column_name(remainder, parent.fields):
            return (*parent.path, field_name)
        known_names = (".".join((*parent.path, field_name)) for field_name in parent.fields)
        raise DefinitionError(f"there is no column '{name}'.", hint=suggest_name(name, known_names))

    def resolve_normalized_path(self, name: str) -> ColumnPath:
        """Like `resolve_path`, but also ignore spaces, hyphens and underscores, which vary between file headers."""
        matches = [field for field in self.fields if normalize_column_name(field) == normalize_column_name(name)]
        return self.resolve_path(matches[0] if len(matches) == 1 else name)

    def resolve_new_path(self, name: str) -> ColumnPath:
        """Return the path of a new column with the dotted `name`."""
        parent, remainder = self._descend_path(name)
        if find_column_name(remainder, parent.fields):
            raise DefinitionError(
                f"the column '{name}' already exists.", hint="No rule overwrites one; use a new name."
            )
        prefix, dot, _ = remainder.rpartition(".")
        if dot and not any(field.lower().startswith(f"{prefix.lower()}.") for field in parent.fields):
            path = self.resolve_path(".".join((*parent.path, prefix)))
            column = f"'{'.'.join(path)}' ({format_type_name(self.get_values(path).dtype)})"
            raise DefinitionError(f"{column} has no fields, so it cannot contain '{name}'.", hint="Remove the dot.")
        if not remainder:
            raise DefinitionError(f"'{name}' ends in a dot.", hint="Add the new field's name.")
        return (*parent.path, remainder)

    def find_null_typed_parent(self, name: str) -> ColumnPath | None:
        """Return the path of the column that encloses `name` if it is null-typed, as an always empty JSON array is."""
        parent, remainder = self._descend_path(name)
        if "." not in remainder or find_column_name(remainder, parent.fields):
            return None
        field = find_column_name(remainder.partition(".")[0], parent.fields)
        return (*parent.path, field) if field and _get_element_type(parent.fields[field]) == pl.Null else None

    def get_parent_struct(self, path: ColumnPath) -> "NestedFrame":
        """Return the frame that has the column at `path` as a field."""
        return self._unpack_field(path[0]).get_parent_struct(path[1:]) if len(path) > 1 else self

    def get_values(self, path: ColumnPath) -> pl.Series:
        """Return the column at `path`, with one value per parent struct."""
        field = self.get_parent_struct(path).fields[path[-1]]
        return field if isinstance(field, pl.Series) else field._pack_fields()

    def can_broadcast_from(self, other: "NestedFrame") -> bool:
        """Return whether each of these structs belongs to exactly one struct of `other`."""
        return self.array_scope is other.array_scope or bool(self.parent and self.parent.can_broadcast_from(other))

    def broadcast_values(self, values: pl.Series, outer: "NestedFrame") -> pl.Series:
        """Repeat `values`, which has one value per struct of `outer`, to one value per struct of this frame."""
        if self.array_scope is outer.array_scope or not self.parent:
            return values
        values = self.parent.broadcast_values(values, outer)
        for lengths in self._array_lengths:
            values = values.gather(get_parent_indices(lengths))
        return values

    def get_row_indices(self, struct_indices: pl.Series) -> pl.Series:
        """Return the index of the row that contains each struct at `struct_indices`."""
        for lengths in reversed(self._array_lengths):
            struct_indices = lengths.fill_null(0).cum_sum().search_sorted(struct_indices, side="right")
        return self.parent.get_row_indices(struct_indices) if self.parent else struct_indices

    def add_field(self, name: str, values: pl.Series) -> None:
        """Append the field `name`. One-element `values` are broadcast."""
        if len(values) != self.height:
            values = values.new_from_index(0, self.height)
        self.fields[name] = values if self.validity is None else mask_values(values, self.validity)

    def fill_null_structs(self) -> None:
        """Replace null structs with structs of nulls, in this frame and its parents up to the nearest array."""
        self.validity = None
        if self.parent and not self._array_lengths:
            self.parent.fill_null_structs()

    def to_frame(self) -> pl.DataFrame:
        return pl.DataFrame({name: self.get_values((name,)) for name in self.fields} or None, height=self.height)

    def _descend_path(self, name: str) -> tuple["NestedFrame", str]:
        """Return the deepest frame that `name` leads to, and the rest of `name`. The longest field name matches."""
        prefix = "" if find_column_name(name, self.fields) else name
        while prefix := prefix.rpartition(".")[0]:
            if (field := find_column_name(prefix, self.fields)) and _get_element_type(self.fields[field]) == pl.Struct:
                return self._unpack_field(field)._descend_path(name[len(prefix) + 1 :])
        return self, name

    def _unpack_field(self, name: str) -> "NestedFrame":
        field = self.fields[name]
        if isinstance(field, NestedFrame):
            return field
        array_lengths = []
        while isinstance(field.dtype, pl.List | pl.Array):
            lists: pl.Series = field.arr.to_list() if isinstance(field.dtype, pl.Array) else field
            array_lengths.append(lists.list.len())
            field = flatten_lists(lists)
        child = self.fields[name] = NestedFrame(field.struct.unnest(), self, (*self.path, name))
        child._array_lengths = array_lengths
        child.validity = field.is_not_null() if field.has_nulls() else None
        return child

    def _pack_fields(self) -> pl.Series:
        values = self.to_frame().to_struct()
        if self.validity is not None:
            values = mask_values(values, self.validity)
        for lengths in reversed(self._array_lengths):
            values = build_lists(values, lengths)
        return values


def _get_element_type(field: pl.Series | NestedFrame) -> object:
    """Return the dtype of `field` without its enclosing arrays."""
    dtype: object = pl.Struct if isinstance(field, NestedFrame) else field.dtype
    while isinstance(dtype, pl.List | pl.Array):
        dtype = dtype.inner
    return dtype
