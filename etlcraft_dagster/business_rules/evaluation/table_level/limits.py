"""Compares measured values with their rule's bounds, expected value, baseline or greatest age."""

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal

from etlcraft_dagster.audit import metrics, waivers
from etlcraft_dagster.business_rules.compiler.rule_compiler import TableLevelRule
from etlcraft_dagster.sql.execution import Connection, create_temp_table
from etlcraft_dagster.sql.literals import quote_literal, quote_literal_list

BASELINE_SIZE = 7
MIN_BASELINE_SIZE = 3

_ROUNDING_FACTOR = 1 + 1e-12  # a value exactly on a percentage limit passes, although the limit is not exact in binary
_BASELINE = f"if(len(recent_values) >= {MIN_BASELINE_SIZE}, list_median(recent_values), NULL)"
_MAX_CHANGE = "(change_amount + change_fraction * abs(baseline))"
_PASSED = f"within_bounds AND coalesce(abs(value - baseline) <= {_MAX_CHANGE} * {_ROUNDING_FACTOR}, true)"


def apply_limits(cursor: Connection, queries: Mapping[TableLevelRule, str], now: datetime) -> str:
    """Return a query for `rule`, `MEASUREMENT_COLUMNS` and `waived_flag_id`, from the `queries` of `MetricReader`."""
    values = " UNION ALL BY NAME ".join(f"({_add_limits(rule, query, now)})" for rule, query in queries.items())
    tolerance = "(tolerance_amount + tolerance_fraction * abs(reference::DOUBLE))"
    is_equal = f"abs({_subtract('number', 'reference')}) <= {tolerance} * {_ROUNDING_FACTOR}"
    table = next(iter(queries)).table
    live_waivers = f"{waivers.LIVE_WAIVERS_QUERY} AND target_table = {quote_literal(table.id)}"
    rows = f"""SELECT a.*, if(isfinite(number::DOUBLE), number::DOUBLE, NULL) AS value, {tolerance} AS tolerance,
            value IS NOT NULL AND (minimum IS NULL OR {_subtract("number", "minimum")} >= 0)
                AND (maximum IS NULL OR {_subtract("number", "maximum")} <= 0)
                AND (NOT has_reference OR coalesce(isfinite(reference::DOUBLE) AND {is_equal}, false)) AS within_bounds,
            if(list_contains(digests, {metrics.VALUE_DIGEST}), flag_id, NULL) AS waived_flag_id
        FROM ({values}) a LEFT JOIN ({live_waivers}) b ON a.rule = b.rule AND a.key IS NOT DISTINCT FROM b.key"""
    compared = [rule for rule in queries if rule.config.limits and rule.config.limits.max_change]
    rows = _add_baselines(cursor, compared, rows) if compared else f"SELECT *, NULL::DOUBLE AS baseline FROM ({rows})"
    return f"""SELECT *, {_PASSED} AS passed,
            greatest(minimum::DOUBLE, reference::DOUBLE - tolerance, baseline - {_MAX_CHANGE}) AS lower_limit,
            least(maximum::DOUBLE, reference::DOUBLE + tolerance, baseline + {_MAX_CHANGE}) AS upper_limit
        FROM ({rows})"""


def _add_limits(rule: TableLevelRule, query: str, now: datetime) -> str:
    """Return `query` with the value as a `number`, and with the settings of `rule` as columns."""
    limits, number = rule.config.limits, "raw_value"
    minimum, maximum = (limits.min, limits.max) if limits else (None, None)
    tolerance, max_change = (limits.tolerance, limits.max_change) if limits else (None, None)
    if freshness := rule.config.freshness:
        now_microseconds = round(now.timestamp() * 1_000_000)
        number = f"(({now_microseconds} - epoch_us(raw_value::TIMESTAMPTZ)) / 1e6)::VARCHAR"
        maximum = str((now - freshness.get_oldest_timestamp(now)).total_seconds())
    return f"""SELECT *, {quote_literal(rule.name)} AS rule, {number} AS number,
        {quote_literal(minimum)}::VARCHAR AS minimum, {quote_literal(maximum)}::VARCHAR AS maximum,
        {bool(limits and limits.equals)} AS has_reference, {_split_margin("tolerance", tolerance)},
        {_split_margin("change", max_change)} FROM ({query})"""


