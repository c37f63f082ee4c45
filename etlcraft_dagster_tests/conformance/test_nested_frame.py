"""Compares generated rules on generated nested rows with a plain Python oracle."""

import copy
import io

import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from etlcraft_dagster import conform
from etlcraft_dagster_tests.conformance.helpers import build_mapping_rule, build_rule

LEAVES = {"t": pl.String, "n": pl.Int8}
LABELS = {("a", 1): "one", ("7", -128): "minimum", ("b", 0): None}
MAPPING = pl.DataFrame([(*key, label) for key, label in LABELS.items()], ["k", "number", "label"], orient="row")


def extend_struct_types(children):
    fields = children | children.map(pl.List) | children.map(lambda dtype: pl.List(pl.List(dtype)))
    return st.dictionaries(st.sampled_from("pq"), fields, min_size=1).map(lambda nested: pl.Struct(LEAVES | nested))


STRUCT_TYPES = extend_struct_types(st.recursive(st.just(pl.Struct(LEAVES)), extend_struct_types, max_leaves=2))


def build_value_strategy(dtype):
    if isinstance(dtype, pl.List):
        values = st.lists(build_value_strategy(dtype.inner), max_size=3)
    elif isinstance(dtype, pl.Struct):
        values = st.fixed_dictionaries({field.name: build_value_strategy(field.dtype) for field in dtype.fields})
    else:
        return st.sampled_from(["a", "b", "7", None] if dtype == pl.String else [1, 0, -128, None])
    return st.integers(0, 5).flatmap(lambda choice: st.none() if choice == 5 else values)


@st.composite
def draw_rule(draw, dtype, index):
    """Draw a rule, its output path, its input paths, and an oracle that returns its value and whether it fails."""
    parent = []
    while (nested := [field for field in dtype.fields if field.name not in LEAVES]) and draw(st.integers(0, 4)) < 4:
        field = draw(st.sampled_from(nested))
        parent.append(field.name)
        dtype = field.dtype
        while isinstance(dtype, pl.List):
            dtype = dtype.inner
    t, other, n = (".".join([*parent[: len(parent) - draw(st.integers(0, len(parent)))], leaf]) for leaf in "ttn")
    output = ".".join([*parent, f"out{index}"])
    choices = [
        (build_rule("casting", input=t, to="long"), [t], lambda t: (7 if t == "7" else None, t in ("a", "b"))),
        (build_rule("coalesce", inputs=[t, other]), [t, other], lambda a, b: (b if a is None else a, False)),
        (
            build_rule("concatenation", inputs=[t, n]),
            [t, n],
            lambda t, n: (None if None in (t, n) else f"{t}{n}", False),
        ),
        (
            build_rule("expression", sql=f"length({t}) // {n}"),
            [t, n],
            lambda t, n: (int(1 / n) if t and n else None, bool(t) and n == 0),
        ),
        (build_rule("fill_nulls", input=n, value=5), [n], lambda n: (5 if n is None else n, False)),
        (build_rule("literal", value="x"), [], lambda: ("x", False)),
        (build_rule("negation", input=n), [n], lambda n: (None if n in (None, -128) else -n, n == -128)),
        (build_rule("session_conf", key="k"), [], lambda: ("conf", False)),
        (build_rule("single_column", input=t, alias="z"), [t], lambda t: ({"z": t}, False)),
        (build_rule("uppercase", input=t), [t], lambda t: (t and t.upper(), False)),
        (build_mapping_rule(join={t: "k", n: "number"}), [t, n], lambda *key: (LABELS.get(key), key not in LABELS)),
    ]
    rule, inputs, compute = draw(st.sampled_from(choices))
    return (
        rule | ({"outputs": {output: "label"}} if rule["rule"] == "mapping" else {"output": output}),
        output,
        inputs,
        compute,
    )


def visit_structs(value, dtype, path, ancestors, callback, fill_nulls):
    """Call `callback` with each struct at `path`, preceded by its `ancestors`, and return the updated `value`."""
    if isinstance(dtype, pl.List):
        return value and [visit_structs(item, dtype.inner, path, ancestors, callback, fill_nulls) for item in value]
    if value is None:
        if not fill_nulls or crosses_array(dtype, path):
            return None
        value = {}
    if path:
        field_type = dtype.to_schema()[path[0]]
        value[path[0]] = visit_structs(
            value.get(path[0]), field_type, path[1:], [*ancestors, value], callback, fill_nulls
        )
    else:
        callback([*ancestors, value])
    return value


