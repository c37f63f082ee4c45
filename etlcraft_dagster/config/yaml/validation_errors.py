"""Validates raw YAML values against a model, and converts pydantic's errors to problems at `file:line`."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from etlcraft_dagster.config.yaml.reader import FieldPath, SourceMap
from etlcraft_dagster.errors import DefinitionError, Problem, raise_without_context, suggest_name

_EXPECTED_BY_ERROR_TYPE = {
    **dict.fromkeys(("model_type", "model_attributes_type", "dict_type"), "a mapping, as in 'name: value'"),
    **dict.fromkeys(("tuple_type", "list_type"), "a list, with '- ' before each item"),
    "string_type": "a string; quote it if it starts with '{' or '['",
    "string_too_short": "a non-empty string",
    "int_parsing": "an integer",
    "float_parsing": "a number",
    "bool_parsing": "true or false",
}

_get_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def parse_model[Parsed](model_type: type[Parsed], raw_value: Any, source_map: SourceMap) -> Parsed:
    """Return `raw_value` as a `model_type`. Errors omit pydantic's copy of the input, which may hold a secret."""
    try:
        return cast(Parsed, _get_adapter(model_type).validate_python(raw_value))
    except ValidationError as error:
        problems = dict.fromkeys(_build_problem(details, raw_value, source_map) for details in error.errors())
        raise_without_context(DefinitionError(*problems))


def _build_problem(error: ErrorDetails, raw_value: Any, source_map: SourceMap) -> Problem:
    path = _remove_union_tags(error["loc"], raw_value)
    subject = next((f"'{step}'" for step in reversed(path) if isinstance(step, str)), "the definition")
    context, hint = error.get("ctx", {}), ""
    match error["type"]:
        case "field_problem":
            message = error["msg"]
        case "missing":
            message, hint = f"'{error['loc'][-1]}' is missing.", "Add it."
        case "union_tag_not_found":
            message = "each conformance rule needs a 'rule' field, as in '{rule: uppercase, input: a, output: b}'."
        case "union_tag_invalid":
            rule_names = context["expected_tags"].replace("'", "").split(", ")
            message, hint = f"unknown rule '{context['tag']}'.", suggest_name(context["tag"], rule_names)
        case "value_error":
            message = f"{subject}: {context['error']}"
        case error_type if error_type in _EXPECTED_BY_ERROR_TYPE:
            message = f"{subject} must be {_EXPECTED_BY_ERROR_TYPE[error_type]}."
        case _:
            message = f"{subject}: {error['msg']}."
    return Problem(message, source_map.get_location(*path), hint)


def _remove_union_tags(path: FieldPath, raw_value: Any) -> FieldPath:
    """Return `path` without the steps that are not in `raw_value`, which pydantic adds for the members of a union."""
    steps: list[str | int] = []
    for step in path:
        if step in raw_value if isinstance(raw_value, dict) else isinstance(raw_value, list) and isinstance(step, int):
            steps.append(step)
            raw_value = raw_value[step]
    return tuple(steps)
