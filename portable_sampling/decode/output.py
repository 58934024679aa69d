"""What a step returns."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(eq=False)
class Origin:
    """Where a step's output comes from. The queue needs this to give each token to the right request."""

    #: The sampler's `StepLog`.
    log: object
    #: How many host events came before the step. A recorded step has a tensor here, which each replay fills again.
    events: int | Tensor
    #: Each row's slot, if the host could read that without waiting for the device.
    slots_on_host: tuple[int, ...] | None
    #: Copies of the step's arguments that the queue needs, by name. The caller may overwrite the originals at once.
    arguments: dict[str, Tensor]
    #: Each row's slot, or -1 if the row could give no token, and its position. A step without logits has neither.
    live: Tensor | None
    positions: Tensor | None
    is_put: bool = False


class _HasOrigin:
    """Keeps the origin out of `vars(out)` and the dataclass's fields, which hold only tensors."""

    __slots__ = ("_origin",)
    _origin: Origin


@dataclass(eq=False)
class StepOutput(_HasOrigin):
    """The results of one step, as tensors on the device. Treat them as read-only.

    Every step allocates new tensors, so an output stays valid for as long as you keep it. There are two exceptions.
    A step that was captured in a graph has one output, which each replay overwrites. And `row_starts`, `routing` and
    `pooled` are the very tensors that you passed to the step, so they change if you write to those.

    Side outputs are None unless the sampler was built with them. They have one entry per row of logits: token j of
    request b is described by row `accepted_rows[b, j]`, which without drafts is row b.
    """

    #: int64 [B, S+1], padded with -1. S is the width of the step's `drafts`, or 0.
    tokens: Tensor
    #: int32 [B]: how many tokens each request emitted.
    num_tokens: Tensor
    #: int32 [B]: a `Finish` for each request.
    finish: Tensor
    #: The `row_starts` that was passed to the step.
    row_starts: Tensor | None = None
    #: int64 [N, 1 + max_logprobs]: each row's emitted token, followed by its most likely tokens.
    logprob_ids: Tensor | None = None
    #: float32 [N, 1 + max_logprobs]: the log-probabilities of `logprob_ids`.
    logprobs: Tensor | None = None
    #: int64 [N]: the token's rank, from 1.
    ranks: Tensor | None = None
    #: float32 [N, max_logprob_token_ids]: the log-probabilities of the request's `logprob_token_ids`, padded with -inf.
    named_logprobs: Tensor | None = None
    #: float32 [N]: the entropy, in nats, of the distribution that the request's log-probabilities come from.
    entropy: Tensor | None = None
    #: int32 [N, W]: a bit for each token that the draw could have given, in the layout of `mask`.
    sampling_mask: Tensor | None = None
    #: [N, ...], as given to the step.
    routing: Tensor | None = None
    #: [B, ...], as given to the step.
    pooled: Tensor | None = None
    #: int64 [B, S+1], for a tree of drafts: as `accepted_rows`, but including the rows of tokens dropped after a stop.
    tree_rows: Tensor | None = None

    @property
    def accepted_rows(self) -> Tensor:
        """int64 [B, S+1], padded with -1: the row of logits that gave each token. It is computed at each read."""
        rows = self.tree_rows
        if rows is None:
            (batch, width), device = self.tokens.shape, self.tokens.device
            first = torch.arange(batch, device=device) if self.row_starts is None else self.row_starts[:-1].clamp(min=0)
            rows = first[:, None] + torch.arange(width, device=device)
        return rows.masked_fill(self.tokens < 0, -1)
