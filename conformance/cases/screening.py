"""`screen_logits`. A backend may write any upper bounds that give the true tokens, so its rules are its own."""

import dataclasses
from functools import partial

import torch
from torch import Tensor

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.coarse_copy import AUDIT_PARTS, SPOT_CHANNELS, checksums_of, coarse_copy
from portable_sampling.ops.rows import GREEDY_BELOW, clean
from portable_sampling.stages.pipeline import PIPELINE, processed, sample
from portable_sampling.stages.screening import EVERYTHING, KEPT, TOKEN, screened_call

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.matching import Comparison, allow
from ..harness.standard import cover
from ..inputs.batches import Batch, Shape
from ..inputs.layers import STRAINS, Layer, layer_for

_OP = "screen_logits"
_UNWRITTEN = -12345.0
#: A row that allows few tokens may give the others any huge value, which does not come from the copy.
_BEYOND_THE_COPY = 2.0**55


def _rounding(given: Arguments, wanted: Tensor) -> Tensor:
    """How far float32 may take each logit from the reference, in any order of addition."""
    hidden, weight = given["hidden"], given["weight"].float()
    sums: Tensor = (hidden.abs() @ weight.abs().T).nan_to_num(0, 0, 0) * given.get("scale", 1.0)
    return sums * float((weight.shape[1] + 8) * 2.0**-24) + 2.0**-22 * wanted.abs().nan_to_num(0, 0, 0) + 2.0**-120


def _has_no_usable_copy(comparison: Comparison) -> bool:
    """A backend that called every copy stale would always be right, and never fast."""
    given = comparison.given
    if given.get("stale") is None:
        return True
    before, after = given["stale"], comparison.got.arguments["stale"]
    if before.any():
        comparison.fail_on("stale", after == 0, after, before, "only a refresh may clear it")
    elif after.any() and torch.equal(checksums_of(given["weight"]), given["checksums"]):
        comparison.fail_on("stale", after != 0, after, before, "the copy was made from these very weights")
    return bool(after.any())


def _check_audit(comparison: Comparison) -> None:
    """For a call that has taken bounds from the copy."""
    given, after = comparison.given, comparison.got.arguments["next_part"]
    before, size = given["next_part"], -(-len(given["weight"]) // AUDIT_PARTS)
    comparison.fail_on("next_part", (after - before) % AUDIT_PARTS != 1, after, before + 1, "the audit must move on")
    part = slice(first := int(before) % AUDIT_PARTS * size, first + size)
    spots, rows = checksums_of(given["weight"]) != given["checksums"]
    stale = comparison.got.arguments["stale"]
    for changed, what in (
        (spots, "the first weights of a token have"),
        (rows[part], "a token of the audited part has"),
    ):
        comparison.fail_on("stale", changed.any()[None], stale, torch.ones_like(stale), f"{what} changed")


def _match(comparison: Comparison) -> None:
    given, state = comparison.given, comparison.given["state"]
    got, wanted = (clean(each.arguments["logits"]) for each in (comparison.got, comparison.wanted))
    is_true = (got == wanted) | ((got - wanted).abs() <= _rounding(given, wanted))
    comparison.fail_on("logits", ~is_true & (got < wanted), got, wanted, "it is no upper bound")
    slots = given["slots"].long().clamp(0, len(state.seeds) - 1)
    needs = torch.full_like(slots, TOKEN) if given.get("needs") is None else given["needs"][slots]
    needs_all = (needs >= EVERYTHING) | _has_no_usable_copy(comparison)
    comparison.fail_on("logits", ~is_true & needs_all[:, None], got, wanted, "this row needs every true logit")
    if is_true.all():
        return

    # The true logits take the reference's rounding, so that only the bounds can make a difference.
    calls = [screened_call(given | {"logits": each}) for each in (torch.where(is_true, wanted, got), wanted)]
    is_random = state.temperature[slots] >= GREEDY_BELOW
    if (needs_kept := (needs == KEPT) & is_random).any():
        kept, truly_kept = (clean(processed({name: OPS[name].reference for name in PIPELINE}, c)) for c in calls)
        comparison.fail_on("logits", (kept != truly_kept) & needs_kept[:, None], got, wanted, "the cuts see it")
    tokens, true_tokens = (sample(**call.by_name()).tokens for call in calls)
    wrong = (tokens != true_tokens) & ~(is_random & comparison.own_stream)
    comparison.fail_on("result", wrong, tokens, true_tokens, "a bound was left where it changes the draw")
    if (~is_true & (got < _BEYOND_THE_COPY)).any():
        _check_audit(comparison)


def _arguments(layer: Layer, dtype: torch.dtype) -> Arguments:
    weight, bias = layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)
    logits = torch.full((len(layer.hidden), len(weight)), _UNWRITTEN)
    return {"logits": logits, "hidden": layer.hidden, "weight": weight, "bias": bias, **coarse_copy(weight)._asdict()}


