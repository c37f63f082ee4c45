import json
import zlib

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etlcraft_dagster.conformance import ControlMeasurements, format_info_file, read_control_file
from etlcraft_dagster.errors import DataError
from etlcraft_dagster_tests.support.strategies import mutations

CONTROL_TYPES = ["controlType.Count", "distinctCount", "aggregatedTotal", "absAggregatedTotal", "hashCrc32"]
FRAME = pl.DataFrame({"n": [1, 2], "x": [0.5, 1.0], "on": [True, None]})


def build_checkpoint(order, value, control_types=CONTROL_TYPES[:1]):
    controls = [
        {"controlName": name, "controlType": name, "controlCol": "n", "controlValue": value} for name in control_types
    ]
    return {"name": "Raw", "processStartTime": "1-3-2026 8:00:00", "order": order, "controls": controls}


def build_info_json(*checkpoints):
    return json.dumps({"metadata": {"country": "NO", "version": 3}, "runUniqueId": "r", "checkpoints": checkpoints})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_control_file_uses_checkpoint_with_highest_order(encoding):
    file = read_control_file(
        build_info_json(build_checkpoint(10, "new"), build_checkpoint(9, "old")).encode(encoding), "_INFO"
    )
    assert [control.control_value for control in file.controls] == ["new"]


def test_read_control_file_preserves_all_digits():
    content = build_info_json(build_checkpoint(1, "@")).replace('"@"', "12345678901234567890.123456789").encode()
    assert read_control_file(content, "_INFO").controls[0].control_value == "12345678901234567890.123456789"


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not valid JSON at line 1"),
        (b"\xff{}", "not UTF-8"),
        (b"[]", "must be a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b"{}", "checkpoints"),
        (build_info_json(build_checkpoint(1, None)).encode(), "checkpoints.0.controls.0.controlValue"),
        (build_info_json(build_checkpoint(1, "\ud800")).encode(), "not UTF-8"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_read_control_file_rejects_invalid_content(content, reason):
    with pytest.raises(DataError, match=f"^in/_INFO: .*{reason}"):
        read_control_file(content, "in/_INFO")


def test_format_info_file_extends_incoming_file_and_round_trips():
    incoming = read_control_file(build_info_json(build_checkpoint(4, 2)).encode(), "_INFO")
    measurements = ControlMeasurements((), incoming)
    measurements.measure_batch("Conformance - Start", FRAME)
    measurements.measure_batch("Export", FRAME)
    content = format_info_file(measurements.list_measures(), data_filename="part.parquet", incoming=incoming)
    document = json.loads(content)
    assert [(item["order"], item["name"]) for item in document["checkpoints"]] == [
        (4, "Raw"),
        (5, "Conformance - Start"),
        (6, "Export"),
    ]
    assert [document["metadata"][name] for name in ("country", "version", "dataFilename")] == ["NO", 3, "part.parquet"]
    (control,) = read_control_file(content.encode(), "_INFO").controls
    assert (control.control_type, control.control_value) == ("count", "2")


@pytest.mark.parametrize("checkpoints", [[], [{"order": 1}], [{"order": 1, "controls": []}]])
def test_control_file_without_controls_is_accepted_with_warning(checkpoints):
    incoming = read_control_file(build_info_json(*checkpoints).encode(), "_INFO")
    assert incoming.controls == ()
    assert ControlMeasurements((), incoming).warnings == [
        "_INFO: the last checkpoint has no controls, so no total was checked."
    ]
    assert json.loads(format_info_file([], data_filename="a", incoming=incoming))["checkpoints"] == checkpoints


EDGE_VALUES = [
    *(b"null", b"true", b"[]", b"{}", b"NaN", b"-Infinity", b"-0", b"1e999999999", b"9" * 5000),
    *(b"[" * 900 + b"]" * 900, b'""', b'"x"', b'"on"', b'"*"', b'"."', b'"sNaN"', b'"1e-999999999"'),
    *(b'"\\ud800"', b'"\\u0000"', b'"1_0"', b'"{0}"'),
]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(),
    lambda children: st.lists(children) | st.dictionaries(st.sampled_from(["order", "controls", "x"]), children),
    max_leaves=4,
).map(lambda value: json.dumps(value).encode())
SAMPLES = [
    json.dumps(
        json.loads(build_info_json(build_checkpoint(1, "0"), build_checkpoint(2, value, types))), indent=0
    ).encode()
    for value, types in [
        (2, CONTROL_TYPES[:2]),
        (3, CONTROL_TYPES[2:4]),
        (zlib.crc32(b"1") + zlib.crc32(b"2"), ["hashCrc32"]),
    ]
]


@st.composite
def replace_json_values(draw):
    """Draw one of `SAMPLES` with the values on up to three lines replaced."""
    lines = draw(st.sampled_from(SAMPLES)).split(b"\n")
    for index in draw(st.sets(st.integers(0, len(lines) - 1), min_size=1, max_size=3)):
        name, colon, value = lines[index].partition(b": ")
        lines[index] = name + colon + draw(st.sampled_from(EDGE_VALUES) | JSON_VALUES) + b"," * value.endswith(b",")
    return b"\n".join(lines)


def verify_and_format(content):
    control_file = read_control_file(content, "_INFO")
    measurements = ControlMeasurements((), control_file)
    measurements.measure_batch("Source", FRAME)
    output = format_info_file(
        measurements.list_measures(), data_filename="part.parquet", incoming=control_file
    ).encode()
    measurements.verify_totals()
    return output


@pytest.mark.parametrize("content", SAMPLES, ids=range(len(SAMPLES)))
def test_unmutated_samples_pass_verification(content):
    assert read_control_file(verify_and_format(content), "_INFO").last_order == 3


@settings(max_examples=max(300, settings().max_examples))
@given(replace_json_values() | mutations(SAMPLES, st.binary(max_size=2)))
def test_arbitrary_content_raises_only_located_data_error(content):
    try:
        verify_and_format(content)
    except DataError as error:
        assert {problem.location for problem in error.problems} == {"_INFO"}
