import polars as pl
import pytest

from etlcraft_dagster.casting import ERR_COL_TYPE, ErrorKind, RowErrors, add_errors
from etlcraft_dagster.errors import DataError

FRAME = pl.DataFrame({"a": [1.0, None, 3.0]})


def get_raw_values(frame):
    return [[entry["rawValues"] for entry in entries] for entries in frame["errCol"].to_list()]


def test_add_errors_gives_valid_rows_an_empty_list():
    result = add_errors(FRAME)
    assert (result.schema["errCol"], get_raw_values(result)) == (ERR_COL_TYPE, [[], [], []])


def test_add_errors_appends_after_existing_entries():
    first = add_errors(FRAME, [RowErrors.from_mask(FRAME["a"] > 2, ErrorKind.UNREADABLE, "a", FRAME["a"])])
    result = add_errors(
        first, [RowErrors(ErrorKind.MAPPING_MISS, "b", pl.Series([2, 1]), [pl.Series(["x", None])], [("k", "a")])]
    )
    assert get_raw_values(result) == [[], [[None]], [["3.0"], ["x"]]]
    assert result["errCol"][1][0]["mappings"] == [{"mappingTableColumn": "k", "mappedDatasetColumn": "a"}]


def test_add_errors_accepts_existing_column_in_any_case_with_missing_fields():
    result = add_errors(FRAME.with_columns(ERRCOL=pl.Series([[{"errCode": "E1", "rawValues": [7]}], None, []])))
    assert (result.columns, result.schema["errCol"]) == (["a", "errCol"], ERR_COL_TYPE)
    assert get_raw_values(result) == [[["7"]], [], []]


def test_add_errors_rejects_existing_column_of_another_type():
    with pytest.raises(DataError, match="Rename the column"):
        add_errors(FRAME.with_columns(errCol=pl.lit("oops")))
