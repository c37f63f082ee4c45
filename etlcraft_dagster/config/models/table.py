"""The model of a file under `tables/`."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PrivateAttr

from etlcraft_dagster.config.audit_columns import AUDIT_COLUMNS, AUDIT_SCHEMA, LOAD_COLUMNS
from etlcraft_dagster.config.dagster_names import build_dagster_identifier
from etlcraft_dagster.config.models.base import DefinitionOrigin, Model, Name, Names, build_choice_validator
from etlcraft_dagster.config.models.business_rule import RuleConfig
from etlcraft_dagster.config.models.conformance_rule import ConformanceRule, Control
from etlcraft_dagster.config.models.rule_forms import QualifiedName
from etlcraft_dagster.config.models.source import Source
from etlcraft_dagster.config.yaml.reader import FieldPath, SourceMap

LoadMode = Literal["overwrite", "append", "scd1", "scd2"]
MissingKeys = Literal["keep", "close"]
Casts = Literal["strict", "spark"]
Engine = Literal["duckdb", "spark"]

_RESERVED_SCHEMAS = {AUDIT_SCHEMA, "information_schema", "pg_catalog", "temp", "system"}
_MERGE_FIELDS = ("order_by", "missing_keys", "max_missing_keys")
_LOADING_FIELDS = ("load", *_MERGE_FIELDS, "conformance", "casts", "controls", "engine")


def _parse_key_limit(raw_value: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}|([0-9]{1,2}(\.[0-9]+)?|100)%", limit := raw_value.replace(" ", "")):
        raise ValueError("it must be a count of keys, such as 1000, or a percentage, such as 50%.")
    return limit


class Table(Model):
    """A warehouse table: its source, load mode, conformance rules and business rules."""

    name: QualifiedName = Field(alias="table")
    """schema.table"""
    description: str | None = None
    """Shown on the table's asset."""
    key: Names = ()
    """The column, or columns, that identify a row."""
    source: Source
    """Where its rows come from."""
    load: Annotated[LoadMode, build_choice_validator(LoadMode)] = "overwrite"
    """How new rows are written to the table."""
    order_by: Name | None = None
    """For scd1 and scd2: the column whose greatest value marks a key's newest row."""
    missing_keys: Annotated[MissingKeys, build_choice_validator(MissingKeys)] = "keep"
    """For scd1 and scd2: `close` treats each input file or query result as the full set of keys."""
    max_missing_keys: Annotated[str, AfterValidator(_parse_key_limit)] = "50%"
    """For `missing_keys: close`: the count or percentage of 100 or more current keys that one input may remove."""
    conformance: tuple[ConformanceRule, ...] = ()
    """The rules that enrich each row, in order."""
    casts: Annotated[Casts, build_choice_validator(Casts)] = "strict"
    """`spark` allows Spark's wider, rounding casts."""
    controls: tuple[Control, ...] = ()
    """Totals that conformance must not change."""
    rules: tuple[RuleConfig, ...] = ()
    """The business rules that are evaluated on the table."""
    evidence: bool = True
    """Whether a flag stores samples of the values that violate its rule."""
    task: Name | None = None
    """Tables that name the same task share their waves."""
    engine: Annotated[Engine, build_choice_validator(Engine)] = "duckdb"
    """Where the table is read, conformed and evaluated."""
    asset_key: Names = ()
    """For an external table: the existing Dagster asset that gets its checks, as a/b or a list."""
    group: Name | None = None
    """The asset's group in Dagster."""
    owners: Names = ()
    """The asset's owners in Dagster: e-mail addresses, or team:NAME."""
    tags: dict[str, str] = Field(default_factory=dict)
    """The asset's tags in Dagster."""

    _source_map: SourceMap = PrivateAttr(default_factory=lambda: SourceMap("the table's definition"))
    _origin: DefinitionOrigin = PrivateAttr(default=DefinitionOrigin.YAML)

    @property
    def origin(self) -> DefinitionOrigin:
        return self._origin

    @property
    def audit_columns(self) -> tuple[str, ...]:
        """The names of the columns that a load may add to this table."""
        return AUDIT_COLUMNS if self.keeps_history else LOAD_COLUMNS

    @property
    def id(self) -> str:
        return self.name.id

    @property
    def is_overwritten(self) -> bool:
        return self.load == "overwrite" and not self.source.external

    @property
    def is_appended(self) -> bool:
        return self.load == "append"

    @property
    def keeps_history(self) -> bool:
        return self.load == "scd2"

    @property
    def is_merged(self) -> bool:
        return self.load in ("scd1", "scd2")

    @property
    def task_name(self) -> str:
        return self.task.lower() if self.task else self.id

    @property
    def active_rules(self) -> tuple[RuleConfig, ...]:
        return tuple(rule for rule in self.rules if rule.active)

    @property
    def yaml_rules(self) -> tuple[RuleConfig, ...]:
        return tuple(rule for rule in self.rules if rule.origin is DefinitionOrigin.YAML)

    @property
    def definition_file(self) -> str:
        return self._source_map.file

    def get_rule_key(self, rule: RuleConfig) -> tuple[str, ...]:
        return rule.key or self.key

    @property
    def all_owners(self) -> set[str]:
        """The owners of this table and of its rules."""
        return set(self.owners).union(*(rule.owners for rule in self.rules))

    def get_rule_owners(self, rule: RuleConfig) -> tuple[str, ...]:
        return rule.owners or self.owners

    def get_location(self, *path: str | int) -> str:
        """Return `file:line` of the field at `path`, as in `get_location("conformance", 2, "input")`."""
        return self._source_map.get_location(*path)

    def replace_origin(self, source_map: SourceMap, origin: DefinitionOrigin = DefinitionOrigin.YAML) -> "Table":
        """Return a copy of this table that is defined in `origin`, at the lines of `source_map`."""
        table = self.model_copy()
        table._source_map, table._origin = source_map, origin
        return table

    def find_conflicts(self) -> dict[FieldPath, str]:
        return dict([*self._find_load_conflicts(), *self._find_rule_conflicts()])

    def _find_load_conflicts(self) -> Iterator[tuple[FieldPath, str]]:
        source, provided = self.source, self.model_fields_set
        if source.external:
            for field in provided.intersection(_LOADING_FIELDS):
                yield (field,), f"an external table is never loaded, so '{field}' does not apply. Remove it."
            return
        if self.name.schema.lower() in _RESERVED_SCHEMAS:
            yield ("table",), f"the schema '{self.name.schema}' is reserved. Choose another."
        if self.asset_key:
            yield ("asset_key",), "'asset_key' names an asset that exists already, so it needs 'external: true'."
        if self.is_merged and not self.key:
            yield ("load",), f"{self.load} matches rows by their key. Add 'key'."
        for field in () if self.is_merged else provided.intersection(_MERGE_FIELDS):
            yield (field,), f"'{field}' applies only to scd1 and scd2. Remove it, or change 'load'."
        if source.sql and self.load == "append" and not source.cursor:
            yield ("load",), "append would add the query's rows again on each run. Add 'cursor' to the source."
        if source.cursor and (self.load == "overwrite" or self.missing_keys == "close"):
            mode = "overwrite" if self.load == "overwrite" else "missing_keys: close"
            yield ("source", "cursor"), f"'cursor' fetches only new rows, so '{mode}' would lose the rest. Remove one."
        if self.engine == "spark" and (self.is_merged or not source.files):
            yield ("engine",), "Spark loads only 'files', with overwrite or append. Remove 'engine'."

    def _find_rule_conflicts(self) -> Iterator[tuple[FieldPath, str]]:
        names = {rule.name for rule in self.rules}
        checks = {"errcol": "the check of conformance errors"}
        for index, rule in enumerate(self.rules):
            check = build_dagster_identifier(rule.name.lower())
            if check in checks:
                yield ("rules", index, "name"), f"rule '{rule.name}' clashes with {checks[check]}. Rename it."
            checks[check] = f"rule '{rule.name}'"
            if rule.is_per_file and not self.source.files:
                yield ("rules", index, rule.form, "per"), "'per: file' needs a source of 'files'. Remove it."
            elif rule.is_per_file and self.is_merged and (rule.metric or rule.where):
                message = f"{self.load} does not keep each file's rows, so 'per: file' needs a plain 'row_count'."
                yield ("rules", index, rule.form, "per"), message
            if rule.freshness and not rule.freshness.column and self.source.external:
                yield ("rules", index, "freshness"), "an external table is never loaded. Add 'column' to 'freshness'."
            if not self.get_rule_key(rule) and not rule.is_table_level:
                yield ("rules", index), f"rule '{rule.name}' has no key to flag. Add 'key' to the table or the rule."
            if rule.renamed_from in names:
                yield ("rules", index, "renamed_from"), f"the name '{rule.renamed_from}' is still in use. Remove one."
            if rule.renamed_from:
                names.add(rule.renamed_from)
