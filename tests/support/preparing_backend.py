"""`eager` as a backend that prepares its calls, notes them, and fails if a preparation is used for another kind."""

import functools

from torch import Tensor

import portable_sampling as ps
from portable_sampling.ops import FUSED_OPS, OPS
from portable_sampling.registry.prepared import Preparable
from portable_sampling.stages import fused

EAGER = ps.select("cpu", backend="eager")
_RIGHT = {name: getattr(EAGER, name) for name in OPS}
_RIGHT["sample_and_score"] = fused.from_parts(_RIGHT)


def described(value):
    if isinstance(value, ps.SlotState):
        return {name: described(tensor) for name, tensor in value.tensors().items()}
    return (value.dtype, value.shape, value.stride()) if isinstance(value, Tensor) else value


class Preparing(ps.Backend):
    name = "preparing"

    def __init__(self, **replaced):
        self._functions = _RIGHT | replaced
        #: (op, whether it was prepared, its arguments by name).
        self.calls = []

    def compilations(self, **given):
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

        def prepare(**first):
            kind = {name: described(value) for name, value in first.items()}

            def run(*args):
                given = dict(zip(op.kinds, args, strict=True))
                assert {name: described(value) for name, value in given.items()} == kind
                self.calls.append((op.name, True, given))
                return self._functions[op.name](**given)

            return run

        return Preparable(function, prepare, self.compilations)
