"""`top_p_over`: top-p takes its share of the total that each slot names, and the other cuts still apply."""

from functools import partial

import torch

from portable_sampling import SlotState
from portable_sampling.ops.cuts import OVER_ALL, OVER_KEPT, OVER_TOP_K

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.small_vocab import SmallVocab, hard
from ..inputs.batches import Batch, Shape
from ..inputs.exact import logs

_OPS = ("apply_top_k_top_p", "sampling_mask", "sample")
_TOTALS = (OVER_KEPT, OVER_TOP_K, OVER_ALL)


def _keeps(small: SmallVocab, row: list[float], kept: list[list[int]], **settings: float) -> None:
    """`kept` has the right tokens for each of the three totals. `sample` shows them one draw at a time."""
    count = small.context.scaled(32, 4) if small.op == "sample" else 1
    tables = {name: [value] * 3 * count for name, value in settings.items()}
    got = small.run(logits=small.rows([logs(row)] * 3 * count), top_p_over=list(_TOTALS) * count, **tables)
    small.expect_kept(got, kept * count)


@hard("each-total-of-top-p", 6, *_OPS, quick=True)
def _(small: SmallVocab) -> None:
    """Min-p leaves 0.75 of the mass, and top-k 0.88. So top-p needs 0.36, 0.42 and 0.48 of it."""
    row = [0.24, 0.2, 0.16, 0.15, 0.13, 0.12]
    _keeps(small, row, [[0, 1], [0, 1], [0, 1, 2]], top_k=5, min_p=0.6, top_p=0.48)
    _keeps(small, row, [[0, 1], [0, 1, 2], [0, 1, 2]], top_k=5, min_p=0.6, top_p=0.55)


@hard("a-wider-total-keeps-the-other-cuts", 5, *_OPS)
def _(small: SmallVocab) -> None:
    """Top-p alone would keep four tokens."""
    row = [0.6, 0.25, 0.07, 0.05, 0.03]
    _keeps(small, row, [[0, 1]] * 3, top_k=2, top_p=0.95)
    _keeps(small, row, [[0, 1]] * 3, min_p=0.2, top_p=0.95)
    _keeps(small, [0.3, 0.3, 0.2, 0.1, 0.1], [[0]] * 3, top_k=1, min_p=0.1, top_p=0.9)


def _sample(absent: tuple[str, ...], garbage: bool, context: CaseContext) -> None:
    shape = Shape(vocab=context.vocab(901), rows=context.scaled(120, 6), dtype=torch.bfloat16, garbage=garbage)
    batch = Batch(shape, f"top_p_over {absent}")
    tables = {name: table for name, table in batch.state.tensors().items() if name not in absent}
    state = SlotState(**tables, stages={"top_p_over": {"top_p_over": batch.top_p_over}})
    context.check("sample", **batch.arguments("sample", state=state))


case("sample", "differential", "top-p-over")(partial(_sample, (), False))
case("sample", "differential", "top-p-over-garbage")(partial(_sample, (), True))
for _absent in ("top_k", "top_p", "min_p"):
    case("sample", "differential", f"top-p-over-without-{_absent.replace('_', '-')}")(
        partial(_sample, (_absent,), False)
    )


def _wide(style: str, context: CaseContext) -> None:
    """At a real vocabulary, where most of the total lies in tokens that top-k or min-p bans."""
    count = context.scaled(6, 4)
    batch = Batch(Shape(vocab=151_936, rows=count, dtype=torch.bfloat16, styles=(style,)), f"wide totals {style}")
    over = {"top_p_over": torch.tensor([OVER_ALL, OVER_TOP_K] * 3, dtype=torch.int32)}
    tables = {
        "temperature": torch.tensor([1.0, 1.0, 0.7, 1.3, 1.0, 1.0]),
        "top_k": torch.tensor([40, 40, 3000, 0, 0, 60_000]),
        "top_p": torch.tensor([0.05, 0.6, 0.3, 0.1, 0.2, 0.3]),
        "min_p": torch.tensor([0.0, 0.2, 0.0, 0.01, 0.001, 0.0001]),
    }
    given = {"logits": batch.logits, "slots": torch.arange(count)}
    if context.op == "sample":
        state = SlotState(seeds=context.random.words(6), **tables, stages={"top_p_over": over})
        context.check("sample", **given, positions=batch.positions, state=state)
    else:
        context.check(context.op, **given, **tables, **over)


for _op in _OPS:
    for _style in ("peaked", "broad"):
        case(_op, "differential", f"wide-totals-{_style}")(partial(_wide, _style))
