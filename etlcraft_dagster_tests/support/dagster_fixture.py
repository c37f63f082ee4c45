"""Executes a project's Dagster definitions in this process."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import dagster as dg

from etlcraft_dagster import build_definitions
from etlcraft_dagster.orchestration.instance import open_instance
from etlcraft_dagster_tests.support.project import TERMINAL_ENV


class DagsterFixture:
    """Executes jobs of `project` on its Dagster `instance`, and reads the events that they record."""

    def __init__(self, project, instance):
        self.project = project
        self.instance = instance

    def build_definitions(self):
        """Return the definitions of the project's current files."""
        return build_definitions(self.project.root)

    def execute_job(self, name, **options):
        """Execute the job `name` and return its result, even if it fails. `options` go to `execute_in_process`."""
        job = self.build_definitions().resolve_job_def(name)
        return job.execute_in_process(instance=self.instance, raise_on_error=False, **options)

    def materialize_assets(self, *asset_keys, definitions=None, **options):
        """Materialize `asset_keys` (strings such as "shop/orders"; by default all) and return the result."""
        job = (definitions or self.build_definitions()).resolve_implicit_global_asset_job_def()
        selection = [dg.AssetKey.from_user_string(key) for key in asset_keys] or None
        return job.execute_in_process(
            instance=self.instance, raise_on_error=False, asset_selection=selection, **options
        )

    def get_runs(self):
        """Return all runs, oldest first."""
        return self.instance.get_runs(ascending=True)

    def get_event_data(self, event_type):
        """Return the payload of each `event_type` event of the latest run."""
        entries = self.instance.all_logs(self.get_runs()[-1].run_id, event_type)
        return [entry.dagster_event.event_specific_data for entry in entries]

    def get_check_evaluations(self):
        """Return the latest run's check evaluations by check name, or by partition for a wave."""
        evaluations = self.get_event_data(dg.DagsterEventType.ASSET_CHECK_EVALUATION)
        return {evaluation.partition or evaluation.check_name: evaluation for evaluation in evaluations}

    def get_materializations(self):
        """Return (asset_key, partition) for each materialization of the latest run."""
        events = self.get_event_data(dg.DagsterEventType.ASSET_MATERIALIZATION)
        return [(event.materialization.asset_key.to_user_string(), event.materialization.partition) for event in events]

    def get_asset_metadata(self, asset_key):
        """Return the metadata values of the latest materialization of `asset_key`."""
        event = self.instance.get_latest_materialization_event(dg.AssetKey.from_user_string(asset_key))
        return get_metadata_values(event.asset_materialization)


@contextmanager
def open_dagster_fixture(project):
    """Yield a `DagsterFixture` on the instance of `project`, which is created if it does not exist."""
    with (
        patch.dict(os.environ, TERMINAL_ENV, ETLCRAFT_PROJECT=str(project.root)),
        open_instance(project.load_config()) as instance,
    ):
        yield DagsterFixture(project, instance)


def get_metadata_values(event):
    """Return the metadata of a materialization or check evaluation as plain values. A table becomes a list of dicts."""
    return {
        name: [record.data for record in entry.records] if isinstance(entry, dg.TableMetadataValue) else entry.value
        for name, entry in event.metadata.items()
    }


def build_run_config(**options):
    """Return the run config that passes `options` to the `etlcraft` resource."""
    return {"resources": {"etlcraft": {"config": options}}}
