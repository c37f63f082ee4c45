"""The base class and the field types that all YAML models share."""

import ast
import inspect
import re
from collections.abc import Iterator
from datetime import timedelta
from enum import Enum, auto
from itertools import pairwise
from typing import Annotated, Any, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from etlcraft_dagster.config.yaml.reader import FieldPath, NullWord
from etlcraft_dagster.errors import suggest_name

_DURATION = re.compile(r"([0-9]{1,8}) ?([smhd])")
_DURATION_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


class DefinitionOrigin(Enum):
    """Where a table or a rule is defined."""

    YAML = auto()
    ENGINE_DB = auto()


class Model(BaseModel):
    """An immutable definition. A null field counts as omitted."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="wrap")
    @classmethod
    def _validate_fields(cls, raw_value: Any, validate: Any) -> Any:
        if not isinstance(raw_value, dict):
            return validate(raw_value)
        names = [field.alias or name for name, field in cls.model_fields.items()]
        unknown: dict[FieldPath, str] = {
            (name,): _describe_unknown_field(str(name), names) for name in raw_value if name not in names
        }
        provided = {name: value for name, value in raw_value.items() if name in names and not _is_omitted(name, value)}
        try:
            model = validate(provided)
        except ValidationError as error:
            raise _build_validation_error(unknown, error) from None
        if messages := unknown or model.find_conflicts():  # a misspelled field would cause misleading conflicts
            raise _build_validation_error(messages)
        return model

    def find_conflicts(self) -> dict[FieldPath, str]:
        """Return a message for each invalid combination of fields, keyed by the path at which to report it."""
        return {}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Add field docstrings as descriptions. `use_attribute_docstrings` would parse the source at every start."""
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema)["properties"]
        for base in reversed(cls.__mro__[: cls.__mro__.index(Model)]):
            for name, description in _read_field_docstrings(base):
                properties[cls.model_fields[name].alias or name]["description"] = description
        return schema


def _read_field_docstrings(model: type) -> Iterator[tuple[str, str]]:
    for statements in pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(model)).body[0])):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(docstring))):
                yield name, inspect.cleandoc(docstring)


def _describe_unknown_field(name: str, known_names: list[str]) -> str:
    field, colon, _ = name.partition(":")  # the rest is the intended value, which may be a secret
    return f"put a space after '{field}:'." if colon else f"unknown field '{name}'. {suggest_name(name, known_names)}"


def _is_omitted(name: str, value: Any) -> bool:
    # A conformance rule's `value` is verbatim, so `null` is a string there and only a blank omits it.
    return isinstance(value, NullWord) and (name != "value" or not value)


def _build_validation_error(messages: dict[FieldPath, str], previous: ValidationError | None = None) -> ValidationError:
    """Return an error with `messages`, followed by the errors of `previous`."""

    def build_details(error_type: Any, path: FieldPath, message: str, **context: Any) -> InitErrorDetails:
        error = PydanticCustomError(error_type, "{text}", {**context, "text": message})
        return InitErrorDetails(type=error, loc=path, input=None)

    details = [build_details("field_problem", path, message) for path, message in messages.items()]
    for error in previous.errors() if previous else ():
        details.append(build_details(error["type"], error["loc"], error["msg"], **error.get("ctx", {})))
    return ValidationError.from_exception_data("definition", details)


def build_choice_validator(choices: Any) -> BeforeValidator:
    """Return a validator that matches the `Literal` type `choices` ignoring case, or suggests the closest value."""
    by_lowercase = {choice.lower(): choice for choice in get_args(choices)}

    def match_choice(value: Any) -> str:
        if str(value).lower() not in by_lowercase:
            raise ValueError(f"'{value}' is not known. {suggest_name(str(value), by_lowercase.values())}")
        return str(by_lowercase[str(value).lower()])

    return BeforeValidator(match_choice)


def parse_duration(value: str) -> timedelta | None:
    """Return a `value` such as `26h` as a `timedelta`, or None if it is not a duration."""
    match = _DURATION.fullmatch(value)
    return timedelta(**{_DURATION_UNITS[match[2]]: int(match[1])}) if match else None


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _convert_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _convert_nulls(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_convert_nulls(item) for item in value]
    return None if isinstance(value, NullWord) else value


Name = Annotated[str, Field(min_length=1)]
Strings = Annotated[tuple[str, ...], BeforeValidator(_wrap_in_list, json_schema_input_type=str | list[str])]
Names = Annotated[tuple[Name, ...], BeforeValidator(_wrap_in_list, json_schema_input_type=str | list[str])]
Cell = Annotated[Any, BeforeValidator(_convert_nulls)]
"""A value in a row: a string, None, or lists and dicts of those."""
