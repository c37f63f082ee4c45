"""Converts the project's names to identifiers that Dagster accepts."""

import re
import zlib


def build_dagster_identifier(name: str) -> str:
    """Return `name` with `_` for each invalid character, and a checksum that keeps non-ASCII names distinct."""
    identifier = re.sub(r"\W", "_", name, flags=re.ASCII)
    return identifier if name.isascii() else f"{identifier}_{zlib.crc32(name.encode()):08x}"
