from datetime import UTC, datetime
from decimal import Decimal

import pytest
import sqlalchemy

from etlcraft_dagster_tests.pipeline.publishing.helpers import TargetFixture
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.postgres import POSTGRES_PASSWORD

NEXT_TRANSACTION_ID = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text"
TYPE_CASES = [
    (r"""'a,"b' || chr(10) || '\.%s'""", "text", 'a,"b\n\\.%s'),
    ("''", "text", ""),
    ("NULL::VARCHAR", "text", None),
    ("'a' || chr(0)", "text", "a\ufffd"),
    ("12.50::DECIMAL(38, 2)", "numeric(38,2)", Decimal("12.50")),
    (f"{2**64 - 1}::UBIGINT", "numeric", Decimal(2**64 - 1)),
    ("0.1::DOUBLE + 0.2", "double precision", 0.1 + 0.2),
    ("'-inf'::FLOAT", "real", float("-inf")),
    (r"'\x00\xFF'::BLOB", "bytea", b"\x00\xff"),
    ("'2026-01-02 03:04:05+01'::TIMESTAMPTZ", "timestamp with time zone", datetime(2026, 1, 2, 2, 4, 5, tzinfo=UTC)),
    ("'2026-01-02 00:00:00.0000012'::TIMESTAMP_NS", "timestamp without time zone", datetime(2026, 1, 2, microsecond=1)),
    ("[]::INT[]", "jsonb", []),
    ("NULL::INT[]", "jsonb", None),
    ("MAP {'k': [1, NULL]}", "jsonb", {"k": [1, None]}),
    (
        r"""{'a': ['nan'::DOUBLE, '-inf', 1], 'NaN': 'a "NaN\', 'c': '\u0000' || chr(0)}""",
        "jsonb",
        {"a": ["NaN", "-Infinity", 1], "NaN": 'a "NaN\\', "c": "\\u0000\ufffd"},
    ),
]


@pytest.fixture
def target(project, postgres_url):
    project.define_orders(NEGATIVE_RULE, load="append")
    return TargetFixture(project, f"{postgres_url}?options=-cTimeZone=Asia/Tokyo")


def publish_query(project, target, query, exit_code=0):
    project.define_external_orders(query=query)
    target.configure(tables=["orders"])
    return target.publish(exit_code)


def test_values_and_types_arrive_unchanged_or_with_a_warning(project, target):
    items = ", ".join(f'{value} AS "c%:""{index}"' for index, (value, *_) in enumerate(TYPE_CASES))
    assert "1 rows of shop.orders have a NUL" in publish_query(project, target, f"SELECT {items}")
    types = target.execute_sql("""SELECT format_type(atttypid, atttypmod) FROM pg_attribute
        WHERE attrelid = 'shop.orders'::regclass AND attnum > 0 ORDER BY attnum""")
    assert [name for (name,) in types] == [expected_type for _, expected_type, _ in TYPE_CASES]
    assert target.execute_sql("TABLE shop.orders") == [tuple(expected for *_, expected in TYPE_CASES)]
    assert "no table changed" in target.publish()


def test_extreme_dates_and_intervals_arrive_unchanged(project, target):
    values = ["DATE '0044-03-15 (BC)'", "TIMESTAMP '0044-03-15 (BC) 12:00:00'", "DATE 'infinity'", "DATE '12345-01-02'"]
    values += ["INTERVAL '-1 month 2 days -3 seconds'", "TIMETZ '01:02:03+04'", "TIME_NS '01:02:03.5'"]
    publish_query(project, target, f"SELECT {', '.join(f'{value} AS c{index}' for index, value in enumerate(values))}")
    assert target.execute_sql("SELECT concat_ws('|', c0, c1, c2, c3, c4, c5, c6) FROM shop.orders") == [
        ("0044-03-15 BC|0044-03-15 12:00:00 BC|infinity|12345-01-02|-1 mons +2 days -00:00:03|01:02:03+04|01:02:03.5",)
    ]


