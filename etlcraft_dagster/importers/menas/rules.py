"""Translates a Menas dataset's conformance rules to rule definitions."""

import re
from typing import Any

from etlcraft_dagster.casting import infer_constant_type
from etlcraft_dagster.config.models.column_types import normalize_type_name
from etlcraft_dagster.config.models.conformance_rule import ConformanceRule, is_within_path
from etlcraft_dagster.config.yaml.reader import SourceMap
from etlcraft_dagster.config.yaml.validation_errors import parse_model
from etlcraft_dagster.config.yaml.writer import ExplicitValue
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.importers.menas.expressions import build_filter_sql
from etlcraft_dagster.importers.menas.models import Rule, Schema


def sanitize_directory_name(name: str) -> str:
    """Return `name` as one path segment, without characters that are special in a path or a glob."""
    return re.sub(r"[^\w ().+&-]|^\.|\.$", "_", name[:100])


def sanitize_mapping_name(name: str) -> str:
    """Return `name` as a mapping table name. It has no dot, which would denote a warehouse table."""
    return sanitize_directory_name(name).replace(".", "_")


class RuleTranslator:
    """Translates rules in order, and tracks the columns that they create, rename and drop."""

    def __init__(self, schema: Schema | None) -> None:
        self.warnings: list[str] = []
        self._has_schema = schema is not None
        self._schema_columns = {
            path.lower() for field in (schema.fields if schema else ()) for path in field.list_paths()
        }
        self._created_columns: set[str] = set()
        self._renamed: dict[str, str] = {}

    def translate_rules(self, rules: tuple[Rule, ...]) -> list[dict[str, Any]]:
        """Return the definitions of `rules`, and append a message to `warnings` for path that is skipped."""
        translated = []
        for rule in sorted(rules, key=lambda rule: rule.order):
            subject = f"rule {rule.order} ({rule.type_name.removesuffix('ConformanceRule')}, {rule.output_column})"
            try:
                fields = {**self._translate_rule(rule), "control_measure": rule.control_checkpoint or None}
                fields = {name: value for name, value in fields.items() if value is not None}
                config = parse_model(ConformanceRule, fields, SourceMap("after translation"))  # type: ignore[arg-type,var-annotated]
            except (DefinitionError, ValueError) as error:
                self.warnings.append(f"Skipped {subject}: {' '.join(str(error).split()).rstrip('.')}.")
                continue
            self._created_columns.update(name.lower() for name in config.output_columns)
            translated.append({name: ExplicitValue(value) if value == {} else value for name, value in fields.items()})
        return translated

    def _translate_rule(self, rule: Rule) -> dict[str, Any]:
        rule_type = rule.type_name.removesuffix("ConformanceRule")
        if rule_type == "Drop":
            return {"rule": "drop", "column": self._drop_column(rule.output_column)}
        if rule_type == "Mapping":
            return self._translate_mapping(rule)
        single_input = {"input": self._resolve_column(rule.input_column)}
        inputs = [self._resolve_column(name) for name in rule.input_columns]
        output = {"output": self._allocate_output(rule.output_column)}
        match rule_type:
            case "Casting":
                to = "decimal(10,0)" if rule.output_data_type.lower() == "decimal" else rule.output_data_type
                return {"rule": "casting", **single_input, **output, "to": normalize_type_name(to)}
            case "Coalesce":
                return {"rule": "coalesce", "inputs": inputs * 2 if len(inputs) == 1 else inputs, **output}
            case "Concatenation" if len(inputs) == 1:
                return {"rule": "casting", "input": inputs[0], **output, "to": "string"}
            case "Concatenation":
                return {"rule": "concatenation", "inputs": inputs, **output}
            case "FillNulls":
                return {"rule": "fill_nulls", **single_input, **output, "value": rule.value}
            case "Literal":
                inferred = infer_constant_type(rule.value or "")
                declared_type = None if inferred == "string" else inferred
                return {"rule": "literal", **output, "value": rule.value, "type": declared_type}
            case "Negation" | "Uppercase":
                return {"rule": rule_type.lower(), **single_input, **output}
            case "SingleColumn":
                return {"rule": "single_column", **single_input, **output, "alias": rule.input_column_alias}
            case "SparkSessionConf":
                return {"rule": "session_conf", "key": rule.spark_conf_key, **output}
        raise DefinitionError("Enceladus has no such rule")

    def _translate_mapping(self, rule: Rule) -> dict[str, Any]:
        join: dict[str, list[str]] = {}
        for mapping_column, source_column in rule.attribute_mappings.items():
            join.setdefault(self._resolve_column(source_column), []).append(mapping_column.replace("^", "."))
        outputs = {name.replace("^", "."): column for name, column in rule.additional_columns.items()}
        outputs[rule.output_column] = rule.target_attribute
        return {
            "rule": "mapping",
            "table": sanitize_mapping_name(rule.mapping_table),
            "version": rule.mapping_table_version,
            "join": {name: columns if len(columns) > 1 else columns[0] for name, columns in join.items()},
            "outputs": {self._allocate_output(name): column for name, column in outputs.items()},
            "null_safe": rule.is_null_safe or None,
            "filter": rule.mapping_table_filter and build_filter_sql(rule.mapping_table_filter),
            "table_filter": False if rule.override_mapping_table_own_filter else None,
        }

    def _resolve_column(self, name: str) -> str:
        """Return the column that holds the latest value of the Menas column `name`."""
        return next((new + name[len(old) :] for old, new in self._renamed.items() if is_within_path(name, old)), name)

    def _allocate_output(self, name: str) -> str:
        """Return an unused column name for the output `name`, and record it if it differs."""
        parent, dot, leaf = name.rpartition(".")
        output = requested = self._resolve_column(parent) + dot + leaf
        while output.lower() in self._schema_columns or output.lower() in self._created_columns:
            output += "_conformed"
        self._renamed.pop(name.lower(), None)
        if output != requested:
            self._renamed[name.lower()] = output
            self.warnings.append(f"No rule overwrites a column, so the new value of '{name}' is in '{output}'.")
        return output

    def _drop_column(self, name: str) -> str:
        name = self._resolve_column(name)
        is_known = name.lower() in self._schema_columns or any(
            is_within_path(name, path) for path in self._created_columns
        )
        if self._has_schema and not is_known:
            raise DefinitionError("the schema has no such column")
        self._schema_columns, self._created_columns = (
            {path for path in names if not is_within_path(path, name)}
            for names in (self._schema_columns, self._created_columns)
        )
        return name
