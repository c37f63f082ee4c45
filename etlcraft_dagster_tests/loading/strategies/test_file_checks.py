import pytest

STATUS_RULE = {"name": "known_status", "accepted_values": {"column": "status", "values": ["open"]}}


def write_ids(project, name, ids):
    project.write_csv(name, " / ".join(["id", *map(str, ids)]))


@pytest.mark.parametrize("mode", ["overwrite", "append", "scd1"])
def test_file_without_column_of_a_rule_is_rejected_until_optional(project, mode):
    project.define_table("orders", key="id", load=mode, rules=[STATUS_RULE])
    project.write_csv("1.csv", "id / 1")
    project.write_csv("2.csv", "id,Status / 2,open")
    project.load_table()
    project.load_table(reload=True)
    project.write_csv("3.csv", "id,state / 3,lost")
    project.assert_load_fails("3.csv", "'Status'", "known_status", "aliases", "optional")
    source = {"columns": {"status": {"type": "string", "optional": True}}}
    project.define_table("orders", source, key="id", load=mode, rules=[STATUS_RULE])
    assert project.load_table().total_rows == 3


def test_rule_of_another_table_requires_the_column(project):
    project.define_table("orders", load="append")
    rule = {"name": "has_order", "references": {"column": "id", "table": "shop.orders", "to": "code"}}
    project.define_table("refunds", key="id", rules=[rule])
    project.write_csv("1.csv", "id,code / 1,a")
    project.write_csv("2.csv", "id / 2")
    project.assert_load_fails("2.csv", "'code'", "has_order")


def test_merge_rejects_missing_column_only_if_it_would_erase_values(project):
    project.define_table("orders", key="id", load="scd1")
    project.write_csv("1.csv", "id,note / 1,a / 2,")
    project.write_csv("2.csv", "id / 2 / 3")
    project.load_table()
    path = project.write_csv("3.csv", "id / 1")
    project.assert_load_fails("3.csv", "'note'", "set to null")
    path.unlink()
    project.write_file("landing/orders/3.jsonl", '{"id": "1"}\n')
    project.load_table()
    assert project.select_sorted("note") == [None] * 3


def test_second_currency_in_later_file_is_rejected(project):
    project.define_table("orders", {"columns": {"amount": "decimal(9,2)"}}, load="append")
    project.write_csv("1.csv", "amount / $1")
    project.write_csv("2.csv", "amount / 2")
    project.load_table()
    project.write_csv("3.csv", "amount / €3")
    project.assert_load_fails("3.csv", "€", "1.csv", "$")
    project.unload_file("1.csv")
    assert project.load_table().total_rows == 2


def test_skipped_lines_are_counted_and_listed_up_to_twenty(project):
    project.define_table("orders")
    project.write_csv("1.csv", " / ".join(f"id,v / {n},a" for n in range(24)) + " / , / 99,b")
    result = project.load_table()
    assert (result.rows_skipped, len(result.warnings)) == (24, 21)
    assert result.warnings[0] == "landing/orders/1.csv: line 3 is skipped."
    assert result.warnings[-1].endswith(": 3.")
    assert project.query_column("SELECT ROWS_SKIPPED FROM audit.AUD_LOADS") == [24]


def test_overwrite_with_zero_rows_needs_allow_empty(project):
    project.define_table("orders")
    for ids in ([], [1]):
        write_ids(project, "1.csv", ids)
        project.load_table()
    write_ids(project, "1.csv", [])
    project.assert_load_fails("allow_empty")
    project.define_table("orders", {"allow_empty": True})
    assert project.load_table().total_rows == 0


@pytest.mark.parametrize("mode", ["scd1", "scd2"])
@pytest.mark.parametrize(("fields", "limit"), [({}, 50), ({"max_missing_keys": 3}, 3)])
def test_snapshot_may_remove_at_most_max_missing_keys(project, mode, fields, limit):
    project.define_table("orders", key="id", load=mode, missing_keys="close", **fields)
    write_ids(project, "1.csv", range(100))
    project.load_table()
    write_ids(project, "2.csv", range(limit + 1, 300))
    project.assert_load_fails("2.csv", f"{limit + 1} of the 100 current keys", "max_missing_keys")
    write_ids(project, "2.csv", range(limit, 100))
    assert project.load_table().keys_removed == limit


