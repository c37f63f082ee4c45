"""Writes readable YAML: flow style for short collections, block scalars for SQL. It never overwrites a file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from etlcraft_dagster.errors import DefinitionError, EtlcraftError

_MAX_INLINE_LENGTH = 110
_MAX_INLINE_FIELDS = 5
_UNLIMITED_WIDTH = 2**31


class BlockMapping(dict[str, Any]):
    """A mapping that is written with one field per line, however short it is."""


@dataclass(frozen=True)
class ExplicitValue:
    """A field value that is written even if it is None or empty."""

    value: Any


def dump_yaml(definition: Mapping[str, Any], comment: str = "") -> str:
    """Return `definition` as YAML below `comment`, without the fields that are None or an empty collection."""
    node = _build_node(BlockMapping(definition))
    document: str = yaml.serialize(node, Dumper=_Dumper, allow_unicode=True, width=_UNLIMITED_WIDTH)
    return format_comment(comment) + document


def format_comment(comment: str) -> str:
    """Return each line of `comment` after `# `, with a space for each unprintable character."""
    lines = ("".join(char if char.isprintable() else " " for char in line) for line in comment.splitlines())
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


def sanitize_file_name(name: str) -> str:
    """Return `name` in lower case, with `_` for the characters that are unsafe in a file name."""
    return re.sub(r"[^\w.-]+", "_", name.lower()).strip(".")[:100] or "_"


def write_new_files(root: Path, contents: Mapping[str, str]) -> None:
    """Write `contents`, which are keyed by path in `root`. Write nothing if a path exists with other content."""
    try:
        existing = [path for path in contents if (root / path).exists()]
        if conflicts := [path for path in existing if (root / path).read_bytes() != contents[path].encode()]:
            messages = (f"{path} exists already, so nothing was written." for path in conflicts)
            raise DefinitionError(*messages, hint="Move or delete it.")
        for path in sorted(contents.keys() - existing):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            with (root / path).open("xb") as file:
                file.write(contents[path].encode())
    except OSError as error:
        raise EtlcraftError(f"{error.filename or root} cannot be written: {error.strerror}.") from None


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def choose_scalar_style(self) -> str:
        style = str(super().choose_scalar_style())
        return '"' if style == "'" else style  # single quotes would double the quotes in SQL


def _build_node(value: Any) -> yaml.Node:
    if isinstance(value, ExplicitValue):
        return _build_node(value.value)
    if isinstance(value, Mapping):
        nodes = {_build_node(name): _build_node(item) for name, item in value.items() if item not in (None, [], (), {})}
        is_short = len(nodes) <= _MAX_INLINE_FIELDS and _fits_on_one_line(value, list(nodes.values()))
        is_inline = is_short and not isinstance(value, BlockMapping)
        return yaml.MappingNode("tag:yaml.org,2002:map", list(nodes.items()), flow_style=is_inline)
    if isinstance(value, list | tuple):
        items = [_build_node(item) for item in value]
        is_inline = all(isinstance(item, yaml.ScalarNode) for item in items) and _fits_on_one_line(value, items)
        return yaml.SequenceNode("tag:yaml.org,2002:seq", items, flow_style=is_inline)
    scalar: yaml.ScalarNode = yaml.representer.SafeRepresenter().represent_data(value)  # type: ignore[assignment]
    if "\n" in scalar.value and "\x85" not in scalar.value:  # a block scalar would turn U+0085 into a newline
        scalar.style = "|"
    return scalar


def _fits_on_one_line(value: Any, nodes: list[yaml.Node]) -> bool:
    inline = (node.flow_style if isinstance(node, yaml.CollectionNode) else "\n" not in node.value for node in nodes)
    return all(inline) and len(str(value).replace("'", "")) <= _MAX_INLINE_LENGTH
