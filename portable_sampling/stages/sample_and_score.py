"""A draw, its log-probabilities and its entropy in one call, so that a step can read the logits once."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops import tensors as t
from ..ops.catalog import FUSED_OPS, OPS, Arguments, op
from ..ops.logprobs import k_rule
from ..ops.state import SlotState
from .pipeline import Functions, sample_rule

PARTS = ("sample", "topk_logprobs", "token_logprobs", "entropy")

Scored = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def from_parts(ops: Functions) -> Callable[..., Scored]:
    """`sample_and_score` as calls of its parts."""

    def call(
        logits: Tensor, token_ids: Tensor | None = None, k: int = 0, entropy: bool = False, **draw: object
    ) -> Scored:
        tokens = ops["sample"](logits=logits, **draw).tokens
        ids, logprobs, ranks = ops["topk_logprobs"](logits=logits, tokens=tokens, k=k)
        no_token = tokens < 0
        named = logits.new_empty((logits.shape[0], 0), dtype=torch.float32)
        if token_ids is not None:
            named = ops["token_logprobs"](logits=logits, token_ids=token_ids).masked_fill(no_token[:, None], 0)
        entropies = logits.new_empty(0, dtype=torch.float32)
        if entropy:
            entropies = ops["entropy"](logits=logits).masked_fill(no_token, 0)
        return tokens, ids, logprobs.masked_fill(no_token[:, None], 0), ranks, named, entropies

    return call


def _rule(given: Arguments) -> None:
    sample_rule(given)
    if "k" in given:
        k_rule(given)


def _example(vocab_size: int) -> Arguments:
    return {"entropy": True}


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
) -> Scored:
    """The tokens of `sample`; the three results of `topk_logprobs` for them; `token_logprobs`; and `entropy`.

    The scores are those of the logits as given. In a row whose token is -1, every log-probability and the entropy are
    0. Without `token_ids` the fifth result is [N, 0], and without `entropy` the sixth is [0].
    """
    return from_parts({name: OPS[name].reference for name in PARTS})(
        logits,
        token_ids,
        k,
        entropy,
        slots=slots,
        positions=positions,
        state=state,
        mask=mask,
        mask_rows=mask_rows,
        drafts=drafts,
        row_starts=row_starts,
        forced=forced,
        parents=parents,
    )
