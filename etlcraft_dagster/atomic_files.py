"""Creates and replaces files atomically."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the name of `path`, and move that file to `path` if the block succeeds."""
    with TemporaryDirectory(dir=path.parent, prefix=".etlcraft-") as directory:
        temporary_path = Path(directory, path.name)
        yield temporary_path
        temporary_path.replace(path)


@contextmanager
def create_scratch_directory(path: Path) -> Iterator[Path]:
    """Yield the empty directory `path`, and delete it afterwards. Its fixed name bounds what killed processes leave."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
