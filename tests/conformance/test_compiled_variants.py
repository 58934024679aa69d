"""Which calls the checks without a chip make, to find the kernel variants that they compile."""

import functools
import types

import torch

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling.stages.table import STAGES_BY_NAME
from portable_sampling_conformance.offline import compiling


def test_the_calls_have_every_stage_that_only_the_function_claims_to_fuse(monkeypatch):
    """The Triton backends claim the rules and the soft cap in this way, and have further variants for them."""
    stages = set()

    @functools.wraps(OPS["sample"].reference)
    def sample(**given):
        stages.update(given["state"].stages or ())

    class Toy(ps.Backend):
        name = "toy"

        def implementations(self, device):
            others = {name: functools.wraps(op.reference)(lambda **given: None) for name, op in OPS.items()}
            return others | {"sample": ps.Preparable(sample, None, fuses=tuple(STAGES_BY_NAME))}

    monkeypatch.setattr(compiling, "discover", lambda: {"toy": Toy()})
    monkeypatch.setattr(compiling, "_VOCAB_SIZE", 64)
    toolchain = types.SimpleNamespace(launched={}, chips=("chip",))
    assert compiling.compile_backend(toolchain, "toy", dtypes=[torch.float32]) == []
    assert stages >= {"soft_cap", "dry", "typical_p"}
