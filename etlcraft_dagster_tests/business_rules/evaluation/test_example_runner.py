import pytest


@pytest.fixture
def shop_project(project):
    project.write_input_file("orders/1.csv", "id,amount,customer", "1,1,a")
    project.write_input_file("customers/1.csv", "id,blocked", "a,N")
    project.define_table("customers", key="id", load="scd2")
    return project


def test_failed_example_reports_row_and_line(shop_project):
    examples = {"breaks": [{"amount": -1}, {"amount": 5}], "passes": [{"Amount": 0}, {"amount": None}]}
    shop_project.define_orders({"name": "edge", "broken_when": "t.amount <= 0", "examples": examples})
    failures = [
        line
        for line in shop_project.invoke_cli("test", exit_code=1).splitlines()
        if line.startswith("tables/orders.yaml:")
    ]
    assert [line.split("'edge' ")[1].split(", listed")[0] for line in failures] == [
        'misses {"amount": "5"}',
        'flags {"Amount": "0"}',
    ]
    assert not shop_project.get_path("warehouse.duckdb").exists()


@pytest.mark.parametrize("relation", ["shop.customers", "shop.customers_current", "shop.customers_clean"])
def test_given_rows_replace_other_tables_and_views(shop_project, relation):
    examples = {
        "given": {"shop.customers": [{"id": "b", "blocked": "Y"}]},
        "breaks": [{"customer": "b"}],
        "passes": [{"customer": "a"}],
    }
    shop_project.define_orders(
        {
            "name": "blocked",
            "sql": f"SELECT 1 FROM {relation} c WHERE c.id = t.customer AND c.blocked = 'Y'",
            "examples": examples,
        }
    )
    assert "passed" in shop_project.invoke_cli("test")


def test_rule_reads_other_rows_of_the_same_list(shop_project):
    examples = {"breaks": [{"amount": 1}, {"amount": 1}], "passes": [{"amount": 1}, {"amount": 2}]}
    shop_project.define_orders({"name": "once", "unique": "amount", "examples": examples})
    assert "passed" in shop_project.invoke_cli("test")


def test_unknown_example_column_is_an_error(shop_project):
    shop_project.define_orders(
        {"name": "edge", "broken_when": "t.amount < 0", "examples": {"passes": [{"amuont": -1}]}}
    )
    assert "Did you mean 'amount'" in shop_project.invoke_cli("test", exit_code=1)


@pytest.mark.parametrize("source", [{"columns": {"amount": "byte"}}, {"external": True}])
def test_examples_run_without_input_files_or_warehouse(project, source):
    examples = {
        "given": {"shop.limits": [{"code": "007", "maximum": 9.5, "since": "2026-01-31"}]},
        "breaks": [{"amount": 10, "code": "007"}],
        "passes": [{"amount": 9, "code": "007"}, {"amount": 10, "code": "7"}, {"amount": None}],
    }
    sql = "SELECT 1 FROM shop.limits l WHERE l.code = t.code AND t.amount > l.maximum AND year(since) = 2026"
    project.define_table("orders", source, key="id", rules=[{"name": "over", "sql": sql, "examples": examples}])
    assert "passed" in project.invoke_cli("test")


def test_example_row_has_a_default_pipeline_run_id(shop_project):
    broken_when = "t.amount < 0 AND t.PIPELINE_RUN_ID = :pipeline_run_id"
    shop_project.define_orders({"name": "edge", "broken_when": broken_when, "examples": {"breaks": [{"amount": -1}]}})
    assert "passed" in shop_project.invoke_cli("test")
