"""The definitions of the ops.

Each op is one typed function on CPU tensors. That function is the op's signature, its documentation and its float64
reference. The decorator `catalog.op` registers it. `sample` and the ops of the built-in rules are in `stages`.
"""

from .catalog import FUSED_OPS, OPS, Op

__all__ = ["FUSED_OPS", "OPS", "Op"]
