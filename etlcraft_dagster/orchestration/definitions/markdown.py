"""Markdown for Dagster's UI, with user input escaped."""

import re

# An underscore inside a word, as in snake_case, has no meaning in Markdown.
_SPECIAL_CHARACTER = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def escape_text(plain: str) -> str:
    """Escape every character of `plain` that could start a link, an image, HTML or a style."""
    return _SPECIAL_CHARACTER.sub(r"\\\g<0>", plain)


def format_code_block(code: str, language: str) -> str:
    """Return `code` in a fence that is longer than any backtick sequence in it."""
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", code))])
    return f"{fence}{language}\n{code.strip()}\n{fence}"
