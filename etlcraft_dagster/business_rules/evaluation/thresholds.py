"""Counts each rule's open flags after its wave, and compares them with its `fail_above` threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from etlcraft_dagster.audit import load_thresholds
from etlcraft_dagster.audit.flags import RuleId, build_open_flags_query, count_open_flags
from etlcraft_dagster.audit.load_log import build_loads_query
from etlcraft_dagster.audit.violations import build_violations_query
from etlcraft_dagster.business_rules.backends.table_schema import SAME_KEY
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule
from etlcraft_dagster.business_rules.evaluation.violations import SAME_LOAD, ViolationFinder
from etlcraft_dagster.business_rules.results import RuleOutcome, TaskContext
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.audit_columns import RUN_ID
from etlcraft_dagster.sql.execution import Connection, fetch_scalar
from etlcraft_dagster.warehouse import Catalog


def add_open_counts(connection: Connection, outcomes: Sequence[RuleOutcome]) -> list[RuleOutcome]:
    """Return `outcomes` with `open` and `waived` set."""
    counts = count_open_flags(connection, {outcome.table for outcome in outcomes}) if outcomes else {}
    pairs = ((outcome, counts.get(outcome.rule_id, (0, 0))) for outcome in outcomes)
    return [replace(outcome, open=open_count, waived=waived_count) for outcome, (open_count, waived_count) in pairs]


def add_threshold_errors(
    context: TaskContext, connection: Connection, rules: Mapping[RuleId, CompiledRule], outcomes: Sequence[RuleOutcome]
) -> list[RuleOutcome]:
    """Return `outcomes`, with `threshold_error` set on those that exceed their rule's `fail_above`."""
    checked = [rules[item.rule_id] for item in outcomes if item.rule_id in rules and not item.error]
    errors = {rule.id: _check_threshold(context, connection, rule) for rule in checked if rule.config.fail_above}
    return [replace(outcome, threshold_error=errors.get(outcome.rule_id)) for outcome in outcomes]


def is_above_threshold(connection: Connection, rule: CompiledRule) -> bool:
    """Return whether the evaluated `rule` exceeds its `fail_above` with the current waivers."""
    check = _check_count if rule.config.threshold_fraction is None else check_percentages
    return bool(check(connection, rule))


def _check_threshold(context: TaskContext, connection: Connection, rule: CompiledRule) -> str | None:
    """Return the error message if `rule` exceeds its threshold."""
    if rule.config.threshold_fraction is None:
        error = _check_count(connection, rule)
    else:
        newest_id = _find_newest_run_id(context, connection, rule)
        if rule.table.source.external and rule.name not in load_thresholds.list_rules_with_baseline(
            connection, rule.table.id
        ):
            load_thresholds.insert_baseline(connection, rule.id, newest_id)
        error = check_percentages(connection, rule, newest_id)
    hint = "Fix the rows, or accept them with `etlcraft waive`."
    return error and f"{error}, above its fail_above of {rule.config.fail_above}. {hint}"


def record_baselines(connection: Connection, table: Table) -> None:
    """Store the first load to which each new percentage threshold of `table` applies, and delete removed ones."""
    if table.source.external:  # its newest load is known only once a rule has run
        return
    known_names = load_thresholds.list_rules_with_baseline(connection, table.id)
    for config in table.active_rules:
        if config.threshold_fraction is None and config.name in known_names:
            load_thresholds.delete_statuses(connection, (table.id, config.name))
        elif config.threshold_fraction is not None and config.name not in known_names:
            is_loaded = table.name in Catalog.read(connection)
            run_id = _find_newest_load(connection, table) if is_loaded else -1
            load_thresholds.insert_baseline(connection, (table.id, config.name), run_id)


def mark_loads_exceeded(
    connection: Connection, rule: CompiledRule, rows_query: str, new_rows_query: str | None
) -> None:
    """Mark loads as `exceeded` until `check_percentages` runs, so that the clean view excludes them after a crash.

    These are the loads of the violations in `rows_query` that have not passed, and all those in `new_rows_query`.
    """
    baseline, passed = (
        load_thresholds.build_runs_query(rule.table.id, [rule.name], name) for name in ("baseline", "passed")
    )
    rows = connection.execute(f"""
        SELECT run_id FROM ({rows_query})
        WHERE run_id >= (SELECT min(run_id) FROM ({baseline})) AND run_id NOT IN (SELECT run_id FROM ({passed}))
        UNION SELECT run_id FROM ({new_rows_query or f"{passed} AND false"})
    """).fetchall()
    load_thresholds.set_statuses(connection, rule.id, {run_id: "exceeded" for (run_id,) in rows})


def _check_count(connection: Connection, rule: CompiledRule) -> str | None:
    flags, is_null = f"({build_open_flags_query(*rule.id)} AND NOT waived)", _build_null_condition(rule)
    [(flag_count, null_count)] = connection.execute(f"SELECT count(*), countif({is_null}) FROM {flags}").fetchall()
    count, message = flag_count, f"has {flag_count:,} open flag{'' if flag_count == 1 else 's'}"
    if null_count:
        row_count = fetch_scalar(connection, f"SELECT count(*) FROM {_find_null_key_violations(connection, rule)}")
        count += max(row_count - null_count, 0)
        message += f", or {count:,} when each row with a null key is counted" if count > flag_count else ""
    return message if count > int(rule.config.fail_above or 0) else None


