"""Hard cases of the draw, and of what is read from a row."""

import math
from functools import partial

import torch

from portable_sampling.ops.rows import BANNED
from portable_sampling.ops.stream import TILE

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.outcomes import Failure
from ..harness.placement import Placement
from ..harness.small_vocab import SmallVocab, arguments, drawn, hard
from ..inputs.batches import INF, NAN
from ..inputs.exact import logs

_DRAW_OPS = ("gumbel_sample", "sample", "rejection_sample")

#: (seed, stream, index, the low 31 bits of that random word at position 7). Found by search.
EXTREME_WORDS = (
    (314129739, 0, 3, 0),
    (1283633789, 0, 3, 2**31 - 1),
    (445617094, 1, 2, 0),
    (822998306, 1, 2, 2**31 - 1),
)
#: With this seed, the positions below 40,000 at which the thin tail wins, and at which it only just loses.
TAIL_SEED = 11
TAIL_WINS = (21966, 37928, 36107, 33979, 4935, 10834, 15512, 21080, 30808, 35734)
TAIL_LOSES = (36443, 23766, 3684, 29508, 36625)


def _extreme_noise(context: CaseContext) -> None:
    """Infinite noise, from a uniform of 0 or 1, must neither bury the only live token nor raise a banned one."""
    context.needs_our_stream()
    cases = [
        (seed, live * (1 if stream else TILE))
        for seed, stream, index, _ in EXTREME_WORDS
        for live in (index, index - 1)
    ]
    seeds, tokens = map(list, zip(*cases, strict=True))
    logits = torch.full((len(cases), 4 * TILE), BANNED).scatter(1, torch.tensor(tokens)[:, None], 0)
    got = context.check(context.op, **arguments(context, context.op, {"logits": logits, "seeds": seeds}))
    context.expect("tokens", drawn(got), tokens)


def thin_tail(rows: int) -> torch.Tensor:
    """One token, and 262,144 others 20.5 lower: together 0.033% of the mass."""
    return torch.cat([torch.zeros(1), torch.full((262_144,), -20.5)]).expand(rows, -1)


def _thin_tail(context: CaseContext) -> None:
    """The tail wins only on uniforms near 1e-7, which float32 noise of the usual form cannot tell apart."""
    context.needs_our_stream()
    wins, loses = TAIL_WINS[: context.scaled(10, 2)], TAIL_LOSES[: context.scaled(5, 1)]
    count = len(wins + loses)
    values = {"logits": thin_tail(count), "slots": [0] * count, "seeds": [TAIL_SEED], "positions": [*wins, *loses]}
    got = context.check(context.op, **arguments(context, context.op, values))
    context.expect("whether the tail won", drawn(got) > 0, [True] * len(wins) + [False] * len(loses))


for _op in _DRAW_OPS:
    case(_op, "hard", "extreme-noise", quick=_op == "gumbel_sample")(_extreme_noise)
    case(_op, "hard", "thin-tail")(_thin_tail)


@hard("dead-row", 3, "sample", "gumbel_sample", "rejection_sample", quick=True)
def _(small: SmallVocab) -> None:
    logits = small.rows([[NAN] * 3, [0, 99, 0], [NAN] * 3])
    small.expect(small.run(logits=logits, temperature=[1.0, 1.0, 0.0]), tokens=[-1, 1, -1])


@hard("greedy-ties", 4, *_DRAW_OPS)
def _(small: SmallVocab) -> None:
    logits = small.rows([[NAN, 2, 1, 2], [-1, -0.0, 0.0, 0.0], [0, 3e38, INF, INF]])
    small.expect(small.run(logits=logits, temperature=[0.0, 9e-6, 0.0]), tokens=[1, 1, 2])


@hard("coldest-temperature", 3, *_DRAW_OPS)
def _(small: SmallVocab) -> None:
    """Dividing before subtracting the maximum overflows."""
    logits = small.rows([[1e35, 2e35, -1e35], [-3e38, -2e38, -1e38]])
    small.expect(small.run(logits=logits, temperature=[2e-5, 0.1]), tokens=[1, 2])


def _strided_view(width: int, context: CaseContext) -> None:
    """The columns after the view hold 99, which would win every row."""
    rows = context.scaled(8, 2)
    values = {"logits": context.random.bell(rows, width), "temperature": [0.5] * rows, "top_k": [2] * rows}
    values |= {"tokens": [1] * rows, "k": 2}
    context.check(context.op, Placement(padding=3), **arguments(context, context.op, values))


for _op in ("apply_temperature", "apply_top_k_top_p", "topk_logprobs", "sample"):
    case(_op, "hard", "strided-view")(partial(_strided_view, 5))
    case(_op, "hard", "strided-view-spread")(partial(_strided_view, 389))


@hard("rank", 3, "topk_logprobs", quick=True)
def _(small: SmallVocab) -> None:
    rows = [logs([0.25, 0.5, 0.25]), logs([0.4, 0.4, 0.2])]
    ids, logprobs, ranks = small.run(logits=small.rows(rows), tokens=small.at([1, 1]), k=2).result
    small.context.expect("ranks", ranks, [1, 2])
    small.context.expect("ids", ids, small.at([[1, 1, 0], [1, 0, 1]]))
    small.expect_close("logprobs", logprobs, [logs([0.5, 0.5, 0.25]), logs([0.4] * 3)])


@hard("fewer-finite-logits-than-k", 4, "topk_logprobs")
def _(small: SmallVocab) -> None:
    logits = small.rows([[BANNED, NAN, 1, BANNED], [NAN] * 4])
    ids, logprobs, _ = small.run(logits=logits, tokens=small.at([2, -1]), k=3).result
    small.context.expect("ids", ids, [[small.at(2), small.at(2), 0, 1], [-1, 0, 1, 2]])
    small.expect_close("logprobs", logprobs, [[0, 0, BANNED, BANNED], [BANNED] * 4])


@hard("named-ids", 3, "token_logprobs", quick=True)
def _(small: SmallVocab) -> None:
    got = small.run(logits=small.rows([[1000, BANNED, 1000]]), token_ids=small.at([[2, 1, -1, 3, 2]]))
    small.expect_close("logprobs", got.result, [logs([0.5, 0, 0, 0, 0.5])])


@hard("entropy-with-bans", 2, "entropy", quick=True)
def _(small: SmallVocab) -> None:
    got = small.run(logits=small.rows([[0, BANNED], [NAN, NAN], [500, 500]]))
    small.expect_close("entropy", got.result, [0, 0, *logs([2])])
    if (got.result < 0).any():
        raise Failure(f"entropy is {got.result.tolist()}, but cannot be negative").about("result")


@case("sample", "hard", "a-heavy-tail-between-the-best-tokens")
def _(context: CaseContext) -> None:
    """Most uncut draws fall outside the nucleus. The mass of the tail must not count as proof that they are inside."""
    rows, vocab = context.scaled(24, 3), context.vocab(8 * TILE)
    best, second = [0, vocab - 24], [1, vocab - 23]
    logits = torch.full((rows, vocab), BANNED)
    logits[:, TILE : 7 * TILE] = math.log(0.42 / (6 * TILE))
    logits[:, best], logits[:, second] = math.log(0.15), math.log(0.14)
    values = {"logits": logits, "slots": [0] * rows, "seeds": [5], "positions": list(range(rows)), "top_p": [0.25]}
    got = context.check("sample", **arguments(context, "sample", values))
    context.expect("whether the token is in the nucleus", torch.isin(drawn(got), torch.tensor(best)), [True] * rows)
