import pytest

COLUMNS = {"id": "long", "qty": "long"}


@pytest.mark.parametrize(
    ("lines", "fields"),
    [
        ("1,5 / 2,6", {"header": False}),
        ("sep=; / 1;5; / 2;6;", {"header": False}),
        (" / 1|5 / 2|6 / END", {"header": False, "skip_footer": 1}),
        ("Account,4711 / id,qty / 1,5 / 2,6", {"header": 2}),
        ('"Open quote;a;b /  / id;qty / 1;5 / 2;6', {"header": 3}),
        ("title / " * 150 + "id,qty / 1,5 / 2,6", {"header": 151}),
        ("id,qty / 1,5 / 2,6 / TRAILER,2,11", {"skip_footer": 1}),
        ('id,qty / 1,5 / 2,6 /  / 9,9 / , / "End /  / ', {"skip_footer": 2}),
        ("id,qty / 1,5 / 2,6 / Total,11 / END", {"skip_footer": 1, "totals_row": "skip"}),
        ("id,qty / '1','5' / 2,6", {"quote": "'"}),
    ],
)
def test_layout_settings_select_the_data_rows(source, lines, fields):
    assert source.read_columns(lines.replace(" / ", "\n"), columns=COLUMNS, **fields) == {"id": [1, 2], "qty": [5, 6]}


@pytest.mark.parametrize(
    ("content", "fields", "fragment"),
    [
        ("1,5,7\n", {"header": False}, "line 1 has 3 field(s), but 'columns' names 2"),
        ("id,qty\n1,5\n", {"header": 9}, "'header' is 9"),
        ("id,qty\n1,5\nTRAILER,2,11\n", {}, "'skip_footer'"),
    ],
)
def test_layout_error_names_the_setting(source, content, fields, fragment):
    assert fragment in source.get_read_error(content, columns=COLUMNS, **fields)


def test_headerless_file_has_no_field_for_a_captured_column(source):
    fields = {"files": "landing/t/{day}.csv", "header": False, "columns": {"day": "long", **COLUMNS}}
    assert source.read_columns("1,5\n", "7.csv", **fields) == {"id": [1], "qty": [5], "day": [7]}


def test_escape_applies_only_to_special_characters(source):
    content = 'v,n\n"12\\", bent",1\n"C:\\temp\\\\",2\na\\,b,3\n\\N,4\n"a\\\nb",5\n'
    assert source.read_columns(content, escape="\\")["v"] == ['12", bent', "C:\\temp\\", "a,b", "\\N", "a\nb"]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r", "\n\n"])
def test_quoted_value_that_spans_valid_rows_is_rejected_until_quote_is_set(source, line_ending):
    content = line_ending.join(["id,item,qty", '1,"Blue lamp,5', "2,shelf,", '3,pipe 12",7'])
    message = source.get_read_error(content, columns=COLUMNS)
    assert "'quote: none'" in message
    assert "'escape'" in message
    assert source.read_columns(content, columns=COLUMNS, quote="none")["item"] == ['"Blue lamp', "shelf", 'pipe 12"']
    assert source.read_columns(content, columns=COLUMNS, quote='"')["qty"] == [7]


@pytest.mark.parametrize("value", ["12 Main St, Apt 4\nSpringfield, IL", "a\nb", "a,5\n2,b\nc"])
def test_quoted_value_that_spans_invalid_rows_is_one_value(source, value):
    assert source.read_columns(f'id,note,qty\n1,"{value}",5\n', columns=COLUMNS)["note"] == [value]


def test_alias_matches_and_locates_the_header(source):
    columns = {"qty": {"type": "long", "aliases": ["Menge", "quantity"]}}
    assert source.read_columns("Orders,Spring\nid,MENGE\n1,5\n", columns=columns) == {"id": ["1"], "qty": [5]}
    assert "both 'qty' and 'Menge'" in source.get_read_error("qty,Menge\n1,5\n", columns=columns)
