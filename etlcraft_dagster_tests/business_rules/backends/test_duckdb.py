"""Whatever its form and optimizations, a rule flags the keys of the reference query in the specification."""

import threading
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from etlcraft_dagster import warehouse
from etlcraft_dagster.business_rules.backends import duckdb_optimizer
from etlcraft_dagster.business_rules.backends.join_rewriter import rewrite_as_join
from etlcraft_dagster.warehouse import Catalog

ORDERS = """SELECT n AS id, n % 7 AS customer_id, (n * 37) % 1000 - 50 AS total, n % 120 AS qty,
    CASE WHEN n % 11 > 0 THEN 'r' || n % 45 END AS ref, if(n % 2 = 0, 'number', 'word') AS kind,
    if(n % 2 = 0, (n % 5)::VARCHAR, 'abc') AS note, 1 AS pipeline_run_id FROM range(60) r(n)"""
PARENT = "SELECT 1 FROM shop.customers c WHERE c.id = t.customer_id"
QUERY_FORMS = [
    "SELECT 1",
    "SELECT 1 WHERE t.total <= 0",
    PARENT,
    f"{PARENT} AND c.blocked AND t.total > 500",
    "SELECT 1 WHERE t.ref IS NULL OR TRIM(t.ref) = ''",
    "select null where qty not between 1 and 50",
    "SELECT 1 WHERE t.customer_id NOT IN (SELECT id FROM shop.customers)",
    f"SELECT 1 WHERE NOT EXISTS ({PARENT})",
    "SELECT 1 FROM shop.orders o WHERE o.ref IS NOT DISTINCT FROM t.ref HAVING COUNT(*) > 1",
    "SELECT 1 FROM (SELECT id, RANK() OVER (ORDER BY total DESC) n FROM shop.orders) r WHERE r.id = t.id AND r.n = 1",
    "WITH b AS (SELECT id FROM shop.customers WHERE blocked) SELECT 1 FROM b WHERE b.id = t.customer_id",
    "SELECT 1 WHERE t.total <= 0 UNION ALL SELECT 1 WHERE t.qty > 55",
    "SELECT 1 WHERE t.kind = 'number' AND CAST(t.note AS INTEGER) > 2",
    "SELECT 1 WHERE /* where */ t.total > 900 -- cap\n OR t.ref = 'delete; :pipeline_run_id'",
    "SELECT 1 WHERE t.total > 800 LIMIT 0",
    "SELECT t.total * 2 AS twice WHERE twice > 1500",
    "SELECT 1 FROM unnest([t.qty, t.total]) u(v) WHERE v = 24",
    "FROM warehouse.shop.customers c WHERE c.id = t.customer_id AND c.blocked",
    "VALUES (1)",
    """SELECT 1 /* é */ FROM "shop" . customers WHERE 'é' > '' AND customers.id = t.customer_id AND blocked""",
    "SELECT 1 FROM shop.customers WHERE shop.customers.id = t.customer_id AND id = t.customer_id AND blocked",
    f"{PARENT} AND t.rowid > 10",
    f"{PARENT} AND contains(t::VARCHAR, 'word')",
    f"{PARENT} AND c.id < (SELECT count(*) - 1 FROM shop.customers)",
]
COMPARISONS = st.one_of(
    st.integers(0, 998).map("t.total > {}".format),
    st.integers(0, 44).map("t.ref < 'r{}'".format),
    st.just("t.ref IS NULL"),
)
CONNECTIVES = st.sampled_from(["({} AND {})", "{} OR {}", "NOT ({} OR {})"])
PREDICATES = st.recursive(
    COMPARISONS, lambda operand: st.builds(str.format, CONNECTIVES, operand, operand), max_leaves=8
)
JOIN_KEYS = ["o.ref = t.ref", "t.qty = o.total", "o.id = t.customer_id", "o.customer_id = t.qty"]
FILTERS = ["o.total > t.total", "o.id <> t.id", "(o.qty < 30 OR t.ref IS NULL)", "o.ref IS NOT NULL", "t.id > 9"]
AGGREGATES = ["count(*)", "count(DISTINCT o.ref)", "sum(o.total) / 2", "coalesce(max(o.qty), -1)", "min(o.id - t.id)"]
JOIN_FORMS = [
    "SELECT 1 FROM shop.orders o WHERE o.ref = t.ref AND o.id <> t.id",
    "SELECT 1 FROM shop.orders o WHERE o.ref = t.ref HAVING count(*) = 0",
    "SELECT 1 FROM shop.orders o WHERE o.ref = t.ref GROUP BY o.ref HAVING count(*) > 1",
]


