"""Derives a table's name and `files` pattern from the paths of its samples."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from etlcraft_dagster.config.yaml.writer import sanitize_file_name
from etlcraft_dagster.sources.discovery.patterns import escape_pattern

_MONTHS = "Jan,Feb,Mar,Apr,May,Jun,Jul,Aug,Sep,Oct,Nov,Dec"
_MONTH_NAME = rf"(?:{_MONTHS.replace(',', '|')})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_VARIABLE_PART = re.compile(
    r"(?P<hash>[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})"
    rf"|(?<![a-z])(?P<month>{_MONTH_NAME})(?![a-z])"
    r"|(?P<date>[0-9]+(?:[-_.: T][0-9]+(?![0-9]|[0-9a-f]{7}))+|[0-9]{6,})(?P<zone>Z(?![a-z]))?"
    r"|(?<![a-z])[0-9]+|[0-9]{4,}|(?<=(?<![a-z])[qw])[0-9]+|(?P<suffix>[0-9]+$)",  # not the digit of b2b or s3_costs
    re.IGNORECASE,
)
_EXTENSIONS = re.compile(r"(\.(csv|tsv|txt|jsonl?|snappy|gz|zstd))?(\.[a-z][a-z0-9]{0,6})?(\.(gz|bz2|zst))?$", re.I)
_PARTITION_DIRECTORIES = re.compile(r"(?:(?<![^/])(?:\w+=[^/]*|(?:19|20)[0-9]{2}(?:[-_/]?[0-9]{2}){0,2})/)*$")
_DATE_GLOB, _NUMBER_GLOB = "[0-9]*[0-9]", "[0-9]*"


@dataclass(frozen=True)
class SampleGroup:
    """The sample files of one table."""

    table_name: str
    paths: list[Path]
    directory: Path
    """The directory above any dated or Hive directories."""
    pattern: str
    """Relative to `directory`."""


def group_samples(samples: Sequence[Path], landing: Path) -> list[SampleGroup]:
    """Group the `samples` whose paths differ only in dates, numbers and partition values below `landing`."""
    groups: dict[tuple[Path, str], dict[Path, str]] = defaultdict(dict)
    for path in {os.path.realpath(sample): sample for sample in samples}.values():
        directory, pattern = _build_pattern(path, landing)
        groups[directory, pattern.replace(_DATE_GLOB, _NUMBER_GLOB)][path] = pattern
    return [
        SampleGroup(_build_table_name([*patterns], directory), [*patterns], directory, min(patterns.values(), key=len))
        for (directory, _), patterns in groups.items()
    ]


def _build_pattern(path: Path, landing: Path) -> tuple[Path, str]:
    """Return the `directory` and `pattern` of the group of `path`."""
    parent = path.parent.resolve()
    base = landing if parent.is_relative_to(landing) else Path(parent.anchor)
    relative_path = "".join(f"{name}/" for name in parent.relative_to(base).parts)
    directory = _PARTITION_DIRECTORIES.sub("", relative_path)
    globs = [
        re.sub("=.*", "=*", name) if "=" in name else _DATE_GLOB
        for name in relative_path.removeprefix(directory).split("/")[:-1]
    ]
    stem = _EXTENSIONS.sub("", path.name)
    # The names of a partition's files are generated, and differ between writers.
    stem_glob = "*" if "=" in "".join(globs) else _VARIABLE_PART.sub(_build_glob, escape_pattern(stem))
    return base / directory, "/".join([*globs, stem_glob + path.name.removeprefix(stem)])


def _build_glob(part: re.Match[str]) -> str:
    if month := part["month"]:
        return f"{{{_MONTHS.upper() if month.isupper() else _MONTHS.lower() if month.islower() else _MONTHS}}}*"
    return "*" if part["hash"] else _DATE_GLOB + (part["zone"] or "") if part["date"] else _NUMBER_GLOB


def _build_table_name(paths: Sequence[Path], directory: Path) -> str:
    """Return `orders` for orders_2026-03.csv, orders/1.csv and orders/year=2026/part-0.parquet."""
    stem = _EXTENSIONS.sub("", paths[0].name)
    is_generated = "=" in str(paths[0].parent.resolve().relative_to(directory)) or re.match("part-[0-9]", stem)
    stem = _VARIABLE_PART.sub(lambda part: part[0] if part["suffix"] and len(paths) == 1 else "_", stem)
    for label in ("" if is_generated else stem, directory.name):
        if words := [word for word in re.split(r"[\W_]+", sanitize_file_name(label)) if word and not word.isdigit()]:
            return "_".join(words)
    return "records"
