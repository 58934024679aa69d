"""An int64 index is never narrowed to its low 32 bits, whichever dtypes the other indices have."""

import pytest
import torch
from eager_inputs import PATHS, outputs

import portable_sampling as ps
from portable_sampling.ops import OPS, examples
from portable_sampling.ops.tensors import INDEX_DTYPES

# The random stream takes a position's low 32 bits by definition, and `topk_logprobs` returns the ids that it is given.
INDICES = [
    (op.name, name)
    for op in OPS.values()
    for name, kind in op.kinds.items()
    if getattr(kind, "dtypes", None) == INDEX_DTYPES
    and not (name == "positions" and {"seeds", "state"} & op.kinds.keys())
    and (op.name, name) != ("topk_logprobs", "tokens")
]
VALUES = examples.batch(300)


def outcome(function, op, name, change):
    """The op's results and writes, where `name` is changed and every other index is int32."""
    given = examples.arguments(
        OPS[op], VALUES, examples.Variant(index_dtype=torch.int32, rare=examples.RARE), torch.device("cpu")
    )
    result = function(**given | {name: change(given[name])})
    return outputs(result, given)


@pytest.mark.parametrize(("op", "name"), INDICES)
def test_a_wide_value_acts_like_the_largest_int32(op, name):
    eager = getattr(ps.select("cpu", backend="eager"), op)

    def eager_as_on_an_accelerator(**given):
        with PATHS["accelerator"]():
            return eager(**given)

    wanted = outcome(OPS[op].reference, op, name, lambda index: torch.full_like(index, 2**31 - 1))
    for function in (OPS[op].reference, eager, eager_as_on_an_accelerator):
        torch.testing.assert_close(outcome(function, op, name, lambda index: index.long() + 2**32), wanted)
