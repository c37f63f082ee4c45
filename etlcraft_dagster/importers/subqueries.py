"""Formats imported SQL as a subquery."""

import re

_LINE_BREAK = re.compile(r"""(?s)(?P<skipped>'[^']*'|"[^"]*"|--[^\n]*[^\s]|/\*.*?\*/)|\s*\n""")


def wrap_query(select_list: str, query: str) -> str:
    """Return a SELECT of `select_list` from `query`, which is indented and loses its blank lines outside of quotes."""
    body = _LINE_BREAK.sub(lambda match: match["skipped"] or "\n  ", query.strip())
    return f"SELECT {select_list} FROM (\n  {body}\n) result\n"
