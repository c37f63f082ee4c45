"""The SQL constructs, with their operand types, that give the same result on Spark as in DuckDB.

test_allow_list.py evaluates every entry on both engines. Many common functions are absent because they differ: `upper`
and `lower` on some letters, casts that round, the sum of floats, and a null from `IN (SELECT …)`.
"""

from itertools import product

from sqlglot import exp

COLUMN_TYPES = {
    **dict.fromkeys(("tinyint", "smallint", "integer", "bigint"), "integer"),
    **{name: name for name in ("decimal", "double", "boolean", "date", "timestamp")},
    "varchar": "string",
}
"""The operand type for each id of a DuckDB type."""
VALUE_TYPES = tuple(dict.fromkeys(COLUMN_TYPES.values()))

_REGEX_ATOM = r"[\w ,:/@-]|\\[dw.]|\[\^?([\w ,./@-]|\\[dw.])+\]"
NUMBER_LITERALS = {
    "integer": r"\d{1,18}",
    "decimal": r"\d{1,18}\.\d{1,18}",
    "positive": r"[1-9]\d{0,5}",
    "fraction": r"(?=.{3,15}$)\d+\.\d+",  # with more digits, the engines may round it to different doubles
}
STRING_LITERALS = {
    "string": r"[^\0]*",
    "digits": r"-?\d{1,18}",
    "numeral": r"-?\d{1,18}(\.\d{1,18})?",
    "iso_date": r"[1-9]\d{3}-\d\d-\d\d",
    "iso_timestamp": r"[1-9]\d{3}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d{1,6})?)?",
    "like_pattern": r"[^\\\0]*",
    "simple_regex": rf"(({_REGEX_ATOM})([*+?]|\{{\d+(,\d*)?\}})?|\|)+",
}
"""The further operand types that a literal has if it matches their pattern."""

_EXACT_PAIRS = list(product(("integer", "decimal"), repeat=2))
_DOUBLE_PAIRS = [("double", "double"), ("double", "integer"), ("integer", "double"), ("double", "fraction")]
_COMPARABLE_PAIRS = [
    *_EXACT_PAIRS,
    *_DOUBLE_PAIRS,
    *product(("date", "timestamp"), repeat=2),
    *[("string", "string"), ("boolean", "boolean"), ("integer", "digits"), ("double", "numeral")],
    *[("date", "iso_date"), ("timestamp", "iso_timestamp")],
]
_COMPARISONS = ("=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM", "IS NOT DISTINCT FROM")
_DATE_PARTS = list(product(("year", "quarter", "month", "day"), ("date", "timestamp")))
_DATE_PARTS += [("hour", "timestamp"), ("minute", "timestamp")]

EXPRESSIONS = {
    "boolean": [
        *("boolean AND boolean", "boolean OR boolean", "NOT boolean", "boolean IS TRUE", "boolean IS FALSE"),
        *(f"{left} {operator} {right}" for left, right in _COMPARABLE_PAIRS for operator in _COMPARISONS),
        *(f"{left} BETWEEN {right} AND {right}" for left, right in _COMPARABLE_PAIRS),
        *(f"{left} IN ({right}, {right})" for left, right in _COMPARABLE_PAIRS if "double" not in (left, right)),
        *(f"{name} IS NULL" for name in (*VALUE_TYPES, "nested")),
        *("string LIKE like_pattern", "string NOT LIKE like_pattern", "regexp_full_match(string, simple_regex)"),
        *("starts_with(string, string)", "ends_with(string, string)", "contains(string, string)"),
    ],
    "integer": [
        *("integer + integer", "integer - integer", "integer * integer", "integer % positive", "-integer"),
        *("abs(integer)", "length(string)", "date_diff('day', date, date)"),
        *(f"{part}({name})" for part, name in _DATE_PARTS),
        *(f"extract({part} FROM {name})" for part, name in _DATE_PARTS),
    ],
    "decimal": [
        *(f"{left} {operator} {right}" for left, right in _EXACT_PAIRS[1:] for operator in "+-*"),
        *("-decimal", "abs(decimal)"),
    ],
    "fraction": ["-fraction"],
    "double": [
        *(f"{left} {operator} {right}" for left, right in _DOUBLE_PAIRS for operator in "+-*"),
        *("-double", "abs(double)", "double / positive", "integer / positive", "CAST(integer AS DOUBLE)"),
    ],
    "string": [
        *("string || string", "trim(string)", "left(string, positive)", "right(string, positive)"),
        *("substring(string, positive)", "substring(string, positive, positive)", "replace(string, string, string)"),
        *("CAST(string AS VARCHAR)", "CAST(integer AS VARCHAR)"),
    ],
    "date": ["CAST(iso_date AS DATE)", "CAST(timestamp AS DATE)", "date + positive", "date - positive"],
    "timestamp": ["CAST(iso_timestamp AS TIMESTAMP)", "CAST(date AS TIMESTAMP)"],
}
"""Expressions in DuckDB's SQL by result type. Each operand is written as the name of its type."""
for _name in VALUE_TYPES:
    EXPRESSIONS[_name] += [
        *(f"coalesce({_name}, {_name})", f"nullif({_name}, {_name})"),
        *(f"CASE WHEN boolean THEN {_name} END", f"CASE WHEN boolean THEN {_name} ELSE {_name} END"),
    ]

AGGREGATES = {name: [f"min({name})", f"max({name})"] for name in VALUE_TYPES}
AGGREGATES["integer"] += ["sum(integer)", "count(*)", *(f"count({name})" for name in VALUE_TYPES)]
AGGREGATES["decimal"] += ["sum(decimal)"]

CLAUSES: dict[type[exp.Expr], set[str]] = {
    exp.Select: {"with_", "expressions", "from_", "joins", "where", "group", "having"},
    exp.With: {"expressions"},
    exp.CTE: {"this", "alias"},
    exp.From: {"this"},
    exp.Join: {"this", "on", "side"},
    exp.Subquery: {"this", "alias"},
    exp.Table: {"this", "db", "alias"},
    exp.TableAlias: {"this"},
    exp.Identifier: {"this", "quoted"},
    exp.Star: set(),
    exp.Where: {"this"},
    exp.Group: {"expressions"},
    exp.Having: {"this"},
}
"""The nodes of a query that are not expressions, with the arguments that they may have."""
