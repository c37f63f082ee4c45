"""Models the parts of dbt's manifest.json that the importer reads."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import AliasPath, BaseModel, Field, ValidationError, model_validator

from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.sql.identifiers import TableName

_SOURCE_CALL = re.compile(r"""source\(\s*['"](.+?)['"]\s*,\s*['"](.+?)['"]""")


class _ManifestModel(BaseModel):
    """Ignores unknown fields, and treats a null as omitted."""

    @model_validator(mode="before")
    @classmethod
    def _remove_nulls(cls, fields: Any) -> Any:
        return {name: item for name, item in fields.items() if item is not None} if isinstance(fields, dict) else fields


class NodeConfig(_ManifestModel):
    enabled: bool = True
    materialized: str | None = None
    custom_schema: str | None = Field(default=None, alias="schema")
    meta: dict[str, Any] | None = None
    severity: str = "error"
    where: str | None = None
    limit: int | None = None
    fail_calc: str = "count(*)"
    warn_if: str = "!= 0"
    error_if: str = "!= 0"

    @property
    def is_warning(self) -> bool:
        return self.severity.lower() == "warn"

    @property
    def failure_condition(self) -> str:
        return self.warn_if if self.is_warning else self.error_if

    @property
    def counts_rows(self) -> bool:
        return self.fail_calc.replace(" ", "").lower() == "count(*)"

    @property
    def max_failures(self) -> int | None:
        """The greatest row count that passes, or None if `failure_condition` is not an upper limit on it."""
        match = re.fullmatch(r"(?:!=|<>)0|>([0-9]{1,18})|>=([1-9][0-9]{0,17})", self.failure_condition.replace(" ", ""))
        return (int(match[2]) - 1 if match[2] else int(match[1] or 0)) if match and self.counts_rows else None


class GenericTest(_ManifestModel):
    name: str
    namespace: str | None = None
    arguments: dict[str, Any] = Field(default={}, validation_alias=AliasPath("kwargs"))

    @property
    def qualified_name(self) -> str:
        return self.name if self.namespace in (None, "dbt") else f"{self.namespace}.{self.name}"


class Dependencies(_ManifestModel):
    nodes: list[str] = []


class Node(_ManifestModel):
    """A model, seed, snapshot, source or test."""

    name: str
    resource_type: str
    description: str | None = None
    database: str | None = None
    schema_name: str | None = Field(default=None, alias="schema")
    alias: str | None = None
    identifier: str | None = None
    source_name: str | None = None
    relation_name: str | None = None
    version: str | float | None = None
    columns: dict[str, Any] = {}
    meta: dict[str, Any] = {}
    freshness: dict[str, Any] | None = None
    config: NodeConfig = NodeConfig()
    depends_on: Dependencies = Dependencies()
    attached_node: str | None = None
    test_metadata: GenericTest | None = None
    compiled_code: str | None = None

    @cached_property
    def table_name(self) -> TableName:
        return TableName(self.schema_name or "main", self.identifier or self.alias or self.name)

    @property
    def is_ephemeral(self) -> bool:
        return self.config.materialized == "ephemeral"

    @property
    def is_file(self) -> bool:
        """Whether dbt-duckdb reads this source from an `external_location`."""
        return bool(self.source_name) and "'" in (self.relation_name or "")

    @property
    def asset_key(self) -> str:
        """The key that dagster-dbt's default translator gives this node."""
        match (self.config.meta or self.meta).get("dagster"):
            case {"asset_key": str(key)} if key:
                return key
            case {"asset_key": list(parts)} if parts:
                return "/".join(map(str, parts))
        if self.version and self.alias:
            return self.alias
        return "/".join(filter(None, (self.source_name or self.config.custom_schema, self.name)))


class Metadata(_ManifestModel):
    project_name: str | None = None
    adapter_type: str | None = None


class Manifest(_ManifestModel):
    metadata: Metadata = Metadata()
    nodes: dict[str, Node]
    sources: dict[str, Node] = {}
    macros: dict[str, Any] = {}
    unit_tests: dict[str, Any] = {}

    @cached_property
    def relations(self) -> dict[str, Node]:
        """The nodes that a test can read, by unique id."""
        nodes = self.nodes | self.sources
        return {
            key: node for key, node in nodes.items() if node.resource_type in ("model", "seed", "snapshot", "source")
        }

    @cached_property
    def overridden_macros(self) -> set[str]:
        """The macros of the packages other than dbt, its adapter and dbt-utils, without their dispatch prefix."""
        standard_packages = ("dbt", "dbt_utils", f"dbt_{self.metadata.adapter_type}")
        ids = (unique_id.split(".") for unique_id in self.macros)
        return {parts[-1].rpartition("__")[2] for parts in ids if parts[1:] and parts[1] not in standard_packages}

    def list_parents(self, node: Node) -> list[Node]:
        return [self.relations[key] for key in node.depends_on.nodes if key in self.relations]

    def list_inputs(self, *nodes: Node) -> Iterator[Node]:
        """Yield `nodes`, with the inputs of each ephemeral model instead of that model."""
        for node in nodes:
            yield from self.list_inputs(*self.list_parents(node)) if node.is_ephemeral else (node,)

    def find_tested_node(self, test: Node) -> Node | None:
        """Return the node that `test` is declared on, or the first one that a singular test reads."""
        if test.attached_node:
            return self.relations.get(test.attached_node)
        parents = self.list_parents(test)
        if test.test_metadata and (call := _SOURCE_CALL.search(str(test.test_metadata.arguments.get("model")))):
            parents = [node for node in parents if (node.source_name, node.name) == call.groups()]
        return next(iter(parents), None)


def read_manifest(path: Path) -> Manifest:
    """Parse the file `path`, or raise `DefinitionError` if it is not a dbt manifest."""
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        reason = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
        hint = "Run `dbt compile`, and pass target/manifest.json."
        raise DefinitionError(f"it is not a dbt manifest ({reason}).", location=str(path), hint=hint) from None
