import pytest

from etlcraft_dagster import warehouse
from etlcraft_dagster.business_rules import BusinessRule, SqlGuardError, check_rule, validate_rules
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE


@pytest.fixture(scope="module")
def catalog(create_project):
    with warehouse.connect_in_memory(create_project().load_config()) as connection:
        connection.execute("CREATE SCHEMA shop; CREATE TABLE shop.orders (id INT, amount INT, copy TEXT, bad BOOL)")
        yield warehouse.Catalog.read(connection)


@pytest.mark.parametrize(
    ("sql", "expected_message"),
    [
        ("-- nothing", "must be a SELECT"),
        ("SELECT 1; DROP TABLE shop.orders", "several statements"),
        ("DELETE FROM shop.orders", "must be a SELECT"),
        ("WITH d AS (DELETE FROM shop.orders RETURNING 1) SELECT 1 FROM d", "must be a SELECT"),
        ("SELECT 1 INTO x", "must be a SELECT"),
        ("SELECT 1) OR (SELECT 1", "cannot be parsed"),
        ("SELECT 1 WHERE t.copy = 'open", "cannot be parsed"),
        ("SELECT 1 FROM read_text('etlcraft.yaml')", "read_text"),
        ("SELECT 1 FROM shop.orders o, LATERAL glob('*')", "glob"),
        ("SELECT 1 FROM query('FROM shop.orders')", "query"),
        ("SELECT 1 FROM main.duckdb_settings()", "duckdb_settings"),
        ("SELECT 1 WHERE nextval('audit.flag_ids') > 0", "nextval"),
        ("SELECT 1 FROM 'landing/1.csv'", "no table 'landing/1.csv'"),
        ("SELECT 1 FROM a.csv", "no table 'a.csv'"),
        ("""SELECT 1 FROM "a.csv" WHERE EXISTS (WITH "a.csv" AS (SELECT 1) FROM "a.csv")""", "no table 'a.csv'"),
        ("SELECT 1 FROM orders o WHERE o.id = t.id", "Did you mean 'shop.orders'"),
        ("SELECT 1 FROM other.shop.orders o WHERE o.id = t.id", "no table 'other.shop.orders'"),
        ("SELECT count(*) FROM shop.orders o WHERE o.id = t.id", "HAVING"),
        ("SELECT fsum(o.amount) FROM shop.orders o WHERE o.id = t.id", "HAVING"),
        ("SELECT 1, max(o.id) FROM shop.orders o WHERE o.id = t.id GROUP BY ALL", "HAVING"),
        ("SELECT 1 WHERE t.bad UNION SELECT count(*) FROM shop.orders", "HAVING"),
        ("WITH n AS (SELECT count(*) FROM shop.orders o WHERE o.id = t.id) SELECT * FROM n", "HAVING"),
        ("SELECT t.amount < 0", "no WHERE"),
        ("SELECT t.bad", "no WHERE"),
        ("VALUES (t.bad)", "always yields a row"),
        ("SELECT contains(t.copy, o.copy) FROM shop.orders o", "no WHERE"),
        ("SELECT o.id = t.id FROM shop.orders o JOIN shop.orders p USING (id)", "no WHERE"),
        ("SELECT geomean(o.amount) FROM shop.orders o WHERE o.id = t.id", "HAVING"),
        ("SELECT 1 FROM shop.orders o WHERE o.id = t.id ORDER BY count(*)", "HAVING"),
        ("SELECT count(*) FROM shop.orders o WHERE o.id = t.id GROUP BY ROLLUP (o.id)", "HAVING"),
        ("SELECT count(*) FROM shop.orders o WHERE o.id = t.id GROUP BY ()", "HAVING"),
        ("WITH a AS (SELECT count(*) FROM shop.orders o WHERE o.id = t.id), b AS (FROM a) FROM b", "HAVING"),
        ("t.amount < 0", "use 'broken_when'"),
        ("SELECT 1 WHERE NOT EXISTS (FROM shop.orders o WHERE o.idd = t.id)", "no column 'idd'. Did you mean 'id'"),
        pytest.param("SELECT 1 WHERE t.copy = '\ud800'", "not UTF-8", id="surrogate"),
        ("SELECT CASE WHEN t.amount < 0 THEN 1 END", "no WHERE"),
        ("SELECT o.amount > t.amount FROM shop.orders o", "no WHERE"),
        ("SELECT EXISTS (SELECT 1 FROM shop.orders o WHERE o.id > t.id)", "no WHERE"),
        ("SELECT 1 FROM shop.orders T WHERE t.amount < 0", "hides the evaluated row"),
        ("SELECT 1 FROM (SELECT 1 AS amount) t WHERE t.amount < 0", "hides the evaluated row"),
        ("SELECT 1 WHERE t.amuont < 0", "amuont"),
        ("SELECT 1 WHERE t.id = :pipline_run_id", "Did you mean 'pipeline_run_id'"),
        pytest.param("SELECT 1 WHERE " + "(" * 5000 + "t.bad" + ")" * 5000, "nested over the limit", id="deep"),
        pytest.param("SELECT 1 WHERE t.id IN (" + "1," * 200_000 + "1)", "limit", id="long"),
    ],
)
def test_check_rule_rejects_invalid_sql_with_reason(catalog, sql, expected_message):
    with pytest.raises(SqlGuardError, match="rule 'checked'") as raised:
        check_rule(BusinessRule("shop.orders", "checked", sql, "id"), catalog)
    assert expected_message in str(raised.value)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1 WHERE t.copy = 'drop table'",
        "SELECT t.id FROM shop.orders o JOIN shop.orders p ON p.id = t.id AND o.id = p.amount",
        "SELECT t.id FROM (SELECT 1 AS one WHERE bad)",
        "SELECT t.id FROM unnest([t.amount])",
        "SELECT t.id EXCEPT SELECT id FROM shop.orders",
        "SELECT 1 FROM audit.open_flags f WHERE f.key = t.id::TEXT",
        "SELECT count(*) FROM shop.orders o WHERE o.id = t.id GROUP BY o.copy",
        "SELECT count(*) OVER () FROM shop.orders o WHERE o.id = t.id",
        "SELECT (SELECT count(*) FROM shop.orders) WHERE t.bad",
        "SELECT 1 FROM (SELECT count(*) n FROM shop.orders o WHERE o.id = t.id) c WHERE n > 1",
        "SELECT 1 FROM range(3) r(n), generate_series(1, 2) WHERE n = t.id",
        "WITH RECURSIVE up(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM up WHERE n < 3) FROM up WHERE n = t.id",
    ],
)
def test_check_rule_accepts_valid_sql(catalog, sql):
    assert check_rule(BusinessRule("warehouse.SHOP.Orders", "checked", sql, ["ID"]), catalog) is None


