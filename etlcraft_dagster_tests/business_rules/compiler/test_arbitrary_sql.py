"""The SQL guard accepts a string or raises `SqlGuardError`, whatever the string is."""

from contextlib import suppress

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etlcraft_dagster.business_rules import BusinessRule, SqlGuardError, check_rule
from etlcraft_dagster.warehouse import Catalog
from etlcraft_dagster_tests.support.strategies import mutations

RULES = [
    "SELECT 1 WHERE t.amount < 0 OR trim(t.note) = ''; -- why",
    "SELECT 1 WHERE t.id NOT IN (SELECT id FROM shop.parents) AND t.PIPELINE_RUN_ID = :pipeline_run_id",
    "SELECT 1 FROM shop.orders o WHERE o.note IS NOT DISTINCT FROM t.note GROUP BY o.note HAVING count(*) > 1",
    "SELECT 1 FROM (SELECT id, rank() OVER (ORDER BY amount DESC) n FROM shop.orders) r WHERE r.id = t.id AND n = 1",
    "WITH b AS (SELECT id FROM shop.parents) SELECT 1 FROM b JOIN shop.orders o USING (id) WHERE b.id = t.id LIMIT 1",
    "SELECT 1 WHERE t.amount::text LIKE '-%' UNION ALL SELECT 1 FROM unnest([1, 2]) u(n) WHERE n = t.id",
    "FROM shop.parents p WHERE CASE WHEN p.id > t.id THEN date_trunc('day', now()) - INTERVAL 1 DAY END > now()",
    "WITH RECURSIVE c(n) AS (VALUES (1) UNION SELECT n + 1 FROM c WHERE n < 3) SELECT * FROM c WHERE {'a': n}.a = t.id",
]
UNUSUAL_SYNTAX = r"""
    t ( ) [ ] { } , . ; : :: ? $1 $a $$ * -- /* */ ' " "" ` \ 1e999 NULL ALL () -> => := @ # % 'a.csv' é
    SELECT FROM WITH TABLE VALUES PIVOT UNPIVOT LATERAL EXCEPT QUALIFY INTO AS ON DESCRIBE SAMPLE FILTER
    COLUMNS('x') count() max(1,2) range(3) read_csv('a') error('x') struct_pack() strftime() map() E'\x'
"""
UNUSUAL_TOKENS = [*UNUSUAL_SYNTAX.split(), *"\0\ud800\n\r\u00a0"]
FRAGMENTS = st.sampled_from([*UNUSUAL_TOKENS, *(f" {token} " for token in UNUSUAL_TOKENS)])


@pytest.fixture(scope="module")
def catalog():
    with duckdb.connect(config={"enable_external_access": False, "threads": 1}) as connection:
        connection.execute("""CREATE SCHEMA shop; CREATE TABLE shop.parents (id BIGINT);
            CREATE TABLE shop.orders (id BIGINT, amount INT, note TEXT, PIPELINE_RUN_ID BIGINT)""")
        yield Catalog.read(connection)


@pytest.mark.parametrize("sql", RULES)
def test_check_rule_accepts_unmutated_rules(catalog, sql):
    assert check_rule(BusinessRule("shop.orders", "r", sql, "id"), catalog) is None


@settings(max_examples=max(500, settings.default.max_examples))
@given(sql=mutations(RULES, FRAGMENTS))
def test_check_rule_raises_only_sql_guard_error(catalog, sql):
    with suppress(SqlGuardError):
        check_rule(BusinessRule("shop.orders", "r", sql, "id"), catalog)
