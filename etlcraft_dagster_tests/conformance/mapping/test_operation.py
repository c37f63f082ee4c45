from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import pairwise

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etlcraft_dagster.conformance import MappingTable, conform
from etlcraft_dagster_tests.conformance.helpers import (
    MISS,
    build_mapping_rule,
    conform_columns,
    get_definition_error,
    get_outputs,
)

AS_OF = {"column": "day", "from": "since", "to": "until"}


def build_mappings(defaults=None, **columns):
    return {"mappings": {"m": MappingTable(pl.DataFrame(columns), defaults or {})}}


@pytest.mark.parametrize(("null_safe", "for_null"), [(True, ("none given", [])), (False, ("other", MISS))])
def test_mapping_handles_null_keys_and_defaults(null_safe, for_null):
    mapping = build_mappings({"LABEL": "other"}, k=["a", "b", None], label=["A", None, "none given"])
    result = conform_columns({"v": ["a", "b", "z", None]}, build_mapping_rule(null_safe=null_safe), **mapping)
    assert result == [("A", []), (None, []), ("other", MISS), for_null]


def test_optional_mapping_miss_adds_no_error():
    assert conform_columns(
        {"v": ["z"]}, build_mapping_rule(required=False), **build_mappings({"*": "?"}, k=["a"], label=["A"])
    ) == [("?", [])]


def test_mapping_outputs_share_one_error_and_have_separate_defaults():
    defaults = {"*": "0", "on": None, "point": {"x": "5"}}
    mapping = build_mappings(defaults, k=["a"], n=[1], label=["A"], on=[True], point=[{"x": 1, "y": 2}])
    outputs = {"o1": "label", "o2": "n", "o3": "on", "o4": "point", "o5": "point.y"}
    result = conform(
        pl.DataFrame({"v": ["z"], "w": [3]}),
        [build_mapping_rule(join={"v": "k", "w": "n"}, outputs=outputs)],
        **mapping,
    )
    *values, (entry,) = result.row(0)[2:]
    assert values == ["0", 0, None, {"x": 5, "y": None}, 0]
    assert (entry["errCol"], entry["rawValues"]) == ("o1,o2,o3,o4,o5", ["z", "3"])
    assert [tuple(pair.values()) for pair in entry["mappings"]] == [("k", "v"), ("n", "w")]


@pytest.mark.parametrize(
    ("source_key", "mapping_key", "matches"),
    [
        (7, "07", True),
        ("07", 7, True),
        ("07", "7", False),
        ("7.5", 7, False),
        (7, 7.0, True),
        (7, 7.4, False),
        (pl.Series([44], dtype=pl.Int8), 300, False),
        (-(2**63), 2**63 - 1, False),
        (Decimal("0.10"), 0.1, True),
        (Decimal("0.10"), 0.104, False),
        (-0.0, 0.0, True),
        (date(2024, 1, 1), "2024-01-01", True),
        (date(2024, 1, 1), datetime(2024, 1, 1), True),
        (date(2024, 1, 1), datetime(2024, 1, 1, 10), False),
        (True, "TRUE", True),
        (pl.Series(["a"], dtype=pl.Categorical), "a", True),
        ({"x": 1}, {"x": 1}, True),
        ([1, 2], [1, 2], True),
        (None, 7, False),
    ],
)
def test_keys_of_different_types_match_only_when_equal(source_key, mapping_key, matches):
    result = conform_columns(
        {"v": source_key if isinstance(source_key, pl.Series) else [source_key]},
        build_mapping_rule(),
        **build_mappings(k=[mapping_key], label=["x"]),
    )
    assert result == [("x", []) if matches else (None, MISS)]


@pytest.mark.parametrize(("source_key", "mapping_key"), [(["invalid"], [1, None]), ([1, None], ["invalid", "2"])])
def test_unparsable_key_does_not_match_null_key(source_key, mapping_key):
    result = conform_columns(
        {"v": source_key}, build_mapping_rule(null_safe=True), **build_mappings(k=mapping_key, label=["a", "b"])
    )
    assert result == [(None, MISS)] * len(source_key)


@pytest.mark.parametrize(
    "key", [lambda n: (n - 500,), lambda n: (n * 10**9,), lambda n: (f"k{n}",), lambda n: (n % 7 or None, f"{n // 7}")]
)
def test_large_mapping_table_matches_dict_lookup(key):
    labels = {key(n): n for n in range(0, 40_000, 2)}
    source_keys = [key(n) for n in range(-100, 41_000, 9)]
    names = ["a", "b"][: len(source_keys[0])]
    mapping = pl.DataFrame(list(labels), names, orient="row").with_columns(label=pl.Series(list(labels.values())))
    rule = build_mapping_rule(join={name: name for name in names}, null_safe=True)
    result = conform(pl.DataFrame(source_keys, names, orient="row"), [rule], mappings={"m": mapping})
    assert result["out"].to_list() == [labels.get(item) for item in source_keys]


