import io
import re
import zipfile
from datetime import date, datetime, time
from decimal import Decimal

import openpyxl
import pytest
import xlsxwriter

from etlcraft_dagster.sources.formats import excel_xml
from etlcraft_dagster_tests.support.file_formats import build_workbook
from etlcraft_dagster_tests.support.source import get_cast_errors

TABLE = [["id", "city"], [1, "Oslo"]]
EXPECTED_COLUMNS = {"id": ["1"], "city": ["Oslo"]}


def build_value_column(*values):
    return build_workbook(Data=[["id", "v"], *enumerate(values)])


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("007", "007"),
        ((501, "00000"), "00501"),
        ((501, "00000;@"), "00501"),
        ((501, "[$-409]00000_);\\(00000\\)"), "00501"),
        (0.1234567890123, "0.1234567890123"),
        (1.2e-12, "0.0000000000012"),
        (123456789.1, "123456789.1"),
        (123456789012345, "123456789012345"),
        (1.1 * 1.1 - 0.5, "0.71"),
        (1 / 3, "0.3333333333333333"),
        (True, "true"),
        ("a\r\nb", "a\r\nb"),
        ((date(2026, 3, 25), "dd/mm/yyyy"), "2026-03-25"),
        ((datetime(2026, 3, 25, 14, 30), "yyyy-mm-dd hh:mm"), "2026-03-25 14:30:00"),
        ((time(14, 30), "hh:mm"), "14:30:00"),
        ((1.5, "[h]:mm"), "36:00:00"),
        ((-1.5 - 0.25 / 86_400, "[h]:mm:ss.00"), "-36:00:00.250000"),
        ((46_106, 31), "2026-03-25"),
        ((46_106, 57), "2026-03-25"),
        ((46_106, "yyyy-mm-dd hh:mm"), "2026-03-25 00:00:00"),
        ((-3, "yyyy-mm-dd"), "1899-12-27"),
        ((0, "hh:mm"), "00:00:00"),
        ((-501, "00000"), "-0501"),
        (1e21, "1000000000000000000000"),
    ],
)
def test_read_excel_formats_undeclared_cell_as_string(source, cell, expected):
    assert source.read_columns(build_value_column(cell), "1.xlsx")["v"] == [expected]


def test_read_excel_reports_error_value_in_err_col(source):
    frame = source.read_frame(build_value_column(1.5, "#DIV/0!", "1,200.5"), "1.xlsx", columns={"v": "decimal(8,2)"})
    assert frame["v"].to_list() == [Decimal("1.5"), None, Decimal("1200.5")]
    assert get_cast_errors(frame) == [("v", "#DIV/0!")]


def test_read_excel_never_reads_decimal_point_as_thousands_separator(source):
    content = build_value_column(1.234, "2,5")
    assert "decimal:" in source.get_read_error(content, "1.xlsx", columns={"v": "double"})
    assert source.read_columns(content, "1.xlsx", columns={"v": "double"}, decimal=",")["v"] == [1.234, 2.5]


def test_read_excel_applies_date_format_only_to_string_cells(source):
    content = build_value_column("03/04/2026", (date(2026, 3, 4), "mm/dd/yy"))
    columns = source.read_columns(content, "1.xlsx", columns={"v": {"type": "date", "format": "%d/%m/%Y"}})
    assert columns["v"] == [date(2026, 4, 3), date(2026, 3, 4)]


def test_read_excel_finds_table_among_titles_and_notes(source):
    rows = [[], [None, "Spring orders"], [], *([None, *row] for row in TABLE), [], [None, "Total", 1]]
    assert (
        source.read_columns(build_workbook(Notes=[["Read me"]], Data=rows, Blank=[]), "1.XLSX", totals_row="skip")
        == EXPECTED_COLUMNS
    )


def test_read_excel_selects_sheet_by_name_or_declared_columns(source):
    content = build_workbook(Other=[["a", "b"], [1, 2]], Data=TABLE)
    assert "'Other', 'Data' each hold a table. Name one in 'sheet'" in source.get_read_error(content, "1.xlsx")
    assert "Did you mean 'Data'?" in source.get_read_error(content, "1.xlsx", sheet="Dta")
    assert source.read_columns(content, "1.xlsx", sheet="data") == EXPECTED_COLUMNS
    assert source.read_columns(content, "1.xlsx", columns={"city": "string"}) == EXPECTED_COLUMNS


def test_read_excel_rejects_formula_written_by_openpyxl(source):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    workbook.active.append(["id", "v"])
    workbook.active.append([1, "=A2*2"])
    workbook.save(content)
    assert "formula" in source.get_read_error(content.getvalue(), "1.xlsx")


@pytest.mark.parametrize(
    ("content", "name", "expected"),
    [
        (b"id,city\n", "1.xlsx", "not an xlsx workbook"),
        (build_workbook(Data=TABLE)[:-200], "1.xlsx", "corrupt"),
        (build_workbook(Data=[]), "1.xlsx", "empty"),
        (build_workbook(Data=[*TABLE, *[[]] * 200, [2, "Lima", "stray"]]), "1.xlsx", "column 3 has no name"),
        (b"\xd0\xcf\x11\xe0", "1.xls", ".xls files are not supported"),
    ],
    ids=["text", "truncated", "empty", "unnamed column", "xls"],
)
def test_read_excel_rejects_invalid_workbook(source, content, name, expected):
    assert expected in source.get_read_error(content, name)


