"""Installs each third-party tool on first use, in an isolated environment under .bench/."""

import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import click

from benchmarks.processes import CACHE_DIRECTORY, BenchmarkError, Command, run_command

_DUCKDB, _POLARS, _PYARROW = (f"{name}=={version(name)}" for name in ("duckdb", "polars", "pyarrow"))
_WHEELS_ONLY = "--only-binary=:all:"  # dbt's source distributions download executables when they are built
_REQUIREMENTS = {
    "calamine": ["fastexcel", _POLARS, _PYARROW, _DUCKDB],
    "dbt": [_WHEELS_ONLY, "dbt-core>=1.12,<2", "dbt-duckdb", _DUCKDB],
    "fusion": [_WHEELS_ONLY, "dbt==2.0.0rc196"],
    "soda": ["soda-core>=4,<5", "soda-duckdb", _DUCKDB],
    "spark": ["pyspark>=4.1,<5"],
    "tpchgen": ["tpchgen-cli>=4,<5"],
}
_LIBDUCKDB = "libduckdb=1.5.1"


def install_executable(environment_name: str, executable_name: str = "python") -> Path:
    """Return the path of `executable_name` in the virtual environment `environment_name`, which is created once."""
    directory, requirements = CACHE_DIRECTORY / "venvs" / environment_name, _REQUIREMENTS[environment_name]
    python = directory / "bin" / "python"
    if uv := shutil.which("uv"):
        create = [uv, "venv", "--allow-existing", "--python", sys.executable, directory]
        install = [uv, "pip", "install", "--compile-bytecode", "--python", python, *requirements]
    else:
        create = [sys.executable, "-m", "venv", directory]
        install = [python, "-m", "pip", "install", *requirements]
    _install_once(directory, requirements, create, install)
    return python.with_name(executable_name)


def install_libduckdb() -> Path:
    """Return the directory of conda-forge's libduckdb.so, which is installed once."""
    directory = CACHE_DIRECTORY / "libduckdb"
    prefix = directory / "environment"
    install = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--channel", "conda-forge", _LIBDUCKDB]
    _install_once(directory, [_LIBDUCKDB], install)
    return prefix / "lib"


def _install_once(directory: Path, requirements: list[str], *commands: Command) -> None:
    """Run `commands` in `directory`, unless its marker file already lists `requirements`."""
    marker_file = directory / "installed.json"
    if marker_file.exists() and json.loads(marker_file.read_text()) == requirements:
        return
    click.echo(f"Installing {' '.join(requirements)}", err=True)
    directory.mkdir(parents=True, exist_ok=True)
    for command in commands:
        if not shutil.which(command[0]):
            raise BenchmarkError(f"{command[0]} is required to install {' '.join(requirements)}, but is not on PATH.")
        run_command(command, directory)
    marker_file.write_text(json.dumps(requirements))
