from datetime import UTC

import pytest

from etlcraft_dagster.pipeline import send_notifications
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE
from etlcraft_dagster_tests.support.postgres import POSTGRES_PASSWORD, execute_sql
from etlcraft_dagster_tests.support.processes import find_free_port

FLAGS_QUERY = """SELECT BUSINESS_RULE_RESULT_ID, BUSINESS_RULE_RUN_ID, BUSINESS_RULE_ID, BUSINESS_RULE_KEY,
    TARGET_TABLE, STATUS, ACTIVE_FLAG, END_DATE IS NULL, BUSINESS_RULE_NAME, CLEARED_REASON
    FROM {}AUD_BUSINESS_RULES_RESULTS ORDER BY 1"""
RULE_RUNS_QUERY = """SELECT BUSINESS_RULE_RUN_ID, STATUS, BUSINESS_RULE_NAME
    FROM {}AUD_BUSINESS_RULES_RUN_LOG ORDER BY 1"""


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, project):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else f"sqlite:///{project.root}/c.db"


def evaluate_and_publish(project, url, values, rule=NEGATIVE_RULE):
    project.write_settings(connections={"portal": url}, publish_flags="portal")
    project.define_external_orders(rule)
    project.replace_orders(values)
    project.evaluate_all_tasks()
    return send_notifications(project.load_config(), ["shop.orders"], {})


def assert_replica_equals_ledger(project, url):
    for query in (FLAGS_QUERY, RULE_RUNS_QUERY):
        assert execute_sql(url, query.format("")) == project.query_rows(query.format("audit."))


def test_replica_follows_opened_cleared_and_renamed_flags(project, url):
    rule = NEGATIVE_RULE
    for step in range(5):
        if step == 3:
            rule = NEGATIVE_RULE | {"name": "low", "renamed_from": "negative", "type": "REPORT"}
        values = f"SELECT range, (hash(range, {step}) % 3)::INT - 1 FROM range(4000)"
        assert evaluate_and_publish(project, url, values, rule) == []
        assert_replica_equals_ledger(project, url)


def test_replica_preserves_special_characters_in_keys(project, url):
    keys = ["NULL", "''", "'NULL'", r"'\.'", "'a,\"b'", "'é' || chr(10) || '%s'", "' a '"]
    assert evaluate_and_publish(project, url, f"VALUES {', '.join(f'({key}, -1)' for key in keys)}") == []
    assert len(project.get_open_flags()) == len(keys)
    assert_replica_equals_ledger(project, url)


def test_emptied_or_dropped_replica_is_rebuilt(project, url):
    for statement in ("DELETE FROM", "DROP TABLE"):
        evaluate_and_publish(project, url, "VALUES (1, -1)")
        execute_sql(url, f"{statement} AUD_BUSINESS_RULES_RESULTS")
        assert send_notifications(project.load_config(), ["shop.orders"], {}) == []
        assert_replica_equals_ledger(project, url)


def test_table_of_another_program_is_not_modified(project, url):
    execute_sql(url, "CREATE TABLE AUD_BUSINESS_RULES_RESULTS AS SELECT 7 AS id")
    [warning] = evaluate_and_publish(project, url, "VALUES (1, -1)")
    assert "another program's AUD_BUSINESS_RULES_RESULTS" in warning
    assert execute_sql(url, "SELECT * FROM AUD_BUSINESS_RULES_RESULTS") == [(7,)]


def test_replica_is_updated_after_outage(project, postgres_url):
    evaluate_and_publish(project, postgres_url, "VALUES (1, -1)")
    [warning] = evaluate_and_publish(
        project, f"{postgres_url.rpartition(':')[0]}:{find_free_port()}/gone", "VALUES (2, -1)"
    )
    assert "connection 'portal'" in warning
    assert POSTGRES_PASSWORD not in warning
    assert evaluate_and_publish(project, postgres_url, "VALUES (2, -1), (3, -1)") == []
    assert_replica_equals_ledger(project, postgres_url)


def test_only_changed_rows_are_written_with_utc_timestamps(project, postgres_url):
    url = f"{postgres_url}?options=-cTimeZone=Asia/Tokyo"
    query = "SELECT xmin::text, START_DATE FROM AUD_BUSINESS_RULES_RESULTS WHERE BUSINESS_RULE_KEY = '1'"
    evaluate_and_publish(project, url, "VALUES (1, -1), (2, -1)")
    [(transaction_id, flagged_at)] = execute_sql(url, query)
    evaluate_and_publish(project, url, "VALUES (1, -1), (3, -1)")
    assert execute_sql(url, query) == [(transaction_id, flagged_at)]
    assert [flagged_at.astimezone(UTC).replace(tzinfo=None)] == project.query_column(
        "SELECT flagged_at FROM audit.flags WHERE key = '1'"
    )


def test_state_of_warehouse_format_1_avoids_rewriting_the_replica(project, postgres_url):
    query = "SELECT xmin::text FROM AUD_BUSINESS_RULES_RESULTS WHERE BUSINESS_RULE_KEY = '1'"
    evaluate_and_publish(project, postgres_url, "VALUES (1, -1), (2, -1)")
    transaction_ids = execute_sql(postgres_url, query)
    project.query_rows("""
        DELETE FROM audit.AUD_PUBLISHED;
        INSERT INTO audit.AUD_PUBLISHED (TABLE_NAME, ID, CHECKSUM)
        SELECT 'AUD_BUSINESS_RULES_RESULTS', BUSINESS_RULE_RESULT_ID, hash(BUSINESS_RULE_RESULT_ID,
            BUSINESS_RULE_RUN_ID, BUSINESS_RULE_ID, BUSINESS_RULE_KEY, TARGET_TABLE, STATUS, ACTIVE_FLAG, START_DATE,
            END_DATE, BUSINESS_RULE_NAME, CLEARED_REASON) >> 32 FROM audit.AUD_BUSINESS_RULES_RESULTS
    """)
    assert evaluate_and_publish(project, postgres_url, "VALUES (1, -1), (3, -1)") == []
    assert_replica_equals_ledger(project, postgres_url)
    assert execute_sql(postgres_url, query) == transaction_ids


def test_rows_rejected_by_replica_are_sent_again(project, postgres_url):
    evaluate_and_publish(project, postgres_url, "VALUES (1, -1)")
    execute_sql(
        postgres_url,
        "ALTER TABLE AUD_BUSINESS_RULES_RESULTS ADD CONSTRAINT reject_key CHECK (BUSINESS_RULE_KEY <> '2')",
    )
    [warning] = evaluate_and_publish(project, postgres_url, "VALUES (1, 1), (2, -1)")
    assert "reject_key" in warning
    execute_sql(postgres_url, "ALTER TABLE AUD_BUSINESS_RULES_RESULTS DROP CONSTRAINT reject_key")
    assert send_notifications(project.load_config(), ["shop.orders"], {}) == []
    assert_replica_equals_ledger(project, postgres_url)
