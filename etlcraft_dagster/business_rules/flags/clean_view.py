"""Maintains `<table>_clean`: the current rows that are known to be valid."""

import hashlib
from collections.abc import Container, Iterator
from contextlib import suppress

from etlcraft_dagster.audit import load_thresholds, rule_runs
from etlcraft_dagster.audit.flags import build_open_flags_query
from etlcraft_dagster.audit.load_log import build_loads_query
from etlcraft_dagster.audit.violations import build_violations_query
from etlcraft_dagster.audit.waivers import build_live_waivers_query
from etlcraft_dagster.business_rules.backends.table_schema import RowKey, TableSchema
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule, RuleCompiler
from etlcraft_dagster.business_rules.compiler.validation import resolve_key
from etlcraft_dagster.business_rules.evaluation.evidence import build_digest, build_run_id, list_digest_columns
from etlcraft_dagster.business_rules.evaluation.preparation import backfill_violations
from etlcraft_dagster.business_rules.results import SqlGuardError
from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.config.audit_columns import CLEAN_SUFFIX, ERR_COL, RUN_ID
from etlcraft_dagster.config.dependencies import find_load_inputs
from etlcraft_dagster.errors import DefinitionError, EtlcraftError, Problem
from etlcraft_dagster.sql.execution import Connection, transaction
from etlcraft_dagster.sql.identifiers import TableName
from etlcraft_dagster.sql.literals import join_conditions, quote_literal
from etlcraft_dagster.warehouse import Catalog

_COMMENT_PREFIX = "etlcraft clean view"


def refresh_clean_view(compiler: RuleCompiler, table: Table) -> None:
    """Update the view of `table` for its current rules. A load needs no refresh, since the view reads the ledger."""
    view, catalog, connection = table.name.with_suffix(CLEAN_SUFFIX), compiler.catalog, compiler.connection
    if not (schema := compiler.get_warehouse_schema(table)):
        return
    backfill_violations(compiler, table, schema)
    if view in catalog and not has_managed_view(catalog, table):
        return
    rules = _compile_reject_rules(compiler, table)
    has_error_column = (schema.get_type(ERR_COL) or "").endswith("[]")
    is_valid = join_conditions(
        schema.build_current_filter(),
        f"coalesce(len({schema.qualify_column(ERR_COL)}), 0) = 0" if has_error_column else None,
        _build_evaluated_filter(table, schema, rules),
        _build_percentage_filter(table, schema),
        *(_build_live_filter(rule) for rule in rules or () if table.source.external),
    )
    joins = [*_build_violation_joins(table, rules or []), *_build_missing_rule_joins(connection, table, schema)]
    # DuckDB plans an ANTI JOIN better than NOT EXISTS, which first collects the distinct keys of the table.
    anti_joins = "".join(f" ANTI JOIN {join}" for join in joins)
    query = f"SELECT t.* FROM {schema.sql} t{anti_joins} WHERE {is_valid}"
    signature = f"{_COMMENT_PREFIX} {hashlib.sha256(f'{query}{schema.columns}'.encode()).hexdigest()[:16]}"
    if catalog.comments.get(view) != signature:
        with transaction(connection):
            connection.execute(f"CREATE OR REPLACE VIEW {view.sql} AS {query}")
            connection.execute(f"COMMENT ON VIEW {view.sql} IS {quote_literal(signature)}")
        catalog.comments[view] = signature


def has_managed_view(catalog: Catalog, table: Table) -> bool:
    """Return whether the clean view of `table` exists, and is not a user's own table or view of that name."""
    return (catalog.comments.get(table.name.with_suffix(CLEAN_SUFFIX)) or "").startswith(_COMMENT_PREFIX)


def require_evaluated_inputs(project: Project, table: Table, connection: Connection) -> None:
    """Raise if the load of `table` reads a clean view that withholds rows."""
    if names := find_load_inputs(table):
        with RuleCompiler(project, connection) as compiler:
            for name in names:
                if problem := describe_withheld_input(compiler, name):
                    message = f"{table.name} reads {problem.message}"
                    raise EtlcraftError(message, location=table.get_location("source"), hint=problem.hint)


def describe_withheld_input(
    compiler: RuleCompiler, name: TableName, exempt_tasks: Container[str] = (), *, refresh: bool = True
) -> Problem | None:
    """Describe the first clean view that `name` is or reads, if it withholds rows and is not from `exempt_tasks`."""
    for view in compiler.catalog.expand_views([name]):
        if owner := compiler.project.find_clean_view_owner(view):
            if refresh:
                refresh_clean_view(compiler, owner)
            if owner.task_name not in exempt_tasks and (problem := _describe_withheld_rows(compiler, owner)):
                hint = f"{problem.hint} A step waits for those rules only if its own SQL names {view}."
                return problem if view == name else Problem(f"{name}, and through it {problem.message}", hint=hint)
    return None


