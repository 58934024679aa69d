"""A fused draw may also score the processed logits, give the sampling mask, and verify drafts with their logits."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from portable_sampling import SampleResult
from portable_sampling.ops import FUSED_OPS, OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.logprobs import log_softmax
from portable_sampling.ops.nested import to_device
from portable_sampling.ops.rows import GREEDY_BELOW, LARGEST, clean, in_vocabulary, is_greedy, unpack_bits
from portable_sampling.registry.warm_up import LONG_K
from portable_sampling.stages.call import SampleCall
from portable_sampling.stages.pipeline import PIPELINE
from portable_sampling.stages.sample_and_score import (
    PROCESSED,
    RAW,
    TEMPERED,
    Scores,
    before_and_after_cuts,
    tokens_by_row,
)

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.matchers import sample_may_keep
from ..harness.matching import LOGPROBS, Got
from ..harness.outcomes import Failure, Skip, part_of_a_draw
from ..harness.placement import Placed
from ..harness.standard import VARIANTS, Variant
from ..inputs.batches import Batch
from .history_rules import TABLES
from .soft_cap import capped_beforehand, caps_of

_FUSED = FUSED_OPS["sample_and_score"]
_REFERENCES = {name: OPS[name].reference for name in PIPELINE}

#: Makes a batch's `SlotState.stages`.
Rules = Callable[[Batch], dict[str, Arguments]]


def _history_rules(batch: Batch) -> dict[str, Arguments]:
    return {stage: tables(batch) for stage, tables in TABLES.items()}


def _cut_rules(batch: Batch) -> dict[str, Arguments]:
    xtc = {"xtc_probability": (0.0, 1.0, 0.5), "xtc_threshold": (0.02, 0.1)}
    values: dict[str, dict[str, tuple[float, ...]]] = {
        "top_n_sigma": {"top_n_sigma": (0.0, 0.0, 1.0, 3.0)},
        "typical_p": {"typical_p": (1.0, 0.2, 0.9)},
        "xtc": xtc,
    }
    return {stage: {name: batch.by_slot(name, each) for name, each in own.items()} for stage, own in values.items()}


def _temperature_last(batch: Batch) -> dict[str, Arguments]:
    return {"temperature_last": {"cut_temperature": (batch.temperature >= GREEDY_BELOW).float()}}


def _soft_cap(batch: Batch) -> dict[str, Arguments]:
    return {"soft_cap": caps_of(batch)}


def _every_stage(batch: Batch) -> dict[str, Arguments]:
    return _soft_cap(batch) | _history_rules(batch) | _cut_rules(batch)


def _check(variant: Variant, rules: Rules | None, drafter: tuple[str, ...], marked: bool, context: CaseContext) -> None:
    shape = variant.sized_for(context)
    vocab, batch = shape.vocab, Batch(shape, "side outputs")
    draw: Arguments = batch.arguments("sample") | ({"marks": batch.marks} if marked else {})
    if rules is not None:
        draw["state"] = dataclasses.replace(draw["state"], stages=rules(batch))
    modes = batch.by_slot("modes", (PROCESSED, TEMPERED, PROCESSED, TEMPERED, RAW), -1, 3, 2**31 - 1).int()
    token_ids = batch.arguments("token_logprobs")["token_ids"]
    wanted = {"token_ids": token_ids, "k": min(max(batch.k, 1), vocab, LONG_K), "entropy": True, "modes": modes}
    draft_model = {name: name == "block" or getattr(batch, name) for name in drafter}

    call = draw | draft_model
    tokens, *scores, kept = _call(context, variant, call | wanted | {"sampling_mask": True})
    draw = capped_beforehand(context, draw)
    uncut, cut = before_and_after_cuts(_REFERENCES, SampleCall.of(draw))
    if drafter:
        _check_verified(context, draw, draft_model, cut, tokens)
    else:
        context.assert_matches("sample", draw, Got(SampleResult(tokens), draw))
    keep = _check_mask(draw, cut, tokens, kept)
    _check_scores(context, draw | wanted, uncut, keep, tokens, Scores(*scores))

    if vocab < 1000:  # Each output may take another route when it is asked for alone.
        alone = _call(context, variant, call | {"scores": False, "sampling_mask": True})
        context.expect("tokens, with only the mask asked for", alone[0], tokens, is_result=True)
        context.expect("the mask, asked for alone", alone[-1], kept, is_result=True)
        tokens_alone, *scores_alone, _ = _call(context, variant, call | wanted)
        context.expect("tokens, with only the scores asked for", tokens_alone, tokens, is_result=True)
        _check_scores(context, draw | wanted, uncut, keep, tokens, Scores(*scores_alone))


def _call(context: CaseContext, variant: Variant, given: Arguments) -> list[Tensor]:
    chain = context.ops.planner.selection.choices[_FUSED.name].chain
    if not chain or not chain[0].takes(_FUSED, given, chain[0].bounds):
        raise Skip("the backend gives these outputs with the single ops, which have their own cases")
    context.note_call(_FUSED.name, given)
    placed = Placed(given, context.device, variant.placement)
    results = [to_device(result, "cpu") for result in getattr(context.ops, _FUSED.name)(**placed.arguments)]
    placed.read(writes=())
    return results


def _check_verified(context: CaseContext, draw: Arguments, drafter: Arguments, cut: Tensor, tokens: Tensor) -> None:
    """The rows' tokens must be the runs of `rejection_sample`, and every other row must have -1."""
    state, drafts = draw["state"], {name: draw[name] for name in ("drafts", "row_starts")}
    runs = OPS["accept_drafts"].reference(tokens, **drafts)
    given = {"logits": cut, "slots": draw["slots"], "temperature": state.temperature, "seeds": state.seeds}
    noise = {name: draw[name] for name in ("positions", "marks") if name in draw}
    with part_of_a_draw("rejection_sample", draw["row_starts"].tolist()):
        context.assert_matches("rejection_sample", given | noise | drafts | drafter, Got(runs, {}))
    context.expect("the token of row ", tokens, tokens_by_row(runs[0], draw["row_starts"], len(tokens)), is_result=True)


