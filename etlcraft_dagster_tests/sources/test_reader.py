from datetime import date, timedelta
from decimal import Decimal

import polars as pl
import pytest

from etlcraft_dagster.config import Source
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources import apply_declared_types
from etlcraft_dagster.sources.rows import SkippedRows
from etlcraft_dagster_tests.sources.helpers import read_report


def parse_days(project, *strings):
    """Return the dates of a query that returns each of `strings` in its own batch."""
    project.define_table("t", {"sql": "SELECT 1", "columns": {"day": "date"}})
    batches = (pl.DataFrame({"DAY": [string]}) for string in strings)
    return pl.concat(apply_declared_types(project.load_config().get_table("t"), batches, "the query"))["day"].to_list()


def test_query_date_order_carries_over_to_later_batches(project):
    assert parse_days(project, "04/25/2026", "03/04/2026") == [date(2026, 4, 25), date(2026, 3, 4)]


def test_ambiguous_date_in_later_query_batch_is_rejected(project):
    with pytest.raises(DataError, match=r"^the query: in column 'day', '03/04/2026'"):
        parse_days(project, "04/04/2026", "03/04/2026")


@pytest.mark.usefixtures("tiny_blocks")
def test_report_has_the_count_and_lines_of_skipped_rows(source):
    lines = ["Title", "", "id,note,v", "--,----,--", *['1,"a\nb",$1.5'] * 20, "", ",,", "id,note,v", '2,c,"1,234.5"']
    content = "\n".join([*lines, "Total,,9", "", "END", ""])
    report = read_report(source, content, totals_row="skip", skip_footer=1, columns={"v": "double"})
    assert report.skipped_rows == SkippedRows(row_count=7, non_blank_count=4, line_numbers=(4, 47, 49, 51))
    assert report.currency_symbols == {"v": "$"}


def test_report_lists_at_most_twenty_lines(source):
    skipped_rows = read_report(source, "id,v\n1,a\n" * 31).skipped_rows
    assert skipped_rows == SkippedRows(row_count=30, non_blank_count=30, line_numbers=tuple(range(3, 43, 2)))


def test_report_lists_partition_columns(source):
    report = read_report(source, "id\n1\n", "city=A%20B/day=1/1.csv", files="landing/t/city={city}/*/*.csv")
    assert sorted(report.partition_columns) == ["city", "day"]


def test_settings_at_their_defaults_keep_the_stored_fingerprint_input():
    assert Source(files="*.csv", columns={"a": "long"}).model_dump_json() == (
        '{"files":"*.csv","sql":null,"external":false,"connection":null,"cursor":null,'
        '"columns":{"a":{"type":"long","format":null,"optional":false,"nulls":null}},"encoding":"utf-8",'
        '"separator":null,"decimal":null,"sheet":null,"nulls":[""],"totals_row":"refuse","control_file":null,'
        '"changed_files":"refuse","repeated_files":"refuse"}'
    )
    assert '"header":false' in Source(files="*.csv", columns={"a": "long"}, header=False).model_dump_json()


@pytest.mark.parametrize(("lookback", "distance"), [("26h", timedelta(hours=26)), ("2.5", Decimal("2.5"))])
def test_lookback_is_a_duration_or_a_number(lookback, distance):
    assert Source(sql="SELECT 1 AS a", cursor="a", lookback=lookback).lookback_distance == distance
