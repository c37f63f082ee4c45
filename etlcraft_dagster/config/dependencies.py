"""Finds the warehouse tables that a table's load reads."""

from contextlib import suppress

from etlcraft_dagster.config.models.table import Table
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.identifiers import TableName


def find_mapping_inputs(table: Table) -> dict[TableName, str]:
    """Return the warehouse tables that the mapping rules of `table` read, each with the location that names it."""
    return {
        rule.warehouse_table: table.get_location("conformance", index, "table")
        for index, rule in enumerate(table.conformance)
        if rule.rule == "mapping" and rule.warehouse_table
    }


def find_query_inputs(table: Table) -> tuple[TableName, ...]:
    """Return the warehouse tables that the source query of `table` reads."""
    if table.source.sql and not table.source.connection:
        from etlcraft_dagster.sql.parser import parse_query

        with suppress(DefinitionError):  # validation and the load report an invalid query
            return parse_query(table.source.sql).tables
    return ()


def find_load_inputs(table: Table) -> dict[TableName, str]:
    """Return the mapping inputs of `table` and the warehouse tables of its source query, with their locations."""
    return find_mapping_inputs(table) | dict.fromkeys(find_query_inputs(table), table.get_location("source", "sql"))
