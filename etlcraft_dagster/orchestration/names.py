"""The Dagster names of a project's tables, and validation of the names and labels that Dagster would reject."""

import re
from collections.abc import Iterator
from datetime import datetime

from cronsim import CronSim, CronSimError

from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.config.dagster_names import build_dagster_identifier
from etlcraft_dagster.errors import Problem

FLAGS = "flags"
MAPPINGS = "mappings"
PUBLISH = "publish"

_GROUP = re.compile(r"\w+(/\w+)*", re.ASCII)
_OWNER = re.compile(r"team:.+|\w[\w.%+-]*@[A-Za-z0-9.-]+\.[A-Za-z]{2,7}", re.ASCII)
_TAG_NAME = re.compile(r"([\w.-]{1,63}/)?[\w.-]{1,63}", re.ASCII)
_TAG_VALUE = re.compile(r"[\w.-]{0,63}", re.ASCII)
_KEY_PART = re.compile(r"[\w.-]+", re.ASCII)
_CRON_ALIASES = ("@hourly", "@daily", "@weekly", "@monthly", "@yearly")


def get_default_key_path(table: Table) -> tuple[str, ...]:
    """Return the asset key path that follows from the name of `table`."""
    return build_dagster_identifier(table.name.schema), build_dagster_identifier(table.name.table)


def get_host_key_path(table: Table) -> tuple[str, ...]:
    """Return the path of the host project's asset that gets the checks of `table`, or an empty tuple."""
    return tuple(part for segment in table.asset_key for part in segment.split("/"))


def list_mapping_tables(table: Table) -> set[str]:
    """Return the lower-case names of the versioned mapping tables that `table` reads."""
    return {rule.table.lower() for rule in table.conformance if rule.rule == "mapping" and rule.version is not None}


def list_check_names(table: Table) -> list[str]:
    """Return the check names of `table`. An external table has `errCol` only if it would otherwise have no check."""
    rule_checks = [rule.check_name for rule in table.active_rules]
    return rule_checks if table.source.external and rule_checks else [ERR_COL, *rule_checks]


def find_name_problems(project: Project) -> Iterator[Problem]:
    """Yield a problem for each name, label or schedule of `project` that Dagster would reject."""
    yield from _find_name_collisions(project)
    for table in project.tables:
        yield from _find_invalid_labels(table)
    if (schedule := project.settings.schedule) and not _is_cron_expression(schedule):
        message, hint = f"'{schedule}' is not a five-field cron expression.", 'For 06:30 UTC daily, write "30 6 * * *".'
        yield Problem(message, project.get_location("schedule"), hint)


def _find_name_collisions(project: Project) -> Iterator[Problem]:
    """Compare flattened keys, because Dagster derives the names of steps, inputs and outputs from them."""
    owners = {
        f"{MAPPINGS}__{build_dagster_identifier(mapping)}": f"the mapping table {mapping}"
        for table in project.tables
        for mapping in list_mapping_tables(table)
    }
    for target in project.settings.publish:
        owners[f"{PUBLISH}__{build_dagster_identifier(target.name)}"] = f"the publish target {target.name}"
    for table in project.tables:
        flat_key = build_dagster_identifier("__".join(get_host_key_path(table) or get_default_key_path(table)))
        for name in (flat_key, *(f"{table.task_name}: {flat_key}_{check}" for check in list_check_names(table))):
            if (owner := owners.setdefault(name, str(table.name))) != str(table.name):
                message = f"in Dagster, {table.name} would share a name with {owner}."
                yield Problem(message, table.get_location("table"), "Rename one.")
                break


def _find_invalid_labels(table: Table) -> Iterator[Problem]:
    if not all(map(_KEY_PART.fullmatch, get_host_key_path(table))):
        yield Problem("write the asset's key as Dagster shows it, as in shop/orders.", table.get_location("asset_key"))
    if table.group and not _GROUP.fullmatch(table.group):
        message = f"a group may contain only letters, digits and '_', as in '{build_dagster_identifier(table.group)}'."
        yield Problem(message, table.get_location("group"))
    owners: dict[tuple[str | int, ...], str] = {("owners", index): name for index, name in enumerate(table.owners)}
    for rule_index, rule in enumerate(table.rules):
        owners |= {("rules", rule_index, "owners", index): name for index, name in enumerate(rule.owners)}
    for path, owner in owners.items():
        if not _OWNER.fullmatch(owner):
            yield Problem(f"the owner '{owner}' must be an e-mail address, or team:NAME.", table.get_location(*path))
    for name, value in table.tags.items():
        if not (_TAG_NAME.fullmatch(name) and _TAG_VALUE.fullmatch(value)):
            message = "a tag's name and value may each contain up to 63 letters, digits and '_.-'."
            yield Problem(message, table.get_location("tags", name))


def _is_cron_expression(expression: str) -> bool:
    if len(expression.split()) != 5:
        return expression in _CRON_ALIASES
    try:
        CronSim(expression, datetime.now())
    except CronSimError:
        return False
    return True
