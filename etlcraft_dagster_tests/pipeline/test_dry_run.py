from etlcraft_dagster.pipeline.dry_run import run_dry_run
from etlcraft_dagster.warehouse import Catalog


def get_dry_run_result(project):
    connection, problems = run_dry_run(project.load_config())
    with connection:
        catalog = Catalog.read(connection)
        return {name.table: catalog.get_columns(name) for name in catalog.comments if name.schema != "audit"}, problems


def test_dry_run_returns_columns_of_real_load_and_writes_nothing(project):
    project.define_table("a_sum", {"sql": "SELECT v, sum(id) AS total FROM shop.orders_current GROUP BY v"})
    rule = {"rule": "mapping", "table": "shop.a_sum", "join": {"v": "v"}, "outputs": {"total": "total"}}
    conformance = [rule, {"rule": "session_conf", "key": "day", "output": "day"}]
    project.define_table("b_new", {"sql": "FROM shop.orders", "cursor": "id"}, load="append", conformance=conformance)
    project.define_table("orders", {"columns": {"id": "long"}}, key="id", load="scd2")
    project.write_csv("1.csv", "id,v / 1,a")
    tables, problems = get_dry_run_result(project)
    assert (problems, project.load_config().warehouse_path.exists()) == ([], False)
    for name in ("orders", "a_sum", "b_new"):
        assert tables[name] == project.load_table(name, conf={"day": "1"}).columns
    assert get_dry_run_result(project) == (tables, [])


def test_dry_run_includes_stored_columns(project):
    project.define_table("orders", load="append")
    project.define_table("unmanaged", {"external": True})
    project.write_csv("1.csv", "id,old / 1,a")
    project.load_table()
    project.query_rows("CREATE VIEW shop.unmanaged AS SELECT 1 AS n")
    project.get_path("landing/orders/1.csv").unlink()
    assert "old" in get_dry_run_result(project)[0]["orders"]
    project.write_csv("2.csv", "id,new / 1,a")
    tables, _ = get_dry_run_result(project)
    assert ({"old", "new"} <= tables["orders"].keys(), tables["unmanaged"]) == (True, {"n": "INTEGER"})


def test_dry_run_collects_problems_and_omits_unknown_tables(project):
    project.define_table("orders", conformance=[{"rule": "uppercase", "input": "nmae", "output": "big"}])
    project.write_csv("1.csv", "name / a")
    project.define_table("no_files")
    project.define_table("downstream", {"sql": "FROM shop.no_files_clean"})
    project.define_table("wrong", {"sql": "FROM shop.nowhere"})
    tables, problems = get_dry_run_result(project)
    assert tables == {}
    assert [problem.location.partition(":")[0] for problem in problems] == ["tables/orders.yaml", "tables/wrong.yaml"]
