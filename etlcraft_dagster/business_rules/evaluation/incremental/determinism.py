"""Decides whether a rule's result depends on nothing but the rows of its tables."""

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from string import punctuation

from sqlglot import exp
from sqlglot.tokenizer_core import TokenType

from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule
from etlcraft_dagster.sql.execution import Connection

_VOLATILE_KEYWORD = re.compile(
    r"\b(current_(date|time|timestamp|user|role|schema|catalog)|localtime(stamp)?|(session_)?user|rowid)\b",
    re.IGNORECASE,
)
_FUNCTION_CALL = re.compile(r'(\w+)"?\(')
# An overload for time zones depends only on a setting that is fixed. With one argument, `age` reads the clock.
_FUNCTIONS_QUERY = """
    SELECT lower(function_name), coalesce(list(macro_definition) FILTER (macro_definition IS NOT NULL), []),
        bool_and(internal) AND NOT bool_or(function_name = 'age' OR stability IS NOT DISTINCT FROM 'VOLATILE')
            AND coalesce(bool_or(stability = 'CONSISTENT'), true)
    FROM duckdb_functions() GROUP BY ALL"""
# These need no look-up in DuckDB's catalog of functions, which takes as long as evaluating a small table.
_DETERMINISTIC_NAMES = {"count", "sum", "min", "max", "avg", "coalesce", "cast", "try_cast", "lower", "upper", "trim"}
_OPERATOR_NAMES = {"exists", "in", "not", "and", "or", "where", "from", "on", "when", "then", "else", "as", "select"}


class DeterminismChecker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def is_deterministic(self, rule: CompiledRule) -> bool:
        """Return whether `rule` reads no parameter, clock, random value or user-defined macro."""
        query, keywords = (
            rule.query,
            (token.text for token in rule.query.tokens if "STRING" not in token.token_type.name),
        )
        if rule.build_condition().substitute_parameters() != query.sql or query.tree.find(exp.TableSample):
            return False
        calls = (name.text for name, token in pairwise(query.tokens) if token.token_type == TokenType.L_PAREN)
        return not any(map(_VOLATILE_KEYWORD.fullmatch, keywords)) and self._are_deterministic(calls, frozenset())

    def _are_deterministic(self, function_names: Iterable[str], checked_names: frozenset[str]) -> bool:
        names = {name.lower() for name in function_names if name not in punctuation}
        for name in names - _DETERMINISTIC_NAMES - _OPERATOR_NAMES - checked_names:
            definitions, is_deterministic = self._functions.get(name, ([], True))  # a keyword or a type
            sql = " ".join(definitions)
            if not is_deterministic or _VOLATILE_KEYWORD.search(sql):
                return False
            if not self._are_deterministic(_FUNCTION_CALL.findall(sql), checked_names | names):
                return False
        return True

    @cached_property
    def _functions(self) -> dict[str, tuple[list[str], bool]]:
        """The definitions of each function's macros, and whether its other overloads are deterministic."""
        rows = self._connection.execute(_FUNCTIONS_QUERY).fetchall()
        return {name: (definitions, is_deterministic) for name, definitions, is_deterministic in rows}
