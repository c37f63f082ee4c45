import shlex
import sqlite3
from contextlib import closing

from etlcraft_dagster_tests.support.docs import extract_code_blocks


def test_documented_rule_and_waiver_examples_run(project, monkeypatch, capsys):
    [table] = extract_code_blocks("business-rules.md", "yaml")
    project.write_file("tables/orders.yaml", table.content)
    valid_rows = (f"{n},{n},1" for n in range(200))
    project.write_input_file("orders/1.csv", "order_id,customer_id,amount", "1041,7,-1", "1042,7,0", *valid_rows)
    assert "passed" in project.invoke_cli("test")
    project.load_tables()
    monkeypatch.chdir(project.root)
    for program in extract_code_blocks("business-rules.md", "python"):
        exec(program.content, {})
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["amount_is_positive 2 0 2", "one_large_order_per_customer 0 0 0"]
    assert lines[2].startswith("rule 'draft': it selects a condition")
    for command in extract_code_blocks("flags-and-waivers.md", "sh")[0].content.splitlines():
        project.invoke_cli(*shlex.split(command)[1:])
    assert project.query_column("SELECT key FROM audit.open_flags WHERE waived") == ["1041"]


def test_documented_table_level_rules_run(project):
    [table] = extract_code_blocks("table-level-rules.md", "yaml")
    project.write_file("tables/orders.yaml", table.content)
    project.write_settings(connections={"erp": "sqlite:///erp.db"})
    with closing(sqlite3.connect(project.root / "erp.db")) as database, database:
        database.execute("CREATE TABLE orders AS SELECT 425.01 AS amount")
    for day, row_count in enumerate([4, 4, 4, 1, 1], 1):
        project.write_input_file(f"orders/{day}.csv", "country,amount", *[f"DE,{day + 28}"] * row_count)
    project.load_and_evaluate(task="sales.orders")
    assert project.get_flagged_keys() == ["landing/orders/4.csv", "landing/orders/5.csv"]
    for command in extract_code_blocks("table-level-rules.md", "sh")[0].content.splitlines():
        project.invoke_cli(*shlex.split(command)[1:])
    assert project.query_column("SELECT count(*) FROM sales.orders_clean") == [13]
