import pytest

from etlcraft_dagster.business_rules import TaskFailedError


def capture_task_failure(action, **options):
    """Assert that `action(**options)` raises `TaskFailedError`, and return the error."""
    with pytest.raises(TaskFailedError) as raised:
        action(**options)
    return raised.value


def load_files(project, *contents, header="id,amount"):
    """Load and evaluate each of `contents`, whose rows are separated by ` / `, as the next file of shop.orders."""
    for content in contents:
        file_count = len(list(project.root.glob("landing/orders/*")))
        is_overwritten = project.load_config().get_table("orders").is_overwritten
        project.write_csv(f"{0 if is_overwritten else file_count}.csv", f"{header} / {content}")
        project.load_and_evaluate()


def waive_keys(project, *keys, rule="negative"):
    project.invoke_cli("waive", "shop.orders", rule, *keys, "--reason", "agreed refund", "--by", "finance")
