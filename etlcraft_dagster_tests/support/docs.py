"""Extracts the code blocks of the manual, so that tests can run them."""

import re
from dataclasses import dataclass

from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT

_FENCED_BLOCK = re.compile(r"^```(\w*) ?([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_PATH_COMMENT = re.compile(r"# (\S+)\n")


@dataclass(frozen=True)
class CodeBlock:
    """A fenced code block, with the Markdown that separates it from the previous and the next block."""

    language: str
    path: str | None
    """The file name that follows the language, or that a `# path` comment on the first line gives."""
    content: str
    """The code, without the `# path` comment."""
    text_before: str
    text_after: str


def read_doc_page(page):
    """Return the Markdown of docs/<page>."""
    return (REPOSITORY_ROOT / "docs" / page).read_text(encoding="utf-8")


def extract_code_blocks(page, language=None):
    """Return the code blocks of docs/<page>, or only those in `language`."""
    parts = _FENCED_BLOCK.split(read_doc_page(page))
    blocks = []
    for index in range(0, len(parts) - 1, 4):
        text_before, block_language, path, content, text_after = parts[index : index + 5]
        if comment := _PATH_COMMENT.match(content):
            path, content = comment[1], content[comment.end() :]
        blocks.append(CodeBlock(block_language, path or None, content, text_before, text_after))
    return [block for block in blocks if language in (None, block.language)]


def write_doc_files(project, page):
    """Write each code block of docs/<page> that has a `path` into `project`."""
    blocks = [block for block in extract_code_blocks(page) if block.path]
    assert blocks, f"docs/{page} has no code block with a path"
    for block in blocks:
        project.write_file(block.path, block.content)
