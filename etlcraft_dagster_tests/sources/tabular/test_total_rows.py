import pytest

ABOVE = "firm,land,sales\nShell,NL,5\nBP,GB,7.5\n"


@pytest.mark.parametrize(
    "below",
    [
        "Total,,12.5",
        "Grand total:,-,99",
        "Summe,,12.5\n\nSource: us,,",
        ",,12.5",
        ",TOTAL,12.5",
        "Total sales,all,12.5",
        "Closing balance,,99",
        ",Ending balance,12.5",
        "*,,12.5",
    ],
)
def test_total_row_is_rejected_until_totals_row_is_set(source, below):
    assert "totals_row: skip" in source.get_read_error(ABOVE + below)
    assert source.read_columns(ABOVE + below, totals_row="skip")["firm"] == ["Shell", "BP"]
    assert len(source.read_columns(ABOVE + below, totals_row="load")["firm"]) > 2


@pytest.mark.parametrize("below", ["Total,FR,9", ",,9", "Totality,,12.5", "Eni,IT,12.5"])
def test_row_that_resembles_a_total_is_data(source, below):
    assert source.read_frame(ABOVE + below, totals_row="skip").height == 3


@pytest.mark.usefixtures("tiny_blocks")
def test_total_is_summed_over_all_blocks(source):
    assert source.read_frame("firm;sales\n" + "x;1,5\n" * 100 + ";150,0\n", totals_row="skip").height == 100


def test_small_coincidental_sum_is_data(source):
    assert source.read_frame("id,amount\n1,10\n2,20\n,30\n").height == 3


@pytest.mark.parametrize("below", ["Total,,12.5\nAverage,,6.25", "Total: 2 rows,,"])
def test_statistics_below_the_total_are_skipped(source, below):
    assert "totals_row: skip" in source.get_read_error(ABOVE + below)
    assert source.read_columns(ABOVE + below, totals_row="skip")["firm"] == ["Shell", "BP"]


@pytest.mark.parametrize(
    "rows",
    [
        "N,a,5 / N,b,6 / Subtotal,,11 / S,c,1 / S,d,3",
        "N,a,5 / N,b,6 / N Total,,11 / S,c,1 / S,d,3 / S Total,,4 / Grand Total,,15",
        "N,a,5 / N,b,6 / N,c,1 / ,Total,12 / S,d,3 / ,Total,3",
        "N,a,5.33 / N,b,6.33 / N Total,,11.67 / S,c,1.25 / S,d,3 / S Total,,4.25",
        "N,a,5 / Subtotal N,,5 / S,b,6 / S,c,1 / Subtotal S,,7 / W,d,3",
        "N,a,5 / N,b,6 / Subtotal,11 / S,c,1 / S,d,3",
        "N,a,5 / N,b,6 / N,Subtotal,11 / S,c,1 / S,d,3",
        "Total,all,15 / N,a,5 / N,b,6 / S,c,1 / S,d,3",
    ],
)
def test_labelled_subtotals_are_rejected_until_totals_row_is_set(source, rows):
    content = "region,item,sales\n" + rows.replace(" / ", "\n")
    assert "totals_row: skip" in source.get_read_error(content)
    assert source.read_columns(content, totals_row="skip")["item"] == ["a", "b", "c", "d"]


@pytest.mark.usefixtures("tiny_blocks")
def test_subtotal_group_may_begin_in_previous_block(source):
    content = "region,sales\n" + ("North,1.25\n" * 3 + "North Total,3.75\n") * 20
    assert source.read_columns(content, totals_row="skip")["region"] == ["North"] * 60


def test_company_named_total_is_data(source):
    rows = [f"{'Total' if n % 4 == 3 else 'Shell'},{n * n % 7}\n" for n in range(401)]
    assert source.read_frame("firm,litres\n" + "".join(rows)).height == 401
    assert source.read_frame("firm,rank\nShell,1\nBP,2\nTotal,3\nEni,4\n").height == 4


