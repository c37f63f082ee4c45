import bz2
import gzip
import io
import json
import zipfile
from datetime import date
from decimal import Decimal

import pytest

from etlcraft_dagster_tests.scaffolding.helpers import list_schema_errors
from etlcraft_dagster_tests.support.file_formats import build_workbook

RECORDS = [{"id": 1, "qty": 5}, {"id": 2, "qty": 6}]


def compress_zip(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("export.csv", content)
    return buffer.getvalue()


def test_localized_file_with_title_and_totals_is_read(init):
    table = "Order ID;Zip;Größe;Am;Bis\n1;10115;1.234;25.03.2026;01.04.2026\n2;20095;2,5;;\n"
    content = f"Bestellungen\n\n{table}Summe;;1.236,5;;\n".encode("cp1252")
    assert "line 6 looks like totals" in init.run_on_file("in [new]/Spring {1}.CSV", content, "--encoding", "cp1252")
    assert init.get_table("spring").key == ("order_id",)
    assert init.read_rows("spring") == [
        (1, "10115", Decimal(1234), date(2026, 3, 25), date(2026, 4, 1)),
        (2, "20095", Decimal("2.5"), None, None),
    ]
    for path in ("tables/spring.yaml", "etlcraft.yaml"):
        assert list_schema_errors(init.project.get_path(path)) == []


@pytest.mark.parametrize(
    ("path", "content", "options", "expected_rows"),
    [
        ("t.csv", "id,name\n1,Zoë\n".encode("cp1252"), ["--encoding", "cp1252"], [(1, "Zoë")]),
        ("t.csv", "1,Ann\n2,Bo\n", ["--columns", "id, name"], [(1, "Ann"), (2, "Bo")]),
        ("t.csv", "id,101\n1,5\n", ["--header", "1"], [(1, 5)]),
        ("t.csv", "id,qty\n1,5\nT,1,5\n", ["--skip-footer", "1"], [(1, 5)]),
        ("t.csv", 'id,name\n1,"Ann\n2,Bo\n', ["--quote", "none"], [(1, '"Ann'), (2, "Bo")]),
        ("t.csv", 'id,name\n1,"a \\"b\\" c"\n', ["--escape", "\\"], [(1, 'a "b" c')]),
        ("t.xlsx", {"A": [["id", "x"], [1, 2]], "B": [["id", "y"], [3, 4]]}, ["--sheet", "B"], [(3, 4)]),
    ],
)
def test_read_error_names_the_option_that_fixes_it(init, path, content, options, expected_rows):
    output = init.run_on_file(path, build_workbook(**content) if path == "t.xlsx" else content, exit_code=1)
    assert options[0] in output
    assert "source" not in output
    init.run(path, *options)
    assert init.read_rows() == expected_rows
    assert list_schema_errors(init.project.get_path("tables/t.yaml")) == []


@pytest.mark.parametrize("options", [["--header", "false"], ["--header", "2", "--columns", "id"]])
def test_conflicting_header_options_are_rejected(init, options):
    assert "--columns" in init.run_on_file("t.csv", "1\n", *options, exit_code=2)


@pytest.mark.parametrize(
    ("extension", "compress"),
    [(".csv.gz", gzip.compress), (".csv.bz2", bz2.compress), (".csv.zip", compress_zip), (".zip", compress_zip)],
)
def test_compressed_sample_is_read(init, extension, compress):
    init.run_on_file(f"t_1{extension}", compress(b"id,qty\n1,5\n"))
    assert init.get_table().source.files == f"t_[0-9]*{extension}"
    assert init.read_rows() == [(1, 5)]


@pytest.mark.parametrize(
    ("document", "expected_path"),
    [
        ({"status": "ok", "data": RECORDS}, "data"),
        ({"result": {"count": 2, "items": RECORDS}, "errors": []}, "result.items"),
        ({"links": [{"rel": "a"}] * 3, "shops": [{"name": "a"}], "orders": RECORDS}, "orders"),
        ({"id": "request-1", "results": RECORDS}, "results"),
    ],
)
def test_records_are_found_in_a_json_envelope(init, document, expected_path):
    assert f"Each item of '{expected_path}'" in init.run_on_file("t.json", json.dumps(document, indent=1))
    assert init.get_table().source.records == expected_path
    assert init.read_rows() == [(1, 5), (2, 6)]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"id": 1, "lines": RECORDS}),
        json.dumps([{"data": RECORDS}]),
        f"{json.dumps({'data': RECORDS})}\n" * 2,
    ],
)
def test_records_with_nested_arrays_are_not_envelopes(init, content):
    init.run_on_file("t.json", content)
    assert init.get_table().source.records is None


@pytest.mark.parametrize(
    ("content", "expected_key"),
    [
        ("name,zip_code,customer_id,id\na,1,1,1\nb,2,2,2\n", ("id",)),
        ("day,customer_id,OrderID\nx,1,1\ny,2,2\n", ("OrderID",)),
        ("day,customer_id,orderid\nx,1,1\ny,2,2\n", ("orderid",)),
        ("name,area_code,id_client\na,1,1\nb,2,2\n", ("id_client",)),
        ("note,order_id,line\na,1,1\nb,1,2\nc,2,1\n", ("order_id", "line")),
        ("email,country_id\na,1\nb,1\n", ("email",)),
        ("name,qty\na,1\na,1\n", ()),
        ("id,qty\n", ()),
    ],
)
def test_key_prefers_a_column_named_like_an_id(init, content, expected_key):
    init.run_on_file("orders.csv", content)
    assert init.get_table("orders").key == expected_key


def test_suggested_rules_pass_when_uncommented(init, project):
    lines = "".join(f'{index},{index}.5,"{["NO", "a: b #c"][index % 2]}"\n' for index in range(40))
    init.run_on_file("t.csv", 'id,"price ""net""",null\n' + lines)
    path = project.get_path("tables/t.yaml")
    definition, _, rules = path.read_text().partition("# rules:")
    path.write_text(f"{definition}rules:" + rules.replace("\n# ", "\n"))
    assert len(init.get_table().rules) == 6
    project.invoke_cli("run")
    assert (project.query_column("SELECT count(*) FROM raw.t"), project.get_open_flags()) == ([40], [])
