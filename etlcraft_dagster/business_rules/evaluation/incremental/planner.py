"""Derives the affected keys from the load log. Whatever it cannot prove leads to a full evaluation."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache

import duckdb
from sqlglot import exp

from etlcraft_dagster import warehouse
from etlcraft_dagster.audit.rule_runs import RuleProgress
from etlcraft_dagster.audit.table_changes import TableChanges, get_last_load_id, read_table_changes
from etlcraft_dagster.business_rules.backends.correlations import build_semi_joins, find_correlations
from etlcraft_dagster.business_rules.backends.table_schema import TableSchema
from etlcraft_dagster.business_rules.compiler.rule_compiler import CompiledRule, RuleCompiler
from etlcraft_dagster.business_rules.evaluation.incremental.affected_keys import AffectedKeys
from etlcraft_dagster.business_rules.evaluation.incremental.determinism import DeterminismChecker
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.audit_columns import RUN_ID
from etlcraft_dagster.sql.execution import fetch_scalar
from etlcraft_dagster.sql.identifiers import TableName, quote_identifier

# With more new rows than both limits, a full evaluation is faster than first finding their keys.
_MAX_ADDED_ROWS = 10_000
_MAX_ADDED_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class _Input:
    """A loaded `table` as it is now. `schema` describes it, or the `_current` view through which a rule reads it."""

    table: Table
    schema: TableSchema
    last_load_id: int
    row_count: int

    @property
    def definition_hash(self) -> str:
        definition = self.schema.columns, self.table.load, self.table.key, self.table.order_by, duckdb.__version__
        return hashlib.sha256(repr(definition).encode()).hexdigest()[:16]


class IncrementalPlanner:
    """Serves one task run, during which no table changes."""

    def __init__(self, compiler: RuleCompiler) -> None:
        self._compiler, self._connection = compiler, compiler.connection
        self._checker = DeterminismChecker(compiler.connection)
        self._get_input, self._get_changes = cache(self._read_input), cache(self._read_changes)
        self._get_new_rows = cache(self._build_new_rows)

    def plan(self, rule: CompiledRule, progress: RuleProgress, force: bool) -> tuple[str | None, AffectedKeys | None]:
        """Return the `input_versions` to record for `rule`, and the keys affected since `progress`, or None for all."""
        if rule.config.effective_scope != "table" or warehouse.has_unmanaged_connection(self._compiler.project):
            return None, None
        names = dict.fromkeys((rule.table.name, *rule.query.tables))
        inputs = {name.id: item for name in names if not rule.table.source.external and (item := self._get_input(name))}
        previous = progress.input_versions if progress.fingerprint == rule.fingerprint and not force else None
        if len(inputs) < len(names) or not (previous or self._checker.is_deterministic(rule)):
            return None, None
        versions = {name: (item.last_load_id, item.row_count, item.definition_hash) for name, item in inputs.items()}
        return json.dumps(versions), self._find_affected_keys(rule, inputs, json.loads(previous)) if previous else None

    def _find_affected_keys(
        self, rule: CompiledRule, inputs: dict[str, _Input], versions: dict[str, tuple[int, int, str]]
    ) -> AffectedKeys | None:
        row_filters: list[str] = []
        # A percentage is checked on every load that has violations.
        includes_flagged = rule.config.threshold_fraction is not None
        for name, item in inputs.items():
            last_load_id, row_count, definition_hash = versions.get(name, (0, 0, ""))
            changes = self._get_changes(item.table.id, last_load_id)
            expected_count = row_count + changes.rows_added - changes.rows_removed
            if definition_hash != item.definition_hash or item.row_count != expected_count:
                return None
            if not changes.rows_added and not changes.rows_removed:
                continue
            is_large = changes.rows_added > max(_MAX_ADDED_ROWS, _MAX_ADDED_FRACTION * item.row_count)
            if is_large or (changes.rows_removed and _may_read_order_column(rule, item)):
                return None
            new_rows = self._get_new_rows(item, tuple(changes.run_ids))
            if (lookup_filters := _build_lookup_filters(rule, item, changes, new_rows)) is None:
                return None
            row_filters += lookup_filters
            if item.schema.name == rule.table.name:
                row_filters.append(f"WHERE {item.schema.build_run_filter(changes.run_ids)}")
                # As the evaluated row, or as a duplicate for `unique`, a removed row can only clear a flag.
                keeps_keys = _has_only_updates(item, changes) and set(rule.key_columns) <= _get_merge_key(item)
                includes_flagged |= bool(changes.rows_removed) and (bool(rule.config.unique) or not keeps_keys)
        return AffectedKeys(tuple(sorted(set(row_filters))), includes_flagged)

    def _read_input(self, name: TableName) -> _Input | None:
        """Return None unless `name` is a table that etlcraft loads into DuckDB, or its `_current` view."""
        compiler = self._compiler
        table = compiler.project.find_owner(name)
        if (
            not table
            or table.source.external
            or table.engine != "duckdb"
            or compiler.project.find_clean_view_owner(name)
        ):
            return None
        comments = (compiler.catalog.comments.get(relation) or "" for relation in (name, table.name))
        if not all(comment.startswith("etlcraft:") for comment in comments):
            return None
        schema = compiler.get_backend(table).get_schema(name)
        # A struct column named `t` would take precedence over the evaluated row.
        if not schema or not schema.find_column(RUN_ID) or schema.find_column("t"):
            return None
        row_count = fetch_scalar(self._connection, f"SELECT count(*) FROM {table.name.sql}")
        return _Input(table, schema, get_last_load_id(self._connection, table.id), row_count)

    def _build_new_rows(self, item: _Input, run_ids: tuple[int, ...]) -> str:
        """Return a subquery for the rows of `run_ids`. Its LIMIT removes no row, and corrects DuckDB's estimate."""
        rows = f"FROM {item.table.name.sql} t WHERE {item.schema.build_run_filter(run_ids)}"
        return f"({rows} LIMIT {fetch_scalar(self._connection, f'SELECT count(*) {rows}')})"

    def _read_changes(self, table_id: str, last_load_id: int) -> TableChanges:
        return read_table_changes(self._connection, table_id, last_load_id)


