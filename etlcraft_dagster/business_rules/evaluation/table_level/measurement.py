"""Measures the values of table-level rules. Rules with the same groups and `where` share one scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from etlcraft_dagster.audit import metrics, rule_runs, waivers
from etlcraft_dagster.business_rules.backends.base import RuleBackend
from etlcraft_dagster.business_rules.backends.cancellation import CancellationToken
from etlcraft_dagster.business_rules.backends.conditions import Parameters
from etlcraft_dagster.business_rules.backends.table_schema import SAME_KEY, RowKey, TableSchema
from etlcraft_dagster.business_rules.compiler import metric_queries
from etlcraft_dagster.business_rules.compiler.metric_validation import count_reference_keys
from etlcraft_dagster.business_rules.compiler.rule_compiler import TableLevelRule
from etlcraft_dagster.business_rules.compiler.shorthands import add_rows_in_scope
from etlcraft_dagster.business_rules.compiler.static_checks import parse_reference
from etlcraft_dagster.business_rules.evaluation.scope import Scope
from etlcraft_dagster.config.audit_columns import RUN_ID
from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.sql.execution import Connection, create_temp_table, fetch_scalar
from etlcraft_dagster.sql.literals import quote_literal

TABLE_KEY = "'*'"
"""The key of a flag on the whole table, as an SQL literal."""


@dataclass
class MetricReader:
    """Runs the queries of `rules`, which have the same `scan_key`. Results are queries that are valid on `cursor`."""

    cursor: Connection
    rules: Sequence[TableLevelRule]
    scope: Scope
    parameters: Parameters
    token: CancellationToken
    engine: tuple[str, str | None] = ("duckdb", None)
    """The engine that has read the table, with the reason if that is not the table's own."""

    def measure(self, rule: TableLevelRule) -> str:
        """Return a query for each new value of `rule`, with the first seven `MEASUREMENT_COLUMNS` and `reference`."""
        reference, is_keyed = self._fetch_reference(rule)
        if rule.config.is_per_file:
            values = self._measure_files(rule)
        else:
            values = self._measure_groups(rule, reference if is_keyed else None)
            ids = f"{self._load_id} AS load_id, {self._load_id} AS first_load_id, NULL::BIGINT AS pipeline_run_id"
            values = f"SELECT *, {ids} FROM ({values})"
        return f"SELECT a.*, reference FROM ({values}) a LEFT JOIN {reference} b ON {SAME_KEY if is_keyed else 'true'}"

    def build_retained_query(self, rule: TableLevelRule) -> str:
        """Return a query for the stored measurements of the files that `rule` does not measure again."""
        current = metrics.build_current_query(rule.id, rule.measure_fingerprint)
        if self.scope.is_whole_table:
            return f"{current} AND false"
        is_final = "passed" if rule.config.reference_sql else "true"  # the expected value may be corrected
        return f"{current} AND {is_final} AND load_id IN (SELECT load_id FROM {self._active_loads})"

    def _measure_groups(self, rule: TableLevelRule, reference: str | None) -> str:
        """Return a query for the `key`, `row_count`, `is_absent` and `raw_value` of the table or of each group."""
        config = rule.config
        if config.reads_load_log or (config.metric and config.metric.sql) or not rule.schema.columns:
            value = quote_literal(self._fetch_single_value(rule))
            return f"SELECT {TABLE_KEY} AS key, 0 AS row_count, false AS is_absent, {value}::VARCHAR AS raw_value"
        column = f"c{len(rule.key.columns) + 1 + self.rules.index(rule)}"
        present = f"SELECT key, row_count, false AS is_absent, {column} AS raw_value FROM {self._scan}"
        if not rule.key.columns:
            return present
        is_waived = f"EXISTS (FROM ({waivers.build_live_waivers_query(*rule.id)}) b WHERE flag_id = waived_flag_id)"
        previous = metrics.build_current_query(rule.id, rule.measure_fingerprint)
        keys = f"SELECT key FROM ({previous}) WHERE NOT (is_absent AND (passed OR {is_waived}))"
        keys += f" UNION SELECT key FROM {reference}" if reference else ""
        absent = f"FROM ({keys}) a ANTI JOIN {self._scan} b ON {SAME_KEY}"
        return f"{present} UNION ALL SELECT key, 0, true, {self._aggregate_no_rows(rule, absent)} {absent}"

    def _measure_files(self, rule: TableLevelRule) -> str:
        columns = "a.key, load_id, first_load_id, run_id AS pipeline_run_id, false AS is_absent"
        loads = f"({self._build_pending_query(rule)}) a"
        if rule.config.reads_load_log:
            return f"SELECT {columns}, rows_read AS row_count, rows_read::VARCHAR AS raw_value FROM {loads}"
        is_same_load = f"{SAME_KEY} AND (NOT {rule.table.is_appended} OR a.run_id = b.c1::BIGINT)"
        rows = f"FROM {loads} LEFT JOIN {self._scan} b ON {is_same_load}"
        empty_value = self._aggregate_no_rows(rule, f"{rows} WHERE row_count IS NULL")
        value = f"if(b.row_count IS NULL, {empty_value}, c{3 + self.rules.index(rule)})"
        return f"SELECT {columns}, coalesce(row_count, 0) AS row_count, {value} AS raw_value {rows}"

    def _fetch_single_value(self, rule: TableLevelRule) -> str | None:
        if rule.config.reads_load_log:
            return self._fetch_only_value(f"(SELECT ({rule.sql})::VARCHAR AS c0)")
        if not rule.schema.columns:
            return "0" if rule.config.row_count else None
        scope = None
        if rule.config.reads_rows_in_scope:
            current = metrics.build_current_query(rule.id, rule.measure_fingerprint)
            load_id = fetch_scalar(self.cursor, f"SELECT load_id FROM ({current})")
            if load_id == self._load_id and not rule.table.source.external:
                return self._fetch_only_value(f"(SELECT raw_value AS c0 FROM ({current}))")
            scope = self._build_new_rows_filter(rule, load_id)
        sql = add_rows_in_scope(rule.schema, rule.sql)
        sql = metric_queries.substitute_parameters(sql, rule.schema, self.parameters, scope)
        return self._fetch_only_value(self._read_table(sql, 1))

    def _build_new_rows_filter(self, rule: TableLevelRule, previous_load_id: int | None) -> str | None:
        """Return the condition for the loads after `previous_load_id`, or after an unload for the newest load."""
        run_ids = self.scope.run_ids if rule.table.source.external else None
        if previous_load_id is not None and not rule.table.source.external and not rule.table.is_overwritten:
            is_new = f"load_id > {previous_load_id} OR load_id = max(load_id) OVER ()"
            query = f"SELECT list(DISTINCT run_id) FROM (FROM {self._active_loads} QUALIFY {is_new})"
            run_ids = fetch_scalar(self.cursor, query) or ()
        return None if run_ids is None else rule.schema.build_run_filter(run_ids)

    def _fetch_reference(self, rule: TableLevelRule) -> tuple[str, bool]:
        """Return a relation with the `reference` that a value must equal, and whether it has one for each `key`."""
        config, backend = rule.config, rule.reference_backend
        value = config.limits.equals.value if config.limits and config.limits.equals else None
        if query := parse_reference(config, backend.dialect):
            schema = TableSchema(rule.schema.name, "", {}, backend.dialect)
            sql = metric_queries.substitute_parameters(query.sql, schema, self.parameters)
            key_count = count_reference_keys(config, query)
            rows = self._run_query(backend, sql, key_count + 1)
            if key_count:
                rows = f"(SELECT {_serialize_key(rule.key)} AS key, c{key_count} AS reference FROM {rows})"
                if fetch_scalar(self.cursor, f"SELECT count(*) FROM {rows} GROUP BY key HAVING count(*) > 1"):
                    raise EtlcraftError("the query of 'equals' returned several rows for a group. Add GROUP BY.")
                return rows, True
            value = self._fetch_only_value(rows)
        return f"(SELECT {quote_literal(value)}::VARCHAR AS reference)", False

    def _fetch_only_value(self, rows: str) -> str | None:
        [(row_count, value)] = self.cursor.execute(f"SELECT count(*), any_value(c0) FROM {rows}").fetchall()
        if row_count > 1:
            raise EtlcraftError(f"a query returned {row_count:,} rows instead of one number. Aggregate them.")
        return None if value is None else str(value)

    def _aggregate_no_rows(self, rule: TableLevelRule, keys_query: str) -> str:
        """Return the literal value of `rule` over zero rows. It is queried only if `keys_query` has a row."""
        if not fetch_scalar(self.cursor, f"SELECT EXISTS ({keys_query})"):
            return "NULL"
        return quote_literal(self._fetch_only_value(self._run_scan((), [rule], "1 = 0", [])))

    @cached_property
    def _scan(self) -> str:
        """A relation with the `key` and `row_count` of each group. Its last columns are the values of `rules`."""
        first, scope = self.rules[0], None
        groups = first.key.expressions
        if first.config.is_per_file:
            groups.append(first.schema.qualify_column(RUN_ID))
            pending = " UNION ALL ".join(f"({self._build_pending_query(rule)})" for rule in self.rules)
            run_ids = fetch_scalar(self.cursor, f"SELECT list(DISTINCT run_id) FROM ({pending})") or ()
            # An overwrite with no new file gives its rows a new run id.
            scope = None if run_ids and first.table.is_overwritten else first.schema.build_run_filter(run_ids)
        rows = self._run_scan(groups, self.rules, scope, ["count(*)"])
        return f"(SELECT {_serialize_key(first.key)} AS key, c{len(groups)}::BIGINT AS row_count, * FROM {rows})"

    def _run_scan(
        self, groups: Sequence[str], rules: Sequence[TableLevelRule], scope: str | None, aggregates: list[str]
    ) -> str:
        first, schema = rules[0], rules[0].schema
        aggregates = [*aggregates, *(metric_queries.build_aggregate(schema, rule.config) for rule in rules)]
        aliased = [f"{aggregate} AS etlcraft_value_{index}" for index, aggregate in enumerate(aggregates)]
        sql = metric_queries.build_scan_sql(schema, first.config, groups, aliased, scope)
        sql = metric_queries.substitute_parameters(sql, schema, self.parameters)
        return self._read_table(sql, len(groups) + len(aggregates))

    def _read_table(self, sql: str, column_count: int) -> str:
        rows = self._run_query(self.rules[0].backend, sql, column_count)
        self.engine = self.rules[0].backend.get_query_engine(sql)
        return rows

    def _run_query(self, backend: RuleBackend, sql: str, column_count: int) -> str:
        return backend.fetch_query(self.cursor, sql, [f"c{index}" for index in range(column_count)], self.token)

    def _build_pending_query(self, rule: TableLevelRule) -> str:
        return f"FROM {self._active_loads} ANTI JOIN ({self.build_retained_query(rule)}) USING (load_id)"

    @cached_property
    def _active_loads(self) -> str:
        """A table of the loads whose rows the table has. A merge keeps the records of a file's earlier versions."""
        table = self.rules[0].table
        query = f"{metrics.build_source_loads_query(table.id, '*, source_file AS key')} AND is_active"
        latest = " QUALIFY load_id = max(load_id) OVER (PARTITION BY key)" if table.is_merged else ""
        return create_temp_table(self.cursor, query + (latest if self.rules[0].config.is_per_file else ""))

    @cached_property
    def _load_id(self) -> int:
        """Identifies the table's state. An external table has no load log, so each evaluation counts as a load."""
        table = self.rules[0].table
        if table.source.external:
            return rule_runs.get_max_rule_run_id(self.cursor) + 1
        return metrics.get_last_load_id(self.cursor, table.id)


def _serialize_key(key: RowKey) -> str:
    return key.serialize([f"c{index}" for index in range(len(key.columns))]) if key.columns else TABLE_KEY
