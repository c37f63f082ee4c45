import pickle
from datetime import date
from decimal import Decimal

import polars as pl
import pytest

from etlcraft_dagster.conformance.mapping.versions import list_mapping_versions, resolve_mapping_version
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster_tests.conformance.helpers import MISS, build_mapping_rule, compile_first_table, get_outputs

FRAME = pl.DataFrame({"v": ["a", "z"]})


def apply_mapping(project, tables=None, **fields):
    project.define_table("orders", conformance=[build_mapping_rule(**fields)])
    return get_outputs(pickle.loads(pickle.dumps(compile_first_table(project, FRAME, tables))).apply(FRAME))


def test_versions_sort_numerically_and_latest_is_highest(project):
    project.write_file("mappings/M/v2.csv", "k,label\na,two\n")
    pl.DataFrame({"k": "a", "label": "ten"}).write_parquet(project.get_path("mappings/M/V10.PARQUET"))
    project.write_file("mappings/M/v11.yaml", "")
    assert list_mapping_versions(project.load_config(), "m") == [2, 10]
    assert (apply_mapping(project, version=2)[0][0], apply_mapping(project, version="latest")[0][0]) == ("two", "ten")
    config = project.load_config()
    assert resolve_mapping_version(config, config.tables[0].conformance[0]) == 10


def test_loader_reads_spreadsheet_csv_export(project):
    project.write_file(
        "mappings/m/v1.csv", "Prices\r\n\r\nK;Label;Größe\r\na;1.234,50;S\r\na;2,00;L\r\n;;\r\n".encode("cp1252")
    )
    project.write_file(
        "mappings/m/v1.yaml",
        """
        encoding: cp1252
        columns: {label: "decimal(8,2)"}
        defaults: {label: 0}
        filter: {Größe: S}
        """,
    )
    assert apply_mapping(project) == [(Decimal("1234.50"), []), (0, MISS)]


@pytest.mark.parametrize("directory", ["v1", "v1.parquet"])
def test_loader_reads_partitioned_spark_directory(project, directory):
    for day, part, key in [("01", 0, "a"), ("02", 0, "a"), ("02", 1, "z")]:
        file = project.get_path(f"mappings/m/{directory}/reportDate=2024-01-{day}/part-{part}.snappy.parquet")
        pl.DataFrame({"k": key, "label": key + day}).write_parquet(file)
    project.write_file(f"mappings/m/{directory}/_SUCCESS", "")
    project.write_file(f"mappings/m/{directory}/_temporary/part-0.parquet", "half raw_value")
    assert apply_mapping(project, filter={"reportDate": "2024-01-02"}) == [("a02", []), ("z02", [])]


def test_loader_reads_warehouse_table(project):
    tables = {"shop.labels": pl.DataFrame({"k": "a", "label": "A"})}
    assert apply_mapping(project, tables, table="Shop.Labels", version=None) == [("A", []), (None, MISS)]


@pytest.mark.parametrize(
    ("files", "fields", "message"),
    [
        ({}, {"table": "n"}, r"orders.yaml:\d+: the mapping table 'n' has no data. Put it in mappings/n/v1.parquet"),
        ({}, {"table": "/etc"}, "has no data"),
        ({}, {"version": 2}, "has no version 2. Choose from: 1, latest."),
        ({}, {"version": None}, "needs a 'version'"),
        ({"v1.parquet": ""}, {}, "mappings/m/v1.csv and mappings/m/v1.parquet are both version 1"),
        ({"v2.parquet": "PAR1"}, {"version": 2}, "^mappings/m/v2.parquet"),
        ({"v2/notes.txt": ""}, {"version": 2}, "^mappings/m/v2: the directory has no Parquet file"),
        ({"v1.csv": "k,label\na,b\nc,d,e\n"}, {}, "^mappings/m/v1.csv"),
        ({"v1.yaml": "\ndefault: {}"}, {}, "^mappings/m/v1.yaml:2: unknown field 'default'"),
        ({"v1.yaml": "\nfilter: nope = 1"}, {}, "^mappings/m/v1.yaml:2: in the mapping table, there is no column"),
        ({"v1.yaml": "\ndefaults: {nope: 1}"}, {}, "^mappings/m/v1.yaml:2: in the mapping table, there is no column"),
        (
            {"v1.yaml": "columns: {label: long}"},
            {},
            "^mappings/m/v1.csv: 'x' in the column 'label' is not a valid long",
        ),
    ],
)
def test_mapping_table_error_keeps_its_own_location(project, files, fields, message):
    for name, content in {"v1.csv": "k,label\na,1\nb,2\nc,x\n", **files}.items():
        project.write_file(f"mappings/m/{name}", content)
    with pytest.raises(DefinitionError, match=message):
        apply_mapping(project, **fields)


def test_loader_normalizes_headers_and_keeps_key_named_total(project):
    project.write_file("mappings/m/v1.csv", "Line Code,Sort-Order\na,1\nTotal,2\n")
    assert apply_mapping(project, join={"v": "line_code"}, outputs={"out": "sort_order"}) == [("1", []), (None, MISS)]


@pytest.mark.parametrize(
    ("key", "raw_value"), [(date(2026, 3, 25), "25.03.2026"), (Decimal("1234.50"), "1.234,5"), (1234567, "1 234 567")]
)
def test_loader_parses_localized_keys_and_dates(project, key, raw_value):
    project.write_file(
        "mappings/m/v1.csv", f"k;since;until;label\n{raw_value};01.02.2026;31.12.9999;found\nn/a;;;invalid\n"
    )
    project.define_table(
        "orders", conformance=[build_mapping_rule(as_of={"column": "day", "from": "since", "to": "until"})]
    )
    frame = pl.DataFrame({"v": [key, key], "day": [date(2026, 1, 31), date(2026, 2, 1)]})
    assert get_outputs(compile_first_table(project, frame).apply(frame)) == [(None, MISS), ("found", [])]


def test_ambiguous_date_keys_are_rejected(project):
    project.write_file("mappings/m/v1.csv", "k,label\n03/04/2026,a\n")
    project.define_table("orders", conformance=[build_mapping_rule()])
    with pytest.raises(DefinitionError, match=r"v1\.csv: in column 'k'.*'format'.*v1\.yaml"):
        compile_first_table(project, pl.DataFrame({"v": [date(2026, 4, 3)]}))