@st.composite
def lookup_queries(draw):
    """Generate a correlated lookup, which may aggregate and group."""
    join_key = draw(st.sampled_from(JOIN_KEYS))
    where = " AND ".join([join_key, *draw(st.lists(st.sampled_from(FILTERS), max_size=2, unique=True))])
    having = f"HAVING {draw(st.sampled_from(AGGREGATES))} {draw(st.sampled_from(['= 0', '> 1', '< t.qty', 'IS NULL']))}"
    lookup_column = next(side for side in join_key.split(" = ") if side.startswith("o."))
    suffix = draw(st.sampled_from(["", having, f"GROUP BY {lookup_column} {having}", f"GROUP BY o.kind {having}"]))
    return f"SELECT 1 FROM shop.orders o WHERE {where} {suffix}"


def create_tables(project):
    project.replace_table(ORDERS)
    project.replace_table("SELECT n AS id, n = 2 AS blocked FROM range(5) r(n)", "customers")
    return project


@pytest.fixture
def shop_project(project):
    return create_tables(project)


def assert_matches_reference(shop_project, statements):
    shop_project.define_external_orders(
        *({"name": f"r{n}", "sql": sql} for n, sql in enumerate(statements)), query=ORDERS
    )
    shop_project.evaluate_rules()
    with warehouse.connect(shop_project.load_config()) as connection:
        for n, sql in enumerate(statements):
            expected = connection.sql(f"SELECT DISTINCT t.id FROM shop.orders t WHERE EXISTS ({sql}) ORDER BY 1")
            flagged = connection.sql(f"SELECT key::INT FROM audit.open_flags WHERE rule = 'r{n}' ORDER BY 1")
            assert flagged.fetchall() == expected.fetchall(), sql


def test_each_query_form_matches_reference_query(shop_project):
    assert_matches_reference(shop_project, QUERY_FORMS)


@settings(max_examples=2)
@given(st.lists(st.lists(PREDICATES, min_size=10, max_size=10), min_size=3, max_size=3))
def test_shared_scans_match_reference_query_after_edits(create_project, predicate_lists):
    project = create_tables(create_project())
    for parallelism, predicates in zip((1, 3, 8), predicate_lists, strict=True):
        project.write_settings(max_parallel_tasks=parallelism)
        assert_matches_reference(project, [f"SELECT 1 WHERE {predicate}" for predicate in predicates])


@pytest.mark.parametrize("suffix", [";", " ; -- cap", " -- cap; really", ";;\n", " /* cap */"])
def test_trailing_semicolon_or_comment_is_ignored(shop_project, suffix):
    shop_project.define_external_orders({"name": "cap", "sql": f"SELECT 1 WHERE t.id = 3{suffix}"}, query=ORDERS)
    assert shop_project.evaluate_rules().flagged == 1


def test_parameters_resolve_to_columns_of_evaluated_row(project):
    sql = "SELECT 1 WHERE :pipeline_run_id = 8 AND :task_run_id > 0 AND :PIPELINE_ID::INT = 1"
    project.define_external_orders(
        {"name": "eighth", "sql": sql}, query="FROM (VALUES (1, 7), (2, 8)) v(id, pipeline_run_id)"
    )
    project.evaluate_rules()
    assert project.get_flagged_keys() == ["2"]


