"""What must hold between calls on one backend."""

import dataclasses
from functools import partial

import torch
from torch import Tensor

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.nested import to_device
from portable_sampling.ops.rows import clean
from portable_sampling.stages.call import SampleCall
from portable_sampling.stages.pipeline import SampleResult, processed

from ..harness.axes import axis_of
from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.matching import Comparison, Got, Tally, assert_matches, outputs, rules_of
from ..harness.outcomes import Failure, located
from ..harness.placement import Placement, map_named
from ..harness.small_vocab import arguments, drawn
from ..harness.standard import arguments_of
from ..inputs.batches import Batch, Shape
from ..inputs.exact import bits


def _rearranged(op: str, given: Arguments, batch: Batch, requests: Tensor, shift: int) -> tuple[Arguments, Tensor]:
    """The call with only these requests, in this order, and every slot moved along. Also returns their rows."""
    starts = batch.row_starts
    rows = torch.cat([torch.arange(int(starts[request]), int(starts[request + 1])) for request in requests])

    def move(name: str, tensor: Tensor) -> Tensor:
        if name == "row_starts":
            return torch.cat([starts[:1], starts.diff()[requests].cumsum(0)])
        if name == "slots":
            return torch.where(tensor < 0, tensor, (tensor + shift) % batch.num_slots)[rows]
        axis = axis_of(op, name)
        return tensor.roll(shift, 0) if axis == "R" else tensor[requests if axis == "B" else rows]

    return map_named(given, move), rows


def _alone_or_together(vocab: int, context: CaseContext) -> None:
    """Bit for bit, with no margin: the same row gives the same token in any batch, in any slot, at any address."""
    op, shape = context.op, Shape(vocab=context.vocab(vocab), rows=context.scaled(60 if vocab < 5000 else 12, 3))
    batch = Batch(dataclasses.replace(shape, dtype=torch.bfloat16, runs=(2, 1)), f"{op} invariance")
    mask = context.random.words(shape.rows, batch.mask.shape[1]).int()
    given = batch.arguments(op, mask=mask, mask_rows=None)
    whole = outputs(op, context.call(op, **given))
    everyone = torch.arange(batch.num_requests)
    arrangements = [("in reverse order and in other slots", everyone.flip(0))]
    arrangements += [(f"with request {at} alone", everyone[at, None]) for at in range(context.scaled(6, 1))]
    for shift, (how, requests) in enumerate(arrangements, start=1):
        moved, rows = _rearranged(op, given, batch, requests, shift)
        for name, got in outputs(op, context.call(op, Placement(padding=shift, offset=shift % 2), **moved)).items():
            wanted = whole[name][requests if axis_of(op, name) == "B" else rows]
            if (wrong := bits(got) != bits(wanted)).any():
                at = tuple(wrong.nonzero()[0].tolist())
                raise Failure(
                    f"a row depends on its batch or slot: {how}, {name}{list(at)} is {got[at].item()}, "
                    f"but in the whole batch it was {wanted[at].item()}"
                ).about(name, *at)


for _op in ("gumbel_sample", "sample", "rejection_sample", "apply_min_p", "apply_top_k_top_p", "sampling_mask"):
    case(_op, "invariant", "any-batch-any-slot", quick=_op == "sample")(partial(_alone_or_together, 1031))
    if _op in ("gumbel_sample", "sample", "apply_top_k_top_p"):
        case(_op, "invariant", "any-batch-any-slot-wide")(partial(_alone_or_together, 70_001))


def _aligned_or_not(context: CaseContext) -> None:
    """The same values where vector loads can read them, and where they cannot. Only sums may round differently."""
    op, shape = context.op, Shape(vocab=9264, rows=context.scaled(24, 4), dtype=torch.bfloat16)
    given = arguments_of(op, Batch(shape, f"{op} alignment"))
    aligned = outputs(op, context.check(op, **given))
    for name, got in outputs(op, context.call(op, Placement(padding=3, offset=1), **given)).items():
        wanted = aligned[name]
        tolerance = None if name == "logits" else rules_of(op).tolerance_for(got.dtype)
        if (wrong := tolerance.misses(got, wanted) if tolerance else bits(got) != bits(wanted)).any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise Failure(
                f"the result depends on alignment: {name}{list(at)} is {got[at].item()} at odd addresses, "
                f"but {wanted[at].item()} at aligned ones"
            ).about(name, *at)


