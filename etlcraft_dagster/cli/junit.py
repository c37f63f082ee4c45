"""JUnit XML, the test result format that CI systems display."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple
from xml.etree import ElementTree

_INVALID_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")  # XML 1.0 cannot encode them

type Outcome = Literal["failure", "error", "skipped"]


class JunitCase(NamedTuple):
    suite: str
    name: str
    outcome: Outcome | None = None
    """None if the case passed."""
    message: str = ""


def format_junit(cases: Sequence[JunitCase]) -> str:
    """Return `cases` as an ASCII document, with one `testsuite` for each sequence of cases that share a `suite`."""
    root = ElementTree.Element("testsuites", _count_outcomes(cases), name="etlcraft")
    for name, group in groupby(cases, lambda case: _escape_invalid(case.suite)):
        suite_cases = list(group)
        suite = ElementTree.SubElement(root, "testsuite", _count_outcomes(suite_cases), name=name)
        for case in suite_cases:
            element = ElementTree.SubElement(suite, "testcase", classname=name, name=_escape_invalid(case.name))
            if case.outcome:
                message = _escape_invalid(case.message)
                ElementTree.SubElement(element, case.outcome, message=message.partition("\n")[0]).text = message
    ElementTree.indent(root)
    return str(ElementTree.tostring(root, "us-ascii"), "ascii")


def _count_outcomes(cases: Sequence[JunitCase]) -> dict[str, str]:
    outcomes = [case.outcome for case in cases]
    attributes: dict[str, Outcome] = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    return {"tests": str(len(cases))} | {name: str(outcomes.count(outcome)) for name, outcome in attributes.items()}


def _escape_invalid(string: str) -> str:
    return _INVALID_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], string)