def crosses_array(dtype, path):
    return isinstance(dtype, pl.List) or (bool(path) and crosses_array(dtype.to_schema()[path[0]], path[1:]))


def compute_expected_row(row, dtype, rules):
    errors = []
    for rule, output, inputs, compute in rules:
        *parent, name = output.split(".")

        def apply_rule(structs, output=output, name=name, inputs=inputs, compute=compute):
            if not compute:
                structs[-1].pop(name, None)
                return
            values = [structs[path.count(".")].get(path[-1]) for path in inputs]
            structs[-1][name], has_error = compute(*values)
            error = output, [None if value is None else str(value) for value in values]
            if has_error and error not in errors:
                errors.append(error)

        visit_structs(row, dtype, parent, [], apply_rule, fill_nulls=rule["rule"] == "mapping")
    return remove_nulls(row), errors


def remove_nulls(value):
    if isinstance(value, dict):
        return {name: remove_nulls(item) for name, item in value.items() if item is not None}
    return list(map(remove_nulls, value)) if isinstance(value, list) else value


@given(dtype=STRUCT_TYPES, from_parquet=st.booleans(), data=st.data())
def test_rules_match_oracle_at_any_depth(dtype, from_parquet, data):
    rules = [data.draw(draw_rule(dtype, index)) for index in range(8)]
    dropped = data.draw(st.sampled_from([output for _, output, _, _ in rules]))
    rules.append(({"rule": "drop", "column": dropped}, dropped, [], None))
    rows = data.draw(st.lists(build_value_strategy(dtype), min_size=3, max_size=5))
    rows = [row or dict.fromkeys(dtype.to_schema()) for row in rows]
    frame = pl.DataFrame(rows, dtype.to_schema())
    if from_parquet:
        frame.write_parquet(file := io.BytesIO())
        frame = pl.read_parquet(file.getvalue())
    # Chunks and slices have offsets that do not start at zero.
    frame, rows = pl.concat([frame[2:], frame[:2]], rechunk=False), rows[2:] + rows[:2]

    result = conform(frame, [rule for rule, *_ in rules], mappings={"m": MAPPING}, conf={"k": "conf"}).to_dicts()

    errors = [[(entry["errCol"], entry["rawValues"]) for entry in row.pop("errCol")] for row in result]
    expected = [compute_expected_row(copy.deepcopy(row), dtype, rules) for row in rows]
    assert list(zip(map(remove_nulls, result), errors, strict=True)) == expected


def test_unreferenced_fields_keep_their_types():
    others = {
        "e": pl.Enum(["x"]),
        "c": pl.Categorical(),
        "z": pl.Datetime("ms", "Asia/Tokyo"),
        "0": pl.Null,
    }
    frame = pl.DataFrame({"legs": [[{"t": "a"}], None]}, {"legs": pl.List(pl.Struct({"t": pl.String, **others}))})
    result = conform(frame, [build_rule("uppercase", input="legs.t", output="legs.big")])
    assert result.schema["legs"] == pl.List(pl.Struct({"t": pl.String, **others, "big": pl.String}))


def test_rules_accept_null_typed_arrays_and_structs():
    frame = pl.DataFrame({"legs": [[], None], "address": [None, None]})
    rules = [
        build_rule("uppercase", input="legs.t", output="legs.big"),
        {"rule": "drop", "column": "legs.t"},
        build_rule("fill_nulls", input="address.town", value="unknown"),
    ]
    assert conform(frame, rules).rows() == [([], None, "unknown", []), (None, None, "unknown", [])]


def test_rules_apply_inside_fixed_size_arrays():
    frame = pl.DataFrame({"legs": [[{"t": "a"}], None]}, {"legs": pl.Array(pl.Struct({"t": pl.String}), 1)})
    result = conform(frame, [build_rule("uppercase", input="legs.t", output="legs.big")])
    assert result["legs"].to_list() == [[{"t": "a", "big": "A"}], None]


def test_rules_apply_inside_arrays_of_int128():
    legs = pl.Series([[{"n": 1}, {"n": 2}], None, [], [{"n": 3}]]).cast(pl.List(pl.Struct({"n": pl.Int128})))
    result = conform(pl.DataFrame({"legs": legs}), [{"rule": "negation", "input": "legs.n", "output": "legs.out"}])
    assert result["legs"].to_list() == [[{"n": 1, "out": -1}, {"n": 2, "out": -2}], None, [], [{"n": 3, "out": -3}]]
