"""The `mapping` rule: validates and indexes a mapping table once, then looks up each batch in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from etlcraft_dagster.casting import ErrorKind, build_positional_frame, cast_to_string, find_new_nulls, mask_values
from etlcraft_dagster.casting.cast import cast_series, parse_constant, truncate_to_microseconds
from etlcraft_dagster.casting.dtypes import NANOSECONDS, TIMESTAMP, find_supertype, format_type_name, normalize_dtype
from etlcraft_dagster.config.audit_columns import AUDIT_COLUMNS
from etlcraft_dagster.config.models.conformance_rule import MappingRule
from etlcraft_dagster.config.models.mapping_table import WILDCARD_COLUMN
from etlcraft_dagster.conformance.mapping.filters import apply_filter, get_mapping_column
from etlcraft_dagster.conformance.mapping.index import KeyIndex, RangeIndex
from etlcraft_dagster.conformance.mapping.loader import MappingTable
from etlcraft_dagster.conformance.nested_frame import NestedFrame
from etlcraft_dagster.conformance.steps import GetLocation, Operation, OperationResult
from etlcraft_dagster.errors import DefinitionError, add_error_location

_MAX_LISTED_KEYS = 5
_LOCALIZED_TYPES = (pl.Int16, pl.Int32, pl.Int64, pl.Float32, pl.Float64, pl.Decimal, pl.Date, TIMESTAMP)
_KEY_COLUMNS = pl.col("^key.*$")


@dataclass(frozen=True)
class _Lookup:
    key_types: tuple[pl.DataType, ...]
    key_index: KeyIndex | None
    range_index: RangeIndex | None
    outputs: tuple[pl.Series, ...]
    """The output columns of the mapping table, each with its default appended."""
    is_required: bool

    def __call__(self, *inputs: pl.Series) -> OperationResult:
        default_index = len(self.outputs[0]) - 1
        if self.key_index:
            keys = [cast_series(values, dtype) for values, dtype in zip(inputs, self.key_types, strict=False)]
            matches = self.key_index.find_indices(build_positional_frame(keys))
            for values, key in zip(inputs, keys, strict=False):
                if key.null_count() > values.null_count():
                    matches = mask_values(matches, ~find_new_nulls(values, key))  # a failed cast is not a null key
        else:
            matches = pl.Series([0 if default_index else None], dtype=pl.UInt32)
        if self.range_index:
            timestamps = cast_series(truncate_to_microseconds(inputs[-1]), TIMESTAMP)
            matches = self.range_index.find_indices(matches, timestamps)
        indices = matches.fill_null(default_index)
        outputs = [values.gather(indices) for values in self.outputs]
        return OperationResult(outputs, matches.is_null() if self.is_required else None)


def build_mapping_operation(
    rule: MappingRule, inputs: Sequence[pl.Series], table: MappingTable, get_location: GetLocation, spark: bool
) -> Operation:
    """Return the lookup of `rule` in `table`. `inputs` are the rule's source columns, named by their full paths."""
    rows = _normalize_localized_keys(rule, inputs, table, get_location)
    if table.filter and rule.table_filter:
        with add_error_location(table.get_location("filter")):
            rows = apply_filter(rows, table.filter)
    if rule.filter:
        with add_error_location(get_location("filter")):
            rows = apply_filter(rows, rule.filter)
    frame = NestedFrame(rows)
    with add_error_location(get_location("join")):
        join_columns = [get_mapping_column(frame, name) for _, name in rule.join_columns]
        keys = list(map(_cast_mapping_key, join_columns, inputs))
    with add_error_location(get_location("outputs")):
        outputs = [get_mapping_column(frame, name) for name in rule.outputs.values()]
    name_pairs = tuple((column.name, source.name) for column, source in zip(join_columns, inputs, strict=False))

    # One entry per mapping row that can match: its index, its keys and its range.
    entries = pl.select(row=pl.int_range(rows.height)).hstack([key.alias(f"key{i}") for i, key in enumerate(keys)])
    can_match = [
        key.is_not_null() | (raw.is_null() & rule.null_safe) for raw, key in zip(join_columns, keys, strict=True)
    ]
    if rule.as_of:
        with add_error_location(get_location("as_of")):
            join_columns += [get_mapping_column(frame, name) for name in (rule.as_of.start, rule.as_of.end)]
            entries = entries.hstack(_build_ranges(inputs[-1], *join_columns[-2:]))
        can_match.append(entries["start"] < entries["end"])
    ignored_names = {*AUDIT_COLUMNS, *(column.name for column in join_columns)}
    value_columns = [*outputs, *(column for column in rows if column.name not in ignored_names)]
    entries = _remove_duplicates(entries.filter(True, *can_match), value_columns)
    entries, distinct_keys, range_index = _index_entries(rule, entries)

    values = tuple(_append_default(output.gather(entries["row"]), table, spark) for output in outputs)
    key_index = KeyIndex(distinct_keys.get_columns()) if keys else None
    lookup = _Lookup(tuple(key.dtype for key in keys), key_index, range_index, values, rule.required)
    return Operation(lookup, ErrorKind.MAPPING_MISS, name_pairs)


