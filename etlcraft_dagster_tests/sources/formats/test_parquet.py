import io
import struct
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etlcraft_dagster.sources.formats import parquet as parquet_reader
from etlcraft_dagster_tests.support.file_formats import build_parquet
from etlcraft_dagster_tests.support.source import get_cast_errors


@pytest.fixture(params=["polars", "arrow"], autouse=True)
def select_library(request, monkeypatch):
    if request.param == "polars":
        monkeypatch.setattr(parquet_reader, "_SMALL_FILE_BYTES", 0)


def test_read_parquet_preserves_column_types(source, tmp_path):
    duckdb.execute(f"""
        COPY (SELECT 1.50::DECIMAL(20,2) AS amount, '' AS note, NULL::INT AS unknown, [1, 2] AS legs,
            {{'at': TIMESTAMPTZ '2026-03-25 14:30:00+02'}} AS seen, MAP {{'a': 1}} AS extras, '{{}}'::JSON AS raw,
            '0f8fad5b-d9cb-469f-a165-70867728950e'::UUID AS id, 'x'::ENUM('x') AS kind
        ) TO '{tmp_path}/1.parquet'""")
    assert source.read_columns((tmp_path / "1.parquet").read_bytes(), "1.parquet") == {
        "amount": [Decimal("1.50")],
        "note": [""],
        "unknown": [None],
        "legs": [[1, 2]],
        "seen": [{"at": datetime(2026, 3, 25, 12, 30)}],
        "extras": [{"a": 1}],
        "raw": ["{}"],
        "id": ["0f8fad5b-d9cb-469f-a165-70867728950e"],
        "kind": ["x"],
    }


def test_read_parquet_normalizes_time_zones_and_categoricals(source):
    seen = pl.Series([datetime(2026, 3, 25, 12, tzinfo=UTC)]).dt.convert_time_zone("Asia/Tokyo")
    frame = source.read_frame(
        build_parquet(pl.DataFrame({"seen": seen, "kind": pl.Series(["a"], dtype=pl.Categorical)})), "part-0"
    )
    assert frame.drop("errCol").rows() == [(datetime(2026, 3, 25, 12), "a")]
    assert frame.schema["kind"] == pl.String


def test_read_parquet_reads_int96_in_year_9999(source):
    content = io.BytesIO()
    pq.write_table(pa.table({"until": [datetime(9999, 12, 31)]}), content, flavor="spark", store_schema=False)
    assert source.read_columns(content.getvalue(), "1.parquet") == {"until": [datetime(9999, 12, 31)]}


def test_read_parquet_appends_to_existing_err_col(source):
    first = source.read_frame(
        "a,b,Day\n1,1,20260325\nx,300,20260326\n", columns={"a": "long", "b": "long", "Day": "long"}
    )
    columns = {"b": "byte", "day": {"type": "date", "format": "%Y%m%d"}}
    frame = source.read_frame(build_parquet(first), "1.parquet", columns=columns)
    assert frame["day"].to_list() == [date(2026, 3, 25), date(2026, 3, 26)]
    assert get_cast_errors(frame) == [("a", "x"), ("b", "300")]


@pytest.mark.parametrize("row_group_size", [10, 70, 1000])
def test_read_parquet_yields_bounded_batches_in_order(source, monkeypatch, row_group_size):
    monkeypatch.setattr(parquet_reader, "VALUES_PER_BATCH", 100)
    batches = source.read_batches(
        build_parquet(pl.DataFrame({"id": range(1000)}), row_group_size=row_group_size), "1.parquet"
    )
    assert pl.concat(batches)["id"].to_list() == list(range(1000))
    assert max(batch.height for batch in batches) <= 100


def test_read_parquet_returns_schema_of_empty_file(source):
    assert source.read_columns(build_parquet(pl.DataFrame(schema={"id": pl.Int64})), "1.parquet") == {"id": []}


def test_read_parquet_rejects_corrupt_file(source):
    content = build_parquet(pl.DataFrame({"id": range(1000)}))
    assert "cannot be read as Parquet" in source.get_read_error(content[:-20], "1.parquet")
    assert "cannot be read as Parquet" in source.get_read_error(
        content[:4] + b"\xff" * 200 + content[204:], "1.parquet"
    )


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, {"data_page_version": "2.0"}])
def test_read_parquet_rejects_checksum_mismatch(source, options):
    content = io.BytesIO()
    pq.write_table(
        pa.table({"city": ["Oslo"]}),
        content,
        compression="none",
        write_page_checksum=True,
        write_statistics=False,
        **options,
    )
    assert "checksum" in source.get_read_error(content.getvalue().replace(b"Oslo", b"Osla", 1), "1.parquet")


def test_declared_timestamp_reports_nanoseconds_as_error(source):
    content = build_parquet(pl.DataFrame({"at": pl.Series([1_000, 1_001], dtype=pl.Datetime("ns"))}))
    frame = source.read_frame(content, "1.parquet", columns={"at": "timestamp"})
    assert frame["at"].to_list() == [datetime(1970, 1, 1, microsecond=1), None]
    assert get_cast_errors(frame) == [("at", "1970-01-01 00:00:00.000001001")]


