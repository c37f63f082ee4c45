"""Ties each Dagster run to the project that launched it, because several projects can share an instance."""

import os
from pathlib import Path

import dagster as dg

from etlcraft_dagster.config import Project
from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster.orchestration.instance import is_default_instance
from etlcraft_dagster.orchestration.translator import DagsterTranslator

PROJECT_TAG = "etlcraft/project"


def get_project_id(project: Project) -> str:
    """Return the path of the warehouse. Unlike the project directory, it stays the same across deployments."""
    return os.path.realpath(project.warehouse_path)


def build_run_tags(translator: DagsterTranslator) -> dict[str, str]:
    """Return the tags that identify the project of a run."""
    return {PROJECT_TAG: str(translator.project.root), _get_tag_name(translator): get_project_id(translator.project)}


def is_own_run(instance: dg.DagsterInstance, translator: DagsterTranslator, run: dg.DagsterRun) -> bool:
    """Return whether no other project launched `run`."""
    project, owner = translator.project, run.tags.get(_get_tag_name(translator))
    if owner in (None, get_project_id(project)):
        return True
    return is_default_instance(instance, project) and not Path(owner or "").exists()  # the project was moved


def claim_run(context: dg.OpExecutionContext, translator: DagsterTranslator) -> None:
    """Tag the run of `context`, or raise `DefinitionError` if it, or the run that it retries, is another project's."""
    instance, tag_name = context.instance, _get_tag_name(translator)
    for run in (context.run, get_root_run(context)):
        if not is_own_run(instance, translator, run):
            raise DefinitionError(
                f"This run was launched for {run.tags[tag_name]}, not for {get_project_id(translator.project)}.",
                hint="Start a new run, or re-execute this one from its own project.",
            )
    if tag_name not in context.run.tags:  # an asset selection, or a job of the host project
        instance.add_run_tags(context.run_id, {tag_name: get_project_id(translator.project)})


def get_root_run(context: dg.OpExecutionContext) -> dg.DagsterRun:
    """Return the first run of the retries and re-executions that led to the run of `context`."""
    run = context.run
    return (context.instance.get_run_by_id(run.root_run_id) if run.root_run_id else None) or run


def _get_tag_name(translator: DagsterTranslator) -> str:
    return f"etlcraft/{translator.add_prefix('warehouse')}"