def _build_lookup_filters(rule: CompiledRule, lookup: _Input, changes: TableChanges, new_rows: str) -> list[str] | None:
    """Return the joins that select each row `t` whose result `changes` can affect, or None if those are unknown."""
    table, row_filters = lookup.table, []
    needs_old_values = changes.rows_removed and not rule.config.unique
    for _, correlation in find_correlations(rule.query.tree, rule.schema, lookup.schema):
        rows, equalities = new_rows, correlation
        if needs_old_values:  # they are known for the key of an updated row, and in SCD2 from its closed versions
            equalities = tuple(item for item in correlation if item.lookup_columns <= _get_merge_key(lookup))
            if table.keeps_history and not equalities:
                columns = ", ".join(map(quote_identifier, table.key))
                rows, equalities = f"(FROM {table.name.sql} SEMI JOIN {new_rows} USING ({columns}))", correlation
        if not equalities or (needs_old_values and not _has_only_updates(lookup, changes)):
            return None
        equates_key = {item.same_column for item in equalities}.issuperset(rule.key_columns)
        if not (equates_key and rows == new_rows and table.name == rule.table.name):  # else the keys of the new rows
            prefilters = build_semi_joins(f"{rows} lookup", equalities if len(equalities) > 1 else ())
            condition = " AND ".join(item.sql for item in equalities)
            row_filters.append(f"{prefilters} SEMI JOIN {rows} lookup ON {condition}")
    return row_filters


def _get_merge_key(item: _Input) -> set[str]:
    return {name.lower() for name in item.table.key}


def _has_only_updates(item: _Input, changes: TableChanges) -> bool:
    """Return whether each removed row was replaced by a row with the same merge key."""
    return item.table.is_merged and not changes.may_have_lost_keys


def _may_read_order_column(rule: CompiledRule, item: _Input) -> bool:
    """Return whether `rule` may read the `order_by` column of `item`, which a merge updates under the old run id."""
    if not item.table.order_by:
        return False
    tree = rule.query.tree
    aliases = {"t", *(node.alias_or_name.lower() for node in tree.find_all(exp.Table, exp.Subquery))}
    names = {*rule.key_columns, *(node.name.lower() for node in tree.find_all(exp.Identifier))}
    columns = tree.find_all(exp.Column)
    return (
        item.table.order_by.lower() in names
        or tree.find(exp.Columns, exp.PositionalColumn, exp.Pivot, exp.Summarize) is not None
        or any(node.name.lower() in aliases and node.table.lower() not in aliases for node in columns)  # a whole row
        or any(not isinstance(star.parent, exp.Count) for star in tree.find_all(exp.Star))
        or any(node.alias_column_names for node in tree.find_all(exp.Table))
        or any(join.method for join in tree.find_all(exp.Join))  # NATURAL
    )
