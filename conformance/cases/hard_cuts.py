"""Hard cases of temperature and the cuts."""

import torch

from portable_sampling.ops.rows import BANNED

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.small_vocab import SmallVocab, arguments, drawn, hard
from ..inputs.exact import logs

_CUT_OPS = ("apply_top_k_top_p", "sampling_mask", "sample")


def _cut(small: SmallVocab, row: list[float], kept: list[int], count: int = 1, **settings: float) -> None:
    """`sample` shows its kept set one token at a time, so it gets more rows where they are cheap."""
    count = max(count, small.context.scaled(48, 2)) if small.op == "sample" else count
    got = small.run(logits=small.rows([row] * count), **{name: [value] * count for name, value in settings.items()})
    small.expect_kept(got, [kept] * count)


@hard("mixed-batch", 3, "apply_temperature", "gumbel_sample", "sample", "rejection_sample", quick=True)
def _(small: SmallVocab) -> None:
    got = small.run(logits=small.rows([[1, BANNED, 0], [1, BANNED, 0]]), temperature=[0.0, 0.5])
    if small.op == "apply_temperature":
        small.context.expect("logits", got.arguments["logits"], small.rows([[1, BANNED, 0], [2, BANNED, 0]]))
    else:
        small.context.expect("the greedy row's token", drawn(got)[0], small.at(0))


@hard("ties-at-a-cut", 5, *_CUT_OPS, quick=True)
def _(small: SmallVocab) -> None:
    for count in (1,) if small.context.settings.quick else (1, 8):
        _cut(small, [3, 2, 2, 2, 0], [0, 1, 2, 3], count, top_k=2)


@hard("ties-under-top-p", 4, *_CUT_OPS, quick=True)
def _(small: SmallVocab) -> None:
    _cut(small, logs([0.4, 0.2, 0.2, 0.2]), [0, 1, 2, 3], top_p=0.5)


@hard("top-1-among-ties", 4, *_CUT_OPS)
def _(small: SmallVocab) -> None:
    _cut(small, [-1, -0.0, 0.0, 0.0], [1], top_k=1)


@hard("fewer-finite-logits-than-k", 4, *_CUT_OPS)
def _(small: SmallVocab) -> None:
    small.expect_kept(small.run(logits=small.rows([[BANNED, BANNED, 1, BANNED]] * 2), top_k=[1, 3]), [[2], [2]])


@hard("top-p-after-top-k", 4, *_CUT_OPS)
def _(small: SmallVocab) -> None:
    """0.4 is 57% of what top-k leaves."""
    _cut(small, logs([0.4, 0.3, 0.2, 0.1]), [0], top_k=2, top_p=0.55)


@hard("top-p-after-min-p", 4, "sampling_mask", "sample")
def _(small: SmallVocab) -> None:
    _cut(small, logs([0.4, 0.3, 0.2, 0.1]), [0], min_p=0.6, top_p=0.55)


@hard("top-p-keeps-the-crossing-token", 3, *_CUT_OPS)
def _(small: SmallVocab) -> None:
    _cut(small, logs([0.5, 0.3, 0.2]), [0, 1], top_p=0.6)


@hard("top-p-at-the-temperature", 3, *_CUT_OPS)
def _(small: SmallVocab) -> None:
    """At temperature 0.5 the best token has 66% of the mass."""
    _cut(small, logs([0.5, 0.3, 0.2]), [0], top_p=0.6, temperature=0.5)


@hard("min-p-at-the-temperature", 3, "apply_min_p", "sampling_mask", "sample", quick=True)
def _(small: SmallVocab) -> None:
    """At temperature 0.5 the others are 0.36 and 0.16 times as likely as the best."""
    _cut(small, logs([0.5, 0.3, 0.2]), [0, 1], min_p=0.3, temperature=0.5)


@hard("the-best-always-stays", 3, "apply_min_p", *_CUT_OPS)
def _(small: SmallVocab) -> None:
    _cut(small, [2, 1.999, 2], [0, 2], min_p=1.0, top_p=1e-30)


def _nearly_flat(context: CaseContext) -> None:
    """Thousands of tokens tie with the last one kept, and a search that stops early drops some."""
    logits = (context.random.integers(0, 64, 1, 151_936) / 2**20).float()
    context.check(context.op, **arguments(context, context.op, {"logits": logits, "top_p": [0.51]}))


def _stale_scratch(context: CaseContext) -> None:
    rows = context.scaled(256, 4)
    for _ in range(2):
        values = {"logits": context.random.bell(rows, 400), "top_k": context.random.deal([0, 5], rows)}
        context.check(context.op, **arguments(context, context.op, values))


def _neighbouring_floats(context: CaseContext) -> None:
    """Logits one unit in the last place apart are not ties, even if dividing by the temperature merges them."""
    logits = (1.75 + context.random.permutation(400) / 2**23).to(torch.float32).repeat(2, 1)
    context.check(
        context.op, **arguments(context, context.op, {"logits": logits, "top_k": [2, 7], "temperature": [1.7, 0.8]})
    )


for _op in _CUT_OPS:
    case(_op, "hard", "ties-under-top-p-nearly-flat")(_nearly_flat)
    case(_op, "hard", "stale-scratch")(_stale_scratch)
    case(_op, "hard", "neighbouring-floats")(_neighbouring_floats)
