"""The standard cases of the logits ops, and the arguments that the standard batches leave at one value."""

from functools import partial
from itertools import combinations
from typing import Any

import torch

from portable_sampling import SlotState
from portable_sampling.ops import state as fields

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.standard import cover
from ..inputs.batches import Batch, Shape

for _op in (
    *("bitmask", "apply_logit_bias", "apply_min_tokens", "apply_penalties", "apply_bad_words", "apply_forced_tokens"),
    *("apply_temperature", "apply_min_p", "apply_top_k_top_p", "sampling_mask"),
    *("gumbel_sample", "sample", "accept_drafts", "accept_tree", "rejection_sample"),
    *("token_logprobs", "topk_logprobs", "entropy", "post_update"),
):
    cover(_op)

# What the tables held before must not matter.
cover("bincount", lambda batch: {"seen": ~batch.seen, "counts": batch.counts.flip(0) + 1})


def _batch(context: CaseContext, label: str, few_rows: int = 4) -> Batch:
    return Batch(Shape(vocab=context.vocab(901), rows=context.scaled(40, few_rows)), f"{context.op} {label}")


def _with(changes: dict[str, object], context: CaseContext) -> None:
    context.check(context.op, **_batch(context, str(changes)).arguments(context.op) | changes)


_CHANGES: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("gumbel_sample", "scaled", {"scaled": True}),
    ("gumbel_sample", "drafting", {"drafting": True}),
    ("rejection_sample", "scaled", {"scaled": True}),
    ("rejection_sample", "scaled-token-only", {"scaled": True, "draft_logits": None}),
    ("rejection_sample", "token-only", {"draft_logits": None}),
    ("apply_top_k_top_p", "top-k-alone", {"top_p": None}),
    ("apply_top_k_top_p", "top-p-alone", {"top_k": None}),
    ("apply_logit_bias", "bias-alone", dict.fromkeys(fields.ALLOWED_FIELDS)),
    ("apply_logit_bias", "allowed-alone", dict.fromkeys(fields.BIAS_FIELDS)),
    ("topk_logprobs", "k1", {"k": 1}),
    ("topk_logprobs", "k33", {"k": 33}),
    ("topk_logprobs", "whole-vocabulary", {"k": 901}),
    *(
        ("sampling_mask", f"without-{'-'.join(_absent)}".replace("_", "-"), dict.fromkeys(_absent))
        for _absent in combinations(("top_k", "top_p", "min_p"), 2)
    ),
)
for _op, _name, _changes in _CHANGES:
    case(_op, "differential", _name)(partial(_with, _changes))


def _one_feature(names: tuple[str, ...], context: CaseContext) -> None:
    batch = _batch(context, names[0], few_rows=3)
    state = SlotState(**{name: getattr(batch, name) for name in ("temperature", "seeds", *names)}, stages=None)
    context.check("sample", **batch.arguments("sample", state=state, mask=None, mask_rows=None, forced=None))


for _name, _names in {
    "top-k": ("top_k",),
    "top-p": ("top_p",),
    "min-p": ("min_p",),
    "penalties": fields.PENALTY_FIELDS,
    "bias": fields.BIAS_FIELDS,
    "allowed-ids": fields.ALLOWED_FIELDS,
    "min-tokens": fields.MIN_TOKENS_FIELDS,
    "bad-words": fields.BAD_WORD_FIELDS + fields.HISTORY_FIELDS,
}.items():
    case("sample", "differential", f"{_name}-alone")(partial(_one_feature, _names))


def _wide_cuts(style: str, context: CaseContext) -> None:
    """Every route through a cut at a real vocabulary: few candidates, thousands, and nearly all."""
    top_k, top_p = [0, 0, 40, 3000, 60_000, 0], [0.95, 0.3, 0.9, 0.8, 1.0, 0.9999]
    count = context.scaled(6, 4)
    batch = Batch(Shape(vocab=151_936, rows=count, dtype=torch.bfloat16, styles=(style,)), f"wide {style}")
    tables = {"temperature": torch.ones(6), "top_k": torch.tensor(top_k), "top_p": torch.tensor(top_p)}
    given = {"logits": batch.logits, "slots": torch.arange(count)}
    if context.op == "sample":
        state = SlotState(seeds=context.random.words(6), **tables, stages=None)
        context.check("sample", **given, positions=batch.positions, state=state)
    else:
        context.check(context.op, **given, **tables)


for _op in ("sample", "apply_top_k_top_p", "sampling_mask"):
    for _style in ("peaked", "broad", "flat", "tied"):
        case(_op, "differential", f"wide-cuts-{_style}")(partial(_wide_cuts, _style))
