"""Converts the report of a run to the content of `run --format json` and `run --format junit`."""

from collections.abc import Mapping
from typing import Any

from etlcraft_dagster.cli.junit import JunitCase
from etlcraft_dagster.cli.result_document import ResultDocument
from etlcraft_dagster.orchestration.definitions import table_assets
from etlcraft_dagster.orchestration.definitions.check_results import STATUS
from etlcraft_dagster.orchestration.launcher import RunReport
from etlcraft_dagster.orchestration.translator import DagsterTranslator

_LOAD_COUNTS = {
    "rows_read": table_assets.ROWS_READ,
    "rows_skipped": table_assets.ROWS_SKIPPED,
    "rows_loaded": table_assets.ROWS_LOADED,
    "rows_with_errors": table_assets.ROWS_WITH_ERRORS,
}
_RULE_COUNTS = {"opened": "flagged", "cleared": "cleared", "open": "open", "waived": "waived"}


def add_run_result(document: ResultDocument, translator: DagsterTranslator, report: RunReport) -> None:
    """Add each table and rule that the run of `report` planned to `document`, with the run's errors."""
    document.errors += [] if report.succeeded else list(report.errors) or ["The run did not finish."]
    for table in translator.project.tables:
        if (asset_key := translator.get_asset_key(table)) in report.planned_keys:
            load = report.loads.get(asset_key, {})
            counts = {name: load.get(key, 0) for name, key in _LOAD_COUNTS.items()}
            document.tables.append({"table": table.id, "status": "loaded" if load else "not_loaded", **counts})
        for rule in sorted(table.active_rules, key=lambda rule: rule.wave):
            if (check_key := translator.get_check_key(table, rule.check_name)) in report.planned_keys:
                check = report.checks.get(check_key, {})
                identity = {"table": table.id, "rule": rule.name, "type": rule.type, "status": _get_rule_status(check)}
                document.rules.append(identity | {name: check.get(key) for name, key in _RULE_COUNTS.items()})
    errors = "\n".join(document.errors)
    document.cases += (_build_case(rule, errors) for rule in document.rules)
    has_failed_rule = any(rule["status"] in ("failed", "threshold_exceeded") for rule in document.rules)
    if errors and (not has_failed_rule or any(table["status"] != "loaded" for table in document.tables)):
        document.cases.append(JunitCase("etlcraft", "run", "error", errors))


def _get_rule_status(check: Mapping[str, Any]) -> str:
    if not check:
        return "not_run"
    if (status := check.get(STATUS)) in ("failed", "threshold exceeded"):
        return str(status).replace(" ", "_")
    return "flagged" if check["open"] > check["waived"] else "passed"


def _build_case(rule: Mapping[str, Any], run_errors: str) -> JunitCase:
    names = rule["table"], rule["rule"]
    match rule["status"]:
        case "passed":
            return JunitCase(*names)
        case "not_run":
            return JunitCase(*names, "skipped", "An earlier step failed, so the rule did not run.")
        case "failed":
            return JunitCase(*names, "error", f"The rule failed to run.\n{run_errors}")
    threshold = " The rule exceeds its fail_above." if rule["status"] == "threshold_exceeded" else ""
    return JunitCase(*names, "failure", f"Open, unwaived flags: {rule['open'] - rule['waived']:,}.{threshold}")
