"""Applies a `filter` to the rows of a mapping table."""

import operator
from functools import reduce
from typing import TYPE_CHECKING, Any

import polars as pl

from etlcraft_dagster.casting import cast_to_string, find_new_nulls, flatten_lists
from etlcraft_dagster.casting.cast import cast_series, parse_constant, truncate_to_microseconds
from etlcraft_dagster.casting.dtypes import TIMESTAMP, find_supertype, format_type_name, normalize_dtype
from etlcraft_dagster.config.models.mapping_table import Filter
from etlcraft_dagster.conformance.nested_frame import NestedFrame
from etlcraft_dagster.errors import DefinitionError, summarize_error

if TYPE_CHECKING:  # sqlglot is slow to import, so only a SQL filter imports it
    from sqlglot import exp

_WIDE_DECIMAL = pl.Decimal(38, 18)
_COMPARISONS = {
    "eq": pl.Series.eq,
    "neq": pl.Series.ne,
    "lt": pl.Series.lt,
    "lte": pl.Series.le,
    "gt": pl.Series.gt,
    "gte": pl.Series.ge,
    "nullsafeeq": pl.Series.eq_missing,
    "nullsafeneq": pl.Series.ne_missing,
}


def apply_filter(rows: pl.DataFrame, condition: Filter) -> pl.DataFrame:
    """Return the `rows` that satisfy `condition`, which is SQL or the allowed values by column."""
    frame = NestedFrame(rows)
    if isinstance(condition, dict):
        return rows.filter(*(_match_values(get_mapping_column(frame, name), condition[name]) for name in condition))

    from etlcraft_dagster.sql.parser import parse_query

    clauses = {name: clause for name, clause in parse_query(f"SELECT 1 WHERE {condition}").tree.args.items() if clause}
    if clauses.keys() != {"expressions", "where"} or clauses["where"].this.find(type(clauses["where"].parent)):
        raise DefinitionError("the filter must be one condition on the mapping table's own columns.")
    try:
        return rows.filter(_evaluate_condition(clauses["where"].this, frame))
    except RecursionError:
        raise DefinitionError("the filter is nested too deeply.", hint="Use IN for a list of values.") from None
    except (pl.exceptions.PolarsError, NotImplementedError) as error:
        hint = "Fix it, or declare the types of its columns in the mapping table's YAML."
        raise DefinitionError(
            f"the filter cannot be applied: {summarize_error(error).rstrip('.')}.", hint=hint
        ) from None


def get_mapping_column(frame: NestedFrame, name: str) -> pl.Series:
    """Return the column or struct field `name` of the mapping table `frame`, named by its full path."""
    try:
        path = frame.resolve_normalized_path(name)
    except DefinitionError as error:
        raise DefinitionError(
            f"in the mapping table, {error.problems[0].message}", hint=error.problems[0].hint
        ) from None
    if frame.get_parent_struct(path).array_scope is not frame:
        raise DefinitionError(f"the mapping column '{name}' is inside an array.", hint="Use a column outside arrays.")
    return frame.get_values(path).alias(".".join(path))


def _match_values(column: pl.Series, raw_value: Any) -> pl.Series:
    allowed = parse_constant(raw_value if isinstance(raw_value, list) else [raw_value], pl.List(column.dtype))
    return column.cast(flatten_lists(allowed).dtype).is_in(allowed, nulls_equal=True)


def _evaluate_condition(node: "exp.Expr", frame: NestedFrame) -> pl.Series:
    values = _evaluate_node(node, frame)
    if values.dtype not in (pl.Boolean, pl.String, pl.Null):
        raise DefinitionError(f"'{node.sql()}' in the filter is not a condition.", hint="Compare it with a value.")
    return _cast_operand(values, pl.Boolean())


def _evaluate_node(node: "exp.Expr", frame: NestedFrame) -> pl.Series:
    """Evaluate `node`. Comparisons bypass `pl.sql_expr`, which does not parse a string as the other operand's type."""
    from sqlglot import exp

    def compare_with(comparison: str, other: exp.Expr) -> pl.Series:
        return _COMPARISONS[comparison](
            *_unify_operands(_evaluate_node(node.this, frame), _evaluate_node(other, frame))
        )

    match node:
        case exp.Paren():
            return _evaluate_node(node.this, frame)
        case exp.Not():
            return ~_evaluate_condition(node.this, frame)
        case exp.And() | exp.Or():
            operands = (_evaluate_condition(operand, frame) for operand in node.flatten())
            return reduce(operator.and_ if isinstance(node, exp.And) else operator.or_, operands)
        case exp.In() if node.expressions:
            return reduce(operator.or_, (compare_with("eq", item) for item in node.expressions))
        case exp.Between():
            return compare_with("gte", node.args["low"]) & compare_with("lte", node.args["high"])
        case exp.Is() if isinstance(node.expression, exp.Boolean):
            return compare_with("nullsafeeq", node.expression)
        case exp.Binary() if node.key in _COMPARISONS:
            return compare_with(node.key, node.expression)
        case exp.Column():
            return get_mapping_column(frame, ".".join(part.name for part in node.parts))
        case exp.Cast() if node.this.is_string and node.to.is_type(*exp.DataType.TEMPORAL_TYPES):
            constant = parse_constant(node.this.name, pl.Date() if node.to.is_type("date") else TIMESTAMP)
            return constant.new_from_index(0, frame.height)

    columns: dict[str, pl.Series] = {}

    def bind_column(child: exp.Expr) -> exp.Expr:
        if not isinstance(child, exp.Column):
            return child
        columns[name := f"c{len(columns)}"] = _evaluate_node(child, frame)
        return exp.column(name)

    expression = pl.sql_expr(node.transform(bind_column).sql("duckdb"))
    return pl.DataFrame(columns or None, height=frame.height).with_columns(value=expression)["value"].alias(node.sql())


def _unify_operands(*operands: pl.Series) -> list[pl.Series]:
    dtypes = [normalize_dtype(operand.dtype) for operand in operands if format_type_name(operand.dtype) != "string"]
    dtype = find_supertype(*dtypes) if dtypes else pl.String()
    if dtype is None:
        description = " with ".join(f"{operand.name} ({format_type_name(operand.dtype)})" for operand in operands)
        raise DefinitionError(f"the filter compares {description}.", hint="Compare values of one type.")
    if pl.Float32 in dtypes and any(operand_type.is_decimal() for operand_type in dtypes):
        dtype = pl.Float32()  # widening would make the float 0.1 differ from the literal 0.1
    elif len(dtypes) == 1 and dtype.is_numeric() and not dtype.is_float():
        dtype = _WIDE_DECIMAL
    dtype = pl.String() if dtype == pl.Null else dtype
    return [_cast_operand(truncate_to_microseconds(operand), dtype) for operand in operands]


def _cast_operand(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    result = cast_series(values, dtype, spark=dtype.is_float() and values.dtype.is_decimal())
    if len(invalid := cast_to_string(values.filter(find_new_nulls(values, result)))):
        expected = "number" if dtype == _WIDE_DECIMAL else format_type_name(dtype)
        message = f"the filter needs a {expected} where {values.name} is '{invalid[0]}'."
        raise DefinitionError(message, hint="Compare it with a string.")
    return result