def _normalize_localized_keys(
    rule: MappingRule, inputs: Sequence[pl.Series], table: MappingTable, get_location: GetLocation
) -> pl.DataFrame:
    """Return the rows of `table`, with keys and dates such as 1.234,5 and 25.03.2026 in the format that casts parse."""
    rows = table.rows
    groups = [
        ("join", [name], normalize_dtype(key.dtype)) for (_, name), key in zip(rule.join_columns, inputs, strict=False)
    ]
    if rule.as_of:  # parsed together, because either column may determine the order of day and month
        groups.append(("as_of", [rule.as_of.start, rule.as_of.end], TIMESTAMP))
    for field, names, dtype in groups:
        with add_error_location(get_location(field)):
            columns = [get_mapping_column(NestedFrame(rows), name) for name in names]
        columns = [column for column in columns if column.dtype == pl.String and dtype in _LOCALIZED_TYPES]
        is_localized = any(find_new_nulls(column, cast_series(column, dtype)).any() for column in columns)
        if is_localized and (typed := table.read_typed([column.name for column in columns], dtype)) is not None:
            rows = rows.with_columns(cast_to_string(typed[column.name]).fill_null(column) for column in columns)
    return rows


def _index_entries(rule: MappingRule, entries: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame, RangeIndex | None]:
    """Return `entries` in lookup order, their distinct keys and, for `as_of`, their ranges. Reject ambiguous keys."""
    keys = entries.select(_KEY_COLUMNS)
    if not rule.as_of:
        _reject_conflicts(
            rule, entries.filter(keys.is_duplicated()) if rule.join_columns else entries[1:], "differing rows"
        )
        return entries, keys, None
    entries = entries.sort(*keys.columns, "start")
    key_indices = entries.with_columns(index=pl.struct(_KEY_COLUMNS).rle_id() if rule.join_columns else 0)["index"]
    is_overlap = (key_indices == key_indices.shift()) & (entries["start"] < entries["end"].shift())
    _reject_conflicts(rule, entries.filter(is_overlap), "rows whose dates overlap")
    distinct_keys = entries.filter(key_indices.is_first_distinct()).select(_KEY_COLUMNS)
    return entries, distinct_keys, RangeIndex(key_indices, entries["start"], entries["end"])


def _cast_mapping_key(mapping_key: pl.Series, source_key: pl.Series) -> pl.Series:
    """Cast `mapping_key` to the comparison type, with null where no value of `source_key`'s type can equal it."""
    if mapping_key.dtype == source_key.dtype == NANOSECONDS:
        return mapping_key
    mapping_type, source_type = normalize_dtype(mapping_key.dtype), normalize_dtype(source_key.dtype)
    dtype, is_comparable = (
        source_type,
        mapping_type == pl.String or find_supertype(mapping_type, source_type) is not None,
    )
    if source_type in (pl.String, pl.Null):
        dtype, is_comparable = pl.String() if mapping_type == pl.Null else mapping_type, True
    if not is_comparable or (mapping_type != source_type and (dtype.is_nested() or dtype == pl.Duration)):
        raise DefinitionError(
            f"the source column '{source_key.name}' ({format_type_name(source_type)}) can never equal "
            f"the mapping column '{mapping_key.name}' ({format_type_name(mapping_type)}).",
            hint="Cast the source column first, or join other columns.",
        )
    key = cast_series(mapping_key, dtype)
    if mapping_type in (dtype, pl.String, pl.Null):
        return key
    return mask_values(key, cast_series(key, mapping_type) == cast_series(mapping_key, mapping_type))


