import pytest

from etlcraft_dagster.sources.formats import streams


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Make a small file span many blocks."""
    monkeypatch.setattr(streams, "BLOCK_BYTES", 64)