def check_percentages(connection: Connection, rule: CompiledRule, newest_id: int | None = None) -> str | None:
    """Check and record the load `newest_id` and those that have not passed, and describe any above the percentage."""
    finder, is_null = ViolationFinder(connection), _build_null_condition(rule)
    max_fraction = rule.config.threshold_fraction or 0
    unpassed = load_thresholds.build_runs_query(rule.table.id, [rule.name], "pending", "exceeded")
    run_ids: list[int] = [run_id for _, run_id in connection.execute(unpassed).fetchall() if run_id != newest_id]
    run_ids += [] if newest_id is None else [newest_id]
    flags = build_open_flags_query(*rule.id)
    [(open_count, null_count)] = connection.execute(f"SELECT count(*), countif({is_null}) FROM ({flags})").fetchall()
    counts = []
    if open_count and run_ids:
        rows = finder.fetch_rows(rule, scope=None if -1 in run_ids else rule.schema.build_run_filter(run_ids))
        loads = f"(SELECT key, run_id, if({is_null}, count(*), 1) AS weight FROM {rows} GROUP BY key, run_id)"
        unwaived = f"FROM {_filter_unwaived(rule, loads)} WHERE NOT ({is_null})"
        if null_count:
            unwaived += f" UNION ALL SELECT key, run_id, 1 FROM {_find_null_key_violations(connection, rule)}"
        counts = connection.execute(f"""
            SELECT run_id, coalesce(unwaived_count, 0), key_count, flagged_count FROM (
                SELECT run_id, sum(weight) AS key_count,
                    coalesce(sum(weight) FILTER (b.rule IS NOT NULL), 0) AS flagged_count
                FROM {loads} a LEFT JOIN ({flags}) b ON {SAME_KEY} WHERE run_id IN {run_ids} GROUP BY run_id
            ) LEFT JOIN (SELECT run_id, sum(weight) AS unwaived_count FROM ({unwaived}) GROUP BY run_id) USING (run_id)
            ORDER BY run_id
        """).fetchall()
    statuses: dict[int, load_thresholds.ThresholdStatus] = dict.fromkeys(run_ids, "passed")
    errors = []
    for run_id, unwaived_count, key_count, flagged_count in counts:
        if unwaived_count > max_fraction * key_count:
            statuses[run_id] = "exceeded"
            owner = "the latest load" if run_id == newest_id else f"run {run_id}"
            errors.append(f"{unwaived_count:,} of {owner}'s {key_count:,} keys ({unwaived_count / key_count:.1%})")
        elif flagged_count > max_fraction * key_count:  # its waivers may end
            statuses[run_id] = "pending"
    load_thresholds.set_statuses(connection, rule.id, statuses)
    return f"flags {' and '.join(errors)}" if errors else None


def _build_null_condition(rule: CompiledRule) -> str:
    # The null group of a table-level rule is one flag, whatever its row count.
    return "false" if rule.config.is_table_level else rule.key.build_null_condition("key")


def _find_null_key_violations(connection: Connection, rule: CompiledRule) -> str:
    """Return a subquery for the unwaived violating rows of the flagged keys that are null or have a null component."""
    keys = f"{build_open_flags_query(*rule.id)} AND ({_build_null_condition(rule)})"
    return _filter_unwaived(rule, ViolationFinder(connection).find_for_keys(rule, keys))


def _filter_unwaived(rule: CompiledRule, rows: str) -> str:
    """Return a subquery for the `rows` whose key has an open flag, and an unwaived violation in the row's load."""
    sql = f"FROM {rows} a SEMI JOIN ({build_open_flags_query(*rule.id)} AND NOT waived) b ON {SAME_KEY}"
    if rule.tracks_loads:
        sql = f"FROM ({sql}) a SEMI JOIN ({build_violations_query(*rule.id, only_unwaived=True)}) b ON {SAME_LOAD}"
    return f"({sql})"


def _find_newest_run_id(context: TaskContext, connection: Connection, rule: CompiledRule) -> int:
    """Return the run id of the latest load that still has rows. -1 stands for rows without a run id."""
    if not rule.schema.find_column(RUN_ID):
        return -1
    if not rule.table.source.external:
        return _find_newest_load(connection, rule.table)
    if context.specified_run_id is not None:
        return context.specified_run_id
    rows = ViolationFinder(connection).fetch_rows(rule)
    return int(fetch_scalar(connection, f"SELECT coalesce(max(run_id), -1) FROM {rows}"))


def _find_newest_load(connection: Connection, table: Table) -> int:
    loads = f"({build_loads_query(table.id)}) l WHERE l.run_id IN (SELECT {RUN_ID} FROM {table.name.sql})"
    return int(fetch_scalar(connection, f"SELECT coalesce(arg_max(run_id, load_id), -1) FROM {loads}"))
