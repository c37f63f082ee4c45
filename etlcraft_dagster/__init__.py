"""Load, conform and validate data in Dagster.

The names in `__init__.pyi` are imported on first use, so that `conform` does not import Dagster.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
