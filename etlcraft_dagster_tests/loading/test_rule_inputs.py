import pytest

from etlcraft_dagster.errors import DefinitionError

FULL_RECORD = '{"id": 1, "off": 5, "legs": [{"n": 1, "code": "a"}], "note": "x"}'
RULES = [
    {"rule": "fill_nulls", "input": "off", "output": "discount", "value": "0"},
    {"rule": "uppercase", "input": "legs.code", "output": "legs.big"},
    {"rule": "drop", "column": "note"},
]
SHORT_FILES = pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"id": 2}', [(2, 0, None)]),
        ('{"id": 2, "off": null, "legs": []}', [(2, 0, [])]),
        ('{"legs": [{"n": 2}, null], "id": 2}', [(2, 0, [None, None])]),
        ("[]", []),
    ],
)


def load_files(project, contents, rules=RULES):
    project.define_table("orders", {"columns": {"id": "long"}}, load="append", conformance=rules)
    for index, content in enumerate(contents):
        project.write_csv(f"{index}.json", content)
    project.load_table()
    return project.select_sorted("id, discount, [leg.big FOR leg IN legs]")


@pytest.mark.parametrize("step", [1, -1])
@SHORT_FILES
def test_absent_json_field_takes_type_from_other_file(project, content, expected, step):
    assert load_files(project, [FULL_RECORD, content][::step]) == [(1, 5, ["A"]), *expected]


@SHORT_FILES
def test_absent_json_field_takes_type_from_table(project, content, expected):
    load_files(project, [FULL_RECORD], RULES[:2])
    project.get_path("landing/orders/0.json").unlink()
    project.write_csv("1.json", content)
    assert load_files(project, [], RULES[:2]) == [(1, 5, ["A"]), *expected]


def test_misspelled_json_field_is_definition_error(project):
    with pytest.raises(DefinitionError, match="no column 'of'"):
        load_files(project, [FULL_RECORD, '{"id": 2}'], [{"rule": "negation", "input": "of", "output": "discount"}])
