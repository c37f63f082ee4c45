"""Finds the rows of unloaded files that tables with a `cursor` have copied, directly or through other tables."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf

from etlcraft_dagster.audit.load_log import LoadLog
from etlcraft_dagster.audit.unloads import Unload, list_unloads
from etlcraft_dagster.config import Table
from etlcraft_dagster.config.dependencies import find_query_inputs
from etlcraft_dagster.loading.models import LoadContext
from etlcraft_dagster.warehouse import Catalog


def count_unloaded_rows(context: LoadContext) -> float:
    """Return the greatest count of rows that the table of `context` can hold from unloaded files."""
    return sum(unload.row_count for unload in _find_copied_unloads(context, context.table) if unload.removed_by == inf)


def describe_stale_copies(context: LoadContext) -> Iterator[str]:
    """Yield a warning for each cursor table that copied rows which the run of `context` has unloaded."""
    for table in context.project.tables:
        unloads = _find_copied_unloads(context, table) if table.source.cursor else ()
        if any(unload.run_id == context.pipeline_run_id for unload in unloads):
            yield (
                f"{table.name} keeps the rows that its cursor copied from this file. "
                f"Remove them with `etlcraft run --reload {table.name}`."
            )


def _find_copied_unloads(context: LoadContext, table: Table, path: tuple[str, ...] = ()) -> Iterator[Unload]:
    """Yield the unloads whose rows have reached `table`, with the load that removed them from it, if any."""
    if table.source.files:
        yield from list_unloads(context.connection, table.id)
        return
    loads = LoadLog.read(context.connection, table.id).loads
    inputs = Catalog.read(context.connection).expand_views(find_query_inputs(table))
    upstream_tables = {owner.id: owner for owner in map(context.project.find_owner, inputs) if owner}
    for upstream in upstream_tables.values() if loads and table.id not in path else ():
        for unload in _find_copied_unloads(context, upstream, (*path, table.id)):
            max_row_count = inf if _can_multiply_rows(table) else unload.row_count
            if loads[0].load_id > unload.removed_by:  # rebuilt since, but a further table may have copied the rows
                yield replace(unload, row_count=max_row_count, removed_by=loads[0].load_id)
            elif copies := [load for load in loads if unload.loaded_by < load.load_id < unload.removed_by]:
                row_count = min(max_row_count, sum(load.rows_written for load in copies))
                yield replace(unload, row_count=row_count, removed_by=inf)


def _can_multiply_rows(table: Table) -> bool:
    from sqlglot import exp

    from etlcraft_dagster.sql.parser import parse_query

    return bool(parse_query(table.source.sql or "").tree.find(exp.Join, exp.Union, exp.UDTF, exp.Pivot, exp.Group))
