"""Models and reads the JSON files that Menas exports."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from etlcraft_dagster.errors import DefinitionError, Problem

_EXPORT_HINT = "Export it from Menas again."


class _ExportModel(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=to_camel, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _remove_nulls(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, dict):
            return raw_value
        return {name: value for name, value in raw_value.items() if value is not None}


class Filter(_ExportModel):
    type_name: str = Field(alias="_t")
    column_name: str = ""
    value: str = ""
    value_type: str = "string"
    input_filter: "Filter | None" = None
    filter_items: tuple["Filter", ...] = ()


class Rule(_ExportModel):
    """The fields of all eleven rule types. `ConformanceRule` validates which of them a type requires."""

    type_name: str = Field(alias="_t")
    order: int
    output_column: str
    control_checkpoint: bool = False
    input_column: str = ""
    input_columns: tuple[str, ...] = ()
    input_column_alias: str = ""
    output_data_type: str = ""
    value: str | None = None
    spark_conf_key: str = ""
    mapping_table: str = ""
    mapping_table_version: int = Field(default=1, ge=0, lt=2**31)
    attribute_mappings: dict[str, str] = Field(default_factory=dict)
    target_attribute: str = ""
    additional_columns: dict[str, str] = Field(default_factory=dict)
    is_null_safe: bool = False
    mapping_table_filter: Filter | None = None
    override_mapping_table_own_filter: bool = False


class _Item(_ExportModel):
    name: str = Field(min_length=1)
    description: str = ""
    hdfs_path: str = ""


class Dataset(_Item):
    schema_name: str = ""
    hdfs_publish_path: str = ""
    conformance: tuple[Rule, ...] = ()
    properties: dict[str, str] = Field(default_factory=dict)


class Default(_ExportModel):
    column_name: str
    value: str


class MappingTable(_Item):
    default_mapping_value: tuple[Default, ...] = ()
    filter: Filter | None = None


class SchemaField(_ExportModel):
    name: str
    element_type: str = ""
    children: tuple["SchemaField", ...] = ()

    def list_paths(self, parent: str = "") -> Iterator[str]:
        """Yield the dotted paths of this field and its descendants, each prefixed with `parent`."""
        yield parent + self.name
        inner = self
        while inner.element_type == "array" and inner.children:  # a nested array adds no path segment
            inner = inner.children[0]
        for child in inner.children:
            yield from child.list_paths(f"{parent}{self.name}.")


class Schema(_Item):
    fields: tuple[SchemaField, ...]


@dataclass
class Exports:
    """The exported items, by lowercase name."""

    datasets: dict[str, Dataset] = field(default_factory=dict)
    mapping_tables: dict[str, MappingTable] = field(default_factory=dict)
    schemas: dict[str, Schema] = field(default_factory=dict)
    skipped_files: list[Path] = field(default_factory=list)


def read_exports(directory: Path) -> Exports:
    """Return the exports in `directory` and its subdirectories, or raise a `DefinitionError` for all invalid files."""
    exports, problems = Exports(), []
    models_by_field: dict[str, tuple[type[_Item], dict[str, Any]]] = {
        "conformance": (Dataset, exports.datasets),
        "hdfsPublishPath": (Dataset, exports.datasets),
        "fields": (Schema, exports.schemas),
        "hdfsPath": (MappingTable, exports.mapping_tables),
        "defaultMappingValue": (MappingTable, exports.mapping_tables),
    }
    for file in sorted(directory.rglob("[!.]*.[jJ][sS][oO][nN]")):
        try:
            raw_item = _read_item(file)
            if not (discriminator := next((name for name in models_by_field if name in raw_item), None)):
                exports.skipped_files.append(file)
                continue
            model, items = models_by_field[discriminator]
            item = model.model_validate(raw_item)
            if items.setdefault(item.name.lower(), item) != item:
                problems.append(Problem(f"another export is also named '{item.name}'.", str(file), "Keep only one."))
        except ValidationError as error:
            for details in error.errors():
                field_path = ".".join(map(str, details["loc"][:10]))
                problems.append(Problem(f"item.{field_path}: {details['msg']}.", str(file), _EXPORT_HINT))
        except OSError as error:
            problems.append(Problem(f"cannot be read: {error.strerror}.", str(file)))
        except (ValueError, RecursionError) as error:
            problems.append(Problem("this is not valid JSON.", f"{file}:{getattr(error, 'lineno', 1)}", _EXPORT_HINT))
    if problems:
        raise DefinitionError(*problems)
    if not exports.datasets and not exports.mapping_tables:
        hint = "Pass the directory that holds Menas's JSON files."
        raise DefinitionError(f"{directory} has no exported dataset or mapping table.", hint=hint)
    return exports


def _read_item(file: Path) -> dict[str, Any]:
    document = json.loads(file.read_bytes())
    json.dumps(document, ensure_ascii=False).encode()  # rejects a lone surrogate, which UTF-8 cannot encode
    item = document.get("item") if isinstance(document, dict) else None
    return item if isinstance(item, dict) else {}
