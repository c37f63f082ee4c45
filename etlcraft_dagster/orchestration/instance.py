"""Opens the Dagster instance, and fails the runs in it whose process has exited."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import dagster as dg
from filelock import FileLock, Timeout
from sqlalchemy.exc import DBAPIError
from yaml import YAMLError

from etlcraft_dagster.atomic_files import write_atomically
from etlcraft_dagster.config import Project
from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.orchestration.private_api import free_pool_slots

INSTANCE_DIRECTORY = ".dagster"
DEFINITIONS_MODULE = "etlcraft_dagster.definitions"

_SETTINGS_TEMPLATE = Path(__file__).with_name("dagster.yaml")


@contextmanager
def open_instance(project: Project) -> Iterator[dg.DagsterInstance]:
    """Yield the instance at `DAGSTER_HOME`. If that variable is not set, set it to the instance of `project`."""
    default_directory = (project.root / INSTANCE_DIRECTORY).resolve()
    directory = Path(os.environ.get("DAGSTER_HOME") or default_directory).expanduser().resolve()
    try:
        with _link_to_safe_path(directory) as safe_path:
            os.environ |= {"DAGSTER_HOME": str(safe_path), "DAGSTER_DISABLE_TELEMETRY": "1"}
            with FileLock(directory / "etlcraft.lock"):  # concurrent creation of Dagster's storages is a race
                if directory == default_directory and not (directory / _SETTINGS_TEMPLATE.name).exists():
                    with write_atomically(directory / _SETTINGS_TEMPLATE.name) as temporary_path:
                        shutil.copyfile(_SETTINGS_TEMPLATE, temporary_path)
                instance = dg.DagsterInstance.from_config(str(safe_path))
            with instance:
                yield instance
    except (OSError, DBAPIError, dg.DagsterInvalidConfigError, YAMLError) as error:
        raise EtlcraftError(
            f"The Dagster instance in {directory} cannot be used: {getattr(error, 'orig', error)}.",
            hint="Check its disk and its dagster.yaml, or move the directory, which loses only Dagster's history.",
        ) from None


@contextmanager
def _link_to_safe_path(directory: Path) -> Iterator[Path]:
    """Yield `directory`, or a symlink to it if it has characters that Dagster would parse as glob or URL syntax."""
    if set(str(directory)).isdisjoint("[*?%"):
        yield directory
        return
    with TemporaryDirectory(prefix="etlcraft-") as link_directory:
        Path(link_directory, "instance").symlink_to(directory, target_is_directory=True)
        yield Path(link_directory, "instance")


def is_default_instance(instance: dg.DagsterInstance, project: Project) -> bool:
    """Return whether `instance` is the one in the directory of `project`, which moves with the project."""
    return Path(instance.root_directory).resolve() == project.root / INSTANCE_DIRECTORY


def get_state_directory(instance: dg.DagsterInstance, name: str) -> Path:
    """Return the subdirectory `name` for etlcraft's own files in `instance`, creating it if necessary."""
    directory = Path(instance.root_directory, "etlcraft", name)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def hold_run_lock(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """Hold a file lock for `run_id`. The operating system releases it however this process ends."""
    path = get_state_directory(instance, "running") / run_id
    with FileLock(path, is_singleton=True) as lock:
        yield
        if lock.lock_counter == 1:
            path.unlink(missing_ok=True)


def find_dead_runs(instance: dg.DagsterInstance) -> Iterator[str]:
    """Yield the id of each run that has a run lock file, but no process that holds the lock."""
    for path in Path(instance.root_directory).glob("etlcraft/running/*"):
        with suppress(Timeout):
            with FileLock(path, blocking=False):
                pass
            yield path.name


def fail_dead_run(instance: dg.DagsterInstance, run_id: str) -> None:
    """Fail the dead run `run_id` if it is unfinished, and release its pool slots and its run lock file."""
    if (run := instance.get_run_by_id(run_id)) and not run.is_finished:
        instance.report_run_failed(run, "The run's process exited before the run finished.")
    free_pool_slots(instance, run_id)
    (get_state_directory(instance, "running") / run_id).unlink(missing_ok=True)