def _check_mask(draw: Arguments, cut: Tensor, tokens: Tensor, kept: Tensor) -> Tensor:
    """Returns the backend's mask as booleans, once it is known to be within the margins."""
    live_slots, vocab = draw["slots"].masked_fill(tokens < 0, -1), cut.shape[1]
    wanted = OPS["sampling_mask"].reference(cut, live_slots, draw["state"].temperature)
    if (kept.shape, kept.dtype) != (wanted.shape, wanted.dtype):
        raise Failure(f"the mask is {kept.dtype} {list(kept.shape)}, but must be {wanted.dtype} {list(wanted.shape)}")
    got_bits, wanted_bits = (unpack_bits(bits, 32 * bits.shape[1]) for bits in (kept, wanted))
    for row in (got_bits != wanted_bits).any(dim=1).nonzero().flatten().tolist():
        if tokens[row] < 0 or got_bits[row, vocab:].any() or not sample_may_keep(draw, row, got_bits[row, :vocab]):
            token = int((got_bits[row] != wanted_bits[row]).nonzero()[0])
            problem = "keeps" if got_bits[row, token] else "lacks"
            raise Failure(f"the mask of row {row} {problem} token {token}, unlike the reference's").about("result", row)
    return got_bits[:, :vocab]


def _check_scores(
    context: CaseContext, given: Arguments, uncut: Tensor, keep: Tensor, tokens: Tensor, got: Scores
) -> None:
    """Processed scores are judged by the tokens that the backend itself kept, which leaves the cuts their margins."""
    rows, k, named_ids = len(tokens), given["k"], given["token_ids"]
    ids, ranks = torch.zeros((rows, 1 + k), dtype=torch.int64), torch.zeros(rows, dtype=torch.int64)
    logprobs, named, entropies = torch.zeros(ids.shape), torch.zeros(named_ids.shape), torch.zeros(rows)
    ids[:, 0] = tokens
    for row in (tokens >= 0).nonzero().flatten().tolist():
        slot = int(given["slots"][row])
        mode, temperature = int(given["modes"][slot]), float(given["state"].temperature[slot])
        logits = uncut[row] if mode in (TEMPERED, PROCESSED) else clean(given["logits"][row])
        if mode not in (TEMPERED, PROCESSED) or is_greedy(temperature):
            temperature = 1.0
        elif mode == PROCESSED:
            logits = logits.masked_fill(~keep[row], -torch.inf)
        ids[row], _, ranks[row] = (
            each[0] for each in OPS["topk_logprobs"].reference(logits[None], tokens[row, None], k)
        )
        every = log_softmax(logits, temperature)
        is_valid = in_vocabulary(named_ids[row], len(every))
        named[row] = every[named_ids[row].long().clamp(0, len(every) - 1)].masked_fill(~is_valid, -torch.inf)
        logprobs[row], entropies[row] = every[ids[row]], torch.special.entr(every.exp()).sum()

    for name, actual, wanted in zip(Scores._fields, got, (ids, logprobs, ranks, named, entropies), strict=True):
        if actual.is_floating_point():  # Beside a logit of +inf, a log-probability may round to either side of -inf.
            context.expect(name, actual.clamp(min=-LARGEST), wanted.clamp(min=-LARGEST), LOGPROBS, is_result=True)
        else:
            context.expect(name, actual, wanted, is_result=True)


