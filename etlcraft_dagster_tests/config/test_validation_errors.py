import pytest

from etlcraft_dagster.config import load_project
from etlcraft_dagster.config.yaml.reader import MAX_YAML_BYTES
from etlcraft_dagster.errors import DefinitionError

TABLE_HEADER = "table: shop.orders\nkey: id\nsource: {files: a.csv}\n"


def get_problems(project):
    with pytest.raises(DefinitionError) as raised:
        load_project(project.root)
    assert all(problem.location for problem in raised.value.problems)
    return tuple(map(str, raised.value.problems))


def test_load_project_reports_all_problems_with_their_lines(project):
    project.write_file("etlcraft.yaml", "conf: {}\nlock_timeout: soon\n")
    project.write_file(
        "tables/a.yaml", f"{TABLE_HEADER}laod: append\nrules:\n  - name: x\n    type: rejct\n    sql: SELECT 1\n"
    )
    project.write_file("tables/more/b.YML", "table: shop.b\nsource:\n  files: b.csv\n  columns:\n    id: lng\n")
    assert get_problems(project) == (
        "etlcraft.yaml:2: 'lock_timeout' must be a number.",
        "tables/a.yaml:4: unknown field 'laod'. Did you mean 'load'?",
        "tables/a.yaml:7: 'type': 'rejct' is not known. Did you mean 'REJECT'?",
        "tables/more/b.YML:5: 'id': unknown type 'lng'. Did you mean 'long'?",
    )


@pytest.mark.parametrize(
    ("content", "line", "expected_message"),
    [
        ("source: {files: a.csv}", 1, "'table' is missing"),
        ("table: orders\nsource: {files: a}", 1, "schema.table"),
        ("table: audit.orders\nsource: {files: a}", 1, "reserved"),
        ("table: warehouse.orders\nsource: {files: a}", 1, "warehouse's name"),
        ("table: other.shop.orders\nsource: {files: a}", 1, "not 'other'"),
        ("table: shop.orders\nsource: {files: a, sql: b}", 2, "exactly one"),
        ("table: shop.orders\nsource: {sql: a}\nload: append", 3, "'cursor'"),
        ("table: shop.orders\nsource: {sql: a, connection: x}", 2, "has no 'x'"),
        ("table: shop.orders\nsource: {files: a}\nload: scd2", 3, "Add 'key'"),
        ("table: shop.orders\nsource: {external: true}\nload: append", 3, "never loaded"),
        ("table: shop.orders\nsource:\n  files: a\n  columns: {a: decimal(12,2)}", 4, "quotes"),
        (f"{TABLE_HEADER}key: ref", 4, "given twice"),
        (f"{TABLE_HEADER}rules:\n\t- name: x", 5, "Indent with spaces"),
        (f"{TABLE_HEADER}---\n{TABLE_HEADER}", 5, "second document"),
        (f"{TABLE_HEADER}conformance:\n  - {{rule: upercase}}", 5, "Did you mean 'uppercase'"),
        (f"{TABLE_HEADER}conformance:\n  - uppercase", 5, "must be a mapping"),
        (f"{TABLE_HEADER}rules:\n  - {{name: x}}", 5, "exactly one of"),
        (f"{TABLE_HEADER}rules:\n  - {{name: a b, sql: x}}\n  - {{name: a-b, sql: x}}", 6, "clashes with rule 'a b'"),
        (
            f"{TABLE_HEADER}rules:\n  - {{name: цена, sql: x}}\n  - {{name: Цена, sql: x}}",
            6,
            "clashes with rule 'цена'",
        ),
        (f"{TABLE_HEADER}rules:\n  - {{name: x, sql: x, fail_above: 0.5}}", 5, "such as 2%"),
        ("- a\n- b", 1, "must be a mapping"),
    ],
)
def test_load_project_reports_invalid_table_at_its_line(project, content, line, expected_message):
    project.write_file("tables/orders.yaml", content)
    first, *_ = get_problems(project)
    assert first.startswith(f"tables/orders.yaml:{line}: ")
    assert expected_message in first


def test_load_project_rejects_duplicate_table(project):
    project.write_file("tables/a.yaml", TABLE_HEADER)
    project.write_file("tables/b.yaml", TABLE_HEADER.replace("shop", "SHOP"))
    assert get_problems(project) == ("tables/b.yaml:1: SHOP.orders is also defined in tables/a.yaml:1. Keep one.",)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("#" * (MAX_YAML_BYTES + 1), id="size"),
        pytest.param("a: " + "[" * 100 + "]" * 100, id="depth"),
        pytest.param(
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), id="aliases"
        ),
    ],
)
def test_load_project_rejects_yaml_over_limits(project, content):
    project.write_file("tables/orders.yaml", content)
    [problem] = get_problems(project)
    assert "over" in problem


def test_load_project_omits_secret_from_type_error(project):
    project.write_file("etlcraft.yaml", "connections: postgresql://me:hush@db/x\nalerts: https://example.com/hush")
    project.write_file("tables/a.yaml", TABLE_HEADER)
    assert [("hush" in problem) for problem in get_problems(project)] == [False, False]


@pytest.mark.parametrize(
    "content", ["alerts: {webhook:https://host/hunter2}", "connections: {a:postgresql://u:hunter2@h}"]
)
def test_load_project_omits_secret_after_missing_space(project, content):
    project.write_file("etlcraft.yaml", content)
    project.write_file("tables/a.yaml", "table: shop.a\nsource: {external: true, connection: b}")
    assert "space after" in get_problems(project)[0]
    assert "hunter2" not in str(get_problems(project))


def test_load_project_rejects_dangling_tables_symlink(project):
    project.get_path("tables").symlink_to("unmounted")
    assert get_problems(project) == ("tables: cannot be read: No such file or directory.",)
