"""The soft cap: its accuracy, the order that it keeps, the masks that it leaves, and its place before every edit."""

import dataclasses
from functools import partial

import torch
from torch import Tensor

from portable_sampling.batched.soft_cap import LEAST_CAP, MASK_LEVEL, MOST_CAP
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, LARGEST, clean

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.matching import Comparison, Tolerance, allow, for_each_row
from ..harness.outcomes import Failure
from ..harness.small_vocab import SmallVocab, hard
from ..harness.standard import VARIANTS, cover
from ..inputs.batches import INF, NAN, Batch
from .history_rules import TABLES

_TOLERANCES = {
    torch.float32: Tolerance(1e-30, 1e-6, "a polynomial or a chip's own tanh, and two fast divisions"),
    torch.float16: Tolerance(2**-24, 2**-10, "one unit in the last place"),
    torch.bfloat16: Tolerance(1e-30, 2**-7, "one unit in the last place"),
}


def _rows_without_a_cap(given: Arguments) -> Tensor:
    return ~(for_each_row(given, "soft_cap") > 0)


def _match(comparison: Comparison) -> None:
    before, got, wanted = (
        clean(each["logits"]) for each in (comparison.given, comparison.got.arguments, comparison.wanted.arguments)
    )
    is_off = _TOLERANCES[comparison.given["logits"].dtype].misses(got, wanted)
    comparison.fail_on("logits", torch.where(before > MASK_LEVEL, is_off, got != wanted), got, wanted)


def caps_of(batch: Batch) -> Arguments:
    """Each cap changes the best logits of a batch. None is so low that rounding would decide which of them tie."""
    return {"soft_cap": batch.by_slot("soft cap", (30.0, 7.3, 0.0, 11.0, 50.0), NAN, -1.0, INF)}


allow("apply_soft_cap", left_alone=_rows_without_a_cap, matcher=_match)
cover("apply_soft_cap", caps_of)


def capped_beforehand(context: CaseContext, draw: Arguments) -> Arguments:
    """The same call of `sample`, with any soft cap already applied by the backend's own `apply_soft_cap`.

    A fused cap must make exactly the same ties as that op, or a row's ranks would depend on the route that it takes.
    """
    stages = dict(draw["state"].stages or {})
    if (tables := stages.pop("soft_cap", None)) is None:
        return draw
    got = context.check("apply_soft_cap", logits=draw["logits"].float(), slots=draw["slots"], **tables)
    return draw | {"logits": got.arguments["logits"], "state": dataclasses.replace(draw["state"], stages=stages)}


def _keeps_the_order(context: CaseContext, row: Tensor, caps: list[float]) -> None:
    """`row` is sorted. Each logit comes twice, in places that a kernel's body and its tail may reach."""
    logits = torch.cat([row, row[:1], row]).repeat(len(caps), 1)
    given = {"logits": logits, "slots": torch.arange(len(caps)), "soft_cap": torch.tensor(caps)}
    got = context.check(context.op, **given).arguments["logits"]
    first, second = got[:, : len(row)], got[:, len(row) + 1 :]
    for wrong, problem in (
        (first != second, "becomes two different values"),
        (first[:, :-1] > first[:, 1:], "ends up above the next higher logit"),
    ):
        if wrong.any():
            at, column = wrong.nonzero()[0].tolist()
            message = f"under a cap of {caps[at]}, the logit {float(row[column])!r} {problem}"
            raise Failure(message).about("logits", at, column)


@case("apply_soft_cap", "hard", "neighbouring-floats-keep-their-order", quick=True)
def _(context: CaseContext) -> None:
    starts = torch.cat([torch.logspace(-3, 1, 16, dtype=torch.float32), torch.linspace(11, 300, 48)])
    steps = torch.arange(context.scaled(1024, 32), dtype=torch.int32)
    sizes = (starts.view(torch.int32)[:, None] + steps).view(torch.float32).flatten()
    _keeps_the_order(context, torch.cat([-sizes.flip(0), sizes]), [30.0, 7.3])


def _every_value(dtype: torch.dtype, context: CaseContext) -> None:
    """Caps outside their range are clamped to it."""
    row = torch.arange(-(2**15), 2**15, context.scaled(1, 17)).short().view(dtype)
    _keeps_the_order(context, row[~row.isnan()].sort().values, [30.0, LEAST_CAP, MOST_CAP, 1e-9, INF])


for _name in ("float16", "bfloat16"):
    case("apply_soft_cap", "hard", f"every-{_name}")(partial(_every_value, getattr(torch, _name)))


@hard("masks-stay-and-infinity-is-the-cap", 7, "apply_soft_cap", quick=True)
def _(small: SmallVocab) -> None:
    got = small.run(logits=small.rows([[NAN, BANNED, -LARGEST, MASK_LEVEL, -60_000, 0, INF]]), soft_cap=[30.0])
    small.expect(got, [[BANNED, BANNED, -LARGEST, MASK_LEVEL, -30, 0, 30]])


@hard("a-soft-cap-revives-no-token", 5, "sample")
def _(small: SmallVocab) -> None:
    """A mask that was capped to -1 would be drawn as often as the last token."""
    got = small.run(logits=small.rows([[NAN, BANNED, -LARGEST, MASK_LEVEL, -900]] * 8), soft_cap=[1.0] * 8)
    small.expect_kept(got, [[4]] * 8)


@hard("a-soft-cap-makes-ties", 4, "sample")
def _(small: SmallVocab) -> None:
    """The last three logits all become the cap, so the first of them wins. The last slot has no cap."""
    settings = {"temperature": [0.0, 1.0, 0.0], "top_k": [0, 1, 0], "soft_cap": [30.0, 30.0, 0.0]}
    small.expect(small.run(logits=small.rows([[40, 900, INF, 2000]] * 3), **settings), tokens=[1, 1, 2])


@hard("a-soft-cap-comes-before-the-edits", 3, "sample", quick=True)
def _(small: SmallVocab) -> None:
    """The capped logits are 9.95, 9.64 and 0. A change of 0.5 reverses the first two, but one of 0.2 does not."""
    got = small.run(
        logits=small.rows([[30, 20, 0]] * 6),
        temperature=[0.0] * 6,
        soft_cap=[10.0] * 6,
        bias_ids=small.at([[1], [1], [0], [0], [2], [2]]),
        bias_values=[[0.5], [0.2], [-0.5], [-0.2], [0.0], [0.0]],
        num_bias=[1, 1, 1, 1, 0, 0],
        repetition=[1.0] * 6,
        frequency=[0.0] * 6,
        presence=[0.0, 0.0, 0.0, 0.0, 0.5, 0.2],
        **small.tables([[]] * 6, [[0]] * 6),
    )
    small.expect(got, tokens=[1, 0, 1, 0, 1, 0])


def _sample(variant: str, with_rules: bool, context: CaseContext) -> None:
    batch = Batch(VARIANTS[variant].sized_for(context), f"soft cap {variant}")
    stages = {stage: tables(batch) for stage, tables in TABLES.items() if with_rules} | {"soft_cap": caps_of(batch)}
    given = batch.arguments("sample", state=dataclasses.replace(batch.state, stages=stages))
    context.check("sample", VARIANTS[variant].placement, **given)


for _name in ("v1", "v4099-tied-bfloat16", "v151936-bfloat16", "no-optional-arguments", "garbage-int32"):
    case("sample", "differential", f"soft-cap-{_name}")(partial(_sample, _name, False))
case("sample", "differential", "soft-cap-and-history-rules")(partial(_sample, "strided-bfloat16-int32", True))
