"""Conformance rules on Polars frames, with mapping tables and control measures.

The names in `__init__.pyi` are imported on first use, so that `lineage` and `mapping.versions` do not import Polars.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
