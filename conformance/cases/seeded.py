"""The tokens that `compare` matches between machines. They are the same at every level and evidence label.

Changing one of these cases changes its digest, and reports from before and after no longer compare on it.
"""

from functools import partial

import torch

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.matching import outputs
from ..inputs.batches import Batch, Shape
from ..inputs.exact import digest


def _seeded(name: str, shape: Shape, context: CaseContext) -> None:
    context.needs_our_stream()
    given = Batch(shape, f"seeded {name}").arguments(context.op)
    got = context.call(context.op, **given)
    tokens = next(iter(outputs(context.op, got).values()), torch.empty(0))
    context.findings |= {"inputs": digest(given), "tokens": tuple(tokens.long().flatten().tolist())}
    context.assert_matches(context.op, given, got)


for _op in ("gumbel_sample", "sample", "rejection_sample"):
    for _name, _shape in {
        "v2053": Shape(vocab=2053, rows=6, dtype=torch.bfloat16),
        "v32000": Shape(vocab=32_000, rows=18, dtype=torch.float16),
        "v151936": Shape(vocab=151_936, rows=4, dtype=torch.bfloat16),
        "v32000-flat": Shape(vocab=32_000, rows=18, styles=("flat",), optional=False),  # Nearly every token is a draw.
    }.items():
        case(_op, "seeded", _name, quick=_name == "v2053")(partial(_seeded, _name, _shape))
