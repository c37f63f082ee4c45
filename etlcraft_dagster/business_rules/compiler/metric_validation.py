"""Validates the SQL and the columns of table-level rules before they run."""

from collections.abc import Sequence

from etlcraft_dagster.business_rules.backends.base import RuleBackend
from etlcraft_dagster.business_rules.backends.table_schema import RowKey, TableSchema
from etlcraft_dagster.business_rules.compiler import metric_queries, validation
from etlcraft_dagster.business_rules.compiler.shorthands import add_rows_in_scope
from etlcraft_dagster.business_rules.compiler.static_checks import (
    AGGREGATE_HINT,
    count_columns,
    parse_reference,
    parse_user_queries,
)
from etlcraft_dagster.config import RuleConfig
from etlcraft_dagster.config.models.business_rule import ROWS_IN_SCOPE
from etlcraft_dagster.errors import DefinitionError, Problem, add_error_location, suggest_name
from etlcraft_dagster.sql.parser import Query, parse_query


def validate_table_level_rule(
    config: RuleConfig, schema: TableSchema, backend: RuleBackend, reference_backend: RuleBackend, *, bind: bool
) -> RowKey:
    """Return the key of the flags of `config`, or raise `DefinitionError`. With `bind`, the backends check its SQL."""
    queries = parse_user_queries(config, backend.dialect)
    names = [name for query in queries.values() for name in query.tables if name.table != ROWS_IN_SCOPE]
    if unknown := [name for name in names if not backend.is_readable(name)]:
        raise DefinitionError(*(validation.describe_unknown_table(name, backend) for name in dict.fromkeys(unknown)))
    if bind and (reference := parse_reference(config, reference_backend.dialect)):
        with add_error_location("equals"):
            key_count = count_reference_keys(config, reference)
            sql = metric_queries.substitute_parameters(
                reference.sql, TableSchema(schema.name, "", {}, reference_backend.dialect), {}
            )
            _require_number(sql, key_count, reference_backend)
    if not schema.columns:
        return RowKey(schema, ())
    for name in config.shorthand_columns:
        if not schema.find_column(name):
            raise DefinitionError(f"{schema.name} has no column '{name}'.", hint=suggest_name(name, schema.columns))
    key = RowKey(schema, tuple(schema.find_column(name) or name for name in metric_queries.list_key_columns(config)))
    if config.freshness and (column := config.freshness.column) and schema.dialect != "sqlite":
        _require_timestamp(schema, column)
    if bind and not config.reads_load_log:
        _bind_measurement(config, queries, schema, backend)
    return key


def count_reference_keys(config: RuleConfig, reference: Query) -> int:
    """Return the number of columns that precede the number in `reference`. One number applies to every group."""
    return 0 if count_columns(reference.tree) == 1 else len(metric_queries.list_key_columns(config))


def _bind_measurement(config: RuleConfig, queries: dict[str, Query], schema: TableSchema, backend: RuleBackend) -> None:
    def build_sql(aggregates: Sequence[str]) -> str:
        sql = metric_queries.build_scan_sql(schema, config, (), aggregates)
        return metric_queries.substitute_parameters(sql, schema, {})

    if config.metric and config.metric.sql:
        sql = metric_queries.substitute_parameters(add_rows_in_scope(schema, queries["metric"].sql), schema, {})
        return _require_number(sql, 0, backend)
    aggregate = metric_queries.build_aggregate(schema, config)
    try:
        # With count(*), the database rejects a column outside of an aggregate.
        backend.bind_query(_select_no_rows(build_sql(["count(*)", f"abs({aggregate})" if config.metric else "0"]), 1))
    except DefinitionError as error:
        tree = parse_query(build_sql([aggregate]), schema.dialect).tree
        if problems := dict.fromkeys(validation.find_unknown_columns(tree, schema, backend)):
            raise DefinitionError(*problems) from None
        with add_error_location("where"):
            backend.bind_query(_select_no_rows(build_sql(["count(*)"]), 0))
        if "GROUP BY" not in str(error):
            _require_number(build_sql([aggregate]), 0, backend)
        raise DefinitionError(f"'value' is not an aggregate: {error}", hint=AGGREGATE_HINT) from None


def _require_number(sql: str, index: int, backend: RuleBackend) -> None:
    """Raise unless `sql` is valid, and its column at `index` is numeric."""
    backend.bind_query(_select_no_rows(sql, index))
    try:
        backend.bind_query(_select_no_rows(sql, index, f"abs(c{index})"))
    except DefinitionError:
        hint = "Cast it to a numeric type, or declare the column's type. Use 'freshness' for a timestamp."
        raise DefinitionError(Problem("its result is not a number.", hint=hint)) from None


def _select_no_rows(sql: str, last_index: int, expression: str = "1") -> str:
    columns = ", ".join(f"c{index}" for index in range(last_index + 1))
    return f"WITH result({columns}) AS ({sql}) SELECT {expression} FROM result WHERE 1 = 0"


def _require_timestamp(schema: TableSchema, column: str) -> None:
    dtype = schema.get_type(column) or ""
    if not dtype.startswith(("DATE", "TIMESTAMP")) or dtype.endswith("]"):
        message = f"the column '{column}' has the type {dtype}, so it has no age."
        raise DefinitionError(message, hint="Declare it as a date or a timestamp in the source's 'columns'.")
