"""Creates the candidates that keep a ledger, and summarizes each ledger as (rule, flag count, sum of keys) rows."""

import json
import sqlite3
from contextlib import closing

from benchmarks.harness import Candidate
from benchmarks.processes import Command, build_program_command
from benchmarks.project_directory import ProjectDirectory, Rows
from benchmarks.sales import Rule


def configure_reference(project: ProjectDirectory, rules: list[Rule], postgres_url: str | None = None) -> None:
    """Write `rules` and `postgres_url` to the reference implementation's configuration file in `project`."""
    rule_configs = [
        {"id": index, **rule._asdict(), "table": f"bench.{rule.table}", "key": rule.key, "sql": rule.sql}
        for index, rule in enumerate(rules)
    ]
    project.write_file("reference.json", json.dumps({"url": postgres_url, "rules": rule_configs}, indent=1))


def build_reference_command(*arguments: str) -> Command:
    """Return the command that runs the reference implementation with `arguments`."""
    return build_program_command("reference_implementation", *arguments)


def create_etlcraft_candidate(project: ProjectDirectory, command: Command, cleared: bool = False) -> Candidate:
    """Return the candidate for `command` in `project`, whose result is its `cleared` flags, or else its open ones."""
    return Candidate(project, command, lambda *_: summarize_flags(project, cleared))


def create_reference_candidate(project: ProjectDirectory, *arguments: str, cleared: bool = False) -> Candidate:
    """Return the reference implementation with `arguments` in `project`, as `create_etlcraft_candidate` does."""
    command = build_reference_command(*arguments)
    return Candidate(project, command, lambda *_: _summarize_reference_flags(project, cleared))


def summarize_flags(project: ProjectDirectory, cleared: bool = False) -> Rows:
    """Summarize the `cleared` flags, or else the open ones, in etlcraft's ledger in `project`."""
    return project.query_warehouse(f"""
        SELECT rule, count(*), sum(key::BIGINT) FROM audit.flags
        WHERE (cleared_at IS NOT NULL) = {cleared} GROUP BY 1 ORDER BY 1
    """)


def _summarize_reference_flags(project: ProjectDirectory, cleared: bool) -> Rows:
    """Summarize the `cleared` flags, or else the open ones, in the reference implementation's ledger in `project`."""
    rules = json.loads(project.read_file("reference.json"))["rules"]
    query = "SELECT rule_id, count(*), sum(CAST(key AS INT)) FROM flags WHERE active = ? GROUP BY 1"
    with closing(sqlite3.connect(project.root / "ledger.db")) as ledger:
        rows = ledger.execute(query, ["N" if cleared else "Y"])
        return sorted((rules[rule_id]["name"], flag_count, key_sum) for rule_id, flag_count, key_sum in rows)
