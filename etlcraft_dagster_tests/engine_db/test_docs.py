from etlcraft_dagster_tests.support.docs import extract_code_blocks


def test_documented_sql_inserts_rule_and_requests_runs(project, engine_db, external_client):
    project.define_external_orders()
    project.replace_orders("VALUES (1, 5), (2, 50000)")
    rule, queue, loader = (block.content for block in extract_code_blocks("engine-db.md", "sql"))
    external_client(rule)
    project.evaluate_all_tasks()
    assert project.get_open_flags() == [("Very large order", "2")]
    for statement in (queue, *loader.splitlines()):
        external_client(statement)
    assert [(run.id, run.is_queued) for run in engine_db.runs.list_pending_runs()] == [(2, True), (3, False)]
