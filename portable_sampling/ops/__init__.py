"""The ops. Each is one typed function on CPU tensors: its signature, its contract and its float64 reference.

To add one, decorate it with `catalog.op` in any module of this package.
"""

import importlib
import pkgutil

from .catalog import FUSED_OPS, OPS, Op

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["FUSED_OPS", "OPS", "Op"]