@pytest.mark.parametrize(("columns", "expected_count"), [({}, 1), ({"day": "string"}, 2)])
def test_merge_compares_only_declared_partition_columns(project, columns, expected_count):
    project.define_table("orders", {"files": "landing/orders/*/*.csv", "columns": columns}, key="id", load="scd2")
    for day in (1, 2):
        project.write_csv(f"day={day}/part.csv", "id,v / 1,a")
    assert project.load_table().total_rows == expected_count


@pytest.mark.parametrize("mode", ["overwrite", "append", "scd1"])
def test_undecoded_partition_value_of_format_1_requires_reload(project, mode):
    project.define_table("orders", {"files": "landing/orders/city={city}/*.csv"}, key="id", load=mode)
    project.write_csv("city=New%20York/1.csv", "id / 1")
    project.load_table()
    project.query_rows("UPDATE shop.orders SET city = 'New%20York'; UPDATE audit.AUD_LOADS SET ROWS_SKIPPED = NULL")
    project.assert_load_fails("New%20York", "--reload")
    project.load_table(reload=True)
    assert (project.load_table().warnings, project.select_sorted("city")) == ((), ["New York"])


@pytest.mark.parametrize("mode", ["scd1", "scd2"])
def test_run_summary_has_key_counts_and_skipped_rows(project, mode):
    project.define_table("orders", key="id", load=mode, missing_keys="close")
    project.write_csv("1.csv", "id,v / 1,a / 2,a / 3,a / 4,a")
    project.load_table()
    project.write_csv("2.csv", "id,v / 1,a / 2,b / 5,a / id,v / 6,a / 7,a")
    output = " ".join(project.invoke_cli("run").split())
    assert "rows loaded inserted updated removed rows skipped" in output
    assert "shop.orders 4 3 1 2 1 0" in output
    assert "2.csv: line 5 is skipped" in output


@pytest.mark.parametrize("limit", [1, "25%"])
def test_explicit_max_missing_keys_applies_to_small_table(project, limit):
    project.define_table("orders", key="id", load="scd1", missing_keys="close", max_missing_keys=limit)
    write_ids(project, "1.csv", range(4))
    write_ids(project, "2.csv", range(2))
    project.assert_load_fails("2 of the 4 current keys", "max_missing_keys")


@pytest.mark.parametrize(("content", "fragment"), [("id,note / 1,a", "max_missing_keys"), ("id / 1 / 2", "'note'")])
def test_reload_checks_corrected_file_like_new_input(project, content, fragment):
    project.define_table("orders", key="id", load="scd2", missing_keys="close", max_missing_keys=0)
    for day in (1, 2, 3):
        project.write_csv(f"{day}.csv", f"id,note / 1,{day} / 2,{day}")
    project.load_table()
    project.write_csv("2.csv", content)
    project.assert_load_fails("2.csv", fragment, reload=True)


def test_file_without_column_of_inserted_rule_is_rejected(project):
    project.define_table("orders", key="id", load="append")
    project.write_csv("1.csv", "id,status / 1,open")
    project.load_table()
    project.prepare_engine_db()
    project.query_engine_db("""
        INSERT INTO CFG_BUSINESS_RULES (BUSINESS_RULE_NAME, BUSINESS_RULE_SQL, BUSINESS_RULE_KEY_COLUMN, TARGET_TABLE)
        VALUES ('is_lost', 'SELECT 1 WHERE t.status IS NULL', 'id', 'shop.orders')""")
    project.write_csv("2.csv", "id,state / 2,lost")
    assert "'status', which the rule 'is_lost' reads" in project.invoke_cli("run", exit_code=1)


def test_file_without_key_column_of_a_rule_is_rejected(project):
    project.define_table("orders", key="id", load="append", rules=[STATUS_RULE])
    project.write_csv("1.csv", "id,status / 1,open")
    project.write_csv("2.csv", "order_id,status / 2,lost")
    project.assert_load_fails("2.csv", "'id'", "aliases")


def test_reload_applies_max_missing_keys_to_replaced_snapshot(project):
    project.define_table("orders", key="id", load="scd1", missing_keys="close")
    write_ids(project, "all.csv", range(100))
    project.load_table()
    write_ids(project, "all.csv", range(49))
    project.assert_load_fails("all.csv", "51 of the 100", "max_missing_keys", reload=True)
    write_ids(project, "all.csv", range(50))
    assert project.load_table(reload=True).total_rows == 50
