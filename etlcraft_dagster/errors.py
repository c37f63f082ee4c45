"""The errors that users read. Each problem names its location, its cause and a fix."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import NoReturn

_MAX_LISTED_NAMES = 20


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong, formatted as `location: message hint`."""

    message: str
    location: str = ""
    """`file:line`, or the name of the file, setting or connection."""
    hint: str = ""
    """A sentence that describes the fix."""

    def __str__(self) -> str:
        text = f"{self.message} {self.hint}" if self.hint else self.message
        return f"{self.location}: {text}" if self.location else text

    def add_location(self, location: str) -> "Problem":
        """Return this problem at `location`, unless it already has a location."""
        return replace(self, location=self.location or location)


class EtlcraftError(Exception):
    """One or more problems that the user can fix. They are shown as messages, never as a traceback.

    A string in `problems` becomes a `Problem` with `location` and `hint`.
    """

    def __init__(self, *problems: Problem | str, location: str = "", hint: str = "") -> None:
        super().__init__(*(Problem(item, location, hint) if isinstance(item, str) else item for item in problems))

    @property
    def problems(self) -> tuple[Problem, ...]:
        return self.args

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class DefinitionError(EtlcraftError):
    """The project or the call is invalid, whatever the data holds."""


class DataError(EtlcraftError):
    """An input was rejected, and none of its rows were kept."""


class AmbiguousFormatError(DataError):
    """A file's numbers or dates can be parsed in more than one way."""


@contextmanager
def add_error_location(location: str) -> Iterator[None]:
    """Set `location` on each problem that the block raises without one."""
    try:
        yield
    except EtlcraftError as error:
        error.args = tuple(problem.add_location(location) for problem in error.problems)
        raise


@contextmanager
def collect_problems(problems: list[Problem]) -> Iterator[None]:
    """Suppress a `DefinitionError` that the block raises, and append its problems to `problems`."""
    try:
        yield
    except DefinitionError as error:
        problems.extend(error.problems)


def raise_without_context(error: EtlcraftError) -> NoReturn:
    """Raise `error` with no link to the exception being handled, which Dagster logs even after `from None`."""
    try:
        raise error from None
    finally:
        error.__context__ = None


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a hint that offers the closest match for `name`, or else lists `known_names`."""
    by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    if matches := get_close_matches(name.lower(), by_lowercase, n=1):
        return f"Did you mean '{by_lowercase[matches[0]]}'?"
    if not by_lowercase:
        return "There are none yet."
    names = list(by_lowercase.values())
    return f"Choose from: {', '.join(names[:_MAX_LISTED_NAMES])}{', …' if len(names) > _MAX_LISTED_NAMES else '.'}"


def summarize_error(error: BaseException) -> str:
    """Return the message of a library's `error` on one line, without the SQL excerpt that follows it."""
    return " ".join(str(error).strip().split("\n\n")[0].split("\nLINE ")[0].split())


def build_missing_extra_error(extra: str, feature: str) -> DefinitionError:
    """Return the error for a `feature` that needs the package's optional dependency group `extra`."""
    return DefinitionError(
        f"{feature} needs the '{extra}' extra.",
        hint=f'In a clone of etlcraft-dagster, install it with: pip install ".[{extra}]"',
    )
