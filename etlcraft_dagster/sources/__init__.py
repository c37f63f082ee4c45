"""Reads files, queries and databases as typed Polars frames.

The names in `__init__.pyi` are imported on first use, so that a sensor can list files without importing Polars.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