@pytest.mark.parametrize(
    ("shorthand", "keys"),
    [
        ({"not_null": ["code", "Long Name"]}, ["3", "4"]),
        ({"unique": "code"}, ["1", "2"]),
        ({"unique": ["code", "long name"]}, []),
        ({"accepted_values": {"column": "long name", "values": ["it's", "NULL"]}}, ["2", "5"]),
        ({"references": {"column": "code", "table": "shop.codes", "to": "code"}}, ["4", "5"]),
    ],
)
def test_shorthands_pass_nulls_and_ignore_closed_versions(project, shorthand, keys):
    rows = """FROM (VALUES (1, 'a', 'it''s', 'Y'), (2, 'a', 'x', 'Y'), (3, NULL, 'NULL', 'Y'), (4, 'b', NULL, 'Y'),
        (5, 'c', 'y', NULL), (6, 'c', 'y', 'N')) v(id, code, "Long Name", ACTIVE_FLAG)"""
    project.define_external_orders({"name": "short", **shorthand}, query=rows)
    project.query_rows(
        "CREATE TABLE shop.codes AS FROM (VALUES ('a', 'Y'), ('b', 'N'), (NULL, 'Y')) v(code, active_flag)"
    )
    project.evaluate_rules()
    assert project.get_flagged_keys() == keys


def test_optimizer_does_not_use_shared_connection_from_worker_threads(shop_project, monkeypatch):
    threads, get_columns = set(), Catalog.get_columns
    monkeypatch.setattr(duckdb_optimizer, "LARGE_TABLE_ROWS", 0)
    monkeypatch.setattr(
        Catalog, "get_columns", lambda *args: threads.add(threading.current_thread()) or get_columns(*args)
    )
    shop_project.query_rows("CREATE TABLE shop.copy AS FROM shop.orders")
    assert_matches_reference(shop_project, ["SELECT 1 FROM shop.copy o WHERE o.id = t.id AND o.total > t.qty"])
    assert threads == {threading.current_thread()}


def test_optimizer_produces_each_join_type(shop_project, monkeypatch):
    joins = []
    monkeypatch.setattr(duckdb_optimizer, "LARGE_TABLE_ROWS", 0)
    monkeypatch.setattr(
        duckdb_optimizer, "rewrite_as_join", lambda *args: joins.append(rewrite_as_join(*args)) or joins[-1]
    )
    assert_matches_reference(shop_project, JOIN_FORMS)
    assert {join.clause.split()[0] for join in joins} == {"SEMI", "LEFT", "JOIN"}


@settings(max_examples=4)
@given(st.lists(lookup_queries(), min_size=18, max_size=18, unique=True))
@example(QUERY_FORMS + JOIN_FORMS)
def test_optimized_lookups_match_reference_query_on_whole_table_and_small_scope(create_project, statements):
    project = create_tables(create_project())
    with patch.object(duckdb_optimizer, "LARGE_TABLE_ROWS", 0):
        assert_matches_reference(project, statements)
        expected_flags = project.get_open_flags()
        project.query_rows("UPDATE shop.orders SET pipeline_run_id = 2 WHERE id % 15 = 1")
        project.query_rows("DELETE FROM audit.AUD_BUSINESS_RULES_RESULTS WHERE BUSINESS_RULE_KEY::INT % 15 = 1")
        project.evaluate_rules(pipeline_run_id=2)
    assert project.get_open_flags() == expected_flags


def test_parameter_may_be_first_projection(project):
    rule = {"name": "negative", "sql": "SELECT :pipeline_run_id WHERE t.amount < 0"}
    project.define_external_orders(rule, query="FROM (VALUES (1, 5), (2, -5)) v(id, amount)")
    project.evaluate_rules()
    assert project.get_flagged_keys() == ["2"]