def _add(name: str, variant: str, rules: Rules | None = None, *drafter: str, quick: bool = False) -> None:
    check = partial(_check, VARIANTS[variant], rules, drafter, name.startswith("marks"))
    case("sample", "differential", f"with-{name}-{variant}", quick=quick)(check)


_add("side-outputs", "strided-bfloat16-int32", quick=True)
for _name in (
    *("v1", "v33-int32", "v4096-peaked-float16", "v4099-flat", "v4099-tied-bfloat16", "v151936-bfloat16"),
    *("no-optional-arguments", "not-finite", "garbage-int64", "long-lists"),
):
    _add("side-outputs", _name)
_add("side-outputs-of-history-rules", "v1000", _history_rules)
_add("side-outputs-of-later-cuts", "v1000", _cut_rules)
_add("side-outputs-of-later-cuts", "v4099-tied-bfloat16", _cut_rules)
_add("marks-and-later-cuts", "v1000", _cut_rules)
_add("marks-and-later-cuts", "v4099-tied-bfloat16", _cut_rules)
_add("marks-and-a-last-temperature", "v1000", _temperature_last)
_add("marks-and-history-rules", "v1000", _history_rules)
_add("marks-and-draft-logits", "v50257-float16", None, "draft_logits")
_add("marks-and-draft-logits", "v1000", _cut_rules, "draft_logits", "draft_columns")
_add("side-outputs-of-a-last-temperature", "v1000", _temperature_last)
for _name in ("v4099-flat", "not-finite", "garbage-int32"):
    _add("side-outputs-of-a-soft-cap", _name, _soft_cap)
_add("side-outputs-of-a-soft-cap-and-rules", "v1000", _every_stage)
_add("marks-and-a-soft-cap", "strided-bfloat16-int32", _soft_cap, "draft_logits")
_add("draft-logits-and-a-soft-cap", "strided-bfloat16-int32", _soft_cap, "draft_logits", "draft_columns", "block")

_add("draft-logits", "v1000", None, "draft_logits", quick=True)
for _name in ("v4099-tied-bfloat16", "v50257-float16", "not-finite", "garbage-int32", "no-drafts", "most-drafts"):
    _add("draft-logits", _name, None, "draft_logits")
_add("draft-logits-and-later-cuts", "v1000", _cut_rules, "draft_logits")
_add("block-verification", "v1000", None, "draft_logits", "block")
_add("block-verification", "garbage-int32", None, "draft_logits", "draft_columns", "block")
_add("draft-columns", "strided-bfloat16-int32", None, "draft_logits", "draft_columns")
_add("draft-columns", "garbage-int64", None, "draft_logits", "draft_columns")
