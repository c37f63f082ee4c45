"""Validates and applies waiver requests. A waiver records that an open flag is known and accepted."""

import getpass
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import duckdb

from etlcraft_dagster.audit.flags import OPEN_KEYS_QUERY, RuleId, count_open_flags, has_flags
from etlcraft_dagster.audit.waivers import REVOCABLE_WAIVERS_QUERY, insert_waivers, revoke_waivers
from etlcraft_dagster.business_rules.compiler.rule_compiler import RuleCompiler
from etlcraft_dagster.business_rules.evaluation.preparation import prepare_ledger
from etlcraft_dagster.business_rules.evaluation.thresholds import check_percentages
from etlcraft_dagster.config import Project
from etlcraft_dagster.config.models.business_rule import matches_rule_name
from etlcraft_dagster.errors import DefinitionError, EtlcraftError, Problem, suggest_name
from etlcraft_dagster.sql.execution import Connection, create_temp_table, get_utc_now, transaction
from etlcraft_dagster.sql.literals import quote_literal, quote_literal_list

_MAX_PROBLEMS = 10
_NOTHING_CHANGED = "Nothing was changed."


@dataclass(frozen=True)
class WaiverRequest:
    table: str
    rule: str
    keys: Sequence[str | None]
    """Ledger keys. None and an empty string both match a null or empty key."""
    reason: str
    until: date | None = None
    """The last day that the waiver covers, in UTC."""


def apply_waivers(
    project: Project, connection: Connection, requests: Sequence[WaiverRequest], *, author: str, revoke: bool = False
) -> int:
    """Waive the flags of all `requests` or of none, or `revoke` their waivers, as `author`. Return the count."""
    query = " UNION ALL ".join(
        f"""SELECT {quote_literal(request.table)} AS target_table, {quote_literal(request.rule)} AS rule,
            unnest(from_json({quote_literal(json.dumps(list(request.keys)))}, '["VARCHAR"]')) AS key,
            {quote_literal(request.reason)} AS reason, {quote_literal(request.until)}::DATE AS until"""
        for request in requests
    )
    return apply_waiver_query(project, connection, query, author=author, revoke=revoke) if requests else 0


def apply_waiver_query(
    project: Project, connection: Connection, query: str, *, author: str, revoke: bool, location: str = ""
) -> int:
    """Like `apply_waivers`, for a `query` of `target_table`, `rule`, `key`, `reason` and `until` from `location`."""
    requests = _add_flag_ids(project, connection, create_temp_table(connection, query), revoke=revoke)
    _validate_requests(connection, requests, location, revoke=revoke)
    flags = f"SELECT DISTINCT ON (flag_id) * FROM {requests} ORDER BY flag_id, until DESC NULLS FIRST"
    with transaction(connection):
        if revoke:
            count = revoke_waivers(connection, flags, author)
        else:
            count = insert_waivers(connection, flags, author, get_login_name())
    prepare_ledger(project, connection, ())
    _recheck_percentages(
        project, connection, connection.execute(f"SELECT DISTINCT table_id, rule_name FROM {requests}").fetchall()
    )
    return count


def get_login_name() -> str | None:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return None


def resolve_table_id(project: Project, connection: Connection, table_name: str) -> str:
    """Return the id of the table that a user named. It may be in the ledger, but not in the YAML files."""
    return table_name.lower() if has_flags(connection, table_name.lower()) else project.get_table(table_name).id


def _recheck_percentages(project: Project, connection: Connection, rule_ids: Collection[RuleId]) -> None:
    """Check the percentages of `rule_ids` again, so that the clean view follows the waivers without a run."""
    with RuleCompiler(project, connection) as compiler:
        for table in project.tables:
            for config in table.active_rules:
                if config.threshold_fraction is not None and (table.id, config.name) in rule_ids:
                    with suppress(EtlcraftError, duckdb.Error):  # the next run reports why the rule cannot be checked
                        check_percentages(connection, compiler.compile_rule(table, config))


