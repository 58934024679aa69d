"""What a step returns."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class StepOutput:
    """What one step made, on the device. Valid until the next step.

    Side outputs are None unless the sampler was built with them. They have one entry per row of logits: token j of
    request b is described by row `accepted_rows[b, j]`, which without drafts is row b. Other rows mean nothing.
    """

    #: int64 [B, S+1], padded with -1. S is the width of the step's `drafts`, or 0.
    tokens: Tensor
    #: int32 [B].
    num_tokens: Tensor
    #: int32 [B]: a `Finish` for each request.
    finish: Tensor
    #: As given to the step.
    row_starts: Tensor | None = None
    #: int64 [N, 1 + max_logprobs]: the token, then the best ones.
    logprob_ids: Tensor | None = None
    #: float32, for `logprob_ids`.
    logprobs: Tensor | None = None
    #: int64 [N]: the token's rank, from 1.
    ranks: Tensor | None = None
    #: float32 [N, max_logprob_token_ids], in the order of the request's `logprob_token_ids`; then -inf.
    named_logprobs: Tensor | None = None
    #: float32 [N], in nats, of the distribution that the request's log-probabilities come from.
    entropy: Tensor | None = None
    #: int32 [N, W]: a bit for each token that the draw could have given, in the layout of `mask`.
    sampling_mask: Tensor | None = None
    #: [N, ...], as given to the step.
    routing: Tensor | None = None
    #: [B, ...], as given to the step.
    pooled: Tensor | None = None

    @property
    def accepted_rows(self) -> Tensor:
        """int64 [B, S+1], padded with -1: the row of logits that gave each token. It is computed at each read."""
        return self._rows().masked_fill(self.tokens < 0, -1)

    def _rows(self) -> Tensor:
        (requests, width), device = self.tokens.shape, self.tokens.device
        first = torch.arange(requests, device=device) if self.row_starts is None else self.row_starts[:-1].clamp(min=0)
        return first[:, None] + torch.arange(width, device=device)


@dataclass(frozen=True, eq=False, kw_only=True)
class TreeOutput(StepOutput):
    """A chain's rows follow from `row_starts`, so only a tree's output carries them."""

    #: `accepted_rows`, before any stop cut the runs.
    tree_rows: Tensor

    def _rows(self) -> Tensor:
        return self.tree_rows
