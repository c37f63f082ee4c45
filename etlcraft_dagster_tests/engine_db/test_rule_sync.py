from etlcraft_dagster.business_rules import build_rule_sql
from etlcraft_dagster_tests.support.definitions import NEGATIVE_RULE

RULES_QUERY = (
    "SELECT BUSINESS_RULE_ID, BUSINESS_RULE_NAME, SEQUENCE_NUMBER, ACTIVE_FLAG FROM CFG_BUSINESS_RULES ORDER BY 1"
)


def define_and_sync(project, engine_db, *rules):
    project.define_external_orders(*rules)
    config = engine_db.load_effective_project(project.load_config())
    engine_db.sync_rules(config, lambda table, rule: build_rule_sql(config, table, rule))


def test_sync_writes_rule_to_etl_craft_columns(project, engine_db, external_client):
    sql = "SELECT 1 WHERE t.note LIKE '%:x'"
    define_and_sync(project, engine_db, {"name": "wildcard", "sql": sql, "type": "REPORT", "key": ["a", "b"]})
    assert external_client("""SELECT BUSINESS_RULE_SQL, BUSINESS_RULE_TYPE, BUSINESS_RULE_KEY_COLUMN, TARGET_TABLE,
        MIRRORED_FROM FROM CFG_BUSINESS_RULES""") == [(sql, "REPORT", "a, b", "shop.orders", "tables/orders.yaml")]


def test_sync_keeps_rule_id_through_edit_rename_and_removal(project, engine_db, external_client):
    define_and_sync(project, engine_db, NEGATIVE_RULE)
    define_and_sync(project, engine_db, NEGATIVE_RULE | {"name": "low", "renamed_from": "negative", "wave": 2})
    assert external_client(RULES_QUERY) == [(1, "low", 2, "Y")]
    assert engine_db.get_rule_ids() == {("shop.orders", "low"): 1}
    define_and_sync(project, engine_db)
    assert external_client(RULES_QUERY) == [(1, "low", 2, "N")]
    assert engine_db.get_deactivated_rules() == set()


def test_sync_overwrites_external_update(project, engine_db, external_client):
    define_and_sync(project, engine_db, NEGATIVE_RULE)
    external_client("UPDATE CFG_BUSINESS_RULES SET ACTIVE_FLAG = 'N', SEQUENCE_NUMBER = 9")
    define_and_sync(project, engine_db, NEGATIVE_RULE)
    assert external_client(RULES_QUERY) == [(1, "negative", 1, "Y")]


def test_sync_does_not_rewrite_unchanged_rule(project, engine_db, external_client):
    define_and_sync(project, engine_db, NEGATIVE_RULE)
    define_and_sync(project, engine_db, NEGATIVE_RULE)
    assert external_client("SELECT UPDATED_DATE FROM CFG_BUSINESS_RULES") == [(None,)]


def test_sync_skips_explicitly_inserted_id(project, engine_db, external_client):
    external_client("""INSERT INTO CFG_BUSINESS_RULES
        (BUSINESS_RULE_ID, BUSINESS_RULE_NAME, BUSINESS_RULE_SQL, TARGET_TABLE)
        VALUES (1, 'inserted', 'SELECT 1', 'shop.orders')""")
    define_and_sync(project, engine_db, NEGATIVE_RULE)
    assert external_client(RULES_QUERY) == [(1, "inserted", 1, "Y"), (2, "negative", 1, "Y")]