def resolve_rule_id(project: Project, connection: Connection, table_name: str, rule_name: str) -> RuleId:
    """Return the rule that a user named. It may be in the ledger, but not in the YAML files."""
    table_id = resolve_table_id(project, connection, table_name)
    return _resolve_rule_id(project, count_open_flags(connection, [table_id]), table_id, rule_name)


def _add_flag_ids(project: Project, connection: Connection, requests: str, *, revoke: bool) -> str:
    """Return a copy of the table `requests` with the `flag_id` of its open flag, or with `revoke` of its waiver."""
    flagged_rules, input_names = count_open_flags(connection), "coalesce(r.target_table, ''), coalesce(r.rule, '')"
    name_mapping = ", ".join(
        quote_literal_list(
            (
                *names,
                *_resolve_rule_id(project, flagged_rules, resolve_table_id(project, connection, names[0]), names[1]),
            )
        )
        for names in connection.execute(f"SELECT DISTINCT {input_names} FROM {requests} r").fetchall()
    )
    query = f"""SELECT r.*, table_id, rule_name, f.flag_id FROM {requests} r
        JOIN (VALUES {name_mapping or "('', '', '', '')"}) n(input_table, input_rule, table_id, rule_name)
            ON coalesce(r.target_table, '') = input_table AND coalesce(r.rule, '') = input_rule
        LEFT JOIN ({REVOCABLE_WAIVERS_QUERY if revoke else OPEN_KEYS_QUERY}) f
            ON f.target_table = table_id AND f.rule = rule_name
            AND {normalize_key("f.key")} = {normalize_key("r.key")}"""
    return create_temp_table(connection, query)


def normalize_key(key: str) -> str:
    """Return SQL that maps a null `key` to '', and a composite one with spaces or bare numbers to the ledger's form."""
    array = f"""to_json(from_json({key}, '["VARCHAR"]'))::VARCHAR"""
    return f"CASE WHEN {key} LIKE '[%]' THEN coalesce(TRY({array}), {key}) ELSE coalesce({key}, '') END"


def _resolve_rule_id(project: Project, flagged_rules: Collection[RuleId], table_id: str, rule_name: str) -> RuleId:
    """Return the rule that a user named, ignoring case. `rule_name` may be the name of its asset check."""
    known_names = [name for flagged_table_id, name in flagged_rules if flagged_table_id == table_id]
    known_names += [rule.name for table in project.tables if table.id == table_id for rule in table.rules]
    if not (matches := [name for name in known_names if matches_rule_name(name, rule_name)]):
        problem = Problem(f"{table_id} has no rule '{rule_name}'.", hint=suggest_name(rule_name, known_names))
        raise DefinitionError(problem, _NOTHING_CHANGED)
    return table_id, rule_name if rule_name in matches else matches[0]


def _validate_requests(connection: Connection, requests: str, location: str, *, revoke: bool) -> None:
    """Raise `DefinitionError` with the first `_MAX_PROBLEMS` problems of the table `requests`, if it has any."""
    flag = "concat('key ''', key, ''' of rule ''', rule, ''' on ', target_table)"
    rows = connection.execute(f"""
        SELECT message, count(*) OVER () FROM (SELECT CASE
            WHEN {revoke} THEN if(flag_id IS NULL, {flag} || ' has no waiver to revoke.', NULL)
            WHEN flag_id IS NULL THEN {flag} || ' has no open flag. `etlcraft flags` lists them.'
            WHEN coalesce(trim(reason), '') = '' THEN {flag} || ' needs a reason.'
            WHEN until < DATE {quote_literal(get_utc_now().date())}
                THEN 'the date ' || until || ' has passed. Give a later one, or none.'
        END AS message FROM {requests}) WHERE message IS NOT NULL ORDER BY message LIMIT {_MAX_PROBLEMS}
    """).fetchall()
    if rows:
        omitted = [f"… and {omitted_count:,} more."] if (omitted_count := rows[0][1] - len(rows)) else []
        raise DefinitionError(*(Problem(message, location) for message, _ in rows), *omitted, _NOTHING_CHANGED)
