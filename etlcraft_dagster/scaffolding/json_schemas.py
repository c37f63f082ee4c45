"""Generates the JSON Schemas with which editors complete and validate a project's YAML."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from etlcraft_dagster.config import Settings, Table
from etlcraft_dagster.config.project import SETTINGS_FILE

_SETTINGS_SCHEMA = ".schemas/etlcraft.json"
_TABLE_SCHEMA = ".schemas/table.json"
_VARIABLE_REFERENCE = {"type": "string", "pattern": r"\$\{"}


def build_missing_schemas(root: Path) -> dict[str, str]:
    """Return the content, by path, of each schema that the project in `root` lacks."""
    models: dict[str, type[BaseModel]] = {_SETTINGS_SCHEMA: Settings, _TABLE_SCHEMA: Table}
    return {
        path: json.dumps(model.model_json_schema(schema_generator=_SchemaGenerator), indent=2) + "\n"
        for path, model in models.items()
        if not (root / path).exists()
    }


def add_schema_reference(path: str, content: str) -> str:
    """Return `content` below a comment that references the schema for `path`, if there is one."""
    if path != SETTINGS_FILE and not (path.startswith("tables/") and path.endswith(".yaml")):
        return content
    schema = _SETTINGS_SCHEMA if path == SETTINGS_FILE else "../" * path.count("/") + _TABLE_SCHEMA
    return f"# yaml-language-server: $schema={schema}\n{content}"


class _SchemaGenerator(GenerateJsonSchema):
    """Accepts what the YAML loader accepts: `5` or `true` as a string, and `${NAME}` as a number."""

    def generate(self, schema: Any, mode: Any = "validation") -> JsonSchemaValue:
        return {"$schema": self.schema_dialect, **super().generate(schema, mode)}

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": ["string", "number", "boolean"]}

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [super().int_schema(schema), dict(_VARIABLE_REFERENCE)]}

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [super().float_schema(schema), dict(_VARIABLE_REFERENCE)]}

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().default_schema(schema)
        if json_schema.get("writeOnly"):
            json_schema.pop("default", None)  # a secret's default would be shown as asterisks
        return json_schema

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
