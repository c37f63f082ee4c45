"""A project's YAML files as immutable, validated models."""

from etlcraft_dagster.config.loader import find_project, load_project
from etlcraft_dagster.config.models.base import DefinitionOrigin
from etlcraft_dagster.config.models.business_rule import RuleConfig
from etlcraft_dagster.config.models.settings import Settings
from etlcraft_dagster.config.models.source import Column, Source
from etlcraft_dagster.config.models.table import Table
from etlcraft_dagster.config.project import Project

__all__ = [
    "Column",
    "DefinitionOrigin",
    "Project",
    "RuleConfig",
    "Settings",
    "Source",
    "Table",
    "find_project",
    "load_project",
]
