"""Reserves stdout for a command's result in JSON or JUnit XML, which is written however the command ends."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import click

from etlcraft_dagster.cli.junit import JunitCase, format_junit
from etlcraft_dagster.errors import EtlcraftError

_STDOUT, _STDERR = 1, 2


@dataclass
class ResultDocument:
    tables: list[dict[str, Any]] = field(default_factory=list)
    rules: list[dict[str, Any]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    cases: list[JunitCase] = field(default_factory=list)
    """For JUnit, which has none of the other fields."""

    def format_json(self) -> str:
        fields = {name: getattr(self, name) for name in ("tables", "rules", "errors", "warnings")}
        return json.dumps({"status": "failed" if self.errors else "success", **fields}, indent=2)


@contextmanager
def write_result_document(output_format: str) -> Iterator[ResultDocument]:
    """Yield a document to fill in. Unless `output_format` is `table`, print it, and send all other output to stderr."""
    document = ResultDocument()
    if output_format == "table":
        yield document
        return
    try:
        with _redirect_stdout_to_stderr():
            yield document
    except (Exception, KeyboardInterrupt) as error:
        message = str(error) if isinstance(error, EtlcraftError) else f"The command ended with {type(error).__name__}."
        document.errors.append(message)
        document.cases.append(JunitCase("etlcraft", "project", "error", message))
        raise
    finally:
        click.echo(document.format_json() if output_format == "json" else format_junit(document.cases))


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect the file descriptor as well, because DuckDB and Spark's JVM write to it directly."""
    saved_descriptor = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_descriptor, _STDOUT)
        os.close(saved_descriptor)
