"""The peer `dagster`: jobs of empty assets and checks, on a Dagster instance with the default storage."""

from benchmarks.harness import Benchmark, Candidate
from benchmarks.processes import PROGRAM_DIRECTORY, build_job_command, build_script_command
from benchmarks.project_directory import ProjectDirectory


def prepare_default_instance(benchmark: Benchmark) -> ProjectDirectory:
    """Return the cached directory of `benchmark` whose .dagster/ has the default storage."""

    def create_instance(directory: ProjectDirectory) -> None:
        directory.write_file(".dagster/dagster.yaml", {"telemetry": {"enabled": False}, "nux": {"enabled": False}})
        directory.run_command(build_script_command("dagster", "run", "list"))

    return benchmark.prepare_directory("default-instance", create_instance)


def create_empty_job_candidate(benchmark: Benchmark, attribute: str) -> Candidate:
    """Return the candidate of `benchmark` that executes the job of `attribute` in programs/empty_checks.py."""
    command = build_job_command("-f", PROGRAM_DIRECTORY / "empty_checks.py", "-a", attribute)
    return Candidate(prepare_default_instance(benchmark), command)