def _describe_withheld_rows(compiler: RuleCompiler, table: Table) -> Problem | None:
    """Describe the view of `table` if it hides unevaluated rows, or a load above its percentage threshold."""
    view = table.name.with_suffix(CLEAN_SUFFIX)
    if not has_managed_view(compiler.catalog, table) or not (schema := compiler.get_warehouse_schema(table)):
        return None
    is_evaluated = _build_evaluated_filter(table, schema, _compile_reject_rules(compiler, table))
    [(unevaluated_count, exceeding_count)] = compiler.connection.execute(f"""
        SELECT countif(NOT ({is_evaluated})), countif(NOT ({join_conditions(_build_percentage_filter(table, schema))}))
        FROM {schema.sql} t WHERE {join_conditions(schema.build_current_filter())}
    """).fetchall()
    if unevaluated_count:
        message = f"{view}, which hides {unevaluated_count:,} rows that rules have not evaluated yet."
        return Problem(message, hint=f"Evaluate them first, with `etlcraft run {table.name}`.")
    if exceeding_count:
        message = f"{view}, which hides {exceeding_count:,} rows of loads that are above a rule's 'fail_above'."
        return Problem(message, hint=f"Fix, waive or unload their flagged rows, then run `etlcraft run {table.name}`.")
    return None


def _compile_reject_rules(compiler: RuleCompiler, table: Table) -> list[CompiledRule] | None:
    """Return the REJECT rules of `table`, or None if one is invalid, in which case no row is known to be valid."""
    with suppress(SqlGuardError):
        configs = [config for config in table.active_rules if config.hides_rows]
        return [compiler.compile_rule(table, config, bind=table.source.external) for config in configs]
    return None


def _build_evaluated_filter(table: Table, schema: TableSchema, rules: list[CompiledRule] | None) -> str:
    """Return the condition that all `rules`, as they are now defined, have evaluated the row `t`."""
    if not rules:
        return "false" if rules is None else "true"
    fingerprints = {rule.name: rule.fingerprint for rule in rules}
    progress, run_id = rule_runs.build_progress_query(table.id, fingerprints), schema.qualify_column(RUN_ID)
    if not table.source.external:
        last_load_id = f"SELECT if(count(*) = {len(rules)}, min(last_load_id), -1) FROM ({progress})"
        loads = build_loads_query(table.id)
        return f"NOT EXISTS (FROM ({loads}) l WHERE l.load_id > ({last_load_id}) AND l.run_id = {run_id})"
    all_rules_ran = f"(SELECT count(*) FROM ({progress})) = {len(rules)}"
    if not schema.find_column(RUN_ID):
        return all_rules_ran
    run_id, evaluated_runs = (
        f"TRY_CAST({run_id} AS BIGINT)",
        rule_runs.build_evaluated_runs_query(table.id, fingerprints),
    )
    return f"{all_rules_ran} AND ({run_id} IS NULL OR {run_id} IN ({evaluated_runs}))"


def _build_percentage_filter(table: Table, schema: TableSchema) -> str | None:
    """Return the condition that the load of the row `t` exceeds the percentage of no REJECT rule, if one has any."""
    names = [rule.name for rule in table.active_rules if rule.type == "REJECT" and rule.threshold_fraction is not None]
    runs = load_thresholds.build_runs_query(table.id, names, "exceeded")
    return f"{_build_row_run_id(schema)} NOT IN (SELECT run_id FROM ({runs}))" if names else None


def _build_violation_joins(table: Table, rules: list[CompiledRule]) -> Iterator[str]:
    """Yield the relations, each with its ON clause, that match the rows with unwaived violations of `rules`."""
    groups: dict[tuple[RowKey, bool], list[str]] = {}
    for rule in rules:
        groups.setdefault((rule.key, rule.tracks_loads), []).append(rule.name)
    for (key, tracks_loads), names in groups.items():
        if tracks_loads:
            violations = build_violations_query(table.id, *names, only_unwaived=True)
            yield f"{_build_key_join(key, violations)} AND f.run_id = {_build_row_run_id(key.schema)}"
        else:
            yield _build_key_join(key, f"{build_open_flags_query(table.id, *names)} AND NOT waived")


def _build_missing_rule_joins(connection: Connection, table: Table, schema: TableSchema) -> Iterator[str]:
    """Yield joins for the Engine DB rules whose definition is invalid or lost, since their flags stay open."""
    for name, key_columns in rule_runs.read_inserted_rule_keys(connection, table.id).items():
        if all(rule.name != name for rule in table.rules):
            with suppress(DefinitionError):  # a key column was removed, so the flags identify no row
                flags = f"{build_open_flags_query(table.id, name)} AND type = 'REJECT' AND NOT waived"
                yield _build_key_join(resolve_key(schema, key_columns), flags)


def _build_live_filter(rule: CompiledRule) -> str | None:
    """Return the condition that `t` passes `rule` or is waived, for an external table, which can change at any time."""
    if rule.depends_on_scope or any(name.table.lower().endswith(CLEAN_SUFFIX) for name in rule.query.tables):
        return None
    digest = build_digest(rule, list_digest_columns(rule), of_table_row=True)
    is_covered = f"{rule.key.build_match_condition('w.key')} AND coalesce(list_contains(w.digests, {digest}), true)"
    is_waived = f"EXISTS (FROM ({build_live_waivers_query(*rule.id)}) w WHERE {is_covered})"
    return f"NOT {rule.build_condition().build_sql()} OR {is_waived}"


def _build_key_join(key: RowKey, keys_query: str) -> str:
    return f"({keys_query}) f ON {key.build_match_condition('f.key')}"


def _build_row_run_id(schema: TableSchema) -> str:
    return build_run_id(schema.qualify_column(RUN_ID) if schema.find_column(RUN_ID) else "NULL")
