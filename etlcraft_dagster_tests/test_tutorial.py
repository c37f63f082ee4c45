"""Executes docs/tutorial.md: writes its files, applies its diffs, runs its commands and checks their output."""

import os
import re
import subprocess

import pytest

from etlcraft_dagster_tests.support.docs import extract_code_blocks
from etlcraft_dagster_tests.support.environment import SCRIPTS_DIRECTORY

FILE_NAME = re.compile(r"`(\w+/\w+\.(?:csv|yaml))`")


def normalize_output(output):
    return " ".join(output.replace("…", "").split())


def run_shell_command(command, directory):
    env = os.environ | {"PATH": f"{SCRIPTS_DIRECTORY}{os.pathsep}{os.environ['PATH']}", "COLUMNS": "200"}
    result = subprocess.run(command, shell=True, cwd=directory, env=env, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


@pytest.mark.slow
def test_tutorial_commands_print_documented_output(tmp_path):
    directory, file = tmp_path, None
    for block in extract_code_blocks("tutorial.md"):
        file = next((directory / name for name in FILE_NAME.findall(block.text_before)), file)
        if block.language == "diff":
            old, new = (line[1:] for line in block.content.splitlines())
            assert old in file.read_text()
            file.write_text(file.read_text().replace(old, new))
        elif block.language != "console":
            file.write_text(block.content)
        for step in re.split(r"^\$ ", block.content, flags=re.MULTILINE)[1:]:
            command, *expected_lines = step.splitlines()
            if command.startswith("cd "):
                directory /= command.removeprefix("cd ")
            else:
                output = normalize_output(run_shell_command(command, directory))
                assert [line for line in expected_lines if normalize_output(line) not in output] == [], output
    assert "2 of them waived" in (directory / "report.html").read_text(encoding="utf-8")
