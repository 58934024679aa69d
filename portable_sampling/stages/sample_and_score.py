"""A draw and all of its side outputs in one call, so that a step reads the logits once and never copies them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import tensors as t
from ..ops.catalog import FUSED_OPS, OPS, Arguments, op
from ..ops.logprobs import k_rule
from ..ops.state import SlotState
from .call import SampleCall
from .pipeline import PIPELINE, Functions, apply_stages, float32_copy, sample_rule, turned_on
from .table import SOFT_CAP, STAGES

#: The ops whose work `sample_and_score` does. A plan calls these instead if a backend has its own version of any.
PARTS = ("sample", "rejection_sample", "sampling_mask", "topk_logprobs", "token_logprobs", "entropy")
#: The ops that `from_parts` calls.
SINGLE_OPS = (*PARTS, "apply_temperature", *PIPELINE)

#: The entries of `modes`. They say which logits a row's scores come from.
RAW, TEMPERED, PROCESSED = range(3)

Scored = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


class Scores(NamedTuple):
    """The second to the sixth result of `sample_and_score`."""

    ids: Tensor
    logprobs: Tensor
    ranks: Tensor
    named: Tensor
    entropies: Tensor

    @classmethod
    def none(cls, empty: Callable[..., Tensor], rows: int) -> "Scores":
        """The results of a call that wants no scores. `empty(dtype, *shape)` makes a tensor."""
        ids, ranks = empty(torch.int64, rows, 0), empty(torch.int64, 0)
        return cls(ids, empty(torch.float32, rows, 0), ranks, empty(torch.float32, rows, 0), empty(torch.float32, 0))


def tokens_by_row(runs: Tensor, row_starts: Tensor, num_rows: int) -> Tensor:
    """Turn each request's run of tokens into the token that each row gave, or -1."""
    rows = row_starts[:-1, None].long().clamp(0, num_rows) + torch.arange(runs.shape[1], device=runs.device)
    rows = rows.masked_fill(runs < 0, num_rows)
    return runs.new_full((num_rows + 1,), -1).scatter_(0, rows.flatten(), runs.flatten())[:-1]


def before_and_after_cuts(ops: Functions, call: SampleCall) -> tuple[Tensor, Tensor]:
    """Two float32 copies of the logits: after every stage but the cuts, and after every stage."""
    stages, uncut = turned_on(STAGES, call), float32_copy(call.logits)
    apply_stages(ops, tuple(stage for stage in stages if stage.phase != "cut"), call.but(logits=uncut))
    cut = uncut.clone()
    apply_stages(ops, tuple(stage for stage in stages if stage.phase == "cut"), call.but(logits=cut))
    return uncut, cut


def _scores(ops: Functions, logits: Tensor, tokens: Tensor, token_ids: Tensor | None, k: int, entropy: bool) -> Scores:
    no_token = tokens < 0
    ids, logprobs, ranks = ops["topk_logprobs"](logits=logits, tokens=tokens, k=k)
    named = logits.new_empty((logits.shape[0], 0), dtype=torch.float32)
    if token_ids is not None:
        named = ops["token_logprobs"](logits=logits, token_ids=token_ids).masked_fill(no_token[:, None], 0)
    entropies = logits.new_empty(0, dtype=torch.float32)
    if entropy:
        entropies = ops["entropy"](logits=logits).masked_fill(no_token, 0)
    ids = torch.cat((ids[:, :1], ids[:, 1:].masked_fill(no_token[:, None], 0)), dim=1)
    return Scores(ids, logprobs.masked_fill(no_token[:, None], 0), ranks, named, entropies)


