"""The jobs `waive`, `list_flags` and `key_history`, for users who have access only to the Dagster UI."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from typing import Any

import dagster as dg
from pydantic import Field

from etlcraft_dagster import business_rules, warehouse
from etlcraft_dagster.audit.flags import count_open_flags
from etlcraft_dagster.business_rules.flags.waivers import resolve_rule_id
from etlcraft_dagster.config import Project
from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.orchestration.definitions import flag_tables
from etlcraft_dagster.orchestration.definitions.check_events import evaluate_tasks
from etlcraft_dagster.orchestration.definitions.jobs import build_op_job
from etlcraft_dagster.orchestration.run_context import convert_errors_to_failure
from etlcraft_dagster.orchestration.run_ownership import claim_run
from etlcraft_dagster.orchestration.translator import DagsterTranslator
from etlcraft_dagster.sql.execution import Connection

_PAGE_SIZE = 1000


class _TableConfig(dg.Config):
    table: str = Field(description="The table, as schema.table.")


class _RuleConfig(_TableConfig):
    rule: str = Field(description="The rule's name.")


class WaiverConfig(_RuleConfig):
    keys: list[str | None] = Field(description="The keys of the open flags, as the rule's check shows them.")
    reason: str = Field(description="Why the violation is accepted, or the waiver revoked.")
    by: str = Field(description="Your name, which is stored with the waiver.")
    until: str | None = Field(default=None, description="The waiver's last day, as YYYY-MM-DD. Empty means no end.")
    revoke: bool = Field(default=False, description="Revoke the waivers of the keys instead.")


class FlagListConfig(_RuleConfig):
    page: int = Field(default=1, description=f"The page to show. Each has {_PAGE_SIZE:,} flags, unwaived ones first.")


class KeyHistoryConfig(_TableConfig):
    key: str | None = Field(description="The key, as a rule's check shows it.")


def build_review_jobs(translator: DagsterTranslator) -> list[dg.JobDefinition]:
    """Return the three jobs. The Launchpad opens each with all of its fields."""
    return [_build_waive_job(translator), _build_list_job(translator), _build_history_job(translator)]


def _build_waive_job(translator: DagsterTranslator) -> dg.JobDefinition:
    @dg.op(
        name=translator.add_prefix("waive_flags"),
        out={},
        required_resource_keys=translator.resource_keys,
        pool=translator.pool,
    )
    def waive_flags(context: dg.OpExecutionContext, config: WaiverConfig) -> Iterator[Any]:
        with _open_ledger(context, translator, config, "rule", "keys", "by", read_only=False) as (project, connection):
            table_id, rule_name = resolve_rule_id(project, connection, config.table, config.rule)
            request = business_rules.WaiverRequest(
                table_id, rule_name, config.keys, config.reason, _parse_until(config)
            )
            count = business_rules.apply_waivers(project, connection, [request], author=config.by, revoke=config.revoke)
        context.log.info(f"Waivers {'revoked' if config.revoke else 'granted'}: {count:,}.")
        # The whole wave is evaluated, because its partition has one check.
        for table in (table for table in translator.project.tables if table.id == table_id):
            waves = {rule.wave for rule in table.active_rules if rule.name == rule_name}
            rules = frozenset((table.id, rule.name) for rule in table.active_rules if rule.wave in waves)
            try:
                yield from evaluate_tasks(context, translator, {table.task_name: rules} if rules else {})
            except dg.Failure as failure:  # the waivers are stored, so a failed run would be misleading
                context.log.warning(failure.description)

    description = "Accepts known violations, or revokes their waivers, and updates the rule's check."
    config = WaiverConfig(table="", rule="", keys=[], reason="", by="", until="", revoke=False)
    return build_op_job(translator, "waive", waive_flags, description, config)


def _build_list_job(translator: DagsterTranslator) -> dg.JobDefinition:
    @dg.op(name=translator.add_prefix("read_flags"), out=dg.Out(dg.Nothing), pool=translator.pool)
    def read_flags(context: dg.OpExecutionContext, config: FlagListConfig) -> None:
        with _open_ledger(context, translator, config, "rule") as (project, connection):
            rule_id = resolve_rule_id(project, connection, config.table, config.rule)
            open_count, _ = count_open_flags(connection, [rule_id[0]]).get(rule_id, (0, 0))
            page_count = max(1, -(-open_count // _PAGE_SIZE))
            if not 1 <= config.page <= page_count:
                raise DefinitionError(f"'page' must be from 1 to {page_count}, not {config.page}.")
            flags = business_rules.list_rule_flags(connection, *rule_id, _PAGE_SIZE, (config.page - 1) * _PAGE_SIZE)
        summary = {"open": open_count, "page": f"{config.page} of {page_count}"}
        context.add_output_metadata(summary | flag_tables.build_flag_tables(flags))

    description = "Lists the open flags of a rule. The result is in the run's STEP_OUTPUT event."
    return build_op_job(translator, "list_flags", read_flags, description, FlagListConfig(table="", rule="", page=1))


def _build_history_job(translator: DagsterTranslator) -> dg.JobDefinition:
    @dg.op(name=translator.add_prefix("read_key_history"), out=dg.Out(dg.Nothing), pool=translator.pool)
    def read_key_history(context: dg.OpExecutionContext, config: KeyHistoryConfig) -> None:
        with _open_ledger(context, translator, config) as (project, connection):
            flags = business_rules.read_key_history(project, connection, config.table, config.key)
        context.add_output_metadata({"flag count": len(flags)} | flag_tables.build_history_tables(flags))

    description = "Lists a key's flags and waivers, open and ended. The result is in the run's STEP_OUTPUT event."
    return build_op_job(translator, "key_history", read_key_history, description, KeyHistoryConfig(table="", key=""))


@contextmanager
def _open_ledger(
    context: dg.OpExecutionContext,
    translator: DagsterTranslator,
    config: _TableConfig,
    *required_fields: str,
    read_only: bool = True,
) -> Iterator[tuple[Project, Connection]]:
    """Yield the effective project and its warehouse, unless `table` or one of `required_fields` is blank."""
    with convert_errors_to_failure():
        claim_run(context, translator)
        values = {name: getattr(config, name) for name in ("table", *required_fields)}
        if blank_fields := [name for name, value in values.items() if not value or str(value).isspace()]:
            raise DefinitionError(*(f"'{name}' must not be empty." for name in blank_fields))
        with EngineDb(translator.project) as engine_db:
            project = engine_db.load_effective_project(translator.project)
        with warehouse.connect(project, read_only=read_only, on_wait=context.log.info) as connection:
            yield project, connection


def _parse_until(config: WaiverConfig) -> date | None:
    try:
        return date.fromisoformat(config.until) if config.until else None
    except ValueError:
        raise DefinitionError(f"'until' must be a date, as YYYY-MM-DD, not '{config.until}'.") from None
