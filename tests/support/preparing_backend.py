"""`eager` as a backend that prepares its calls. It notes them, and fails if one has another signature."""

import functools

from torch import Tensor

import portable_sampling as ps
from portable_sampling.ops import FUSED_OPS, OPS
from portable_sampling.stages.sample_and_score import from_parts

EAGER = ps.select("cpu", backend="eager")
_RIGHT = {name: getattr(EAGER, name) for name in OPS}
_RIGHT["sample_and_score"] = from_parts(_RIGHT)


def described(value):
    if isinstance(value, ps.SlotState):
        return described(vars(value))
    if isinstance(value, dict):
        return {name: described(entry) for name, entry in value.items()}
    if not isinstance(value, Tensor):
        return value
    # The stride of a dimension with fewer than two entries is never used.
    return (
        value.dtype,
        value.shape,
        [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1],
    )


class Preparing(ps.Backend):
    name = "preparing"
    alignment = 1

    def __init__(self, **replaced):
        self._functions = _RIGHT | replaced
        #: (op, whether it was prepared, its arguments by name).
        self.calls = []

    def compilations(self, given):
        return {}

    def names(self):
        return [name for name, _, _ in self.calls]

    def implementations(self, device):
        return {name: self._implementation(op) for name, op in (OPS | FUSED_OPS).items()}

    def _implementation(self, op):
        @functools.wraps(op.reference)
        def function(**given):
            self.calls.append((op.name, False, given))
            return self._functions[op.name](**given)

        def prepare(first):
            signature = {name: described(value) for name, value in first.items()}

            def run(given):
                assert {name: described(value) for name, value in given.items()} == signature
                self.calls.append((op.name, True, given))
                return self._functions[op.name](**given)

            return run

        return ps.Preparable(function, prepare, self.compilations, self.alignment)