def test_read_excel_pads_grouped_code_with_zeros(source):
    content = build_workbook(Sheet=[["zip"], [(12345678, "00000\\-0000")], [(1234567, "000 00 000")]])
    assert source.read_columns(content, "1.xlsx") == {"zip": ["012345678", "01234567"]}


def edit_sheet(content, *replacements):
    """Return the workbook `content` with the (pattern, replacement) pairs applied to its first sheet."""
    edited = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as original, zipfile.ZipFile(edited, "w") as archive:
        for name in original.namelist():
            part = original.read(name).decode()
            for pattern, replacement in replacements if name.endswith("sheet1.xml") else ():
                part, count = re.subn(pattern, replacement, part)
                assert count
            archive.writestr(name, part)
    return edited.getvalue()


def build_merged_workbook(rows, *ranges):
    elements = "".join(f'<mergeCell ref="{reference}"/>' for reference in ranges)
    return edit_sheet(build_workbook(Data=rows), ("</sheetData>", f"</sheetData><mergeCells>{elements}</mergeCells>"))


XML_DIALECTS = {
    "plain": [],
    "prefixed": [(r"<(/?)(?=\w)", r"<\1x:"), ("xmlns=", "xmlns:x=")],
    "no references": [(r' r="\w+"', "")],
    "no dimension": [("<dimension [^>]*>", "")],
    "small dimension": [('<dimension ref="[^"]*"', '<dimension ref="A1"')],
    "large dimension": [('<dimension ref="[^"]*"', '<dimension ref="A1:XFD1048576"')],
}


@pytest.mark.parametrize("dialect", XML_DIALECTS)
def test_read_excel_accepts_xml_dialect(source, monkeypatch, dialect):
    monkeypatch.setattr(excel_xml, "_CHUNK_BYTES", 100)
    content = edit_sheet(build_value_column(1, (2, "000"), 3, (4, "0000")), *XML_DIALECTS[dialect])
    assert source.read_columns(content, "1.xlsx")["v"] == ["1", "002", "3", "0004"]


@pytest.mark.parametrize("dialect", ["plain", "prefixed", "no references"])
@pytest.mark.parametrize(
    "cell", ["><f>A2</f>", "><f>A2</f><v/>", ' t="str"><f>A2</f>', "><f>A2</f><v>0</v>", ' t="str"><f>A2</f><v>0</v>']
)
def test_read_excel_rejects_uncalculated_formula(source, cell, dialect):
    content = edit_sheet(build_value_column(7), ("><v>7</v>", cell), *XML_DIALECTS[dialect])
    assert "formula in cell B2" in source.get_read_error(content, "1.xlsx")


@pytest.mark.parametrize(("result", "expected"), [(0, "0"), (5, "5"), ("x", "x")])
def test_read_excel_reads_calculated_formula(source, result, expected):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content) as workbook:
        workbook.calc_on_load = result != 0
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "v")
        sheet.write_formula(1, 0, "=B2", None, result)
    assert source.read_columns(content.getvalue(), "1.xlsx") == {"v": [expected]}


def test_read_excel_keeps_digits_beyond_double_precision(source):
    content = edit_sheet(build_value_column(7), ("<v>7<", "<v>9007199254740993<"))
    assert source.read_columns(content, "1.xlsx", columns={"v": "long"})["v"] == [9007199254740993]


def test_read_excel_rejects_distant_cell(source):
    content = edit_sheet(build_value_column(7), ('r="B2"', 'r="XFD1048576"'), *XML_DIALECTS["large dimension"])
    assert "limit of 30,000,000 cells" in source.get_read_error(content, "1.xlsx")


def test_merged_cell_fills_first_column_of_rows_with_values(source):
    rows = [["Orders"], ["id", "region", "note"], [1, "North"], [2], [3, "South", "x"], [], [4, "East"]]
    content = build_merged_workbook(rows, "A1:C1", "B3:C4", "A5:A6", "B5:B6", "C5:C6")
    assert source.read_columns(content, "1.xlsx") == {
        "id": ["1", "2", "3", "4"],
        "region": ["North", "North", "South", "East"],
        "note": [None, None, "x", None],
    }


@pytest.mark.parametrize("column_type", ["decimal(8,2)", "double"])
def test_merged_amount_is_rejected(source, column_type):
    content = build_merged_workbook([["id", "fee"], [1, 9.5], [2]], "B2:B3")
    assert "merged cell B2" in source.get_read_error(content, "1.xlsx", columns={"fee": column_type})


@pytest.mark.parametrize("ranges", [("A1:A2", "B1:C1"), ("B1:C1",)])
def test_second_header_row_is_rejected(source, ranges):
    content = build_merged_workbook([["id", "name"], [None, "first", "last"], ["a", "Ann", "Lee"]], *ranges)
    assert "'header'" in source.get_read_error(content, "1.xlsx", columns={"id": "string"})


def test_header_setting_selects_second_header_row(source):
    content = build_merged_workbook([["id", "sales"], [None, "q1", "q2"], [1, 2, 3], ["End"]], "A1:A2", "B1:C1")
    assert source.read_columns(content, "1.xlsx", header=2, skip_footer=1) == {"id": ["1"], "q1": ["2"], "q2": ["3"]}


def test_read_excel_without_header_uses_declared_names(source):
    columns = {"id": "long", "city": "string", "note": "string"}
    content = build_workbook(Data=[[1, "Oslo"]])
    assert source.read_columns(content, "1.xlsx", header=False, columns=columns) == {
        "id": [1],
        "city": ["Oslo"],
        "note": [None],
    }
