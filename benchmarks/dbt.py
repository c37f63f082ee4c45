"""Sets up dbt projects for dbt Core and dbt Fusion."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.environments import install_executable, install_libduckdb
from benchmarks.harness import Candidate, ResultReader
from benchmarks.processes import Command
from benchmarks.project_directory import ProjectDirectory

FUSION_STORAGE_VERSION = "v1.5.0"
_THREAD_COUNT = 4


@dataclass(frozen=True)
class DbtProject:
    """The dbt project in the subdirectory `name` of `directory`, on the warehouse of `directory`."""

    directory: ProjectDirectory
    name: str
    use_fusion: bool = False

    def write_files(self, sql_files: Mapping[str, str]) -> None:
        """Write the configuration and `sql_files` by relative path, and parse them to fill dbt's parse cache."""
        target = {
            "type": "duckdb",
            "path": str(self.directory.warehouse_path),
            "threads": _THREAD_COUNT,
            "settings": {"preserve_insertion_order": False},
        }
        configuration_files = {
            "profiles.yml": {"bench": {"target": "bench", "outputs": {"bench": target}}},
            "dbt_project.yml": {"name": "bench", "profile": "bench", "flags": {"send_anonymous_usage_stats": False}},
        }
        for relative_path, content in {**configuration_files, **sql_files}.items():
            self.directory.write_file(f"{self.name}/{relative_path}", content)
        self.directory.run_command(self.build_command("parse"))

    def build_command(self, *arguments: str) -> Command:
        """Return the dbt command with `arguments` for this project."""
        launcher = _build_fusion_launcher() if self.use_fusion else [install_executable("dbt", "dbt")]
        return [*launcher, *arguments, "--project-dir", self.name, "--profiles-dir", self.name]

    def create_candidate(self, *arguments: str, read_result: ResultReader) -> Candidate:
        """Return the candidate that runs dbt with `arguments`, and whose result `read_result` returns."""
        return Candidate(self.directory, self.build_command(*arguments), read_result, self._read_elapsed_seconds)

    def _read_elapsed_seconds(self) -> float:
        """Return the `elapsed_time` that dbt recorded for its last invocation."""
        return json.loads(self.directory.read_file(f"{self.name}/target/run_results.json"))["elapsed_time"]


def _build_fusion_launcher() -> Command:
    """Return the command that starts Fusion with a local libduckdb and no network, so that it downloads no driver."""
    library_path = f"LD_LIBRARY_PATH={install_libduckdb()}"
    return ["unshare", "--map-root-user", "--net", "env", library_path, install_executable("fusion", "dbt")]