def write_table(columns, metadata=None, **options):
    content = io.BytesIO()
    pq.write_table(pa.table(columns, metadata=metadata), content, **options)
    return content.getvalue()


def write_int96(*values):
    """Return a file with one INT96 column of (Julian day, nanosecond of day) `values`."""
    options = {"compression": "none", "use_dictionary": False, "use_deprecated_int96_timestamps": True}
    content = write_table({"at": pa.array([0] * len(values), pa.timestamp("ns"))}, **options)
    encoded = b"".join(struct.pack("<qi", nanosecond, day) for day, nanosecond in values)
    return content.replace(struct.pack("<qi", 0, 2_440_588) * len(values), encoded)


@pytest.mark.parametrize(
    ("metadata", "is_legacy"),
    [
        ({"org.apache.spark.version": "3.5.0", "org.apache.spark.legacyDateTime": ""}, True),
        ({"org.apache.spark.version": "2.4.8"}, True),
        ({"org.apache.spark.version": "3.5.0"}, False),
    ],
)
def test_read_parquet_rebases_legacy_calendar(source, metadata, is_legacy):
    dates = [
        date(100, 3, 1),
        date(200, 2, 28),
        date(1000, 3, 1),
        date(1582, 10, 4),
        date(1582, 10, 15),
        date(2026, 1, 1),
    ]

    def get_stored_day(value):
        if not is_legacy or value >= date(1582, 10, 15):
            return (value - date(1970, 1, 1)).days
        year, month = value.year + 4800 - (value.month < 3), (value.month - 3) % 12
        return value.day + (153 * month + 2) // 5 + 365 * year + year // 4 - 32_083 - 2_440_588

    dates.append(date(1, 1, 1))
    days = list(map(get_stored_day, dates))
    timestamps = pa.array([[day * 86_400_000 + 1000] for day in days], pa.list_(pa.timestamp("ms")))
    columns = source.read_columns(write_table({"day": pa.array(days, pa.date32()), "at": timestamps}, metadata), "1.pq")
    assert columns == {"day": dates, "at": [[datetime(day.year, day.month, day.day, second=1)] for day in dates]}


def test_read_parquet_keeps_int96_nanoseconds(source):
    assert source.read_frame(write_int96((2_440_588, 1001)), "1.parquet")["at"].cast(pl.Int64).to_list() == [1001]


def test_read_parquet_keeps_nested_int96_nanoseconds_beside_year_9999(source):
    dtype = pa.list_(pa.struct({"id": pa.int8(), "at": pa.timestamp("ns")}))
    columns = {"events": pa.array([[{"id": 1, "at": 1001}], None], dtype), "until": [datetime(9999, 12, 31), None]}
    frame = source.read_frame(write_table(columns, use_deprecated_int96_timestamps=True), "1.parquet")
    assert frame["events"][0].struct["at"].cast(pl.Int64).to_list() == [1001]
    assert frame["until"][0] == datetime(9999, 12, 31)


@pytest.mark.parametrize(("value", "expected"), [((5_373_484, 1), "nanoseconds"), ((2**30, 0), "out of range")])
def test_read_parquet_rejects_unrepresentable_int96(source, value, expected):
    assert expected in source.get_read_error(write_int96(value), "1.parquet")


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([0], pa.timestamp("us", "+05:45")), datetime(1970, 1, 1)),
        (pa.array([Decimal("1.50")], pa.decimal256(20, 2)), Decimal("1.50")),
        (pa.array([Decimal("1" * 50 + ".50")], pa.decimal256(60, 2)), "1" * 50 + ".50"),
        (pa.array([Decimal("0.00000001")], pa.decimal256(76, 38)), "0.00000001" + "0" * 30),
        (pa.array([bytes(range(16))], pa.uuid()), "00010203-0405-0607-0809-0a0b0c0d0e0f"),
    ],
)
def test_read_parquet_converts_types_at_any_depth(source, array, expected):
    values, is_null = pa.concat_arrays([array, array]), pa.array([False, True])
    columns = {
        "plain": values,
        "struct": pa.StructArray.from_arrays([values], ["v"], mask=is_null),
        "list": pa.ListArray.from_arrays([0, 2, 2], values, mask=is_null),
        "map": pa.MapArray.from_arrays([0, 1, 1], array, array, mask=is_null),
    }
    assert source.read_columns(write_table(columns), "1.parquet") == {
        "plain": [expected, expected],
        "struct": [{"v": expected}, None],
        "list": [[expected, expected], None],
        "map": [{expected: expected}, None],
    }


def test_read_parquet_ignores_zero_row_count_in_footer(source):
    content = write_table({"id": [1, 2, 3]}).replace(b"\x16\x06\x19\x1c", b"\x16\x00\x19\x1c", 1)
    assert pq.read_metadata(io.BytesIO(content)).num_rows == 0
    assert source.read_columns(content, "1.parquet") == {"id": [1, 2, 3]}
