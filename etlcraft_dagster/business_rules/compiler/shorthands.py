"""Builds a rule's SQL. Fingerprints hash its tokens, so a shorthand's tokens must not change."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from sqlglot import exp

from etlcraft_dagster.business_rules.backends.conditions import SCOPE_PARAMETER
from etlcraft_dagster.business_rules.backends.table_schema import TableSchema
from etlcraft_dagster.business_rules.compiler import metric_queries, value_conditions
from etlcraft_dagster.config import Project, RuleConfig, Table
from etlcraft_dagster.config.audit_columns import ACTIVE_FLAG
from etlcraft_dagster.config.models.business_rule import PREDICATE_PREFIX, ROWS_IN_SCOPE
from etlcraft_dagster.config.models.rule_forms import References
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.identifiers import TableName
from etlcraft_dagster.sql.literals import join_conditions
from etlcraft_dagster.sql.parser import get_sqlglot_dialect, parse_query

_POSTGRES_KEY_TYPES = {"BIGINT": "numeric", "DOUBLE": "numeric", "DATE": "timestamptz", "TIMESTAMP": "timestamptz"}


def get_remote_connection_name(table: Table) -> str | None:
    """Return the connection whose database stores `table`, or None for the warehouse."""
    return table.source.connection if table.source.external else None


def get_sql_dialect(project: Project, table: Table) -> str:
    """Return sqlglot's name for the dialect in which the rules of `table` are written."""
    return get_connection_dialect(project, get_remote_connection_name(table))


def get_connection_dialect(project: Project, connection_name: str | None, location: str = "") -> str:
    """Return sqlglot's name for the dialect of `connection_name`, or of the warehouse. `location` is for an error."""
    if not connection_name:
        return "duckdb"
    if not (url := project.settings.connections.get(connection_name)):
        raise DefinitionError(project.settings.describe_unknown_connection(connection_name), location=location)
    return get_sqlglot_dialect(url.get_secret_value().partition(":")[0].partition("+")[0])


def build_rule_sql(
    project: Project,
    table: Table,
    rule: RuleConfig,
    get_schema: Callable[[TableName], TableSchema | None] = lambda _: None,
) -> str:
    """Return the correlated SELECT of `rule`. A schema that `get_schema` lacks is derived from `project`."""
    if not rule.where and (sql := rule.user_queries.get("sql") or rule.user_queries.get("broken_when")):
        return sql
    schema = get_schema(table.name) or _derive_schema(project, table, table.name)
    if rule.is_table_level:
        return metric_queries.build_metric_sql(schema, rule)
    queries = {field: _strip_terminator(sql, schema.dialect) for field, sql in rule.user_queries.items()}
    where = queries.get("where", "").removeprefix(PREDICATE_PREFIX)
    if rule.unique:
        return _build_unique_query(schema, rule.unique, where)
    if rule.query:
        return PREDICATE_PREFIX + _build_query_condition(schema, queries["query"], table.get_rule_key(rule))
    if rule.sql:
        return PREDICATE_PREFIX + join_conditions(where, f"EXISTS ({queries['sql']})")
    if reference := rule.references:
        parent = get_schema(reference.table) or _derive_schema(project, table, reference.table)
        condition = _build_references_condition(schema, parent, reference)
    elif rule.accepted_values:
        condition = value_conditions.build_accepted_values_condition(schema, rule.accepted_values)
    elif rule.range:
        condition = value_conditions.build_range_condition(schema, rule.range)
    elif rule.pattern:
        condition = value_conditions.build_pattern_condition(schema, rule.pattern)
    elif rule.not_null:
        condition = " OR ".join(f"{schema.qualify_column(name)} IS NULL" for name in rule.not_null)
    else:
        condition = queries["broken_when"].removeprefix(PREDICATE_PREFIX)
    if where and (rule.broken_when or rule.range):  # unlike AND, CASE keeps a failing cast away from the other rows
        return f"{PREDICATE_PREFIX}CASE WHEN {where} THEN CASE WHEN {condition} THEN 1 END END = 1"
    return PREDICATE_PREFIX + (join_conditions(where, condition) if where else condition)


def add_rows_in_scope(schema: TableSchema, query: str) -> str:
    """Return `query` with the CTE that `$$rows_in_scope` stands for, if it reads that."""
    rows = f"SELECT * FROM {schema.sql} t WHERE {join_conditions(schema.build_current_filter(), f':{SCOPE_PARAMETER}')}"
    return f"WITH {ROWS_IN_SCOPE} AS ({rows}) SELECT * FROM ({query}) result" if ROWS_IN_SCOPE in query else query


