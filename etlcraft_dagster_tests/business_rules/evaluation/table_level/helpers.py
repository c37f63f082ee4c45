"""Builds table-level rules and reads their measurements."""

from datetime import UTC, datetime

from etlcraft_dagster.business_rules.evaluation.table_level import changes


def build_rule(form, name="checked", *, options=None, **settings):
    return {"name": name, form: settings, **(options or {})}


def write_orders(project, file_name, amounts, first_id=0):
    """Write a file of shop.orders with one row for each of `amounts`."""
    rows = (f"{index},{amount}" for index, amount in enumerate(amounts, first_id))
    project.write_input_file(f"orders/{file_name}", "id,amount", *rows)


def get_values(project):
    """Return (value, passed) for each row of `audit.metrics`, oldest first."""
    return project.query_rows("SELECT value, passed FROM audit.metrics ORDER BY measured_at, key")


def waive_flag(project, key, *options):
    project.invoke_cli("waive", "shop.orders", "checked", key, "--reason", "expected", *options)


def set_time(monkeypatch, timestamp):
    """Evaluate table-level rules as if the time were `timestamp`, an ISO string with an offset."""
    now = datetime.fromisoformat(timestamp).astimezone(UTC).replace(tzinfo=None)
    monkeypatch.setattr(changes, "get_utc_now", lambda: now)
