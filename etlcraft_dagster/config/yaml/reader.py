"""Reads YAML as untyped strings with their line numbers, so `NO` and `007` reach the models unchanged."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from etlcraft_dagster.errors import DefinitionError

FieldPath = tuple[str | int, ...]

MAX_YAML_BYTES = 4 * 2**20
MAX_YAML_VALUES = 500_000  # with aliases expanded
MAX_NESTING_DEPTH = 50

_NULL_WORDS = {"", "~", "null", "Null", "NULL"}
_MERGE_KEY = "<<"
_SYNTAX_HINT = "Indent with spaces, and quote a value that contains ': ' or starts with one of * & % @ { [."


class NullWord(str):
    """An unquoted YAML null. It keeps its string for the fields in which `NULL` is an ordinary value."""


@dataclass(frozen=True)
class SourceMap:
    """The file of a definition, and the line of each of its fields."""

    file: str
    lines: dict[FieldPath, int] = field(default_factory=dict)

    def get_location(self, *path: str | int) -> str:
        """Return `file:line` of the field at `path`, or of its nearest ancestor that is in the file."""
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.file}:{self.lines[path]}" if path in self.lines else self.file


def read_yaml(path: Path, display_name: str) -> tuple[Any, SourceMap]:
    """Return the document in `path` as dicts, lists and strings, with its lines. An empty file gives an empty dict."""
    line = 1
    try:
        if path.stat().st_size <= MAX_YAML_BYTES:
            builder = _DocumentBuilder(path.read_bytes(), display_name)
            return builder.build_document(), SourceMap(display_name, builder.lines)
        message, hint = f"the file is over the limit of {MAX_YAML_BYTES:,} bytes.", "Split it."
    except OSError as error:
        raise DefinitionError(f"cannot be read: {error.strerror}.", location=display_name) from None
    except yaml.MarkedYAMLError as error:
        line += error.problem_mark.line if error.problem_mark else 0
        message, hint = f"this is not valid YAML: {error.problem}.", _SYNTAX_HINT
    except (yaml.YAMLError, UnicodeError):
        message, hint = "this is not UTF-8 text.", "Save the file as UTF-8."
    raise DefinitionError(message, location=f"{display_name}:{line}", hint=hint)


class _DocumentBuilder:
    """Builds values from parser events. `yaml.compose` would reject a redefined anchor, which is valid YAML."""

    def __init__(self, content: bytes, display_name: str) -> None:
        self.lines: dict[FieldPath, int] = {(): 1}
        self._events = yaml.parse(content, Loader=yaml.CBaseLoader)
        self._display_name = display_name
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._value_count = 0

    def build_document(self) -> Any:
        document = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and not isinstance(value := self._build_value(event, ()), NullWord):
                if document is not None:
                    raise self._build_error(event, "a second document starts here.", "Give each its own file.")
                document = value
        return {} if document is None else document

    def _build_value(self, event: Any, path: FieldPath) -> Any:
        self.lines.setdefault(path, event.start_mark.line + 1)
        if len(path) > MAX_NESTING_DEPTH:
            raise self._build_error(event, f"values are nested over the limit of {MAX_NESTING_DEPTH} levels.")
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(event)
        count_before = self._value_count
        self._count_values(event, 1)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = NullWord(event.value) if not event.style and event.value in _NULL_WORDS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._build_value(item, (*path, len(value))))
        else:
            value = self._build_mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = value, self._value_count - count_before
        return value

    def _build_mapping(self, path: FieldPath) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(key := next(self._events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent) or key.start_mark is None:
                raise self._build_error(key, "a field name must be a string.", "Quote a value that starts with '{'.")
            if key.value in mapping:
                raise self._build_error(key, f"'{key.value}' is given twice.", "Keep one.")
            self.lines[(*path, key.value)] = key.start_mark.line + 1
            mapping[key.value] = self._build_value(next(self._events), (*path, key.value))
        parents = mapping.pop(_MERGE_KEY, [])
        for parent in parents if isinstance(parents, list) else [parents]:
            if not isinstance(parent, dict):
                raise self._build_error(key, "'<<' must refer to a mapping, as in '<<: *defaults'.")
            mapping = parent | mapping
        return mapping

    def _resolve_alias(self, event: yaml.AliasEvent) -> Any:
        if event.anchor not in self._anchors:
            raise self._build_error(event, f"'*{event.anchor}' has no anchor above it.", "Quote it if it is a string.")
        value, value_count = self._anchors[event.anchor]
        self._count_values(event, value_count)
        return value

    def _count_values(self, event: Any, value_count: int) -> None:
        self._value_count += value_count
        if self._value_count > MAX_YAML_VALUES:
            raise self._build_error(event, f"with its aliases expanded, the file has over {MAX_YAML_VALUES:,} values.")

    def _build_error(self, event: Any, message: str, hint: str = "") -> DefinitionError:
        return DefinitionError(message, location=f"{self._display_name}:{event.start_mark.line + 1}", hint=hint)
