"""The model of `etlcraft.yaml`."""

import os
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SecretStr

from etlcraft_dagster.config.models.base import Model, Name, Names, build_choice_validator
from etlcraft_dagster.config.models.business_rule import RuleType
from etlcraft_dagster.config.yaml.reader import FieldPath, SourceMap
from etlcraft_dagster.errors import Problem, suggest_name

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class AlertTarget(Model):
    """A webhook, and the alerts that it receives."""

    webhook: SecretStr
    """A URL that accepts a JSON message, such as a Slack incoming webhook."""
    owners: Names = ()
    """Send only the alerts of tables and rules that have one of these owners."""
    types: Annotated[
        tuple[Annotated[RuleType, build_choice_validator(RuleType)], ...],
        BeforeValidator(_wrap_in_list, json_schema_input_type=RuleType | list[RuleType]),
    ] = ()
    """Send only the alerts of rules that have one of these types."""


class PublishTarget(Model):
    """A copy of the tables' clean rows and of `audit.flags`, which is updated when a run ends."""

    path: Name | None = None
    """A DuckDB file."""
    connection: Name | None = None
    """The name of a PostgreSQL connection."""
    tables: Names | None = None
    """The tables to publish. The default is all loaded tables."""

    @property
    def name(self) -> str:
        return self.path or self.connection or ""

    def find_conflicts(self) -> dict[FieldPath, str]:
        return {(): "give either 'path' or 'connection'."} if bool(self.path) == bool(self.connection) else {}


class Spark(Model):
    """Where tables with `engine: spark` run."""

    master: str | None = None
    """A Spark master URL. Without it and `remote`, Spark runs on this machine."""
    remote: SecretStr | None = None
    """A Spark Connect URL."""
    conf: dict[str, SecretStr] = Field(default_factory=dict)
    """Settings for the Spark session."""
    path: Name = "spark"
    """The directory for the tables' Parquet files. Spark's workers must reach it under the same path."""

    def find_conflicts(self) -> dict[FieldPath, str]:
        return {("remote",): "give 'master' or 'remote', not both."} if self.master and self.remote else {}


class Settings(Model):
    """A project's settings. `${NAME}` and `${NAME:-default}` read the environment."""

    warehouse: Name = "warehouse.duckdb"
    """The DuckDB file."""
    engine_db: SecretStr = SecretStr("sqlite:///engine.db")
    """The SQLAlchemy URL of the Engine DB: SQLite or PostgreSQL."""
    landing: Name = "."
    """The root of every table's `files`: a directory, or s3://bucket/prefix."""
    max_parallel_tasks: int = Field(default=8, ge=1)
    """The maximum number of rules in a wave that run concurrently."""
    lock_timeout: float = Field(default=300, ge=0, le=1e6)
    """Seconds that a step waits for the warehouse."""
    rule_timeout: float = Field(default=3600, gt=0, le=1e6)
    """Seconds after which a rule is cancelled with the status FAILED."""
    conf: dict[str, str] = Field(default_factory=dict)
    """Values for `session_conf` rules."""
    connections: dict[str, SecretStr] = Field(default_factory=dict)
    """Other databases, as name: SQLAlchemy URL."""
    alerts: Annotated[
        tuple[AlertTarget, ...], BeforeValidator(_wrap_in_list, json_schema_input_type=AlertTarget | list[AlertTarget])
    ] = ()
    """Where to send notifications of flags, conformance errors and failures: one webhook, or a list of them."""
    publish: tuple[PublishTarget, ...] = ()
    """The DuckDB files and PostgreSQL databases that get the rows that passed their rules."""
    publish_flags: Name | None = None
    """The connection that gets a copy of the ledger after each task."""
    spark: Spark = Field(default_factory=Spark)
    """Where tables with `engine: spark` run."""
    schedule: Name | None = None
    """A cron expression, in UTC, on which Dagster runs the pipeline."""

    def find_conflicts(self) -> dict[FieldPath, str]:
        if any("://" in name for name in self.connections):
            return {("connections",): "write each connection as 'name: URL', with a space after the colon."}
        if self.publish_flags and self.publish_flags not in self.connections:
            return {("publish_flags",): self.describe_unknown_connection(self.publish_flags)}
        return {}

    def describe_unknown_connection(self, name: str) -> str:
        """Return the error message for the connection `name`, without quoting a URL, which may hold a password."""
        if "://" in name:
            return "give a connection's name here, and put its URL under 'connections' in etlcraft.yaml."
        return f"'connections' in etlcraft.yaml has no '{name}'. {suggest_name(name, self.connections)}"


def expand_variables(raw_value: Any, source_map: SourceMap, problems: list[Problem], path: FieldPath = ()) -> Any:
    """Return `raw_value` with each `${NAME}` replaced. Append a problem to `problems` for each unset variable."""

    def get_variable(match: re.Match[str]) -> str:
        name, default = match.groups()
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            hint = f"Set it, or give a default as ${{{name}:-default}}."
            problems.append(
                Problem(f"the environment variable {name} is not set.", source_map.get_location(*path), hint)
            )
        return os.environ.get(name, match[0])

    if isinstance(raw_value, dict):
        return {name: expand_variables(item, source_map, problems, (*path, name)) for name, item in raw_value.items()}
    if isinstance(raw_value, list):
        return [expand_variables(item, source_map, problems, (*path, index)) for index, item in enumerate(raw_value)]
    if isinstance(raw_value, str) and "${" in raw_value:
        return _VARIABLE.sub(get_variable, raw_value)
    return raw_value
