from collections import Counter

import duckdb
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from etlcraft_dagster.audit.conformance_errors import ErrorSummary, summarize_conformance_errors
from etlcraft_dagster.warehouse import Catalog, build_current_rows_query, connect

ENTRY_TYPE = pa.struct({"errCode": pa.string(), "errCol": pa.string(), "rawValues": pa.list_(pa.string())})
ENTRIES = st.tuples(st.sampled_from(["E00000", "E00001"]), st.sampled_from("ab"), st.sampled_from("mnopqrstuvwxyz"))


def test_summary_counts_current_rows_and_lists_most_common_values(project):
    project.define_table("orders", {"columns": {"a": "long", "b": "long"}}, key="id", load="scd2")
    project.write_csv("1.csv", "id,a,b / 1,x,y / 2,x,1 / 3,z,1 / 4,1,1 / 5,1,1 / 6,1,1")
    project.write_csv("2.csv", "id,a,b / 3,1,1")
    assert project.load_table().rows_with_errors == 3
    config = project.load_config()
    with connect(config) as connection:
        query = build_current_rows_query(Catalog.read(connection), config.get_table("orders").name)
        summary = summarize_conformance_errors(connection, query)
        assert summarize_conformance_errors(connection, f"FROM ({query}) LIMIT 0") == ErrorSummary()
    assert (summary.error_row_count, summary.most_common) == (2, [("E00000", "a", "x", 2), ("E00000", "b", "y", 1)])
    assert project.query_column("SELECT ROWS_WITH_ERRORS FROM audit.AUD_LOADS") == [3, 0]


@given(st.lists(st.lists(ENTRIES, max_size=8), max_size=20))
def test_summary_matches_counter(rows):
    error_lists = [[(code, column, [value]) for code, column, value in row] for row in rows]
    with duckdb.connect() as connection:
        connection.register("input_rows", pa.table({"errCol": pa.array(error_lists, pa.list_(ENTRY_TYPE))}))
        summary = summarize_conformance_errors(connection, "FROM input_rows")
    counts = Counter(entry for row in rows for entry in row)
    assert summary.error_row_count == sum(map(bool, rows))
    assert {column[:2]: column.entry_count for column in summary.columns} == Counter(e[:2] for e in counts.elements())
    assert [value.entry_count for value in summary.most_common] == sorted(counts.values(), reverse=True)[:10]
    assert all(value.entry_count == counts[value[:3]] for value in summary.most_common)
