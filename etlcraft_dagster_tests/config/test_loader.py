import pytest

from etlcraft_dagster.config import Table, find_project
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.identifiers import TableName


def test_load_project_keeps_values_verbatim(project):
    project.write_file(
        "tables/orders.yaml",
        """
        table: Shop.Orders
        load: Append
        rules:
        source:
          files: a.csv
          nulls: [NULL, NA, ~]
          columns: {no: BIGINT, on: "Numeric(12, 2)", 2026: VARCHAR(20)}
        conformance:
          - &literal {rule: literal, output: a, value: 007}
          - {<<: *literal, output: b, value: NO}
          - {rule: Literal, output: c, value: null}
        """,
    )
    table = project.load_config().get_table("orders")
    assert (table.id, table.load, table.rules, table.source.nulls) == ("shop.orders", "append", (), ("NULL", "NA", "~"))
    types = {name: column.type for name, column in table.source.columns.items()}
    assert types == {"no": "long", "on": "decimal(12,2)", "2026": "string"}
    assert [rule.value for rule in table.conformance] == ["007", "NO", "null"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_project_reads_windows_encodings(project, encoding):
    project.write_file("tables/a.yaml", "table: shop.køb\r\nsource: {files: a.csv}\r\n".encode(encoding))
    assert [table.id for table in project.load_config().tables] == ["shop.køb"]


def test_load_project_expands_environment_variables(project, monkeypatch):
    project.write_file("etlcraft.yaml", "max_parallel_tasks: ${SLOTS}\nconf:\n  region: eu-${REGION:-north}")
    monkeypatch.delenv("REGION", raising=False)
    monkeypatch.delenv("SLOTS", raising=False)
    with pytest.raises(DefinitionError, match=r"etlcraft.yaml:1: the environment variable SLOTS is not set"):
        project.load_config()
    monkeypatch.setenv("SLOTS", "3")
    settings = project.load_config().settings
    assert (settings.max_parallel_tasks, settings.conf) == (3, {"region": "eu-north"})


def test_find_project_prefers_variable_then_current_directory_then_example(project, monkeypatch):
    project.write_file("data/etlcraft.yaml", "")
    monkeypatch.chdir(project.root)
    assert find_project().resolve() == project.root
    project.get_path("etlcraft.yaml").unlink()
    assert find_project().resolve() == project.root / "data"
    monkeypatch.setenv("ETLCRAFT_PROJECT", "elsewhere")
    assert find_project().resolve() == project.root / "elsewhere"


def test_table_name_with_dot_or_quote_round_trips():
    name = TableName("my shop", 'v1.2 "final"')
    assert TableName.parse(str(name)).table == name.table


def test_load_project_follows_symlinks_and_skips_hidden_directories(project):
    for name, file in [("a", "tables/a"), ("a", "tables/.checkpoints/a"), ("b", "common/b")]:
        project.write_file(f"{file}.yaml", f"table: shop.{name}\nsource: {{external: true}}")
    project.get_path("tables/common").symlink_to("../common")
    project.get_path("common/back").symlink_to("../tables")
    assert list(project.load_config().tasks) == ["shop.a", "shop.b"]


def test_get_table_requires_schema_for_ambiguous_name(project):
    for schema in ("new", "old"):
        project.write_file(f"tables/{schema}.yaml", f"table: {schema}.orders\nsource: {{external: true}}")
    assert project.load_config().get_table("Warehouse.OLD.orders").id == "old.orders"
    with pytest.raises(DefinitionError, match=r"new\.orders or old\.orders"):
        project.load_config().get_table("orders")


def test_json_schema_describes_field_by_docstring():
    assert Table.model_json_schema()["properties"]["table"]["description"] == "schema.table"


def test_load_project_accepts_redefined_anchor(project):
    project.write_file("etlcraft.yaml", "conf: {a: &value x, b: &value y, c: *value}")
    assert project.load_config().settings.conf["c"] == "y"


def test_non_latin_rule_names_get_distinct_check_names(project):
    project.define_orders(*({"name": name, "sql": "SELECT 1"} for name in ("цена", "дата", "Very large")))
    first, second, ascii_name = (rule.check_name for rule in project.load_config().tables[0].rules)
    assert first != second
    assert (first.isascii(), second.isascii(), ascii_name) == (True, True, "Very_large")


def test_project_get_location_returns_line_of_setting(project):
    project.write_file("etlcraft.yaml", "landing: in\nalerts:\n  webhook: x")
    assert project.load_config().get_location("alerts", "webhook") == "etlcraft.yaml:3"


def test_find_clean_view_owner_matches_only_clean_views(project):
    project.define_orders(load="scd2")
    config = project.load_config()
    owners = [
        config.find_clean_view_owner(TableName("SHOP", f"orders{suffix}")) for suffix in ("_Clean", "_current", "")
    ]
    assert owners == [config.tables[0], None, None]


def test_managed_paths_cover_databases_and_side_files(project):
    project.write_settings(warehouse="link.duckdb", engine_db="sqlite:///state/runs.db?timeout=5")
    project.get_path("link.duckdb").symlink_to(project.write_file("store/real.duckdb", ""))
    names = {path.relative_to(project.root).as_posix() for path in project.load_config().managed_paths}
    assert names >= {"store/real.duckdb", "store/real.duckdb.wal", "link.duckdb.stoppages", "link.duckdb.lock"}
    assert names >= {"state/runs.db", "state/runs.db-journal"}