def test_run_that_changes_nothing_sends_nothing(project, target):
    project.define_table("totals", {"sql": "SELECT count(*) AS id FROM shop.orders"})
    target.load_and_publish("1.csv", "id,amount / 1,-1 / 2,2")
    target.execute_sql("ANALYZE")  # so that autovacuum uses no transaction id
    transaction_id = target.execute_sql(NEXT_TRANSACTION_ID)
    project.load_and_evaluate(force=True)
    assert "no table changed" in target.publish()
    assert target.execute_sql(NEXT_TRANSACTION_ID) == transaction_id


@pytest.mark.parametrize("load", ["append", "scd1", "scd2"])
def test_only_changed_rows_are_sent(project, target, load):
    project.define_orders(NEGATIVE_RULE, load=load)
    target.load_and_publish("1.csv", "id,amount / 1,-1 / 2,2 / 3,3")
    query = 'SELECT xmin::text, "errCol" FROM shop.orders WHERE id = 2'
    [(transaction_id, errors)] = target.execute_sql(query)
    project.invoke_cli("waive", "orders", "negative", "1", "--reason", "refund")
    assert "shop.orders (rows written: 3)" in target.load_and_publish("2.csv", "id,amount / 3,4 / 5,5")
    assert target.execute_sql(query) == [(transaction_id, errors)]
    assert target.execute_sql("SELECT id, amount FROM shop.orders ORDER BY 1, 2") == project.select_sorted(
        "id, amount", "orders_clean"
    )


def test_overwrite_sends_changed_rows_and_survives_new_load_mode(project, target):
    project.define_orders()
    target.load_and_publish("all.csv", "id,amount / 1,1 / 2,2 / 3,3")
    assert "shop.orders (rows written: 1)" in target.load_and_publish("all.csv", "id,amount / 1,1 / 2,5")
    assert target.execute_sql("SELECT id, amount FROM shop.orders ORDER BY id") == [(1, 1), (2, 5)]
    project.define_orders(load="append")
    project.load_table(reload=True)
    target.publish()
    assert target.select_ids() == [1, 2]


def test_rejected_transaction_changes_nothing_and_is_caught_up(project, target):
    target.load_and_publish("1.csv", "id,amount / 1,1")
    target.load_and_publish("2.csv", "id,amount / 2,-2 / 3,3")
    target.execute_sql("ALTER TABLE audit.flags ADD CONSTRAINT reject_waiver CHECK (NOT waived)")
    project.invoke_cli("waive", "orders", "negative", "2", "--reason", "refund")
    output = target.publish(exit_code=1)
    assert "reject_waiver" in output
    assert POSTGRES_PASSWORD not in output
    assert target.select_ids() == [1, 3]

    target.execute_sql("ALTER TABLE audit.flags DROP CONSTRAINT reject_waiver")
    assert "shop.orders (rows written: 2)" in target.publish()  # the rows of the second load only
    assert target.select_ids() == [1, 2, 3]


def test_open_transaction_keeps_its_snapshot_and_does_not_block(project, target):
    project.define_orders()
    target.load_and_publish("all.csv", "id,amount / 1,1")
    engine = sqlalchemy.create_engine(target.url, isolation_level="REPEATABLE READ", poolclass=sqlalchemy.NullPool)
    with engine.connect() as reader:
        assert reader.exec_driver_sql("SELECT id FROM shop.orders").all() == [(1,)]
        target.load_and_publish("all.csv", "id,amount / 2,2")
        assert reader.exec_driver_sql("SELECT id FROM shop.orders").all() == [(1,)]
    assert target.select_ids() == [2]


def test_new_column_keeps_dependent_view(project, target):
    publish_query(project, target, "SELECT 1 AS id")
    target.execute_sql("CREATE VIEW shop.order_ids AS SELECT id FROM shop.orders")
    publish_query(project, target, "SELECT 2 AS id, 'a' AS note")
    assert target.select_ids("order_ids") == [2]


def test_name_that_postgres_would_truncate_is_rejected(project, target):
    assert "would truncate" in publish_query(project, target, f"SELECT 1 AS {'é' * 32}", exit_code=1)


def test_table_removed_from_target_stays_with_a_warning(target):
    target.load_and_publish("1.csv", "id,amount / 1,1")
    target.configure(tables=[])
    assert "no longer published" in target.publish()
    assert target.select_ids() == [1]
