"""The differential test of the allow-list: each entry has the same type and values on Spark as in DuckDB."""

import re
from itertools import count

import duckdb
import pytest
from sqlglot import exp
from sqlglot.errors import UnsupportedError

from etlcraft_dagster.business_rules.backends import spark_allow_list as allow_list
from etlcraft_dagster.business_rules.backends.spark import run_query
from etlcraft_dagster.business_rules.backends.spark_sql import AllowListChecker, parse_template
from etlcraft_dagster.sql.execution import get_query_columns
from etlcraft_dagster.sql.literals import quote_literal
from etlcraft_dagster.sql.parser import parse_query

STRINGS = ["", " ", "a", "A", "ab", "a ", "\ta\n", "\u00a0a\u3000", "\u200ba\u2003", "a\\b", "a%_", "é", "e\u0301"]
STRINGS += ["😀b", "\uffff", "ß", "12345", "12345\n", "١٢٣٤٥", "it's", "a\nb", "${a}", "a\0b", "x@y.z"]
DATES = ["0001-01-02", "1582-10-10", "1969-12-31", "1970-01-01", "2024-02-29", "2026-03-29", "2026-12-31", "9000-01-01"]
COLUMN_VALUES = {
    "integer": ("BIGINT", [0, 1, -1, 2, -7, 10, 12345, 2**31, -(2**31) - 1, 2**53 + 1, 2**63 - 1, 1 - 2**63]),
    "decimal": ("DECIMAL(24, 4)", ["0", "1", "-1", "0.1", "2.5", "-2.5", "0.0001", "12345", "9007199254740992.5"]),
    "double": ("DOUBLE", ["0", "-0.0", "1", "0.1", "-2.5", "5e-324", "9007199254740992", "nan", "inf", "-inf"]),
    "boolean": ("BOOLEAN", ["true", "false"]),
    "date": ("DATE", DATES),
    "timestamp": ("TIMESTAMP", [*DATES, "1969-12-31 23:59:59.999999", "2026-03-29 02:30:00", "1500-06-30 13:45:01.5"]),
    "string": ("VARCHAR", STRINGS),
    "nested": ("STRUCT(items STRUCT(n INT)[])", ["{items: NULL}", "{items: []}", "{items: [NULL, {n: 2}]}"]),
}
LITERALS = {
    "positive": ["1", "2", "7", "40"],
    "fraction": ["0.1", "2.5", "1234567.8901234"],
    "digits": ["'0'", "'-7'", "'012345'", "'9007199254740992'"],
    "numeral": ["'0.1'", "'-2.5'", "'9007199254740993'"],
    "iso_date": ["'1582-10-10'", "'2024-02-29'"],
    "iso_timestamp": ["'2024-02-29'", "'1969-12-31 23:59:59.999999'", "'2026-03-29 02:30:00'"],
    "like_pattern": ["''", "'a%'", "'_'", "'__'", "'%a_b'", "'%.%'", "'${a}'", "'%''%'"],
    "simple_regex": [r"'\d{5}'", "'[^a]+'", r"'\w*|a '", r"'[a-z.]+@[\w-]{1,}\.z?'", "'[^0-9]b'"],
}
OTHER_EXPRESSIONS = [
    "nested_0.items[2].n",
    "t.nested_0.items[3].n",
    "integer_0 NOT IN (1, NULL)",
    "coalesce(integer_0, NULL, 7) + 0",
    "CASE WHEN integer_0 > 1 THEN 'a' WHEN boolean_0 THEN NULL ELSE string_0 END",
    "decimal_0 * 0.000000001 * 0.000000123456 > 0",
    "-double_0 < -0.1",
    "NOT boolean_0 AND string_0 IS NOT NULL OR integer_0 NOT BETWEEN -1 AND 2 AND boolean_1",
    *(f"string_0 = {quote_literal(string)}" for string in STRINGS if "\0" not in string),
]
SUBQUERIES = [
    "SELECT 1 FROM s.data o WHERE o.string_0 = t.string_1 AND o.id < t.id",
    "SELECT 1 FROM s.data o WHERE o.double_0 IS NOT DISTINCT FROM t.double_1 AND o.id < 3",
    "SELECT 1 FROM s.data o WHERE o.double_0 = t.double_1 AND o.id < 25 GROUP BY o.double_0 HAVING count(*) > 2",
    "SELECT 1 FROM s.data o WHERE o.integer_0 = t.integer_1 AND o.id < 5 HAVING count(*) = 0",
    "SELECT 1 FROM s.data o WHERE o.integer_0 = t.integer_1 AND o.id < 5 HAVING max(o.id) IS NULL",
    "SELECT 1 FROM s.data a LEFT JOIN s.data b ON a.integer_0 = b.id WHERE a.id = t.id AND b.id IS NULL",
    "SELECT 1 FROM (WITH c AS (SELECT * FROM s.data WHERE id < 9) SELECT date_0 FROM c) r WHERE r.date_0 = t.date_1",
]


@pytest.fixture(scope="module")
def connection():
    """Yield a connection with the table `s.data`, whose columns `<type>_0` and `<type>_1` have all pairs of values."""
    columns, size = ["range AS id"], len(STRINGS) + 1
    for name, (dtype, values) in COLUMN_VALUES.items():
        items = f"[{', '.join(quote_literal(str(value)) for value in values)}, NULL]"
        for index, offset in enumerate(["range", f"range // {size}", f"range + range // {size} * 3"]):
            columns.append(f"{items}[({offset}) % {len(values) + 1} + 1]::{dtype} AS {name}_{index}")
    with duckdb.connect() as connection:
        connection.execute(f"CREATE SCHEMA s; CREATE TABLE s.data AS SELECT {', '.join(columns)} FROM range({size**2})")
        yield connection


