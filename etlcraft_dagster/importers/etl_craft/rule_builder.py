"""Converts an etl-craft rule to the `sql`, `query` or `metric` form."""

import re
from contextlib import suppress

from sqlglot import exp

from etlcraft_dagster.business_rules.backends.conditions import references_evaluated_row
from etlcraft_dagster.config.models.business_rule import ROWS_IN_SCOPE, rename_rows_in_scope
from etlcraft_dagster.config.yaml.writer import BlockMapping
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.importers.etl_craft.reader import SourceRule
from etlcraft_dagster.importers.subqueries import wrap_query
from etlcraft_dagster.sql.parser import parse_query

_PARAMETER = re.compile(r"""(?P<skipped>'[^']*'|"[^"]*"|--.*|::)|:(?P<name>pipeline_id|task_run_id)\b""")


def build_rule(rule: SourceRule, table_key: str | None, dialect: str) -> BlockMapping:
    """Return the definition of `rule`, whose SQL is in `dialect`. It omits a key that equals `table_key`."""
    fields = BlockMapping(name=rule.name, wave=rule.wave, type=rule.type)
    sql = _replace_parameters(rule.sql, pipeline_id=str(rule.pipeline_id))  # constant, since a rule has one pipeline
    if rule.level == "TABLE":
        metric = {"sql": _build_passed_query(sql, dialect), "min": 1}
        return BlockMapping(fields, metric=metric, fail_above=0 if rule.type == "REJECT" else None)
    fields["key"] = None if rule.key == table_key else rule.key
    if rename_rows_in_scope(sql) == sql and (rule.level is None or _is_correlated(sql, dialect)):
        return BlockMapping(fields, sql=sql)
    return BlockMapping(fields, query=_replace_parameters(sql, task_run_id=":rule_task_run_id"))


def _replace_parameters(sql: str, **replacements: str) -> str:
    return _PARAMETER.sub(lambda match: replacements.get(match["name"], match[0]), sql)


def _is_correlated(sql: str, dialect: str) -> bool:
    """Return whether `sql` reads `t` without defining it. etl-craft's migration leaves such rules unchanged."""
    with suppress(DefinitionError):
        tree = parse_query(sql, dialect).tree
        aliases = {item.alias_or_name.lower() for item in tree.find_all(exp.Table, exp.Subquery)}
        return references_evaluated_row(tree) and "t" not in aliases
    return False


def _build_passed_query(sql: str, dialect: str) -> str:
    """Return a query for 1 if `sql` returns exactly one row, whose PASSED is 'Y', and otherwise for 0."""
    with suppress(DefinitionError):  # removes a trailing semicolon; invalid SQL is reported after the import
        sql = parse_query(rename_rows_in_scope(sql), dialect).sql.replace(ROWS_IN_SCOPE, "$$rows_in_scope")
    column = '"PASSED"' if '"PASSED"' in sql else "PASSED"
    return wrap_query(f"CASE WHEN count(*) = 1 AND min({column}) = 'Y' THEN 1 ELSE 0 END", sql)
