"""The `files` pattern: a glob in which `{name}` captures a column, and Hive directories are columns too."""

import fnmatch
import re
from dataclasses import dataclass
from urllib.parse import unquote

_TOKEN = re.compile(r"(?P<wildcard>\*+|\?|\[[^]]+\])|\{(?P<field>\w+)\}|\{(?P<choice>[^{}]*,[^{}]*)\}|.")
_EXTENSIONS = re.compile(r"\.(?:\w+|\{[\w,.]+\})(?:\.(?:gz|bz2|zst|zip)\*?)?$", re.IGNORECASE)
_HIVE_DIRECTORY = re.compile(r"(\w[\w %.-]*)=(.*)", re.DOTALL)
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class PartitionValue:
    """A value from a Hive directory such as `city=New%20York`."""

    raw: str
    is_captured: bool
    """Whether a `{name}` in the pattern matched it, as opposed to a wildcard."""

    @property
    def value(self) -> str | None:
        """The decoded value, or None for Hive's null marker."""
        return None if self.raw == _HIVE_NULL else unquote(self.raw, errors="backslashreplace")


@dataclass(frozen=True)
class PatternSegment:
    """The part of a pattern between two slashes."""

    glob: str
    regex: re.Pattern[str]
    capture_names: tuple[str, ...]

    @classmethod
    def parse(cls, glob: str, *, is_file: bool) -> "PatternSegment":
        """Compile `glob`. If `is_file`, its extensions match in any case."""
        extensions = _EXTENSIONS.search(glob) if is_file else None
        stem_end = extensions.start() if extensions else len(glob)
        regex = f"{_TOKEN.sub(_translate_token, glob[:stem_end])}(?i:{_TOKEN.sub(_translate_token, glob[stem_end:])})"
        capture_names = tuple(token["field"] for token in _TOKEN.finditer(glob) if token["field"])
        return cls(glob, re.compile(regex, re.DOTALL), capture_names)

    @property
    def is_literal(self) -> bool:
        return not any(token.lastgroup for token in _TOKEN.finditer(self.glob))

    def match(self, name: str, captures: dict[str, str]) -> dict[str, str] | None:
        """Return `captures` plus this segment's, or None if `name` does not match. A repeated capture must agree."""
        if not (match := self.regex.fullmatch(name)):
            # Brackets are common in file names, where they do not mean a character set.
            return captures if name == self.glob and not self.capture_names else None
        merged = dict(captures)
        pairs = zip(self.capture_names, match.groups(), strict=True)
        return merged if all(merged.setdefault(key, value) == value for key, value in pairs) else None

    def parse_partition(self, name: str) -> dict[str, PartitionValue]:
        """Return the columns that the matched directory `name` provides, if it is a Hive directory."""
        if not (directory := _HIVE_DIRECTORY.fullmatch(name)) or name == self.glob:
            return {}
        if not self.capture_names:
            return {unquote(directory[1]): PartitionValue(directory[2], is_captured=False)}
        captures = self.match(name, {}) or {}
        return {key: PartitionValue(raw, is_captured=True) for key, raw in captures.items() if raw in directory[2]}


def match_captures(pattern: str, path: str) -> tuple[str, ...] | None:
    """Return the values of the `{name}`s of `pattern` in `path`, which need not exist, or None if it does not match."""
    *directories, file = (glob for glob in pattern.split("/") if glob not in (".", ".."))
    regex = "".join(
        "(?:.*/)?" if glob == "**" else f"{PatternSegment.parse(glob, is_file=False).regex.pattern}/"
        for glob in filter(None, directories)
    )
    match = re.fullmatch(f"(?:.*/)?{regex}{PatternSegment.parse(file or '*', is_file=True).regex.pattern}", path)
    return match.groups() if match else None


def escape_pattern(path: str) -> str:
    """Return a pattern that matches only `path`."""
    return re.sub(r"[*?[{]", r"[\g<0>]", path)


def _translate_token(token: re.Match[str]) -> str:
    if token["choice"]:
        return f"(?:{'|'.join(map(re.escape, token['choice'].split(',')))})"
    return "(.+?)" if token["field"] else fnmatch.translate(token[0])[:-2]  # without its end anchor
