import json
import math
import pickle
import zlib
from datetime import date
from decimal import Context, Decimal
from functools import reduce

import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from etlcraft_dagster.config.models.conformance_rule import Control
from etlcraft_dagster.conformance import ControlMeasurements, read_control_file
from etlcraft_dagster.errors import DataError, DefinitionError
from etlcraft_dagster_tests.conformance.helpers import build_rule, compile_first_table


def build_control_file(control_type, expected, column="v"):
    control = {"controlName": "check", "controlType": control_type, "controlCol": column, "controlValue": expected}
    return read_control_file(json.dumps({"checkpoints": [{"order": 4, "controls": [control]}]}).encode(), "in/_INFO")


def measure_control(control_type, values, expected=None):
    """Measures in batches on two workers, as Spark would."""
    file = None if expected is None else build_control_file(control_type, expected)
    workers = [
        ControlMeasurements([] if file else [Control(name="check", type=control_type, column="v")], file)
        for _ in range(2)
    ]
    frame = pl.DataFrame({"v": values})
    for number, batch in enumerate([frame.clear(), *frame.iter_slices(len(frame) // 7 + 1)]):
        workers[number % 2].measure_batch("Source", batch)
    workers[0].merge(pickle.loads(pickle.dumps(workers[1])))
    workers[0].verify_totals()
    return workers[0].list_measures()[0].value


@pytest.mark.parametrize(
    ("control_type", "values", "expected"),
    [
        ("count", [1, None, 1], "3"),
        ("distinctCount", ["a", None, "a", None, ""], "3"),
        ("aggregatedTotal", pl.Series([2**31 - 1] * 40, dtype=pl.Int32), str(40 * (2**31 - 1))),
        ("aggregatedTotal", pl.Series([Decimal(10**38 - 1)] * 40, dtype=pl.Decimal(38, 0)), str(40 * (10**38 - 1))),
        ("aggregatedTotal", [Decimal("250.00"), Decimal("350.00"), None], "600"),
        ("aggregatedTotal", ["0.1", "0.2", "invalid", None], "0.3"),
        ("aggregatedTotal", [250.0, 350.0], "600.0"),
        ("aggregatedTotal", [1e100, 1.0, -1e100, 5e-324], "1.0"),
        ("aggregatedTotal", [1.0, math.inf], "Infinity"),
        ("aggregatedTotal", [1.0, math.nan], "NaN"),
        ("aggregatedTotal", [None], "0"),
        ("absAggregatedTotal", [-(2**63), 1], str(2**63 + 1)),
        ("absAggregatedTotal", [-1e7, 0.0], "1.0E7"),
        ("hashCrc32", [1.0, None], str(zlib.crc32(b"1.0"))),
        ("hashCrc32", [date(2024, 5, 1)], str(zlib.crc32(b"2024-05-01"))),
        ("hashCrc32", [None], ""),
    ],
)
def test_control_value_matches_atum(control_type, values, expected):
    assert measure_control(control_type, values) == measure_control(control_type, values, expected) == expected


@given(st.lists(st.text() | st.text("aé€😀\0 ", min_size=130), min_size=1, max_size=20))
def test_string_controls_match_python(strings):
    assert measure_control("hashCrc32", strings) == str(sum(zlib.crc32(string.encode()) for string in strings))
    assert measure_control("distinctCount", strings) == str(len(set(strings)))


@given(st.lists(st.floats(-1e20, 1e20), min_size=1, max_size=20))
@example([2.0**53, 3.0, -1e-270])
def test_float_total_matches_fsum(floats):
    assert float(measure_control("aggregatedTotal", floats)) == math.fsum(floats)


@given(st.lists(st.integers(1 - 10**38, 10**38 - 1).map(lambda n: Decimal(f"{n}e-9")), min_size=1, max_size=20))
def test_decimal_total_is_exact(decimals):
    total = measure_control("aggregatedTotal", pl.Series(decimals, dtype=pl.Decimal(38, 9)))
    assert Decimal(total) == reduce(Context(prec=60).add, decimals)


def test_float_total_tolerates_rounding_error_but_not_one_cent():
    floats = [0.1] * 10_000
    assert measure_control("aggregatedTotal", floats, repr(reduce(float.__add__, floats))) == "1000.0"
    with pytest.raises(DataError):
        measure_control("aggregatedTotal", floats, "1000.01")


@pytest.mark.parametrize("expected", [600, 600.0, "600.00", "6E2", " 600"])
def test_verify_compares_expected_value_numerically(expected):
    assert measure_control("controlType.AggregatedTotal", [600], expected) == "600"


@pytest.mark.parametrize("expected", ["601", "", "N/A", "sNaN", "1e999999999999999999999"])
@pytest.mark.parametrize("value", [600, 600.0])
def test_mismatch_error_names_file_control_checkpoint_and_values(value, expected):
    with pytest.raises(
        DataError, match=f"in/_INFO: the control 'check' .* {expected or 'empty'}, but is {value} at 'Source'"
    ):
        measure_control("aggregatedTotal", [value], expected)


def apply_with_controls(project, frame, rules, file=None, **fields):
    project.define_table("orders", conformance=rules, **fields)
    measurements = ControlMeasurements(project.load_config().tables[0].controls, file)
    plan = compile_first_table(project, frame)
    for batch in frame.iter_slices(1):
        plan.apply(batch, measurements)
    measurements.verify_totals()
    return measurements


def test_checkpoint_order_continues_control_file_and_skips_dropped_column(project):
    rules = [build_rule("negation", control_measure=True), {"rule": "drop", "column": "v"}]
    controls = [{"name": "derived", "type": "aggregatedTotal", "column": "out"}]
    measurements = apply_with_controls(
        project, pl.DataFrame({"v": [1, 2]}), rules, build_control_file("aggregatedTotal", 3, "V"), controls=controls
    )
    assert [
        (row.order, row.checkpoint, row.control, row.value, row.expected) for row in measurements.list_measures()
    ] == [
        (5, "Conformance - Start", "check", "3", "3"),
        (6, "Conformance (0) - out", "check", "3", "3"),
        (6, "Conformance (0) - out", "derived", "-3", None),
        (7, "Conformance - End", "derived", "-3", None),
    ]


def test_control_measures_field_inside_array(project):
    frame = pl.DataFrame({"legs": [[{"n": 1}, {"n": 2}], None, [{"n": 4}]]})
    assert [
        row.value
        for row in apply_with_controls(
            project, frame, [], build_control_file("aggregatedTotal", 7, "legs.n")
        ).list_measures()
    ] == [
        "7",
        "7",
    ]


def test_verify_rejects_column_replaced_by_rules(project):
    rules = [
        build_rule("negation"),
        {"rule": "drop", "column": "v"},
        build_rule("fill_nulls", input="out", output="v", value=0),
    ]
    with pytest.raises(DataError, match=r"was 3 at 'Conformance - Start', but is -3 at 'Conformance - End'"):
        apply_with_controls(project, pl.DataFrame({"v": [1, 2]}), rules, build_control_file("aggregatedTotal", 3))


def test_control_on_missing_column_is_rejected(project):
    frame = pl.DataFrame({"amount": [1]})
    with pytest.raises(DataError, match=r"in/_INFO: control 'check': .* Did you mean 'amount'"):
        apply_with_controls(project, frame, [], build_control_file("aggregatedTotal", 1, "amuont"))
    with pytest.raises(DefinitionError, match=r"orders.yaml:\d+: there is no column 'amuont'"):
        apply_with_controls(
            project, frame, [], controls=[{"name": "total", "type": "aggregatedTotal", "column": "amuont"}]
        )


def test_unknown_control_type_is_recorded_as_not_measured_with_warning(project):
    measurements = apply_with_controls(project, pl.DataFrame({"v": [1]}), [], build_control_file("median", 5))
    assert {row.value for row in measurements.list_measures()} == {"N/A"}
    assert "unknown type 'median'" in measurements.warnings[0]


def test_control_column_matches_by_normalized_name():
    measurements = ControlMeasurements([], build_control_file("aggregatedTotal", "3", "Net Amount"))
    measurements.measure_batch("Source", pl.DataFrame({"net_amount": [1, 2]}))
    assert measurements.list_measures()[0].value == "3"


def define_hashed_orders(project, type_name, hashed_values):
    """Define orders of two files, with an `_INFO` file that has the checksum of `hashed_values`."""
    project.write_csv("1.csv", "id,v / 1,12.5 / 2,")
    project.write_csv("2.csv", "id,v / 3,7 / 4,0.10")
    checksum = sum(zlib.crc32(value.encode()) for value in hashed_values)
    project.write_file("landing/orders/_INFO", build_control_file("hashCrc32", checksum).content)
    project.define_table("orders", {"columns": {"v": type_name}})
    return str(checksum)


@pytest.mark.parametrize(
    ("type_name", "hashed_values"),
    [
        ("decimal(8,2)", ["12.5", "7", "0.10"]),
        ("decimal(8,2)", ["12.50", "7.00", "0.10"]),
        ("double", ["12.5", "7", "0.10"]),
    ],
)
def test_hash_of_declared_column_matches_raw_or_typed_values(project, type_name, hashed_values):
    checksum = define_hashed_orders(project, type_name, hashed_values)
    project.load_table()
    assert project.query_column("SELECT MEASURED_VALUE FROM audit.AUD_CONTROL_MEASURES") == [checksum] * 2


def test_hash_of_declared_column_detects_changed_value(project):
    checksum = define_hashed_orders(project, "decimal(8,2)", ["12.5", "8", "0.10"])
    project.assert_load_fails("_INFO", f"should be {checksum}")