for _op in (name for name, op in OPS.items() if "logits" in op.kinds and op.outcome is None):
    case(_op, "invariant", "aligned-equals-unaligned")(_aligned_or_not)


def _equals_composition(dtype: torch.dtype, context: CaseContext) -> None:
    """The two routes round differently, so they may differ where the reference allows either token."""
    context.needs_one_stream("gumbel_sample")
    shape = Shape(vocab=context.vocab(1031), rows=context.scaled(96, 3), dtype=dtype)
    given = Batch(shape, f"composition {dtype}").arguments("sample")
    fused = context.call("sample", **given)
    call = SampleCall.of(to_device(given, context.device))
    logits, state = processed(vars(context.ops), call), call.state
    result = SampleResult(context.ops.gumbel_sample(logits, call.slots, state.temperature, state.seeds, call.positions))
    stepwise = Got(to_device(result, "cpu"), given)
    try:
        assert_matches(Comparison("sample", given, fused, stepwise, Tally()))
        assert_matches(Comparison("sample", given, stepwise, fused, Tally()))
    except Failure:
        row = int((drawn(fused) != drawn(stepwise)).nonzero()[0])
        tokens = f"{int(drawn(fused)[row])} for row {row}, but its single ops give {int(drawn(stepwise)[row])}"
        context.note_call("sample", given)
        problem = f"sample differs from the composition on a float32 copy: it gives {tokens}"
        raise Failure(problem).about("result", row) from None


for _name, _dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
    case("sample", "invariant", f"equals-the-composition-{_name}")(partial(_equals_composition, _dtype))


def _speculation_equals_decoding(context: CaseContext) -> None:
    """A model whose logits depend on the position only, decoded plainly and then with drafts that are mostly right."""
    context.needs_one_stream("gumbel_sample")
    requests, width = context.scaled(24, 2), 3
    logits = context.random.bell(requests * width, 400) * 3
    values = {"logits": logits, "slots": torch.arange(requests).repeat_interleave(width)}
    values |= {"seeds": context.random.words(requests), "positions": 10 + torch.arange(width).repeat(requests)}
    plain = torch.empty((requests, width), dtype=torch.int64)
    for step in range(width):
        one_step = values | {name: values[name][step::width] for name in ("logits", "slots", "positions")}
        plain[:, step] = drawn(context.call("gumbel_sample", **arguments(context, "gumbel_sample", one_step)))
    right = width - 1 - torch.arange(requests)[:, None] % width
    drafts = torch.where(torch.arange(width - 1) == right, (plain[:, :-1] + 1) % 400, plain[:, :-1])
    values |= {"drafts": drafts, "row_starts": torch.arange(requests + 1) * width}
    if context.op == "accept_drafts":
        values["sampled"] = drawn(context.call("sample", **arguments(context, "sample", values)))
    tokens, _ = context.call(context.op, **arguments(context, context.op, values)).result
    with located("token-only speculation differs from plain decoding: "):
        context.expect("tokens", tokens, plain.masked_fill(torch.arange(width) > right, -1), is_result=True)


for _op in ("rejection_sample", "accept_drafts"):
    case(_op, "invariant", "speculation-equals-decoding")(_speculation_equals_decoding)


@case("gumbel_sample", "invariant", "temperature-applies-once")
def _(context: CaseContext) -> None:
    """A temperature that is a power of two divides exactly, so both routes see the same scores."""
    rows = context.scaled(48, 3)
    values = {"logits": context.random.bell(rows, 400), "temperature": context.random.deal([0.25, 0.5, 4.0], rows)}
    given = arguments(context, "gumbel_sample", values)
    divided = clean(given["logits"]) / given["temperature"][:, None]
    got = context.call("gumbel_sample", **given | {"logits": divided, "scaled": True}).result
    context.expect("with scaled=True, tokens", got, context.call("gumbel_sample", **given).result, is_result=True)
