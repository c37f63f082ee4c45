import gzip

import pytest

CLEAN = "order_id,city,amount\n1,Tromsø,5\n2,Köln,7\n"
COLUMNS = {"order_id": ["1", "2"], "city": ["Tromsø", "Köln"], "amount": ["5", "7"]}
DECLARED = dict.fromkeys(COLUMNS, "string")

VARIANTS = {
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CR CR LF": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    **{f"separator {separator!r}": CLEAN.replace(",", separator) for separator in ";\t|"},
    "spaces after separators": 'order_id, city, amount\n1, "Tromsø", 5\n2, Köln, 7\n',
    "all quoted": '"order_id","city","amount"\n"1","Tromsø","5"\n"2","Köln","7"\n',
    "Excel's hint": "sep=^\n" + CLEAN.replace(",", "^"),
    "padded title": "Orders,,\n" + CLEAN,
    "bare title": "Orders\n" + CLEAN,
    "title with a comma": "Orders, spring\n\n" + CLEAN,
    "title over semicolons": "Orders, spring\n\n" + CLEAN.replace(",", ";"),
    "title as wide as the table": "Orders, spring, 2026\n" + CLEAN,
    "labels as wide as the table": "Exported:,2026-03-01,noon\nBy:,Ann,Lee\n\n" + CLEAN,
    "comments": "# Exported: today, by us, at noon\n# Source: shop\n" + CLEAN,
    "group names": "Details,,Values\n" + CLEAN,
    "empty rows": "\n,,\n" + CLEAN.replace("\n2", "\n\n,,\n  \n,\n2") + "\n,,\n\n",
    "separator at each end": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "separator after the header only": CLEAN.replace("amount", "amount,"),
    "separator after the rows only": CLEAN.replace("5\n", "5,\n").replace("7\n", "7,\n"),
    "title, and separator after the rows only": "Orders\n" + CLEAN.replace("5\n", "5,\n").replace("7\n", "7,\n"),
    "NUL padding": CLEAN + "\0" * 500,
    "NUL padding on the last row": CLEAN.rstrip() + "\0\0",
    "Ctrl-Z": CLEAN.replace("\n", "\r\n") + "\x1a",
    "Ctrl-Z and a line ending": CLEAN + "\x1a\r\n",
    "two files joined": CLEAN.replace("\n2", "\norder_id,city,amount\n2"),
}


@pytest.mark.parametrize("columns", [{}, DECLARED], ids=["undeclared", "declared"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variants_give_the_same_rows(source, variant, columns):
    assert source.read_columns(VARIANTS[variant], columns=columns) == COLUMNS


@pytest.mark.parametrize("name", ["1.CSV.GZ", "1.dat"])
def test_gzip_is_detected_by_content(source, name):
    assert source.read_columns(gzip.compress(CLEAN.encode()), name) == COLUMNS


def test_truncated_gzip_is_rejected(source):
    assert "truncated" in source.get_read_error(gzip.compress(CLEAN.encode())[:-9], "1.csv.gz")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encoding_is_rejected_until_set(source, encoding):
    assert "'encoding'" in source.get_read_error(CLEAN.encode(encoding))
    assert source.read_columns(CLEAN.encode(encoding), encoding=encoding) == COLUMNS
    assert source.read_columns(gzip.compress(CLEAN.encode(encoding)), encoding=encoding) == COLUMNS


def test_invalid_byte_after_the_sample_is_rejected(source):
    assert "'encoding'" in source.get_read_error(b"id,city\n" + b"1,Oslo\n" * 20_000 + b"2,K\xf6ln\n")


def test_header_matches_declared_names_in_any_case_and_order(source):
    columns = source.read_columns("Note, CITY ,Order-ID\nx,Oslo,1\n", columns={"order_id": "long", "city": "string"})
    assert columns == {"Note": ["x"], "city": ["Oslo"], "order_id": [1]}


def test_one_declared_name_locates_header_below_full_title_row(source):
    assert source.read_columns("Orders,Spring\nid,city\n1,Oslo\n", columns={"id": "long"}) == {
        "id": [1],
        "city": ["Oslo"],
    }


def test_asterisk_is_an_ordinary_column_name(source):
    assert source.read_columns("*,b\nx,1\n,\n", columns={"b": "long"}) == {"*": ["x"], "b": [1]}


def test_exact_name_wins_over_normalized_name(source):
    assert source.read_columns("ab,a_b\n1,2\n", columns={"a_b": "long"}) == {"ab": ["1"], "a_b": [2]}


def test_optional_column_may_be_missing(source):
    assert source.read_columns("a\nx\n", columns={"b": {"type": "date", "optional": True}}) == {"a": ["x"], "b": [None]}


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("id,city", {"id": [], "city": []}),
        (",city\nfirst,Oslo\n", {"column_1": ["first"], "city": ["Oslo"]}),
        ("land,2024,2025\nNO,1,2\n", {"land": ["NO"], "2024": ["1"], "2025": ["2"]}),
        ("tags\na|b\nc|d\ne|f\n", {"tags": ["a|b", "c|d", "e|f"]}),
        ("id;price, net\n1;2,5\n", {"id": ["1"], "price, net": ["2,5"]}),
        ("# of legs,name\nfour,cat\n", {"# of legs": ["four"], "name": ["cat"]}),
        ("Open orders\n\nid\n1\n", {"id": ["1"]}),
        ("Order ID\nnone\n1\n", {"Order ID": ["none", "1"]}),
        ("Name:,Score:\nAnn,n/a\nBob,5\n", {"Name:": ["Ann", "Bob"], "Score:": ["n/a", "5"]}),
        ('a,b\n="007","=""0""""8"""\n="",="x"&"y"\n', {"a": ["007", None], "b": ['0"8', '="x"&"y"']}),
        ("#,name\n1,x\n", {"#": ["1"], "name": ["x"]}),
        ('id,note\n1, a \n2,"b\r\nc"\n3,5" disk\n', {"id": ["1", "2", "3"], "note": [" a ", "b\r\nc", '5" disk']}),
        ('id,"long\nname"\n1,x\n', {"id": ["1"], "long name": ["x"]}),
    ],
)
def test_unusual_layouts_are_read(source, content, columns):
    assert source.read_columns(content) == columns


