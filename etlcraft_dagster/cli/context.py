"""Opens a project's rules and warehouse for the read-only commands."""

from collections.abc import Iterator
from contextlib import contextmanager

from etlcraft_dagster import warehouse
from etlcraft_dagster.audit.flags import RuleId
from etlcraft_dagster.business_rules.compiler.rule_compiler import RuleCompiler
from etlcraft_dagster.cli.console import print_notice
from etlcraft_dagster.config import load_project
from etlcraft_dagster.engine_db import EngineDb


@contextmanager
def open_read_only_compiler() -> Iterator[tuple[RuleCompiler, set[RuleId]]]:
    """Yield a compiler for the rules of the YAML files and the Engine DB, and the Engine DB's deactivated rules."""
    project = load_project()
    with EngineDb(project) as engine_db:
        project, deactivated = engine_db.load_effective_project(project), engine_db.get_deactivated_rules()
    with (
        warehouse.connect(project, read_only=True, on_wait=print_notice) as connection,
        RuleCompiler(project, connection) as compiler,
    ):
        yield compiler, deactivated