def list_rule_inputs(project: Project, table: Table, rule: RuleConfig) -> tuple[TableName, ...]:
    """Return the tables and views that `rule` reads, without those of invalid SQL."""
    names = [rule.references.table] if rule.references else [table.name] if rule.unique else []
    for sql in rule.user_queries.values():
        with suppress(DefinitionError):
            names += parse_query(sql, get_sql_dialect(project, table)).tables
    return tuple(dict.fromkeys(table.name if name.table == ROWS_IN_SCOPE else name for name in names))


def _strip_terminator(sql: str, dialect: str) -> str:
    """Return `sql` without a trailing semicolon or comment. Invalid SQL is left for the guard to report."""
    with suppress(DefinitionError):
        return parse_query(sql, dialect).sql
    return sql


def _build_unique_query(schema: TableSchema, names: Sequence[str], where: str) -> str:
    columns = ", ".join(schema.qualify_column(name, "other") for name in names)
    equalities = (f"{schema.qualify_column(name, 'other')} = {schema.qualify_column(name)}" for name in names)
    match = join_conditions(*equalities, schema.build_current_filter("other"))
    rows = f"(SELECT * FROM {schema.sql} t WHERE {where})" if where else schema.sql
    query = f"SELECT 1 FROM {rows} other WHERE {match} GROUP BY {columns} HAVING count(*) > 1"
    return PREDICATE_PREFIX + join_conditions(where, f"EXISTS ({query})") if where else query


def _build_query_condition(schema: TableSchema, query: str, key_columns: Sequence[str]) -> str:
    """Return the condition that `query` returns the key of `t`, which may be null."""
    comparisons = []
    for name in key_columns:
        left, right = schema.qualify_column(name, "returned"), schema.qualify_column(name)
        if schema.dialect == "postgres":  # it can hash an equality of arrays, but not IS NOT DISTINCT FROM
            dtype = _POSTGRES_KEY_TYPES.get(schema.get_type(name) or "", "text")
            comparisons.append(f"ARRAY[CAST({left} AS {dtype})] = ARRAY[CAST({right} AS {dtype})]")
        else:
            comparisons.append(exp.NullSafeEQ(this=exp.var(left), expression=exp.var(right)).sql(schema.dialect))
    # The CTE is inside the derived table, since PostgreSQL cannot turn a subquery with a WITH clause into a join.
    return f"EXISTS (SELECT 1 FROM ({add_rows_in_scope(schema, query)}) returned WHERE {join_conditions(*comparisons)})"


def _build_references_condition(child: TableSchema, parent: TableSchema, reference: References) -> str:
    equalities = (_build_equality(child, parent, *pair) for pair in zip(reference.column, reference.to, strict=True))
    match = join_conditions(*equalities, parent.build_current_filter("parent"))
    has_values = " AND ".join(f"{child.qualify_column(name)} IS NOT NULL" for name in reference.column)
    return f"{has_values} AND NOT EXISTS (SELECT 1 FROM {parent.sql} parent WHERE {match})"


def _build_equality(child: TableSchema, parent: TableSchema, child_name: str, parent_name: str) -> str:
    """Return the join condition of two columns. A string that is invalid in the other side's type matches nothing."""
    child_column, parent_column = child.qualify_column(child_name), parent.qualify_column(parent_name, "parent")
    types = {child_column: child.get_type(child_name), parent_column: parent.get_type(parent_name)}
    string, typed = sorted(types, key=lambda column: types[column] != "VARCHAR")
    if types[string] != "VARCHAR" or types[typed] in ("VARCHAR", None):
        return f"{parent_column} = {child_column}"
    if child.dialect != "duckdb":
        return f"{child.cast_to_string(typed)} = {string}"
    equality = f"TRY_CAST({string} AS {types[typed]}) = {typed}"
    if value_conditions.EXACT_NUMBER_TYPE.fullmatch(str(types[typed])):  # the cast rounds, so '1.4' would match 1
        return f"{equality} AND TRY_CAST({string} AS DOUBLE) = TRY_CAST(CAST({typed} AS VARCHAR) AS DOUBLE)"
    return equality


def _derive_schema(project: Project, table: Table, name: TableName) -> TableSchema:
    """Return what `project` implies about the schema of `name`, in the dialect of `table`."""
    owner, dialect = project.find_owner(name), get_sql_dialect(project, table)
    columns = {ACTIVE_FLAG: "VARCHAR"} if owner and owner.name == name and owner.keeps_history else {}
    return TableSchema(name, exp.table_(name.table, name.schema, quoted=True).sql(dialect), columns, dialect)
