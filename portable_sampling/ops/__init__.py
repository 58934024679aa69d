"""The ops. Each is one typed function on CPU tensors: its signature, its contract and its float64 reference.

`catalog.op` defines one, and `registry/typed.py` names it. `sample` and the opt-in stages' ops are in `stages`.
"""

from .catalog import FUSED_OPS, OPS, Op

__all__ = ["FUSED_OPS", "OPS", "Op"]
