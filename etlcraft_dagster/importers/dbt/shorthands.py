"""Converts a generic test to the row-level shorthand that fails on the same data."""

import re
from collections.abc import Sequence
from typing import Any

from sqlglot import exp

from etlcraft_dagster.config.models.business_rule import PREDICATE_PREFIX
from etlcraft_dagster.importers.dbt.manifest import Manifest, Node
from etlcraft_dagster.sql.parser import parse_query

_COLUMN_NAME = re.compile(r'([^\W\d]\w*)|"([^"]+)"')
_JINJA = re.compile(r"\{[{%]|^\s*(env_var|ref|var|source|doc)\s*\(")
_RELATION_CALL = re.compile(r"\s*(\{\{\s*)?(ref|source)\s*\([^()]*\)\s*(\}\}\s*)?")
_UNIQUE_COMBINATION = "dbt_utils.unique_combination_of_columns"
_GROUP_COUNTING_TESTS = ("unique", _UNIQUE_COMBINATION, "accepted_values", "dbt_utils.not_accepted_values")


def get_unique_columns(test: Node) -> list[str]:
    """Return the columns whose uniqueness `test` checks, or an empty list for any other test."""
    match test.test_metadata and (test.test_metadata.qualified_name, test.test_metadata.arguments):
        case "unique", {"column_name": str(column)}:
            columns = [column]
        case name, {"combination_of_columns": list(columns)} if name == _UNIQUE_COMBINATION:
            pass
        case _:
            return []
    names = [_parse_column_name(column) for column in columns]
    return names if all(names) else []


def build_shorthand(manifest: Manifest, test: Node, node: Node, key: Sequence[str], dialect: str) -> dict[str, Any]:
    """Return the fields of the rule for `test` on `node`, or an empty dict if no shorthand is equivalent."""
    config, generic = test.config, test.test_metadata
    if not generic or config.max_failures is None or (config.limit is not None and config.limit <= config.max_failures):
        return {}
    name = generic.qualified_name
    arguments = {field: value for field, value in generic.arguments.items() if field != "model" and value is not None}
    values = [*(value for field, value in arguments.items() if field != "to"), *_list_values(arguments), config.where]
    macros = {f"test_{generic.name}", "get_where_subquery" if config.where else None}
    if macros & manifest.overridden_macros or any(_JINJA.search(str(value)) for value in values):
        return {}
    unique_columns = get_unique_columns(test)
    if config.max_failures and name in _GROUP_COUNTING_TESTS and unique_columns != key:
        return {}  # dbt counts distinct values, and `fail_above` would count keys
    if config.where and not _reads_only_own_row(config.where, dialect):
        return {}
    if name == _UNIQUE_COMBINATION and unique_columns:
        return {"query": _build_duplicates_query(node, unique_columns, key, config.where, dialect)}
    if name == "relationships":
        fields = _build_references(manifest, test, node, arguments)
    else:
        fields = _build_column_form(name, arguments)
    if not fields or ("broken_when" in fields and not _reads_only_own_row(fields["broken_when"], dialect)):
        return {}
    return fields | {"where": config.where}


def _build_column_form(test_name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    column_sql, values = arguments.get("column_name"), _list_values(arguments)
    column, is_quoted = _parse_column_name(column_sql), arguments.get("quote", True)
    match test_name:
        case "not_null" | "unique" if column:
            return {test_name: column}
        case "accepted_values" if column and values and all(_is_literal(value, is_quoted) for value in values):
            values = [str(value) if isinstance(value, bool) else value for value in values]
            return {"accepted_values": {"column": column, "values": values}}
        case "dbt_utils.not_accepted_values" if column and values:
            literals = ", ".join(f"'{value}'" if is_quoted else str(value) for value in values)
            return {"broken_when": f"{column_sql} IN ({literals})"}
        case "dbt_utils.accepted_range" if column:
            bounds = {bound: arguments[f"{bound}_value"] for bound in ("min", "max") if f"{bound}_value" in arguments}
            is_inclusive = arguments.get("inclusive", True)
            if is_inclusive and all(type(value) in (int, float) for value in bounds.values()):
                return {"range": {"column": column, **bounds}}
            operators = {"min": "<", "max": ">"} if is_inclusive else {"min": "<=", "max": ">="}
            return {"broken_when": " OR ".join(f"{column_sql} {operators[name]} {bounds[name]}" for name in bounds)}
        case "dbt_utils.expression_is_true" if "expression" in arguments and "condition" not in arguments:
            return {"broken_when": f"NOT ({f'{column_sql or ""} {arguments["expression"]}'.strip()})"}
        case "dbt_utils.not_empty_string" if column:
            value = f"trim({column_sql})" if arguments.get("trim_whitespace", True) else column_sql
            return {"broken_when": f"{value} = ''"}
    return {}


def _build_references(manifest: Manifest, test: Node, node: Node, arguments: dict[str, Any]) -> dict[str, Any]:
    column, field = _parse_column_name(arguments.get("column_name")), _parse_column_name(arguments.get("field"))
    parent = next((parent for parent in manifest.list_parents(test) if parent is not node), node)
    if not column or not field or parent.is_ephemeral or not _RELATION_CALL.fullmatch(str(arguments.get("to"))):
        return {}
    return {"references": {"column": column, "table": str(parent.table_name), "to": field}}


def _build_duplicates_query(
    node: Node, columns: Sequence[str], key: Sequence[str], where: str | None, dialect: str
) -> str:
    """Return a query for the keys of the rows that share `columns`. In dbt-utils, unlike `unique`, nulls match."""
    group_sql, key_sql = (", ".join(exp.to_identifier(name).sql(dialect) for name in names) for names in (columns, key))
    rows = f"FROM {format_relation(node, dialect)}" + (f"\nWHERE {where}" if where else "")
    if columns == key:
        return f"SELECT {key_sql} {rows}\nGROUP BY {key_sql} HAVING count(*) > 1\n"
    counts = f"SELECT {key_sql}, count(*) OVER (PARTITION BY {group_sql}) AS copy_count {rows}"
    return f"SELECT {key_sql} FROM (\n  {counts}\n) counts WHERE copy_count > 1\n"


def format_relation(node: Node, dialect: str) -> str:
    """Return the SQL name of `node` as dbt quotes it, without its database."""
    if not node.relation_name:
        return exp.table_(node.table_name.table, node.table_name.schema, quoted=True).sql(dialect)
    return re.sub(rf"""^["`\[]?{re.escape(node.database or "")}["`\]]?\.(?=.+\.)""", "", node.relation_name)


def _list_values(arguments: dict[str, Any]) -> list[Any]:
    return values if isinstance(values := arguments.get("values"), list) else []


def _is_literal(value: Any, is_quoted: bool) -> bool:
    """Return whether dbt writes `value` as a literal with the same content. It does not escape quotes."""
    return isinstance(value, int | float) or (isinstance(value, str) and is_quoted and "'" not in value)


def _parse_column_name(sql: Any) -> str:
    """Return the column that `sql` names, or "" if it is any other expression."""
    match = _COLUMN_NAME.fullmatch(sql) if isinstance(sql, str) else None
    return match[1] or match[2] if match else ""


def _reads_only_own_row(condition: str, dialect: str) -> bool:
    """Return whether `condition` has no subquery and no qualified column, whose meaning depends on dbt's aliases."""
    tree = parse_query(PREDICATE_PREFIX + condition, dialect).tree
    return len(list(tree.find_all(exp.Select))) == 1 and not any(column.table for column in tree.find_all(exp.Column))