def expand_templates(templates_by_type):
    """Return the result type of each expression that results from a template, with columns or literals as operands."""
    expressions = {}
    for result_type, templates in templates_by_type.items():
        for template in templates:
            names = [column.name for column in parse_template(template).find_all(exp.Column)]
            for offset in range(max((len(LITERALS[name]) for name in names if name in LITERALS), default=1)):
                expressions[fill_template(template, set(names), offset)] = result_type
    return expressions


def fill_template(template, names, offset):
    indices = count()

    def build_operand(match):
        name, index = match[0], next(indices)
        return LITERALS[name][(offset + index) % len(LITERALS[name])] if name in LITERALS else f"{name}_{index}"

    sql = re.sub(rf"\b({'|'.join(names)})\b", build_operand, template) if names else template
    overflows = re.search(r" [-+*] |sum", template) and "double" not in names
    limits = [f"abs({column}) < 3000000000" for column in re.findall(r"(?:integer|decimal)_\d", sql) if overflows]
    if limits and template.startswith("sum"):
        return f"sum(CASE WHEN {limits[0]} THEN {sql[4:-1]} END)"
    return f"CASE WHEN {' AND '.join(limits)} THEN {sql} END" if limits else sql


def check_query(connection, sql):
    query = parse_query(sql)
    tables = {name: get_query_columns(connection, f"FROM {name.sql}") for name in query.tables}
    AllowListChecker(query.tree, tables).check_query()


def assert_same_columns(project, connection, expressions, row_id="t.id", suffix=""):
    """Evaluate all `expressions` in one Spark job. Each maps to its expected type, or to None."""
    columns = ", ".join(f"{expression} AS c{index}" for index, expression in enumerate(expressions))
    sql = f"SELECT {row_id} AS row_id, {columns} FROM s.data t {suffix}"
    check_query(connection, sql)
    with run_query(project.load_config(), connection, sql, lambda _: None) as result:
        relations = [connection.sql(f"FROM {rows} ORDER BY row_id") for rows in (f"({sql})", result)]
        duckdb_columns, spark_columns = (list(zip(*relation.fetchall(), strict=True))[1:] for relation in relations)
    differences = {}
    for index, (expression, expected_type) in enumerate(expressions.items()):
        type_ids = (relation.types[index + 1].id.replace("hugeint", "bigint") for relation in relations)
        types = {allow_list.COLUMN_TYPES.get(type_id) for type_id in type_ids}
        pairs = zip(duckdb_columns[index], spark_columns[index], strict=True)
        if expected_type and types != {expected_type.replace("fraction", "decimal")}:
            differences[expression] = types
        elif unequal := {(left, right) for left, right in pairs if left != right and repr(left) != repr(right)}:
            differences[expression] = unequal
    assert differences == {}


@pytest.mark.slow
def test_expressions_are_equal_on_both_engines(project, connection):
    assert_same_columns(
        project, connection, expand_templates(allow_list.EXPRESSIONS) | dict.fromkeys(OTHER_EXPRESSIONS)
    )


@pytest.mark.slow
def test_aggregates_are_equal_on_both_engines(project, connection):
    assert_same_columns(
        project, connection, expand_templates(allow_list.AGGREGATES), "t.id % 150", "GROUP BY t.id % 150"
    )


@pytest.mark.slow
def test_clauses_are_equal_on_both_engines(project, connection):
    nodes = [node for sql in SUBQUERIES for node in parse_query(sql).tree.walk()]
    covered = {(type(node), name) for node in nodes for name in node.args if node.args[name]}
    assert {(clause, name) for clause, names in allow_list.CLAUSES.items() for name in names} - covered == {
        (exp.Identifier, "quoted")
    }
    conditions = [f"CASE WHEN EXISTS ({sql}) THEN 1 ELSE 0 END" for sql in SUBQUERIES]
    assert_same_columns(project, connection, dict.fromkeys(conditions, "integer"))


@pytest.mark.parametrize(
    "condition",
    [
        "date_part('dow', t.date_0) IN (0, 6)",
        "extract(dow FROM t.date_0) = 0",
        "regexp_replace(t.string_0, 'a', '') = ''",
        "regexp_full_match(t.string_0, '[[:alpha:]]+')",
        "regexp_full_match(t.string_0, 'a.b')",
        r"t.string_0 LIKE 'a\%'",
        "t.string_0 LIKE t.string_1",
        "left(t.string_0, -1) = 'a'",
        "substring(t.string_0, 0, 2) = 'a'",
        "t.double_0::VARCHAR = '1.0'",
        "t.double_0::BIGINT = 2",
        "isnan(t.double_0)",
        "upper(t.string_0) = 'SS'",
        "t.string_0 || t.double_0 = ''",
        "t.decimal_0 = t.double_0",
        "t.decimal_0 IN ('0.1')",
        "t.integer_0 = '1.5'",
        "t.integer_0 / t.integer_1 > 1",
        "t.integer_0",
        "t.integer_0 < t.integer_1 = t.boolean_0",
        "t.nested_0 = t.nested_1",
        "t.nested_0.items[0].n = 1",
        "t.integer_0 NOT IN (SELECT integer_1 FROM s.data)",
        "EXISTS (SELECT 1 FROM s.data o WHERE o.id = t.id OFFSET 1)",
        "EXISTS (SELECT 1 FROM (SELECT double_0 AS string_0 FROM s.data) o WHERE o.string_0 || '' = t.string_0)",
    ],
)
def test_checker_rejects_construct_that_is_not_listed(connection, condition):
    with pytest.raises(UnsupportedError):
        check_query(connection, f"SELECT 1 FROM s.data t WHERE {condition}")
