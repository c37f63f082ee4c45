"""Locates the repository and the programs that tests depend on."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
SCRIPTS_DIRECTORY = Path(sys.executable).parent


def require_program(*candidates):
    """Return the path of the first executable among `candidates` (names or paths), or skip the test."""
    path = next(filter(None, map(shutil.which, candidates)), None)
    return Path(path) if path else _skip_missing_dependency(candidates[0])


def require_module(name):
    """Return the import spec of the module `name` without importing it, or skip the test."""
    return find_spec(name) or _skip_missing_dependency(name)


def require_path(path):
    """Return `path`, which `make test` creates, or skip the test."""
    return path if path.exists() else _skip_missing_dependency(path.name)


def _skip_missing_dependency(name):
    """Skip the test, or fail it if ETLCRAFT_SKIP_NOTHING is set, as it is in CI."""
    (pytest.fail if os.environ.get("ETLCRAFT_SKIP_NOTHING") else pytest.skip)(f"{name} is not installed")
