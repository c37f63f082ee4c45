from datetime import date

import polars as pl
import pytest

from etlcraft_dagster.conformance import MappingTable
from etlcraft_dagster_tests.conformance.helpers import build_mapping_rule, conform_columns, get_definition_error

ROWS = pl.DataFrame(
    {
        "k": [1, 2, 3],
        "label": ["a", "b", "c"],
        "Region": ["EU", "it's", None],
        "rank": ["9", "10", "10.5"],
        "active": ["true", "FALSE", None],
        "day": [date(2024, 1, 1), date(2025, 1, 1), None],
        "as string": ["2024-1-1", "2025-01-01", None],
        "point": [{"x": 1}, {"x": 2}, None],
    }
)


def get_matched_labels(mapping=ROWS, **fields):
    return "".join(
        label or ""
        for label, _ in conform_columns({"v": [1, 2, 3]}, build_mapping_rule(**fields), mappings={"m": mapping})
    )


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ({"region": "EU"}, "a"),
        ({"region": ["it's", None]}, "bc"),
        ({"k": ["1", 2], "day": "2025-01-01"}, "b"),
        ({"k": []}, ""),
        ("REGION = 'it''s'", "b"),
        ("region <> 'EU'", "b"),
        ("NOT (region = 'EU')", "b"),
        ("region IS NULL OR k = '1'", "ac"),
        ("region IS NOT NULL", "ab"),
        ("region IS DISTINCT FROM 'EU'", "bc"),
        ("k NOT IN (1, NULL)", ""),
        ("k NOT IN (1, 2.5)", "bc"),
        ("rank > 9", "bc"),
        ("rank BETWEEN -1 AND 10", "ab"),
        ("active", "a"),
        ("active = false", "b"),
        ("active IS NOT TRUE", "bc"),
        ("day >= '2024-06-01'", "b"),
        ("day < current_date AND day < TIMESTAMP '2024-01-01 10:00:00'", "a"),
        ("\"as string\" = DATE '2024-01-01'", "a"),
        ("point.x = 2", "b"),
        ("lower(region) LIKE 'e%' -- a note", "a"),
        ("region NOT LIKE 'E%'", "b"),
        ("k % 2 = 1", "ac"),
        ("true", "abc"),
        (" OR ".join(f"k = {n}" for n in range(2, 300)), "bc"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_filter_selects_rows_with_sql_semantics(condition, expected):
    assert get_matched_labels(filter=condition) == expected


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("w = 0.1", "a"),
        ("0.1 <> w", "bc"),
        ("w IN (0.1, -0.7)", "ac"),
        ("w <= 0.1", "ac"),
        ("w BETWEEN 0.1 AND 0.3", "ab"),
        ("w = '0.3'", "b"),
        ("w > 0", "ab"),
        ({"w": "0.1"}, "a"),
    ],
)
def test_filter_compares_literal_in_type_of_float_column(dtype, condition, expected):
    mapping = ROWS.with_columns(w=pl.Series([0.1, 0.3, -0.7], dtype=dtype))
    assert get_matched_labels(mapping, filter=condition) == expected


def test_table_filter_applies_unless_disabled():
    mapping = MappingTable(ROWS, filter="k > 1")
    assert (
        get_matched_labels(mapping, filter="k < 3"),
        get_matched_labels(mapping, filter="k < 3", table_filter=False),
    ) == ("b", "ab")


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("regoin = 'EU'", "Did you mean 'Region'?"),
        ("region = EU", "no column 'EU'"),
        ({"k": "x"}, "'x' is not a valid long"),
        ("region > 1", "needs a number where Region is 'EU'"),
        ("day = 1", "compares day (date) with 1"),
        ("k", "not a condition"),
        ("k = ", "cannot be parsed"),
        ("k = 1; SELECT 2", "several statements"),
        ("k = 1 LIMIT 1", "one condition"),
        ("k = 1 UNION SELECT 2", "one condition"),
        ("k IN (SELECT 1)", "one condition"),
        ("nothing(k) = 1", "cannot be applied"),
    ],
)
def test_invalid_filter_is_rejected(condition, message):
    error_message = get_definition_error({"v": [1]}, build_mapping_rule(filter=condition), mappings={"m": ROWS})
    assert error_message.startswith("rules[0]['filter']: ")
    assert message in error_message
