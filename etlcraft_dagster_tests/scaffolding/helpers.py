import json
import re

import jsonschema
import polars as pl
import yaml

from etlcraft_dagster.sources import find_files, read_file
from etlcraft_dagster_tests.support.source import get_cast_errors


class InitFixture:
    """Runs `etlcraft init` in the empty directory of `project`, and reads the tables that it defines."""

    def __init__(self, project):
        self.project = project
        project.get_path("etlcraft.yaml").unlink()

    def run(self, *arguments, exit_code=0):
        return self.project.invoke_cli("init", *arguments, exit_code=exit_code, cwd=self.project.root)

    def run_on_file(self, path, content, *options, exit_code=0):
        self.project.write_file(path, content.encode() if isinstance(content, str) else content)
        return self.run(path, *options, exit_code=exit_code)

    def get_table(self, name="t"):
        return self.project.load_config().get_table(name)

    def list_files(self, name="t"):
        return find_files(self.project.load_config(), self.get_table(name))

    def read_rows(self, name="t"):
        """Return the rows of the table `name`, and assert that none has an `errCol` entry."""
        batches = [batch for file in self.list_files(name) for batch in read_file(self.get_table(name), file)]
        frame = pl.concat(batches, how="diagonal")
        assert get_cast_errors(frame) == []
        return frame.drop("errCol").rows()


def list_schema_errors(path, definition=None):
    """Validate `definition`, by default that in `path`, against the JSON Schema that `path` references."""
    schema_path = path.parent / re.match(r"# yaml-language-server: \$schema=(.+)", path.read_text())[1]
    validator = jsonschema.Draft202012Validator(json.loads(schema_path.read_text()))
    return [error.message for error in validator.iter_errors(definition or yaml.safe_load(path.read_text()))]
