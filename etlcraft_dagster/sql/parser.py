"""Parses a project's SQL, and accepts only a single SELECT that reads tables and nothing else."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from sqlglot import Dialect, exp
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.tokenizer_core import Token, TokenType

from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.identifiers import TableName

_MAX_SQL_LENGTH = 200_000
_MAX_BRACKET_DEPTH = 30  # the parser recurses for each level
_INVALID_CHARACTER = re.compile(r"[\x00\ud800-\udfff]")
_SQLGLOT_DIALECTS = {"postgresql": "postgres", "mssql": "tsql", "mariadb": "mysql", "awsathena": "athena"}
_NOT_A_SELECT = "the SQL must be a SELECT that only reads."
_QUERY_STARTS = {"SELECT", "WITH", "FROM", "VALUES", "TABLE", "("}
_DEPTH_CHANGES = {TokenType.L_PAREN: 1, TokenType.L_BRACKET: 1, TokenType.R_PAREN: -1, TokenType.R_BRACKET: -1}
_WRITE_NODES = (exp.DML, exp.DDL, exp.Command, exp.Into, exp.Lock, exp.Drop, exp.Alter)
_RELATION_READERS = (exp.From, exp.Join, exp.Lateral, exp.Subquery, exp.Pivot, exp.Summarize, exp.Describe)
_ALLOWED_RELATIONS = (exp.Table, exp.Query, exp.Values, exp.Func, exp.Lateral, exp.Pivot, exp.Summarize, exp.Describe)
# These reserved words start a subquery in DuckDB. sqlglot may parse one as a name, and the file after it as an alias.
_SUBQUERY_KEYWORD = re.compile(r"desc(ribe)?|show|summarize|table|(un)?pivot(_wider|_longer)?", re.IGNORECASE)
# Rules may read these views without a catalog lookup, so any other name in their schema could be a file.
_INFORMATION_SCHEMA_VIEW = re.compile(
    r"\w*\.information_schema\.(character_sets|columns|schemata|tables|views|\w+_constraints|\w+_usage)", re.IGNORECASE
)
_ALLOWED_TABLE_FUNCTIONS = {
    *("unnest", "explode", "range", "generate_series", "json_each", "json_tree"),
    *("json_each_text", "json_array_elements", "json_array_elements_text", "regexp_split_to_table", "string_to_table"),
    *("jsonb_each", "jsonb_each_text", "jsonb_array_elements", "jsonb_array_elements_text"),
    *("json_object_keys", "jsonb_object_keys", "json_to_record", "jsonb_to_record", "jsonb_path_query"),
    *("json_to_recordset", "jsonb_to_recordset", "regexp_matches", "generate_subscripts"),
}
# Functions that have side effects, or that read files, settings or other servers.
_FORBIDDEN_FUNCTION_PREFIXES = (
    *("nextval", "setval", "setseed", "getenv", "current_setting", "set_config", "write_log", "load_extension"),
    *("read_", "lo_import", "lo_export", "dblink", "query_to_xml", "java_method", "reflect", "try_reflect"),
    *("pg_read_", "pg_ls_", "pg_stat_file", "pg_terminate_", "pg_cancel_", "pg_reload_", "pg_advisory_"),
)


@dataclass(frozen=True)
class Query:
    """A parsed SELECT. It is cached, so callers must not modify `tree`."""

    sql: str
    """The original statement, without a trailing semicolon or comment."""
    tokens: tuple[Token, ...]
    tree: exp.Expr
    tables: tuple[TableName, ...]
    """The tables that it reads, by default in `main`. Callers check them: DuckDB reads an unknown name as a file."""


def get_sqlglot_dialect(backend: str) -> str:
    """Return sqlglot's name for the SQLAlchemy `backend`, or "" for its generic dialect."""
    name = _SQLGLOT_DIALECTS.get(backend, backend)
    return name if name.isalpha() and Dialect.get(name) else ""


@cache
def parse_query(sql: str, dialect: str = "duckdb") -> Query:
    """Parse `sql` as one SELECT in `dialect`. The caller adds the location to a `DefinitionError`."""
    if len(sql) > _MAX_SQL_LENGTH:
        message = f"the SQL is over the limit of {_MAX_SQL_LENGTH:,} characters."
        raise DefinitionError(message, hint="Move lists to a table.")
    if _INVALID_CHARACTER.search(sql):
        raise DefinitionError("the SQL contains a NUL, or a byte that is not UTF-8.", hint="Remove it.")
    sql_dialect = Dialect.get_or_raise(dialect)
    try:
        tokens = _require_single_query(sql_dialect.tokenize(sql))
        tree = sql_dialect.parser().parse(_disambiguate_leading_parameter(tokens), sql)[0]
    except ParseError as error:
        details = error.errors[0] if error.errors else {}
        message = f"the SQL cannot be parsed at '{details.get('highlight')}' (its line {details.get('line')})."
        raise DefinitionError(message, hint="Fix the syntax.") from None
    except RecursionError:
        raise DefinitionError("the SQL is nested too deeply.", hint="Flatten it with WITH.") from None
    except (SqlglotError, AttributeError, IndexError, KeyError, TypeError, ValueError):  # from malformed function calls
        raise DefinitionError("the SQL cannot be parsed.", hint="Close each quote, bracket and comment.") from None
    if not isinstance(tree, exp.Query | exp.Values) or tree.find(*_WRITE_NODES):
        raise DefinitionError(_NOT_A_SELECT)
    if accesses := dict.fromkeys(filter(None, (_describe_forbidden_access(node, dialect) for node in tree.walk()))):
        messages = (f"the SQL {access}, but may only read tables." for access in accesses)
        raise DefinitionError(*messages, hint="Load the data that it needs as a table.")
    return Query(sql[: tokens[-1].end + 1], tuple(tokens), tree, tuple(dict.fromkeys(_find_tables(tree))))