@pytest.mark.parametrize("join", [{"v": "k"}, {"v": ["k", "label"]}, {}])
def test_empty_mapping_table_matches_no_row(join):
    mapping = {"m": pl.DataFrame(schema={"k": pl.Int64, "label": pl.String})}
    assert conform_columns({"v": [1, 2]}, build_mapping_rule(join=join), mappings=mapping) == [(None, MISS)] * 2


def test_empty_join_matches_every_row():
    assert (
        conform_columns({"v": [1, 2]}, build_mapping_rule(join={}), **build_mappings(label=["only"]))
        == [("only", [])] * 2
    )


def test_identical_mapping_rows_do_not_conflict():
    mapping = build_mappings(k=["07", "7", None, None], label=["x", "x", "a", "b"], SOURCE_FILE=["1", "2", "3", "4"])
    assert conform_columns({"v": [7]}, build_mapping_rule(), **mapping) == [("x", [])]


@pytest.mark.parametrize(
    ("fields", "mapping", "message"),
    [
        ({}, build_mappings(k=["7", "07", "8"], label=["a", "b", "c"]), "differing rows for k = '7'."),
        ({}, build_mappings(k=[*range(9)] * 2, label=range(18)), "k = '4'; and 4 more keys"),
        ({"null_safe": True}, build_mappings(k=[None, None, 1], label=["a", "b", "c"]), "k = null"),
        ({"join": {}}, build_mappings(label=["a", "b"]), "an empty 'join'"),
        (
            {},
            build_mappings(k=[date(2024, 1, 1)], label=["a"]),
            "'v' (long) can never equal the mapping column 'k' (date)",
        ),
        (
            {},
            build_mappings(k=[1], lable=["a"]),
            "in the mapping table, there is no column 'label'. Did you mean 'lable'?",
        ),
        ({}, build_mappings({"lable": "x"}, k=[1], label=["a"]), "no column 'lable'"),
        ({}, build_mappings({"*": "x"}, k=[1], label=[1]), "the default for 'label': 'x' is not a valid long"),
        ({"join": {"v": "k.x"}}, build_mappings(k=[[{"x": 1}]], label=["a"]), "inside an array"),
        ({"as_of": AS_OF}, build_mappings(k=[1], since=["1/2/2024"], until=[None], label=["a"]), "'1/2/2024'"),
        (
            {"as_of": AS_OF},
            build_mappings(k=[1], since=["2024-02-01"], until=["2024-01-01"], label=["a"]),
            "ends before",
        ),
        ({"as_of": AS_OF}, build_mappings(k=[1], since=[1], until=[2], label=["a"]), "'since' has the type long"),
        (
            {"as_of": AS_OF},
            build_mappings(k=[1, 1], since=["2024-01-01", "2024-02-01"], until=["2024-02-02", None], label=["a", "b"]),
            "rows whose dates overlap for k = '1'",
        ),
    ],
)
def test_invalid_mapping_table_is_rejected(fields, mapping, message):
    assert message in get_definition_error(
        {"v": [7], "day": [date(2024, 1, 1)]}, build_mapping_rule(**fields), **mapping
    )


DAYS = st.integers(-12, 17).map(lambda offset: date(1970, 1, 1) + timedelta(offset))


@pytest.mark.parametrize("join", [{"v": "k"}, {}])
@given(data=st.data())
def test_as_of_matches_linear_scan_of_ranges(join, data):
    ranges = []
    for key in "abc" if join else "a":
        bounds = pairwise([None, *sorted(data.draw(st.sets(DAYS, max_size=5))), None])
        ranges += [(key, start, end, f"{key}{start}") for start, end in bounds if data.draw(st.integers(0, 3))]
    rows = data.draw(st.lists(st.tuples(st.sampled_from("abz" if join else "a"), st.none() | DAYS), min_size=5))

    def find_expected_output(source_key, day):
        for key, start, end, label in ranges:
            if key == source_key and day and (start or day) <= day < (end or date.max):
                return label, []
        return None, MISS

    schema = {"k": pl.String, "since": pl.Date, "until": pl.Date, "label": pl.String}
    mapping = pl.DataFrame(data.draw(st.permutations(ranges)), schema, orient="row")
    frame = pl.DataFrame(rows, {"v": pl.String, "day": pl.Date}, orient="row")
    result = conform(frame, [build_mapping_rule(join=join, as_of=AS_OF)], mappings={"m": mapping})
    assert get_outputs(result) == [find_expected_output(*row) for row in rows]