def test_check_rule_reports_all_problems(catalog):
    with pytest.raises(SqlGuardError) as raised:
        check_rule(BusinessRule("shop.orders", "checked", "SELECT t.bad", "idd"), catalog)
    sql_problem, key_problem = raised.value.problems
    assert "no WHERE" in sql_problem.message
    assert key_problem.hint == "Did you mean 'id'?"


def test_run_evaluates_no_rule_if_any_is_invalid(project):
    typos = [{"name": name, "wave": 2, "broken_when": f"t.{name} > 0"} for name in ("one", "two")]
    project.define_external_orders(NEGATIVE_RULE, *typos, query="SELECT 1 AS id, -1 AS amount")
    with pytest.raises(SqlGuardError, match=r"(?s)orders.yaml:\d+: rule 'one'.*rule 'two'"):
        project.evaluate_rules()
    assert project.query_rows("FROM audit.rule_runs") == []


@pytest.mark.parametrize(
    ("sql", "expected_warning"),
    [
        ("SELECT 1 WHERE t.id NOT IN (SELECT nullable_id FROM shop.other)", "NOT IN flags nothing"),
        ("SELECT 1 WHERE t.id NOT IN (SELECT nullable_id FROM shop.other WHERE nullable_id IS NOT NULL)", None),
        ("SELECT 1 WHERE t.id NOT IN (SELECT required_id FROM shop.other)", None),
        ("SELECT 1 WHERE t.name = NULL", "comparison with NULL"),
        ("SELECT 1 WHERE t.name NOT IN ('a', NULL)", "comparison with NULL"),
        ("SELECT 1 WHERE t.name IS NULL OR coalesce(t.name, NULL) = 'a'", None),
        ("SELECT 1 FROM shop.other o WHERE t.name LIKE o.pattern", "nested loop"),
        ("SELECT 1 FROM shop.other o WHERE o.required_id = t.id AND t.name LIKE o.pattern", None),
        ("SELECT o.nullable_id < 0 FROM shop.other o WHERE o.required_id = t.id", "selects a condition"),
    ],
)
def test_validate_rules_reports_lint_warnings(project, sql, expected_warning):
    project.define_table("orders", {"external": True}, key="id", rules=[{"name": "checked", "sql": sql}])
    with warehouse.connect_in_memory(project.load_config()) as connection:
        connection.execute("""CREATE SCHEMA shop; CREATE TABLE shop.orders (id INT, name TEXT);
            CREATE TABLE shop.other (nullable_id INT, required_id INT NOT NULL, pattern TEXT)""")
        result = validate_rules(project.load_config(), connection)
    assert result.problems == []
    assert [expected_warning in str(warning) for warning in result.warnings] == ([True] if expected_warning else [])
