"""Turns a rule's SELECT into a condition on the evaluated row `t`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from sqlglot import exp
from sqlglot.tokenizer_core import TokenType

from etlcraft_dagster.business_rules.backends.table_schema import TableSchema
from etlcraft_dagster.sql.parser import Query

type Parameters = Mapping[str, int | None]

DEFAULT_PARAMETERS: Parameters = {
    "pipeline_run_id": None,
    "task_run_id": None,
    "rule_task_run_id": None,
    "pipeline_id": 1,
}
"""The parameters that a rule can use, with their values outside a run. A project is one pipeline."""
SCOPE_PARAMETER = "row_is_in_scope"
"""In the SQL of `$$rows_in_scope`, the parameter for the condition that selects the rows in scope."""


@dataclass(frozen=True)
class RuleCondition:
    """A rule's `query`, bound to the `schema` of its table and to the values of its `parameters`."""

    query: Query
    schema: TableSchema
    parameters: Parameters = field(default_factory=dict)
    scope: str | None = None
    """The condition on `t` that selects `$$rows_in_scope`. None selects all rows."""

    def build_sql(self, *, inline: bool = False) -> str:
        """Return `EXISTS (<query>)`, or with `inline` only the predicate of a query `SELECT 1 WHERE <predicate>`."""
        if not inline or not is_bare_predicate(self.query.tree):
            return f"EXISTS ({self.substitute_parameters()})"
        where = next(token for token in self.query.tokens if token.token_type == TokenType.WHERE)
        return f"({self.substitute_parameters(where.end + 1).strip(' ')})"

    def substitute_parameters(self, start: int = 0) -> str:
        """Return the SQL from offset `start`. A parameter becomes the column of that name, or else its value."""
        sql, schema, fragments = self.query.sql, self.schema, []
        values = {**DEFAULT_PARAMETERS, **self.parameters, SCOPE_PARAMETER: self.scope or "1 = 1"}
        values["rule_task_run_id"] = values["task_run_id"]  # a TASK_RUN_ID column does not hide this name
        for colon, word in pairwise(self.query.tokens):
            name = word.text.lower()
            is_parameter = colon.token_type == TokenType.COLON and word.start == colon.end + 1 and name in values
            if is_parameter and colon.start >= start and sql[word.start] not in "'\"":
                value = schema.qualify_column(name) if schema.find_column(name) else values[name]
                fragments += [sql[start : colon.start], f" {'NULL' if value is None else value}"]
                start = word.end + 1
        return "".join([*fragments, sql[start:]])


def is_bare_predicate(tree: exp.Expr) -> bool:
    """Return whether `tree` selects only constants, and has a WHERE clause and no other."""
    selects_constants = all(isinstance(item, exp.Literal | exp.Null | exp.Boolean) for item in tree.expressions)
    return selects_constants and get_clause_names(tree) == {"expressions", "where"}


def get_clause_names(tree: exp.Expr) -> set[str]:
    return {name for name, value in tree.args.items() if value}


def references_evaluated_row(expression: exp.Expr) -> bool:
    return any(column.table.lower() == "t" for column in expression.find_all(exp.Column))