def _split_margin(name: str, margin: str | None) -> str:
    """Return the columns `<name>_amount` and `<name>_fraction`, for a `margin` that is a number or a percentage."""
    number = Decimal((margin or "0").removesuffix("%"))
    amount, fraction = (0, number / 100) if margin and margin.endswith("%") else (number, 0)
    return f"'{amount}'::DOUBLE AS {name}_amount, '{fraction}'::DOUBLE AS {name}_fraction"


def _subtract(left: str, right: str) -> str:
    """Return SQL for the difference of two numeric strings. It is exact up to 26 digits and 12 decimal places."""
    exact = f"TRY({left}::DECIMAL(38, 12) - {right}::DECIMAL(38, 12))::VARCHAR::DOUBLE"
    is_tiny = f"abs({left}::DOUBLE) + abs({right}::DOUBLE) < 1e-6"
    return f"coalesce(if({is_tiny}, NULL, {exact}), {left}::DOUBLE - {right}::DOUBLE)"


def _add_baselines(cursor: Connection, rules: list[TableLevelRule], query: str) -> str:
    """Return `query` with the `baseline` of each value of `rules`.

    The query is recursive, because a file is in the baseline of the next one only if it passed against its own.
    """
    first, values = rules[0], create_temp_table(cursor, query)
    fingerprints = {rule.name: rule.measure_fingerprint for rule in rules}
    history = metrics.build_history_query(first.table.id, fingerprints, is_per_file=first.config.is_per_file)
    series = "[rule]" if first.config.is_per_file else "[rule, key]"
    all_values = f"""SELECT *, min(first_load_id) FILTER (is_new) OVER (PARTITION BY series) AS first_new_id FROM (
        SELECT {series} AS series, first_load_id, true AS is_new, value, waived_flag_id IS NOT NULL AS is_accepted,
            within_bounds, change_amount, change_fraction, rowid AS row_id
        FROM {values} WHERE rule IN {quote_literal_list(fingerprints)}
        UNION ALL BY NAME SELECT {series} AS series, first_load_id, false AS is_new, value, true AS is_accepted
        FROM ({history}) ANTI JOIN {values} USING (rule, first_load_id))"""
    age = "row_number() OVER (PARTITION BY series, first_load_id < first_new_id ORDER BY first_load_id DESC)"
    recent = f"FROM ({all_values}) QUALIFY first_load_id >= first_new_id OR {age} <= {BASELINE_SIZE}"
    step = "row_number() OVER (PARTITION BY series ORDER BY first_load_id)"
    steps = create_temp_table(cursor, f"SELECT *, {step} AS step FROM ({recent}) WHERE first_new_id IS NOT NULL")
    return f"""WITH RECURSIVE baselines(series, step, row_id, baseline, recent_values) AS (
            SELECT series, 0::BIGINT, NULL::BIGINT, NULL::DOUBLE, []::DOUBLE[] FROM {steps} WHERE step = 1
            UNION ALL SELECT series, step, row_id, baseline, if(
                value IS NOT NULL AND (is_accepted OR ({_PASSED})),
                list_prepend(value, recent_values[:{BASELINE_SIZE - 1}]), recent_values
            ) FROM (
                SELECT b.*, recent_values, {_BASELINE} AS baseline
                FROM baselines a JOIN {steps} b ON a.series = b.series AND b.step = a.step + 1
            )
        ) SELECT a.*, baseline FROM {values} a LEFT JOIN baselines ON a.rowid = row_id"""