def _require_single_query(tokens: list[Token]) -> list[Token]:
    """Return `tokens` without trailing semicolons. Raise unless they are one query of limited bracket depth."""
    while tokens and tokens[-1].token_type == TokenType.SEMICOLON:
        tokens.pop()
    if any(token.token_type == TokenType.SEMICOLON for token in tokens):
        raise DefinitionError("the SQL contains several statements.", hint="Keep one SELECT.")
    if not tokens or tokens[0].text.upper() not in _QUERY_STARTS:
        raise DefinitionError(_NOT_A_SELECT)
    if max(accumulate(_DEPTH_CHANGES.get(token.token_type, 0) for token in tokens)) > _MAX_BRACKET_DEPTH:
        message = f"the SQL's brackets are nested over the limit of {_MAX_BRACKET_DEPTH}."
        raise DefinitionError(message, hint="Flatten it with WITH.")
    return tokens


def _disambiguate_leading_parameter(tokens: list[Token]) -> list[Token]:
    """Insert ALL into a leading `SELECT :name`, which sqlglot would parse as DuckDB's `alias: value`."""
    if [token.token_type for token in tokens[:2]] != [TokenType.SELECT, TokenType.COLON]:
        return tokens
    return [tokens[0], Token(TokenType.ALL, "ALL"), *tokens[1:]]


def _describe_forbidden_access(node: exp.Expr, dialect: str) -> str | None:
    """Return how `node` reads something other than a table, as in "calls glob()", or None if it is allowed."""
    if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Func):
        return None  # a qualified call, which is checked at the function's node
    operand = node.parent if isinstance(node.parent, exp.Dot) and isinstance(node, exp.Func) else node
    parent = operand.parent if operand.arg_key == "this" else None
    if isinstance(node, exp.Func):
        name = (node.name if isinstance(node, exp.Anonymous) else node.sql_name()).lower()
        is_table_function = isinstance(parent, (exp.Table, *_RELATION_READERS))
        is_allowed = not is_table_function or name in _ALLOWED_TABLE_FUNCTIONS or isinstance(node, exp.GenerateSeries)
        return None if is_allowed and not name.startswith(_FORBIDDEN_FUNCTION_PREFIXES) else f"calls {name}()"
    if dialect == "duckdb" and isinstance(node, exp.Table) and node.db.lower() == "information_schema":
        is_view = _INFORMATION_SCHEMA_VIEW.fullmatch(f"{node.catalog}.{node.db}.{node.name}")
        return None if is_view else f"reads {exp.table_name(node, dialect)}"
    if isinstance(node, exp.Identifier) and isinstance(parent, exp.Table | exp.Column):
        is_keyword = not node.quoted and len(parent.parts) == 1 and _SUBQUERY_KEYWORD.fullmatch(node.name)
        return f"uses {node.name.upper()}" if is_keyword and dialect == "duckdb" else None
    is_unknown_relation = isinstance(parent, _RELATION_READERS) and not isinstance(node, _ALLOWED_RELATIONS)
    return f"reads {node.sql(dialect)}" if is_unknown_relation or isinstance(parent, exp.Table) else None


def _find_tables(tree: exp.Expr) -> Iterator[TableName]:
    for table in tree.find_all(exp.Table):
        if not isinstance(table.this, exp.Func) and (table.db or not _is_cte_reference(table)):
            yield TableName(table.db or "main", table.name, database=table.catalog or None)


def _is_cte_reference(table: exp.Table) -> bool:
    """Return whether a CTE that is in scope at `table` has its name. DuckDB ignores case only in ASCII letters."""
    node: exp.Expr = table
    ancestor_ids = set()
    while parent := node.parent:
        ancestor_ids.add(id(node))
        if isinstance(parent, exp.With):
            ctes = parent.expressions[: node.index or 0]
            body = node.this.unnest() if isinstance(node, exp.CTE) else None
            # A recursive CTE is in its own scope only in the right operand of its UNION.
            if parent.recursive and isinstance(body, exp.Union) and id(body.expression) in ancestor_ids:
                ctes += [] if body.args.get("by_name") else [node]
        else:
            clause = parent.args.get("with_")
            ctes = clause.expressions if clause and clause is not node else []
        if any(cte.alias.encode().lower() == table.name.encode().lower() for cte in ctes):
            return True
        node = parent
    return False
