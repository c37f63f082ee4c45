"""Builds commands, runs them as subprocesses, and measures their time and memory."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[1]
CACHE_DIRECTORY = (REPOSITORY / ".bench").resolve()
PROGRAM_DIRECTORY = REPOSITORY / "benchmarks" / "programs"

type Command = Sequence[str | Path]

_EXCLUDED_VARIABLE_PREFIXES = ("DAGSTER_", "DBT_", "ETLCRAFT_", "PYSPARK_", "SODA_", "SPARK_")
_ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.startswith(_EXCLUDED_VARIABLE_PREFIXES)},
    "DO_NOT_TRACK": "1",
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "DBT_DISABLE_VERSION_CHECK": "1",
    "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
    "SODA_CORE_TELEMETRY_ENABLED": "false",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "NO_COLOR": "1",
}


class BenchmarkError(Exception):
    """A program is missing or failed, or the results of a comparison differ."""


@dataclass(frozen=True)
class Timing:
    """The duration and peak memory of one run of a program, or a summary of `run_count` runs."""

    seconds: float
    peak_mib: float
    run_count: int = 1
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """The JSON object that the program printed as its last line."""
    execution_seconds: float | None = None
    """The duration that the program reports, which excludes its imports."""

    def exclude_startup(self) -> "Timing":
        """Return a copy whose `seconds` is `execution_seconds`."""
        assert self.execution_seconds is not None
        return replace(self, seconds=self.execution_seconds)


def run_command(command: Command, directory: Path, **variables: str) -> str:
    """Run `command` in `directory` with the extra environment `variables`, and return its last line of output.

    Output goes to stdout.log and stderr.log in `directory`, so that no pipe reader slows the program down.
    """
    stdout_path, stderr_path = directory / "stdout.log", directory / "stderr.log"
    environment = _ENVIRONMENT | {"DAGSTER_HOME": str(directory / ".dagster")} | variables
    with stdout_path.open("wb") as stdout, stderr_path.open("wb") as stderr:
        process = subprocess.run(
            command, cwd=directory, env=environment, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )
    if process.returncode:
        command_line = " ".join(map(str, command))[:500]
        raise BenchmarkError(
            f"Command exited with code {process.returncode} in {directory}: {command_line}\n"
            f"{_read_tail(stdout_path, 1500)}\n{_read_tail(stderr_path, 2500)}"
        )
    return _read_tail(stdout_path, 50_000).strip().rpartition("\n")[2]


def measure_command(command: Command, directory: Path) -> Timing:
    """Run `command` in `directory`, and return its duration, peak memory and metrics."""
    with NamedTemporaryFile() as measurement_file:
        wrapper = [sys.executable, "-S", PROGRAM_DIRECTORY / "measure_process.py", measurement_file.name]
        last_line = run_command([*wrapper, *command], directory)
        seconds, peak_mib = json.load(measurement_file)
    metrics = json.loads(last_line) if last_line.startswith('{"seconds"') else {}
    return Timing(seconds, peak_mib, metrics=metrics, execution_seconds=metrics.get("seconds"))


def build_script_command(name: str, *arguments: str | Path) -> Command:
    """Return the command that passes `arguments` to the console script `name` of the current environment."""
    return [Path(sys.executable).with_name(name), *arguments]


def build_cli_command(*arguments: str | Path) -> Command:
    """Return the `etlcraft` command with `arguments`."""
    return build_script_command("etlcraft", *arguments)


def build_job_command(*location_options: str | Path, job_name: str = "pipeline") -> Command:
    """Return the `dagster job execute` command for `job_name` of the code location in `location_options`."""
    return build_script_command("dagster", "job", "execute", *location_options, "-j", job_name)


def build_program_command(name: str, *arguments: str | Path, python: str | Path = sys.executable) -> Command:
    """Return the command that runs programs/`name`.py with `arguments` in the interpreter `python`."""
    return [python, PROGRAM_DIRECTORY / f"{name}.py", *arguments]


def build_api_command(*arguments: str) -> Command:
    """Return the command that runs programs/call_api.py with `arguments`."""
    return build_program_command("call_api", *arguments)


def _read_tail(path: Path, byte_count: int) -> str:
    """Return the last `byte_count` bytes of `path`, decoded."""
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - byte_count))
        return stream.read().decode(errors="replace")