def _build_ranges(source_column: pl.Series, start: pl.Series, end: pl.Series) -> pl.DataFrame:
    """Return `start` and `end` in microseconds, with an unbounded side as the minimum or maximum integer."""
    for column in (source_column, start, end):
        if normalize_dtype(column.dtype) not in (pl.Date, TIMESTAMP, pl.String, pl.Null):
            type_name = format_type_name(column.dtype)
            raise DefinitionError(f"'as_of' compares dates, but '{column.name}' has the type {type_name}.")
    bounds = {}
    for name, column, unbounded in (("start", start, -(2**63)), ("end", end, 2**63 - 1)):
        timestamps = cast_series(truncate_to_microseconds(column), TIMESTAMP)
        # A date fails this cast only if it is a database's infinity, which is unbounded too.
        if normalize_dtype(column.dtype) == pl.String and len(
            invalid := column.filter(find_new_nulls(column, timestamps))
        ):
            raise DefinitionError(
                f"'{invalid[0]}' in the mapping column '{column.name}' is not a valid date.",
                hint="Write it as 2024-12-31, or set its 'format' under 'columns' in the mapping table's YAML.",
            )
        bounds[name] = timestamps.to_physical().fill_null(unbounded)
    if (is_reversed := bounds["start"] > bounds["end"]).any():
        first, last = (cast_to_string(column.filter(is_reversed))[0] for column in (start, end))
        raise DefinitionError(f"the mapping table has a range from {first} to {last}, which ends before it starts.")
    return pl.DataFrame(bounds)


def _remove_duplicates(entries: pl.DataFrame, value_columns: Sequence[pl.Series]) -> pl.DataFrame:
    """Keep the first of the `entries` that have the same keys, range and `value_columns`."""
    keys = entries.drop("row")
    if keys.width and not keys.is_duplicated().any():
        return entries
    columns = (*keys, *(column.gather(entries["row"]) for column in value_columns))
    return entries.filter(build_positional_frame(columns).to_struct().is_first_distinct())


def _reject_conflicts(rule: MappingRule, conflicts: pl.DataFrame, description: str) -> None:
    if not conflicts.height:
        return
    keys = conflicts.select(_KEY_COLUMNS).unique(maintain_order=True)
    conditions = [
        [f"{name} = {'null' if value is None else repr(value)}" for value in cast_to_string(key.head(_MAX_LISTED_KEYS))]
        for (_, name), key in zip(rule.join_columns, keys, strict=True)
    ]
    key_list = "; ".join(map(", ".join, zip(*conditions, strict=True))) or "an empty 'join'"
    if keys.height > _MAX_LISTED_KEYS:
        key_list += f"; and {keys.height - _MAX_LISTED_KEYS:,} more keys"
    hint = "Keep one row for each key, add a column to 'join', or select the rows with 'filter'."
    raise DefinitionError(f"the mapping table '{rule.table}' has {description} for {key_list}.", hint=hint)


def _append_default(values: pl.Series, table: MappingTable, spark: bool) -> pl.Series:
    frame, default_key = NestedFrame(table.rows.clear()), WILDCARD_COLUMN
    for name in table.defaults.keys() - {WILDCARD_COLUMN}:
        with add_error_location(table.get_location("defaults", name)):
            default_key = name if get_mapping_column(frame, name).name == values.name else default_key
    try:
        default = parse_constant(table.defaults.get(default_key), values.dtype, spark=spark)
    except DefinitionError as error:
        problem = error.problems[0].add_location(table.get_location("defaults", default_key))
        raise DefinitionError(replace(problem, message=f"the default for '{values.name}': {problem.message}")) from None
    return pl.concat([values.cast(default.dtype), default], rechunk=True)
