"""Selects the reader for a file. A reader's module, and its library, is imported only when a file needs it."""

import re
from collections.abc import Callable
from pkgutil import resolve_name

from etlcraft_dagster.config import Source
from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources.discovery.finder import JSON_EXTENSIONS, SourceFile
from etlcraft_dagster.sources.formats.streams import get_content_extension, open_decompressed
from etlcraft_dagster.sources.rows import RawRows

type FormatReader = Callable[[SourceFile, Source], RawRows]

_FORMATS_BY_EXTENSION = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys(JSON_EXTENSIONS, "json"),
    **dict.fromkeys((".xlsx", ".xlsm"), "excel"),
}
_UNSUPPORTED_EXTENSIONS = {
    *(".xls", ".xlsb", ".ods", ".xml", ".pdf", ".avro", ".orc"),
    *(".zip", ".tar", ".tgz", ".xz", ".7z", ".gz", ".bz2", ".zst"),  # other archives, and archives inside a zip
}
_SIGNATURE = re.compile(
    rb"(?P<parquet>PAR1[\x00-\x08\x10-\x1f])|(?P<excel>PK\x03\x04)"
    rb'|(?:\xef\xbb\xbf)?\s*(?:(?P<json>\[?\s*\{\s*")|(?P<markup>(?i:<!doctype|<html|<\?xml)))'
)


def read_raw_rows(file: SourceFile, source: Source) -> RawRows:
    """Return the rows of `file` from the reader of its format."""
    extension = get_content_extension(file)
    if extension in _UNSUPPORTED_EXTENSIONS:
        raise DataError(f"{extension} files are not supported.", hint="Save it as CSV, xlsx, Parquet or JSON.")
    name = _FORMATS_BY_EXTENSION.get(extension) or _detect_format(file, source)
    reader: FormatReader = resolve_name(f"{__package__}.{name}:read_{name}")
    return reader(file, source)


def _detect_format(file: SourceFile, source: Source) -> str:
    """Return the name of the format that the first bytes of `file` show, which by default is CSV."""
    with open_decompressed(file) as stream:
        name = (match := _SIGNATURE.match(stream.read(256))) and match.lastgroup
    if name == "markup":
        raise DataError("it holds HTML or XML, such as the error page of a download.", hint="Request the file again.")
    # The first field of a CSV file without a header may hold JSON.
    is_json_field = name == "json" and (source.header is False or source.separator)
    return name if name and not is_json_field else "csv"
