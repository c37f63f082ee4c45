import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from etlcraft_dagster.config.yaml.reader import NullWord, read_yaml
from etlcraft_dagster.config.yaml.writer import BlockMapping, ExplicitValue, dump_yaml, write_new_files
from etlcraft_dagster.errors import DefinitionError


def test_dump_yaml_uses_flow_style_for_short_values_and_blocks_for_sql():
    definition = {
        "table": "shop.orders",
        "key": ["a", "b"],
        "task": None,
        "source": {"external": True},
        "rules": [BlockMapping(name="NO", wave=2, sql="SELECT 1\nWHERE t.a = 'x'")],
    }
    assert dump_yaml(definition, "Imported.").splitlines() == [
        "# Imported.",
        "table: shop.orders",
        "key: [a, b]",
        "source: {external: true}",
        "rules:",
        '  - name: "NO"',
        "    wave: 2",
        "    sql: |-",
        "      SELECT 1",
        "      WHERE t.a = 'x'",
    ]


def test_dump_yaml_keeps_explicit_empty_values():
    assert dump_yaml({"a": ExplicitValue(None), "b": ExplicitValue({}), "c": {}}) == "a: null\nb: {}\n"


FRAGMENTS = ["null", "~", "", " ", "\n", "\r\n", "\t", "#", ": ", "'", '"', "\\", "*a", "{", "007", "é", "\x85", "\x07"]


@settings(max_examples=200)
@example(string="\n\x85")
@example(string="\n\u2028")
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=4).map("".join))
def test_dump_yaml_round_trips_any_string(create_project, string):
    definition = {"a": string, "b": [string], "c": {f"k{string}": string}}
    document, _ = read_yaml(create_project().write_file("x.yaml", dump_yaml(definition, string).encode()), "x.yaml")
    assert document == definition
    assert not isinstance(document["a"], NullWord)


def test_write_new_files_writes_nothing_on_conflict(project):
    project.write_file("tables/b.yaml", "existing")
    with pytest.raises(DefinitionError, match=r"tables/b\.yaml exists"):
        write_new_files(project.root, {"tables/a.yaml": "new", "tables/b.yaml": "new"})
    assert [file.read_text() for file in project.root.glob("tables/*")] == ["existing"]