@pytest.mark.parametrize(
    ("content", "columns", "fragment"),
    [
        ("", {}, "empty"),
        ("1,Oslo\n2,Lima\n", {}, "no header"),
        ("id,city\n1,Oslo\n2\n", {}, "line 3 has 1 field"),
        ("id,city\n1,Oslo\n2,Lima\n3,Rio,\n", {}, "line 4 has 3 field"),
        ("id,city\n1,Rio,BR\n2,Lima,PE\n", {}, "line 2 has 3 field"),
        ("name\nAnn\nLee, Bo\n", {}, "line 3 has 2 field"),
        ('Big title\n\nid,city\n1,"a\nb"\n\n2\n', {}, "line 7"),
        ('id,city\n1,"Oslo\n2,Lima\n', {}, "line 2 has a quote"),
        ('id,city\n1,"the "big" one"\n', {}, "line 2 has a quote"),
        ("id,city,\n" + "1,Oslo,\n" * 200 + "2,Rio,Brazil\n", {}, "column 3 has no name"),
        ("id,Amount,amount\n1,2,3\n", {}, "two columns of one name"),
        ("id,Net Sum,netsum\n1,2,3\n", {"net_sum": "long"}, "could be the column 'net_sum'"),
        ("id,kind\n1,a\n2,amount\n", {"amount": "long"}, "required column 'amount' (tables/t.yaml:"),
        ("id,^a$\n1,2\n", {}, "as a pattern"),
        ("id,city,weight\n,,kg\n1,Oslo,5\n", {}, "looks like units (kg)"),
        ("id,Amount,\n,net,gross\n1,2,3\n", {}, "second header row"),
        ("id,city\n1,Oslo,\n2,Lima,\n3,Ri\n", {}, "line 4 has 2 field"),
        ("id,city\n1,Oslo\n2\n", {}, "truncated"),
        ("Name:,Score\nAnn,n/a\nBob,5\n", {}, "Set 'header'"),
        ("id,errCol\n1,x\n", {}, "errCol"),
    ],
)
def test_malformed_file_is_rejected(source, content, columns, fragment):
    assert fragment in source.get_read_error(content, columns=columns)


@pytest.mark.parametrize(
    ("fields", "strings"),
    [
        ({}, [None, None, "NA"]),
        ({"nulls": ["", "NA"]}, [None, None, None]),
        ({"nulls": ["NA"]}, ["", "", None]),
        ({"nulls": ["NA"], "columns": {"b": {"type": "string", "nulls": [""]}}}, [None, None, "NA"]),
    ],
)
def test_nulls_setting_selects_null_strings(source, fields, strings):
    assert source.read_columns('a,b\nx,\ny,""\nz,NA\n', **fields)["b"] == strings


@pytest.mark.parametrize("header", ["\ufeffid,name\n", '\ufeff"id","name"\n'])
def test_header_repeats_with_byte_order_marks_are_skipped(source, header):
    assert source.read_columns(f"{header}1,a\n{header}2,b\n") == {"id": ["1", "2"], "name": ["a", "b"]}


@pytest.mark.parametrize(("rows", "ids"), [("--,----\n1,a\n", ["1"]), ("--,----\n", []), ("-,-\n1,a\n", ["-", "1"])])
def test_header_underline_is_skipped(source, rows, ids):
    assert source.read_columns(f"id,name\n{rows}")["id"] == ids


@pytest.mark.parametrize("header", ["qty,id", "ID,QTY", "Qty,Id", '\ufeff"qty","id"'])
def test_second_header_in_another_order_or_case_is_rejected(source, header):
    assert "line 3 is a second header" in source.get_read_error(f"id,qty\n1,5\n{header}\n7,2\n")


def test_row_with_some_column_names_is_data(source):
    assert source.read_columns("field,type\ntype,type\nid,field\n")["field"] == ["type", "id"]


def test_separator_is_detected_below_account_details_with_decimal_commas(source):
    content = (
        '"Konto";"DE12"\n""\n"Saldo:";"1.234,56"\n""\n"Tag";"Text";"Betrag"\n"1.3.";"A";"-2,50"\n"2.3.";"B";"7,00"\n'
    )
    assert source.read_columns(content)["Betrag"] == ["-2,50", "7,00"]
