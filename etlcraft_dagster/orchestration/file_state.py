"""Records digests of the files that a load listed, so that the sensor finds new files without the warehouse.

They are stored in the database of the Dagster instance, which every run shares with the daemon.
"""

from collections.abc import Iterable
from hashlib import blake2b
from typing import TYPE_CHECKING

import dagster as dg

from etlcraft_dagster.config import Project, Table
from etlcraft_dagster.orchestration.private_api import read_stored_value, write_stored_value
from etlcraft_dagster.orchestration.run_ownership import get_project_id

if TYPE_CHECKING:
    from etlcraft_dagster.sources import SourceFile

type FileDigests = dict[str, str]
"""A digest of each file's version, by a digest of its name."""


def find_new_files(
    instance: dg.DagsterInstance, project: Project, table: Table, files: "Iterable[SourceFile]"
) -> FileDigests:
    """Return the digests of the `files` that are new or changed since the last load of `table`."""
    loaded_versions = set(read_stored_value(instance, _get_storage_key(project, table)).split())
    digests = _compute_file_digests(project, files)
    return {name: version for name, version in digests.items() if version not in loaded_versions}


def record_loaded_files(
    instance: dg.DagsterInstance, project: Project, table: Table, files: "Iterable[SourceFile]"
) -> None:
    """Record that a successful load of `table` listed `files`."""
    versions = _compute_file_digests(project, files).values()
    write_stored_value(instance, _get_storage_key(project, table), " ".join(versions))


def compute_digest(*parts: object) -> str:
    """Return a short hash of `parts` that is the same in every process."""
    return blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def _compute_file_digests(project: Project, files: "Iterable[SourceFile]") -> FileDigests:
    project_id = get_project_id(project)  # projects with the same code location name share a sensor cursor
    return {
        compute_digest(file.name): compute_digest(
            project_id, file.name, file.version_token, file.control and file.control.version_token
        )
        for file in files
    }


def _get_storage_key(project: Project, table: Table) -> str:
    return f"etlcraft/files/{compute_digest(get_project_id(project), table.id)}"
