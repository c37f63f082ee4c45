"""Normalizes a rule's SQL for its fingerprint."""

import re

from sqlglot import exp
from sqlglot.tokenizer_core import TokenType

from etlcraft_dagster.business_rules.backends.base import RuleBackend
from etlcraft_dagster.business_rules.backends.table_schema import TableSchema
from etlcraft_dagster.sql.parser import Query

_CASE_SENSITIVE_TYPE = re.compile(r"\b(JSON|MAP|VARIANT)\b")
_CASE_SENSITIVE_SOURCE = re.compile(r"->|json|\w+_json|json_\w+|map|map_from_\w+|variant")


def normalize_tokens(query: Query, schema: TableSchema, backend: RuleBackend) -> tuple[str, ...]:
    """Return the tokens of `query` in lower case, except for strings and the names of JSON fields and map keys."""
    tokens = query.tokens
    words = [f"'{token.text}'" if "STRING" in token.token_type.name else token.text.lower() for token in tokens]
    relations = query.tree.find_all(exp.Table, exp.TableAlias)
    qualifiers = {"t", *(part.name.lower() for node in relations for part in getattr(node, "parts", [node]))}
    field_indices = [
        index
        for index, token in enumerate(tokens[2:], 2)
        if tokens[index - 1].token_type == TokenType.DOT
        and words[index - 2] not in qualifiers
        and words[index + 1 : index + 2] != ["("]
        and not token.text.islower()
    ]
    if field_indices and backend.dialect == "duckdb":
        schemas = filter(None, (schema, *map(backend.get_schema, query.tables)))
        types = [(name.lower(), dtype) for item in schemas for name, dtype in item.columns.items()]
        documents = {name for name, dtype in types if _CASE_SENSITIVE_TYPE.search(dtype)}
        structs = {name for name, dtype in types if dtype.startswith("STRUCT")} - documents
        if any(word in documents or _CASE_SENSITIVE_SOURCE.fullmatch(word) for word in words):
            for index in field_indices:
                words[index] = words[index] if words[index - 2] in structs else tokens[index].text
    return tuple(words)