def _build(batch: Batch) -> Arguments:
    needs = batch.by_slot("needs", (TOKEN, TOKEN, TOKEN, KEPT, TOKEN, EVERYTHING), -1, 7).int()
    return _arguments(layer_for(batch), batch.shape.dtype) | {"scale": 1.25, "needs": needs}


allow(_OP, matcher=_match)
cover(_OP, _build)

#: Temperature, top-k, top-p, min-p, and what top-p is a share of. Each of the op's rules gets a row.
_SETTINGS = (
    (0.0, 0, 1.0, 0.0, 0),
    (0.8, 0, 1.0, 0.0, 0),
    (0.7, 12, 0.9, 0.0, 0),
    (0.8, 0, 0.9, 0.0, 0),
    (1.0, 0, 1.0, 0.05, 0),
    (1.0, 5, 0.7, 0.1, 1),
    (1.0, 20, 0.6, 0.0, 2),
    (0.01, 0, 0.5, 0.0, 0),
)


def _call_on(
    context: CaseContext, strain: str, dtype: torch.dtype, width: int, need: int = TOKEN, turns: int = 1
) -> Arguments:
    """A call with no edits, whose rows take the settings in turn. A slow backend gets only so many `turns`."""
    rows, vocab_size = context.scaled(8, turns) * len(_SETTINGS), context.scaled(8200, 2050)
    batch = Batch(Shape(vocab=vocab_size, rows=rows, optional=False, runs=(1,)), f"{strain} {dtype}")
    temperature, top_k, top_p, min_p, over = map(torch.tensor, zip(*_SETTINGS * (rows // len(_SETTINGS)), strict=True))
    tables = {"temperature": temperature, "seeds": context.random.words(rows), "top_k": top_k, "top_p": top_p}
    state = dataclasses.replace(batch.state, **tables, min_p=min_p, stages={"top_p_over": {"top_p_over": over.int()}})
    layer = _arguments(STRAINS[strain](context.random, rows, vocab_size, width), dtype)
    needs = torch.full((rows,), need, dtype=torch.int32)
    return {"slots": torch.arange(rows), "positions": batch.positions, "state": state, "needs": needs, **layer}


def _strained(strain: str, dtype: torch.dtype, width: int, need: int, context: CaseContext) -> None:
    context.check(_OP, **_call_on(context, strain, dtype, width, need))


for _strain in STRAINS:
    _is_quick = _strain in ("plain", "worst-rounding")
    case(_OP, "hard", _strain, quick=_is_quick)(partial(_strained, _strain, torch.float32, 69, TOKEN))
    case(_OP, "hard", f"{_strain}-kept-bfloat16")(partial(_strained, _strain, torch.bfloat16, 48, KEPT))
for _width in (1, 5, 9, 16, 301):
    case(_OP, "hard", f"{_width}-channels")(partial(_strained, "plain", torch.float16, _width, TOKEN))


def _capped(need: int, context: CaseContext) -> None:
    """A cap flattens the top of a row, so tokens matter that would be far behind without it."""
    given = _call_on(context, "plain", torch.bfloat16, 48, need)
    state, rows = given["state"], len(given["logits"])
    caps = torch.tensor([6.0, 5.0, 0.0, 4.0, 6.0, 30.0, 5.0]).repeat(rows)[:rows].clone()
    state = dataclasses.replace(state, stages={**state.stages, "soft_cap": {"soft_cap": caps}})
    context.check(_OP, **given | {"state": state})


case(_OP, "hard", "soft-cap", quick=True)(partial(_capped, TOKEN))
case(_OP, "hard", "soft-cap-kept")(partial(_capped, KEPT))


def _heavy_tail(is_edited: bool, cools: bool, context: CaseContext) -> None:
    """Top-p alone, where forty tokens lead and the others' bounds hold much more mass than their true logits do.

    No token of that tail can be drawn. Its bounds still move top-p's threshold, and so change some rows' tokens.
    """
    given = _call_on(context, "plain", torch.float32, 48, turns=4)
    rows, weight, state = len(given["logits"]), given["weight"], given["state"]
    leaders, lead = torch.arange(40) * 9, context.scaled(65, 54) / 8
    shared = context.random.bell(48).mul(3.5).round()  # The bias cancels its product, but it widens every range.
    bias = -(weight.double() @ shared.double()).float()
    tables = {"temperature": torch.full((rows,), 0.75 if cools else 1.0), "top_p": torch.full((rows,), 0.5)}
    if is_edited:
        tables |= {"bias_ids": leaders.int().repeat(rows, 1), "bias_values": torch.full((rows, 40), lead)}
        tables["num_bias"] = torch.full((rows,), 40, dtype=torch.int32)
    else:
        bias[leaders] += lead
    stages = {"temperature_last": {"cut_temperature": torch.ones(rows)}} if cools else None
    state = dataclasses.replace(state, **tables, top_k=None, min_p=None, stages=stages)
    context.check(_OP, **given | {"state": state, "hidden": given["hidden"] / 8 + shared, "bias": bias})


case(_OP, "hard", "heavy-tail")(partial(_heavy_tail, False, False))
case(_OP, "hard", "heavy-tail-with-biases")(partial(_heavy_tail, True, False))
case(_OP, "hard", "heavy-tail-temperature-last")(partial(_heavy_tail, False, True))


@case(_OP, "hard", "bfloat16-states")
def _(context: CaseContext) -> None:
    """A backend may multiply these with 16-bit instructions. One state is not bfloat16, and one is subnormal."""
    given = _call_on(context, "plain", torch.bfloat16, 107)
    hidden = (given["hidden"] / 2**16).bfloat16().float()
    hidden[2], hidden[5] = given["hidden"][2] / 2**16, (hidden[5] * 2.0**-112).bfloat16()
    weight = given["weight"] * 2.0**16
    context.check(_OP, **given | {"hidden": hidden, "weight": weight, **coarse_copy(weight)._asdict()})


def _after_a_change(factor: float, context: CaseContext) -> None:
    """The weights change after the copy was made. Whether they rose or fell, the tokens must be the new ones."""
    given = _call_on(context, "plain", torch.float32, 37)
    context.check(_OP, **given | {"weight": given["weight"] * factor})


case(_OP, "hard", "stale-copy-logits-rose")(partial(_after_a_change, 1.5))
case(_OP, "hard", "stale-copy-logits-fell", quick=True)(partial(_after_a_change, -1.0))


def _after_one_bit_changed(dtype: torch.dtype, token: int, channel: int, context: CaseContext) -> None:
    """Every logit stays in its range, so only one of the token's two checksums shows the change."""
    given = _call_on(context, "plain", dtype, 37)
    vocab_size = len(given["weight"])
    given["weight"][token, channel, None].view(torch.int16)[0] ^= 1
    own_part = token % vocab_size // -(-vocab_size // AUDIT_PARTS)
    given["next_part"].fill_(own_part if channel >= SPOT_CHANNELS else AUDIT_PARTS // 2)
    context.check(_OP, **given)


for _name, _change in {
    "first-token-changed": (torch.float32, 0, SPOT_CHANNELS),
    "last-token-changed": (torch.bfloat16, -1, 36),
    "first-token-changed-in-another-part": (torch.float16, 0, 0),
    "last-token-changed-in-another-part": (torch.bfloat16, -1, SPOT_CHANNELS - 1),
}.items():
    _is_quick = _name.startswith("last")
    case(_OP, "hard", f"one-bit-of-the-{_name}", quick=_is_quick)(partial(_after_one_bit_changed, *_change))


@case(_OP, "hard", "copy-marked-stale")
def _(context: CaseContext) -> None:
    given = _call_on(context, "plain", torch.float32, 37)
    context.check(_OP, **given | {"stale": torch.ones_like(given["stale"])})


@case(_OP, "hard", "few-allowed-tokens")
def _(context: CaseContext) -> None:
    """Half of the rows have a short list, and the others a sparse mask. Some of the ids are outside the vocabulary."""
    given = _call_on(context, "plain", torch.bfloat16, 48)
    (rows, vocab_size), random = given["logits"].shape, context.random
    ids, has_list = random.integers(-5, vocab_size + 5, rows, 40).int(), torch.arange(rows) % 2 == 0
    state = dataclasses.replace(given["state"], allowed_ids=ids, num_allowed=(has_list * 40).int())
    words = random.words(rows, vocab_size // 32 + 2).int() & 0x40000001
    mask = torch.where(has_list[:, None], -1, words * random.chance(0.3, *words.shape))
    context.check(_OP, **given | {"state": state, "mask": mask})
