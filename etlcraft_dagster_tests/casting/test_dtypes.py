import polars as pl
import pytest

from etlcraft_dagster.casting.dtypes import merge_dtypes, normalize_frame


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (pl.Null, pl.Int64, pl.Int64),
        (pl.Int64, pl.Float64, pl.Float64),
        (pl.Boolean, pl.Int64, pl.String),
        (pl.List(pl.Null), pl.List(pl.Date), pl.List(pl.Date)),
        (pl.Struct({"a": pl.Int8}), pl.Struct({"b": pl.Date}), pl.Struct({"a": pl.Int8, "b": pl.Date})),
    ],
)
def test_merge_dtypes_returns_union_type(left, right, expected):
    assert merge_dtypes(left, right) == expected


def test_normalize_frame_converts_nested_types_and_keeps_nanoseconds():
    fields = {"category": pl.Categorical(), "zoned": pl.Datetime("ms", "Asia/Tokyo"), "precise": pl.Datetime("ns")}
    expected = {"category": pl.String, "zoned": pl.Datetime("us"), "precise": pl.Datetime("ns")}
    frame = pl.DataFrame(schema={"items": pl.List(pl.Struct(fields))})
    assert normalize_frame(frame).schema["items"] == pl.List(pl.Struct(expected))
