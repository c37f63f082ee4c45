"""Checks a DuckDB query against the allow-list, and translates it to Spark SQL."""

import re
from collections.abc import Hashable, Mapping, Sequence
from functools import cache

from duckdb.sqltypes import DuckDBPyType
from sqlglot import ErrorLevel, exp, parse_one
from sqlglot.errors import UnsupportedError

from etlcraft_dagster.business_rules.backends import spark_allow_list as allow_list
from etlcraft_dagster.business_rules.backends.conditions import get_clause_names
from etlcraft_dagster.sql.identifiers import TableName

type Columns = Mapping[str, DuckDBPyType]

# DuckDB's `trim` removes every Unicode space separator, and Spark's only the ASCII space.
_SPACES = " \u00a0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


def translate_query(tree: exp.Expr, views: Mapping[TableName, str]) -> str:
    """Return the DuckDB query `tree` in Spark SQL, reading the temporary `views` in place of tables."""
    tree = tree.copy()
    for node in list(tree.walk()):
        if isinstance(node, exp.Table) and (view := views.get(TableName(node.db or "main", node.name))):
            alias = node.args.get("alias") or exp.TableAlias(this=node.this)
            node.replace(exp.Table(this=exp.to_identifier(view), alias=alias))
        elif isinstance(node, exp.Bracket):  # for an index out of range, DuckDB returns null and Spark raises
            node.set("safe", True)
        elif isinstance(node, exp.Trim):
            node.set("expression", exp.Literal.string(_SPACES))
        elif isinstance(node, exp.RegexpFullMatch):
            regex = exp.Literal.string(rf"\A(?:{node.expression.name})\z")
            node.replace(exp.Anonymous(this="regexp_like", expressions=[node.this, regex]))
    return tree.sql("spark", unsupported_level=ErrorLevel.RAISE, comments=False)


class AllowListChecker:
    """Infers the operand types in the query `tree`, which reads `tables`."""

    def __init__(self, tree: exp.Expr, tables: Mapping[TableName, Columns]) -> None:
        self._tree = tree
        self._tables = tables

    def check_query(self) -> None:
        """Raise `UnsupportedError` for the first construct that is not on the allow-list."""
        self._check_clause(self._tree)

    def _check_clause(self, node: exp.Expr) -> None:
        if type(node) not in allow_list.CLAUSES or get_clause_names(node) - allow_list.CLAUSES[type(node)]:
            raise _build_error(node)
        for child in node.iter_expressions():
            if isinstance(node, exp.Where | exp.Having) or child.arg_key == "on":
                if "boolean" not in self._infer_types(child):
                    raise _build_error(child)
            elif isinstance(node, exp.Select | exp.Group) and child.arg_key == "expressions" and not child.is_star:
                if not self._infer_types(child.unalias()).intersection(allow_list.VALUE_TYPES):
                    raise _build_error(child)
            else:
                self._check_clause(child)

    def _infer_types(self, node: exp.Expr) -> set[str]:
        """Return all operand types that the expression `node` has."""
        match node:
            case exp.Paren():
                return self._infer_types(node.this)
            case exp.Exists():
                self._check_clause(node.this)
                return {"boolean"}
            case exp.Null() | exp.Boolean():
                return {node.sql(), *(allow_list.VALUE_TYPES if isinstance(node, exp.Null) else ["boolean"])}
            case exp.Literal():
                patterns = allow_list.STRING_LITERALS if node.is_string else allow_list.NUMBER_LITERALS
                return {node.sql(), *(name for name in patterns if re.fullmatch(patterns[name], node.name, re.ASCII))}
            case exp.Column() | exp.Dot() | exp.Bracket():
                type_id = self._resolve_type(node).id
                return {"nested" if type_id in ("list", "struct") else allow_list.COLUMN_TYPES.get(type_id, type_id)}
        signature, operands = _split_expression(node)
        is_chained = isinstance(node, exp.Predicate) and any(
            isinstance(child, exp.Predicate | exp.Not) for child in node.iter_expressions()
        )  # the engines may disagree on the precedence in `a < b = c`
        if signature not in _read_overloads() or is_chained:
            raise _build_error(node)
        actual = [set.intersection(*map(self._infer_types, group)) for group in operands]
        results = {
            result for expected, result in _read_overloads()[signature] if all(map(set.__contains__, actual, expected))
        }
        if not results:
            raise _build_error(node)
        return results

    def _resolve_type(self, node: exp.Expr) -> DuckDBPyType:
        """Return the type of a column, or of a struct field or list element in it."""
        if isinstance(node, exp.Column):
            names = [part.name.lower() for part in node.parts]
            relations = [item for item in self._tree.find_all(exp.Table, exp.Subquery) if item.alias_or_name]
            sources = [item for item in relations if len(names) > 1 and item.alias_or_name.lower() == names[0]]
            column, *fields = names[1:] if sources else names
            types = self._find_column_types(column, sources)
        elif isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier):
            types, fields = [self._resolve_type(node.this)], [node.expression.name.lower()]
        elif isinstance(node, exp.Bracket) and "positive" in self._infer_types(node.expressions[0]):
            types, fields = [self._resolve_type(node.this)], ["child"]
        else:
            raise _build_error(node)
        container = "list" if isinstance(node, exp.Bracket) else "struct"
        for field in fields:
            children = (child for dtype in types if dtype.id == container for child in dtype.children)
            types = [dtype for name, dtype in children if name.lower() == field and isinstance(dtype, DuckDBPyType)]
        if len({allow_list.COLUMN_TYPES.get(dtype.id, str(dtype)) for dtype in types}) != 1:
            raise _build_error(node)
        return types[0]

    def _find_column_types(self, column: str, sources: Sequence[exp.Expr]) -> list[DuckDBPyType]:
        """Return the types that `column` of `sources` may have. There are none if it may be a computed column."""
        if any(alias.alias.lower() == column for alias in self._tree.find_all(exp.Alias)):
            return []
        names = [TableName(source.db, source.name) if isinstance(source, exp.Table) else None for source in sources]
        are_tables = names and all(name in self._tables for name in names)
        tables = (columns for name, columns in self._tables.items() if name in names or not are_tables)
        return [dtype for columns in tables for name, dtype in columns.items() if name.lower() == column]


