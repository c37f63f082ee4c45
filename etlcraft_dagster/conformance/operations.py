"""The operation of each conformance rule on flat series. `mapping` and `expression` have their own packages."""

from collections.abc import Mapping, Sequence
from functools import partial

import polars as pl

from etlcraft_dagster.casting import ErrorKind, cast_to_string, find_new_nulls, get_format_error
from etlcraft_dagster.casting.cast import can_cast, cast_series, infer_constant_type, parse_constant
from etlcraft_dagster.casting.dtypes import find_supertype, format_type_name, get_polars_type, normalize_dtype
from etlcraft_dagster.config.models import conformance_rule as rules
from etlcraft_dagster.conformance.steps import GetLocation, Operation, OperationResult
from etlcraft_dagster.errors import DefinitionError, add_error_location, suggest_name

_SIGNED_TYPES: dict[pl.DataType, pl.DataType] = {
    pl.UInt8(): pl.Int16(),
    pl.UInt16(): pl.Int32(),
    pl.UInt32(): pl.Int64(),
    pl.UInt64(): pl.Decimal(20, 0),
}


def build_operation(
    rule: rules.ConformanceRule,
    dtypes: Sequence[pl.DataType],
    get_location: GetLocation,
    conf: Mapping[str, str],
    spark: bool,
) -> Operation:
    """Return the operation of `rule` for inputs of `dtypes`, or raise `DefinitionError` if it does not accept them."""
    match rule:
        case rules.Casting():
            _validate_cast(rule, dtypes[0], get_location, spark)
            return Operation(partial(_cast_values, get_polars_type(rule.to), rule.format, spark))
        case rules.Coalesce():
            if (supertype := find_supertype(*dtypes)) is None:
                inputs = ", ".join(map("'{}' ({})".format, rule.inputs, map(format_type_name, dtypes)))
                raise DefinitionError(f"there is no common type for {inputs}.", hint="Cast them to one type first.")
            return Operation(partial(_coalesce_values, supertype, spark))
        case rules.Concatenation():
            return Operation(partial(_concatenate_values, rule.separator))
        case rules.Expression():
            from etlcraft_dagster.conformance.expression.evaluator import evaluate_row_expression  # imports sqlglot

            compute = partial(evaluate_row_expression, rule.sql, spark)
            with add_error_location(get_location("sql")):
                compute(*(pl.Series(dtype=dtype) for dtype in dtypes))
            return Operation(compute)
        case rules.FillNulls() | rules.Uppercase() if dtypes[0].is_nested():
            raise _build_type_error(rule, dtypes[0], "Use a field inside it, or cast it to string first.")
        case rules.FillNulls():
            with add_error_location(get_location("value")):
                return Operation(partial(_fill_nulls, parse_constant(rule.value, dtypes[0], spark=spark)))
        case rules.LiteralValue():
            with add_error_location(get_location("value")):
                constant = parse_constant(rule.value, get_polars_type(rule.type), spark=spark)
            return Operation(partial(OperationResult, [constant]))
        case rules.Negation():
            if not dtypes[0].is_numeric() and dtypes[0] not in (pl.Boolean, pl.Null):
                raise _build_type_error(rule, dtypes[0], "Declare it as a number or a boolean, or cast it first.")
            dtype = pl.Float64() if spark and dtypes[0].is_float() else normalize_dtype(dtypes[0])
            return Operation(partial(_negate_values, _SIGNED_TYPES.get(dtype, dtype)), ErrorKind.NEGATION_OVERFLOW)
        case rules.SessionConf():
            if rule.key not in conf:
                suggestion = suggest_name(rule.key, conf) if conf else ""
                hint = f"Add it to etlcraft.yaml, or run with --conf {rule.key}=VALUE. {suggestion}".rstrip()
                raise DefinitionError(f"'conf' has no '{rule.key}'.", hint=hint)
            dtype = get_polars_type(infer_constant_type(conf[rule.key]) if spark else "string")
            return Operation(partial(OperationResult, [parse_constant(conf[rule.key], dtype)]))
        case rules.SingleColumn():
            return Operation(partial(_wrap_in_struct, rule.alias))
        case _:
            assert isinstance(rule, rules.Uppercase)
            return Operation(_convert_to_uppercase)


def _build_type_error(rule: rules.ConformanceRule, dtype: pl.DataType, hint: str) -> DefinitionError:
    message = f"{rule.rule} does not accept '{rule.input_columns[0]}', whose type is {format_type_name(dtype)}."
    return DefinitionError(message, hint=hint)


def _validate_cast(rule: rules.Casting, source_type: pl.DataType, get_location: GetLocation, spark: bool) -> None:
    target_type, source_name = get_polars_type(rule.to), format_type_name(source_type)
    if not can_cast(source_type, target_type, spark=spark):
        hint = "Cast it to string first, and then cast that string."
        if can_cast(source_type, target_type, spark=True):
            hint = "Choose another type, or allow Spark's casts with 'casts: spark'."
        message = f"'{rule.input}' cannot be cast from {source_name} to {rule.to}."
        raise DefinitionError(message, location=get_location("to"), hint=hint)
    if not rule.format or source_type == pl.Null:
        return
    is_output = target_type == pl.String
    if not is_output and source_name != "string":
        message = f"'format' is for parsing strings, but '{rule.input}' has the type {source_name}."
        raise DefinitionError(message, location=get_location("format"), hint="Remove it.")
    if format_error := get_format_error(rule.format, source_type if is_output else target_type, is_output=is_output):
        raise DefinitionError(format_error, location=get_location("format"))


def _cast_values(dtype: pl.DataType, format: str | None, spark: bool, values: pl.Series) -> OperationResult:
    result = cast_series(values, dtype, format=format, spark=spark)
    return OperationResult([result], find_new_nulls(values, result))


def _coalesce_values(dtype: pl.DataType, spark: bool, *inputs: pl.Series) -> OperationResult:
    result, has_value = cast_series(inputs[0], dtype, spark=spark), inputs[0].is_not_null()
    for values in inputs[1:]:
        if has_value.all():
            break
        result = result.zip_with(has_value, cast_series(values, dtype, spark=spark))
        has_value |= values.is_not_null()
    return OperationResult([result], result.is_null() & has_value)


def _concatenate_values(separator: str, *inputs: pl.Series) -> OperationResult:
    return OperationResult([pl.select(pl.concat_str(map(cast_to_string, inputs), separator=separator)).to_series()])


def _fill_nulls(constant: pl.Series, values: pl.Series) -> OperationResult:
    return OperationResult([values.cast(constant.dtype).fill_null(pl.lit(constant).first())])


def _negate_values(dtype: pl.DataType, values: pl.Series) -> OperationResult:
    values = values.cast(dtype)
    if not dtype.is_numeric():
        return OperationResult([~values if dtype == pl.Boolean else values])
    if not dtype.is_integer():
        return OperationResult([(-values).set(values == 0, 0.0) if dtype.is_float() else -values])
    negated = pl.Series([0], dtype=dtype) - values
    is_overflow = (values < 0) & (negated < 0)  # only the minimum of `dtype` stays negative
    return OperationResult([negated.set(is_overflow, None) if is_overflow.any() else negated], is_overflow)


def _wrap_in_struct(field_name: str, values: pl.Series) -> OperationResult:
    return OperationResult([values.to_frame(field_name).to_struct()])


def _convert_to_uppercase(values: pl.Series) -> OperationResult:
    return OperationResult([cast_to_string(values).str.to_uppercase()])
