"""Opens an input file's content: decompressed, and for text formats as UTF-8."""

import bz2
import gzip
import re
import shutil
import zipfile
import zlib
from codecs import BOM_UTF8, lookup
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO, Any

from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources import limits
from etlcraft_dagster.sources.discovery.finder import SourceFile, is_hidden_file

BLOCK_BYTES = 16 * 2**20

_MAGIC_NUMBER = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<zstd>\x28\xb5\x2f\xfd|P\*M\x18)"
)
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e)(\.\w+)?$|.*\.(md|pdf)$", re.IGNORECASE)


@contextmanager
def open_decompressed(file: SourceFile) -> Iterator[IO[bytes]]:
    """Open the content of a plain, gzip, bzip2, Zstandard or zip `file`. The stream may not be seekable."""
    with file.open() as raw:
        if not (compression := _detect_compression(file, raw)):
            yield raw
            return
        try:
            with _decompress(raw, compression) as stream:
                yield stream
        except (EOFError, OSError, zlib.error, zipfile.BadZipFile) as error:
            message = f"its {compression} data is corrupt or truncated: {str(error).rstrip('.')}."
            raise DataError(message, hint="Request the file again.") from None


def get_decompressed_path(file: SourceFile) -> str:
    """Return a local path with the decompressed content of `file`. A temporary copy lives as long as `file`."""
    path = file.download()
    with file.open() as raw:
        if not _detect_compression(file, raw):
            return path
    with open_decompressed(file) as stream:
        return file.local_copies.get_path("decompressed", lambda target: shutil.copyfileobj(stream, target))


def get_content_extension(file: SourceFile) -> str:
    """Return the extension of `file`, or for a zip archive that of its data file."""
    if file.extension != ".zip":
        return file.extension
    with open_decompressed(file) as member:
        return PurePosixPath(member.name).suffix.lower()


def read_utf8_chunks(file: SourceFile, encoding: str, chunk_bytes: int) -> Iterator[bytes]:
    """Yield the text of `file` without a BOM, split at any byte. UTF-8 input is left for the parser to validate."""
    stream: Any
    with open_decompressed(file) as stream:
        if lookup(encoding).name != "utf-8":
            import pyarrow as pa

            stream = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8")
        yield stream.read(chunk_bytes).removeprefix(BOM_UTF8)
        while chunk := stream.read(chunk_bytes):
            yield chunk


def read_line_blocks(file: SourceFile, encoding: str, block_bytes: int | None = None) -> Iterator[bytes]:
    """Yield the text of `file` as UTF-8, in blocks of whole lines."""
    remainder = b""
    for chunk in read_utf8_chunks(file, encoding, block_bytes or BLOCK_BYTES):
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
        if len(remainder) + (max(0, chunk.find(b"\n")) if end else len(chunk)) > limits.MAX_LINE_BYTES:
            raise limits.build_length_error("a line")
        if end:
            yield chunk if end == len(chunk) and not remainder else b"".join((remainder, memoryview(chunk)[:end]))
        remainder = chunk[end:] if end else remainder + chunk
    if remainder:
        yield remainder


def _detect_compression(file: SourceFile, raw: IO[bytes]) -> str | None:
    match = _MAGIC_NUMBER.match(raw.read(10))
    raw.seek(0)
    # A workbook is a zip archive too, so only the extension identifies one.
    return "zip" if file.extension == ".zip" else match and match.lastgroup


def _decompress(raw: IO[bytes], compression: str) -> Any:
    if compression == "zip":
        return _open_data_member(zipfile.ZipFile(raw))
    if compression == "zstd":
        import pyarrow as pa

        return pa.CompressedInputStream(raw, "zstd")
    return gzip.open(raw) if compression == "gzip" else bz2.open(raw)


def _open_data_member(archive: zipfile.ZipFile) -> IO[bytes]:
    names = {member: PurePosixPath(member.filename).name for member in archive.infolist() if not member.is_dir()}
    members = [member for member, name in names.items() if not is_hidden_file(name) and not _DOCUMENTATION.match(name)]
    if len(members) != 1:
        message = f"the zip archive must hold one data file, but holds {[names[member] for member in members[:10]]}."
        raise DataError(message, hint="Extract it.")
    try:
        return archive.open(members[0])
    except RuntimeError:
        raise DataError("the zip archive is encrypted, or uses an unsupported method.", hint="Extract it.") from None