@cache
def _read_overloads() -> dict[Hashable, list[tuple[list[str], str]]]:
    """Return the allow-list as the operand types and the result type of each signature."""
    overloads: dict[Hashable, list[tuple[list[str], str]]] = {}
    for result, templates in (*allow_list.EXPRESSIONS.items(), *allow_list.AGGREGATES.items()):
        for template in templates:
            signature, operands = _split_expression(parse_template(template))
            types = [first.name if isinstance(first, exp.Column) else first.sql() for first, *_ in operands]
            overloads.setdefault(signature, []).append((types, result))
    return overloads


def parse_template(template: str) -> exp.Expr:
    """Parse an entry of the allow-list, with a column in place of each operand."""
    names = "|".join(["nested", *allow_list.VALUE_TYPES, *allow_list.NUMBER_LITERALS, *allow_list.STRING_LITERALS])
    return parse_one(re.sub(rf"\b({names})\b", r'"\1"', template), dialect="duckdb")


def _split_expression(node: exp.Expr) -> tuple[Hashable, list[list[exp.Expr]]]:
    """Return the signature of `node`, which is all but its operands, and the operands of each of its arguments."""
    options, operands = set(), dict[str, list[exp.Expr]]()
    for part in (node, *node.args.get("ifs", ())):
        for name in get_clause_names(part) - {"ifs"}:
            for value in part.args[name] if isinstance(part.args[name], list) else [part.args[name]]:
                if isinstance(value, exp.Expr) and not isinstance(value, exp.Var | exp.DataType | exp.Star):
                    operands.setdefault(f"{part.key}.{name}", []).append(value)
                else:
                    options.add((name, str(value).lower()))
    return (node.key, frozenset(options), frozenset(operands)), [operands[name] for name in sorted(operands)]


def _build_error(node: exp.Expr) -> UnsupportedError:
    return UnsupportedError(f"Spark may give another result for: {node.sql('duckdb', comments=False)}")