def from_parts(ops: Functions) -> Callable[..., Scored]:
    """`sample_and_score` as calls of `SINGLE_OPS`."""

    def composed(
        token_ids: Tensor | None = None,
        k: int = 0,
        entropy: bool = False,
        scores: bool = True,
        modes: Tensor | None = None,
        sampling_mask: bool = False,
        draft_logits: Tensor | None = None,
        draft_columns: Tensor | None = None,
        block: bool = False,
        **draw: Any,
    ) -> Scored:
        call = SampleCall(**draw)
        scored, rows = call.logits, call.logits.shape[0]
        by_slot = {"slots": call.slots, "temperature": call.state.temperature}
        if modes is not None or sampling_mask or draft_logits is not None:
            uncut, cut = before_and_after_cuts(ops, call)
        if draft_logits is None:
            tokens = ops["sample"](**draw).tokens
        else:
            assert call.row_starts is not None
            drafter = {
                "drafts": call.drafts,
                "draft_logits": draft_logits,
                "draft_columns": draft_columns,
                "block": block,
                "marks": call.marks,
            }
            runs, _ = ops["rejection_sample"](
                logits=cut,
                seeds=call.state.seeds,
                positions=call.positions,
                row_starts=call.row_starts,
                **by_slot,
                **drafter,
            )
            tokens = tokens_by_row(runs, call.row_starts, rows)

        kept = scored.new_empty((rows, 0), dtype=torch.int32)
        if sampling_mask:
            kept = ops["sampling_mask"](logits=cut, **by_slot).masked_fill(tokens[:, None] < 0, 0)
        if not scores:
            return tokens, *Scores.none(lambda dtype, *shape: scored.new_empty(shape, dtype=dtype), rows), kept
        if SOFT_CAP.is_on(call):
            apply_stages(ops, (SOFT_CAP,), call.but(logits=(scored := float32_copy(scored))))
        if modes is not None and modes.shape[0]:
            mode = modes[call.slots.long().clamp(0, modes.shape[0] - 1), None]
            tempered = torch.where(mode == TEMPERED, uncut, cut)
            ops["apply_temperature"](logits=tempered, **by_slot)
            scored = torch.where((mode == TEMPERED) | (mode == PROCESSED), tempered, scored)
        return tokens, *_scores(ops, scored, tokens, token_ids, k, entropy), kept

    return composed


def _rule(given: Arguments) -> None:
    sample_rule(given)
    if "k" in given:
        k_rule(given)
    if given.get("draft_logits") is not None and (given.get("drafts") is None or given.get("parents") is not None):
        raise ValueError("draft_logits needs drafts that form a chain, with no parents")


def _example(vocab_size: int) -> Arguments:
    modes = torch.tensor([TEMPERED, RAW, PROCESSED, TEMPERED], dtype=torch.int32)
    return {"entropy": True, "modes": modes, "sampling_mask": True}


@op(together=(("drafts", "row_starts"),), rule=_rule, example=_example, optional=True, catalog=FUSED_OPS)
def sample_and_score(
    logits: t.Logits,
    slots: t.RowIndex,
    positions: t.RowIndex,
    state: SlotState,
    mask: t.Mask | None = None,
    mask_rows: t.MaskRows | None = None,
    drafts: t.Drafts | None = None,
    row_starts: t.RowStarts | None = None,
    parents: t.Parents | None = None,
    forced: t.RowIndex | None = None,
    token_ids: t.RowTokens | None = None,
    k: int = 0,
    entropy: bool = False,
    scores: bool = True,
    modes: t.SlotInt | None = None,
    sampling_mask: bool = False,
    draft_logits: t.DraftLogits | None = None,
    draft_columns: t.DraftColumns | None = None,
    block: bool = False,
    marks: t.Marks | None = None,
) -> Scored:
    """Draw as `sample` does, and describe the draw. The seven results are:

    - the tokens, as int64 [N];
    - the three results of `topk_logprobs` for those tokens;
    - `token_logprobs` of `token_ids`, or else a [N, 0] tensor;
    - the entropies if `entropy` is set, or else a [0] tensor;
    - the result of the op `sampling_mask` if `sampling_mask` is set, or else a [N, 0] tensor.

    With `scores=False` the five in the middle are empty, as `Scores.none` makes them.

    A slot's entry of `modes` says which logits its rows are scored by. With 1 they are the logits after every stage but
    the cuts, and with 2 those after every stage. Both are divided by the temperature, unless the row is greedy. With
    any other entry, or without `modes`, they are the logits after the soft cap alone.

    With `draft_logits`, the drafts are verified as `rejection_sample` does it, with or without `block`. Each row then
    has the token that it adds to its request's run, or -1. `accept_drafts` turns those tokens into the runs.

    In a row whose token is -1, the rank, the mask, the entropy and every log-probability are 0, and so are the ids
    of the k best tokens.
    """
    given = dict(locals())
    return from_parts({name: OPS[name].reference for name in SINGLE_OPS})(**given)
