"""Dividing by the temperature: how far a result may be from the reference's, and rows that would overflow."""

import math
from functools import partial

import torch
from torch import Tensor

from portable_sampling import SamplingParams
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, LARGEST, MAX_TEMPERATURE, clean

from ..harness import matchers
from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.matching import LOGPROBS, Comparison, Tolerance, allow, for_each_row
from ..harness.small_vocab import SmallVocab, arguments, hard
from ..harness.watched_sampler import WatchedSampler

_DIVISION = {
    torch.float32: Tolerance(
        1e-37, 2**-21, "a reciprocal and a product, or a fast division: 4 units in the last place"
    ),
    torch.float16: Tolerance(2**-24, 2**-10, "one unit in the last place"),
    torch.bfloat16: Tolerance(1e-37, 2**-7, "one unit in the last place"),
}


def _rows_not_divided(given: Arguments) -> Tensor:
    return matchers.greedy_rows(given) | (for_each_row(given, "temperature") == 1)


def _match(comparison: Comparison) -> None:
    """A row need not be shifted if its best tokens, and no others, become +inf: that is the same distribution."""
    given, got, wanted = comparison.given, comparison.got.arguments["logits"], comparison.wanted.arguments["logits"]

    def misses(expected: Tensor) -> Tensor:
        return _DIVISION[got.dtype].misses(clean(got), clean(expected))

    if (wrong := misses(wanted)).any():
        values, temperature = clean(given["logits"]), for_each_row(given, "temperature").clamp(max=MAX_TEMPERATURE)
        unshifted = (values / temperature[:, None]).to(got.dtype)
        is_harmless = (unshifted == math.inf) == (values == values.amax(1, keepdim=True))
        wrong[(is_harmless & ~misses(unshifted)).all(1)] = False
    comparison.fail_on("logits", wrong, got, wanted)


allow("apply_temperature", left_alone=_rows_not_divided, matcher=_match)


@hard("overflow-in-float16", 4, "apply_temperature", quick=True)
def _(small: SmallVocab) -> None:
    """Unshifted, ids 0 and 2 of the first row would tie at +inf. The second row just fits, and is not shifted."""
    logits, temperature = small.rows([[25, 11, 30, -100], [15, 11, 2, -100]]).half(), [2**-12] * 2
    got = small.run(logits=logits, temperature=temperature)
    small.expect(got, [[-20480, BANNED, 0, BANNED], [61440, 45056, 8192, BANNED]])


@hard("overflow-in-float32", 3, "apply_temperature")
def _(small: SmallVocab) -> None:
    """A row is shifted by its best logit alone, however low the others are."""
    high, low = 2.0**127, -LARGEST
    got = small.run(
        logits=small.rows([[low, BANNED, low], [0, 1.5 * high, high], [low, 1, low]]), temperature=[0.5] * 3
    )
    small.expect(got, [[0, BANNED, 0], [BANNED, 0, -high], [BANNED, 2, BANNED]])


def _far_apart(dtype: torch.dtype, context: CaseContext) -> None:
    """One or two huge logits in a long row, so that most of the row is divided before a pass meets them."""
    vocab, top = context.vocab(33_001), torch.finfo(dtype).max
    logits = context.random.bell(5, vocab).float() * (top / 1024)
    logits[0, -2:] = torch.tensor([0.3, 0.26]) * top
    logits[1, 17_000] = 0.2 * top  # Close to overflowing.
    logits[2:4] = logits[2:4] * 8 - 0.5 * top
    logits[3, :200], logits[4, 200:] = 1.0, -top
    logits[2, :20_000] = BANNED
    context.check(context.op, **arguments(context, context.op, {"logits": logits.to(dtype), "temperature": [0.24] * 5}))


for _name in ("float32", "float16", "bfloat16"):
    case("apply_temperature", "hard", f"overflow-in-a-long-row-{_name}", quick=_name == "float16")(
        partial(_far_apart, getattr(torch, _name))
    )


@case("apply_temperature", "hard", "lowest-logits-in-a-sampler")
def _(context: CaseContext) -> None:
    sampler = WatchedSampler(context, 300, 1, 4, max_logprobs=0, entropy=True, logprobs_mode="processed")
    slot = sampler.add([0], SamplingParams(temperature=0.7, allowed_token_ids=[3, 200], logprobs=0))
    out = sampler.step(torch.full((1, 300), -LARGEST, device=context.device), [slot])
    assert out.logprobs is not None and out.ranks is not None and out.entropy is not None
    context.expect("logprobs", out.logprobs, [[-math.log(2)]], LOGPROBS)
    context.expect("entropy", out.entropy, [math.log(2)], LOGPROBS)
    context.expect("ranks", out.ranks, [2])
