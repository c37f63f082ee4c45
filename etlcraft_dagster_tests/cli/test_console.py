from etlcraft_dagster.cli.console import print_table


def test_print_table_does_not_wrap_cells_outside_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    name = "a_rule_with_a_long_name_" * 5
    print_table(("rule", "open"), [(name, 1200)])
    assert capsys.readouterr().out.splitlines()[-1].split() == [name, "1,200"]
