"""A project as Dagster assets, checks, jobs and sensors.

This module and `names` do not import Dagster, so that `etlcraft validate` starts quickly.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dagster import Definitions

__all__ = ["build_definitions"]


def build_definitions(
    path: str | Path | None = None, *, name: str | None = None, pool: str | None = None, wave_partitions: bool = True
) -> "Definitions":
    """Return the definitions of the project in the directory `path`. They can be merged with other definitions.

    `name` prefixes every asset key, job, sensor and resource, so that two projects can share a code location.
    `pool` is the concurrency pool of each step that uses the warehouse.
    `wave_partitions=False` omits the flags assets, so that selecting all assets needs no partition.
    """
    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.orchestration.definitions.builder import build_all_definitions
    from etlcraft_dagster.orchestration.translator import DagsterTranslator
    from etlcraft_dagster.pipeline import alert_on_definition_error

    with alert_on_definition_error(path, logging.getLogger(__name__).warning):
        translator = DagsterTranslator.from_project(
            load_project(path), name=name, pool=pool, wave_partitions=wave_partitions, has_host=True
        )
    return build_all_definitions(translator)
