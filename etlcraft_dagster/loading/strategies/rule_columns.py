"""Determines whether a business rule reads a column."""

from etlcraft_dagster.config import Project, RuleConfig, Table
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.identifiers import find_column_name


def find_reading_rule(project: Project, table: Table, column_name: str) -> RuleConfig | None:
    """Return an active rule of any table of `project` that may read `column_name` of `table`."""
    for owner in project.tables:
        for rule in owner.active_rules:
            if owner.id == table.id and is_read_by_rule(table, rule, column_name):
                return rule
            target = rule.references
            if target and project.find_owner(target.table) == table and find_column_name(column_name, target.to):
                return rule
            queries = (sql for sql in rule.user_queries.values() if table.name.table.lower() in sql.lower())
            if any(_is_read_by_query(sql, column_name) for sql in queries):
                return rule
    return None


def is_read_by_rule(table: Table, rule: RuleConfig, column_name: str) -> bool:
    """Return whether `rule` of `table` may read `column_name`."""
    names = [*(() if rule.is_table_level else table.get_rule_key(rule)), *rule.shorthand_columns]
    names += rule.references.to if rule.references and rule.references.table == table.name else []
    is_read_by_sql = (_is_read_by_query(sql, column_name) for sql in rule.user_queries.values())
    return bool(find_column_name(column_name, names)) or any(is_read_by_sql)


def _is_read_by_query(sql: str, column_name: str) -> bool:
    from sqlglot import exp

    from etlcraft_dagster.sql.parser import parse_query

    def reads_values(star: exp.Star) -> bool:
        """Return False for `count(*)`, and for a select list that is only tested for the existence of a row."""
        parent = star.parent
        is_existence_test = isinstance(parent, exp.Select) and (parent is tree or isinstance(parent.parent, exp.Exists))
        return not (is_existence_test or isinstance(parent, exp.Count))

    try:
        tree = parse_query(sql).tree
    except DefinitionError:
        return True
    reads_whole_row = (
        tree.find(exp.Columns)
        or any(map(reads_values, tree.find_all(exp.Star)))
        or any(column.name.lower() == "t" and not column.table for column in tree.find_all(exp.Column))
    )
    names = [
        node.name for node in tree.find_all(exp.Identifier) if not isinstance(node.parent, exp.Table | exp.TableAlias)
    ]
    return bool(reads_whole_row or find_column_name(column_name, names))