@pytest.mark.parametrize(
    "rows",
    [
        "N,a,15 / N,b,6 / ,,21 / S,c,11 / S,d,3 / ,,14",
        "N,a,15 / N,b,6 / N,,21 / S,c,11 / S,d,3 / S,,14 / ,,35",
        "N,a,15 / ,b,6 / ,,21 / S,c,11 / ,d,3 / ,,14 / Total,,35",
        "N,a,15.25 / N,b,6 / ,,21.25 / S,c,11 / S,d,3",
        "N,a,15.25 / N,b,6.33 / ,,21.59 / S,c,11 / S,d,3",
        "N,a,15.25 / N,b,6 / N,c,1 / ,,22.25 / S,d,3 / ,,3",
    ],
)
def test_unlabelled_subtotals_are_rejected_until_totals_row_is_set(source, rows):
    content = "region,item,sales\n" + rows.replace(" / ", "\n")
    assert "totals_row: skip" in source.get_read_error(content)
    assert source.read_columns(content, totals_row="skip")["item"] == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param("N,a,10 / N,b,20 / N,,30 / S,c,5", id="round numbers"),
        pytest.param("1,a,15.25 / 2,b,6 / 4,,21.25 / 5,c,5", id="it has an id"),
        pytest.param("debit,a,15.25 / debit,b,6 / credit,,21.25 / debit,c,5", id="a journal"),
        pytest.param("N,a,15.25 / N,b,6 / N,,21.25 / N,c,5 / N,d,5 / N,,7 / N,e,1", id="other gaps are no sums"),
        pytest.param("N,a,15.25 / N,,15.25 / S,b,7.25 / S,,7.25 / S,c,1", id="equal neighbours"),
    ],
)
def test_ambiguous_row_with_empty_cell_is_data(source, rows):
    assert source.read_frame("x,item,sales\n" + rows.replace(" / ", "\n")).height == rows.count("/") + 1


@pytest.mark.parametrize("below", ["\nGenerated on 2026-01-01 by Ann,", "Source: shop,\nAll amounts in EUR,"])
def test_footnote_is_rejected_until_totals_row_is_set(source, below):
    content = "id,sales\nA1,5\nA2,7\n" + below
    assert "footnote" in source.get_read_error(content)
    assert source.read_columns(content, totals_row="skip")["id"] == ["A1", "A2"]


@pytest.mark.parametrize("rows", ["Shell,5\nAcme Oil Ltd,", "1 High Street,5\nThe Old Mill,", "1,5\nunknown,"])
def test_last_row_with_one_value_is_data(source, rows):
    assert source.read_frame(f"name,sales\n{rows}").height == 2


@pytest.mark.parametrize(
    "rows",
    [
        "Appendectomy,2024,100 / Subtotal gastrectomy,2024,731 / Biopsy,2024,50",
        "Appendectomy,1,100 / Biopsy,2,50 / Subtotal gastrectomy,3,731 / Bypass,4,9",
        "Appendectomy,2024,100 / Biopsy,2024,50 / Subtotal gastrectomy,2024,731",
    ],
)
def test_label_that_starts_with_subtotal_is_data(source, rows):
    assert source.read_frame("name,n,count\n" + rows.replace(" / ", "\n")).height == rows.count("/") + 1


def test_subtotal_may_include_a_data_row_that_starts_with_subtotal(source):
    content = "name,count\nAppendectomy,100\nSubtotal gastrectomy,731\nBiopsy,50\nSubtotal surgery,881\nX-ray,7\n"
    assert source.read_columns(content, totals_row="skip")["count"] == ["100", "731", "50", "7"]


@pytest.mark.parametrize(
    "rows",
    [
        *(
            f"1,a,5 / 2,b,6 / {footer}"
            for footer in ("EOF", "(2 rows)", "TRAILER,2", "Total,11", "Printed May 1, 2026")
        ),
        "Ann,a,5.25 / Bo,b,6 / Total,11.25",
        "Ann,a,5 / Bo,b,6 / Generated on 1 May / End of report",
    ],
)
def test_short_footer_is_rejected_until_totals_row_is_set(source, rows):
    content = "id,item,sales\n" + rows.replace(" / ", "\n")
    assert "totals_row: skip" in source.get_read_error(content)
    assert source.read_columns(content, totals_row="skip")["item"] == ["a", "b"]


@pytest.mark.parametrize("totals_row", ["refuse", "skip", "load"])
@pytest.mark.parametrize(
    "rows",
    [
        "1,a,5 / 2",
        "1,a,5 / 2,Li",
        "Shell,a,5 / Acme Oil Ltd",
        "AB1,a,5 / AB",
        "Shell,7,5 / Total,9",
    ],
)
def test_truncated_row_is_not_a_footer(source, rows, totals_row):
    message = source.get_read_error("id,item,sales\n" + rows.replace(" / ", "\n"), totals_row=totals_row)
    assert "line 3 has" in message


def test_truncated_row_above_the_total_is_rejected(source):
    assert "line 3 has" in source.get_read_error("id,item,sales\nShell,a,5\nAcme\nTotal,,9", totals_row="skip")


@pytest.mark.parametrize("label", ["T", "TRAILER"])
def test_trailer_record_is_a_total_only_with_the_sum(source, label):
    content = f"id,item,sales\n1,a,5.25\n2,b,6\n{label},2,"
    assert "totals_row: skip" in source.get_read_error(f"{content}11.25")
    assert source.read_columns(f"{content}11.25", totals_row="skip")["item"] == ["a", "b"]
    assert source.read_frame(f"{content}9", totals_row="skip").height == 3
