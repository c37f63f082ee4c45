"""Binds waivers to the violating rows that they were granted for, and compares later violations with those rows."""

from etlcraft_dagster.audit import waivers
from etlcraft_dagster.audit.load_log import build_loads_query
from etlcraft_dagster.business_rules.backends.table_schema import SAME_KEY
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule
from etlcraft_dagster.business_rules.evaluation.evidence import build_digest, build_sample, list_digest_columns
from etlcraft_dagster.business_rules.evaluation.scope import RuleEvaluation
from etlcraft_dagster.business_rules.evaluation.violations import ViolationFinder
from etlcraft_dagster.sql.execution import Connection, create_temp_table
from etlcraft_dagster.sql.literals import quote_literal, quote_literal_list


def bind_waivers(connection: Connection, rule: CompiledRule, last_load_id: int | None) -> None:
    """Bind the unbound waivers of `rule` to their keys' rows in the loads up to `last_load_id`, or None for all."""
    unbound, columns = f"{waivers.build_live_waivers_query(*rule.id)} AND digests IS NULL", list_digest_columns(rule)
    rows = ViolationFinder(connection).find_waivable_rows(rule, unbound, columns)
    # A row of a load after `last_load_id` is covered only if it equals a sample in the flag's evidence.
    later_runs = _build_later_runs_query(rule, last_load_id)
    is_seen = f"run_id NOT IN ({later_runs}) OR (NOT {rule.tracks_loads} AND contains(a.samples, {build_sample(rule)}))"
    digests = f"coalesce(list({build_digest(rule, columns)}) FILTER (run_id IS NOT NULL AND ({is_seen})), [])"
    query = f"SELECT flag_id, {digests} AS digests FROM ({unbound}) a LEFT JOIN {rows} b ON {SAME_KEY} GROUP BY flag_id"
    waivers.bind_waivers(connection, query, columns)


def compute_coverage(finder: ViolationFinder, evaluation: RuleEvaluation, key_filter: str | None) -> str | None:
    """Return the query for `waivers.apply_coverage`, for the waivers of the keys of `key_filter` or for all, if any."""
    cursor, rule = finder.cursor, evaluation.rule
    live = waivers.build_live_waivers_query(*rule.id)
    live = create_temp_table(
        cursor, f"FROM ({live}) a SEMI JOIN ({key_filter}) b ON {SAME_KEY}" if key_filter else live
    )
    # A waiver from before an edit of the rule is compared on the columns that it was bound to.
    column_lists = [
        names or [] for (names,) in cursor.execute(f"SELECT DISTINCT digest_columns FROM {live}").fetchall()
    ]
    if not column_lists:
        return None
    columns = list_digest_columns(rule)
    rows = finder.find_waivable_rows(
        rule, f"FROM {live}", {*columns, *(name for names in column_lists for name in names)}
    )
    cases = (f"WHEN list_value{quote_literal_list(names)} THEN {build_digest(rule, names)}" for names in column_lists)
    # A row that a merge has changed since then may differ in a column that the edit added.
    later_runs = _build_later_runs_query(rule, evaluation.state.progress.last_load_id if rule.table.is_merged else None)
    has_all_columns = f"list_has_all(digest_columns, list_value{quote_literal_list(columns)})"
    is_comparable = f"{has_all_columns} OR run_id NOT IN ({later_runs})"
    # Of several equal rows, a waiver covers as many as it was granted for, and the earliest.
    query = f"""
        WITH violating AS (
            SELECT flag_id, run_id, if({is_comparable}, CASE digest_columns {" ".join(cases)} END, NULL) AS digest,
                {build_digest(rule, columns)} AS new_digest
            FROM {live} a JOIN {rows} b ON {SAME_KEY}
        ), granted AS (
            SELECT flag_id, digest, count(*) AS row_count FROM (SELECT flag_id, unnest(digests) AS digest FROM {live})
            GROUP BY ALL
        ), compared AS (
            SELECT *,
                row_number() OVER (PARTITION BY flag_id, digest ORDER BY run_id) <= coalesce(row_count, 0) AS covered
            FROM violating LEFT JOIN granted USING (flag_id, digest)
        )
        SELECT flag_id, key, coalesce(list(run_id) FILTER (NOT covered), []) AS uncovered_run_ids,
            coalesce(list(new_digest) FILTER (covered), []) AS covered_digests
        FROM {live} LEFT JOIN compared USING (flag_id) GROUP BY flag_id, key"""
    return f"FROM {create_temp_table(cursor, query)}"


def _build_later_runs_query(rule: CompiledRule, last_load_id: int | None) -> str:
    """Return a query for the run ids of the loads after `last_load_id`. It has no rows for None."""
    return f"SELECT run_id FROM ({build_loads_query(rule.table.id)}) WHERE load_id > {quote_literal(last_load_id)}"
