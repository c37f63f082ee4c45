from etlcraft_dagster_tests.support.docs import extract_code_blocks, write_doc_files


def test_loads_page_examples_return_documented_rows(project):
    write_doc_files(project, "loads.md")
    [example] = extract_code_blocks("loads.md", "sql")
    query, *expected_lines = example.content.splitlines()
    project.load_table("customers")
    assert [
        "-- " + ", ".join(map(str, row)).replace("None", "null") for row in project.query_rows(query)
    ] == expected_lines
    assert [project.load_table("moves").rows_loaded for _ in range(2)] == [3, 0]


def test_scaling_page_examples_are_valid_project(project):
    write_doc_files(project, "scaling.md")
    assert (project.load_config().get_table("clicks").engine, project.load_config().settings.spark.path) == (
        "spark",
        "/mnt/shared/etlcraft",
    )
