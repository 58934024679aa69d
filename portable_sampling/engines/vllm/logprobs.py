"""Log-probabilities in vLLM's layout, and how those that come with a draw reach vLLM's `compute_topk_scores`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...ops.rows import BANNED


class Logprobs(NamedTuple):
    """The three results of `topk_logprobs`."""

    ids: Tensor
    logprobs: Tensor
    ranks: Tensor

    def with_named(self, ids: Tensor, logprobs: Tensor) -> "Logprobs":
        """A request that names token ids gets those in place of its best tokens. `ids` is [N, n], padded with -1."""
        width, is_named = max(self.ids.shape[1], 1 + ids.shape[1]), ids[:, :1] >= 0

        def merged(best: Tensor, named: Tensor, padding: float) -> Tensor:
            named = torch.cat((best[:, :1], named.to(best.dtype)), dim=1)
            named, best = (pad(each, (0, width - each.shape[1]), value=padding) for each in (named, best))
            return torch.where(is_named, named, best)

        named_logprobs = logprobs.masked_fill(ids < 0, BANNED)
        return Logprobs(
            merged(self.ids, ids.clamp_min(0), 0), merged(self.logprobs, named_logprobs, BANNED), self.ranks
        )

    def for_vllm(self, row_starts: list[int] | Tensor | None) -> Any:
        """`row_starts` is needed only if some request has several rows."""
        from vllm.v1.outputs import LogprobsTensors

        on_device = isinstance(row_starts, Tensor)
        return LogprobsTensors(
            logprob_token_ids=self.ids,
            logprobs=self.logprobs,
            selected_token_ranks=self.ranks,
            cu_num_generated_tokens=None if on_device else row_starts,
            cu_num_generated_tokens_tensor=row_starts if on_device else None,
        )


def attach(logits: Tensor, logprobs: Logprobs) -> Tensor:
    """Make the log-probabilities travel with the tensor that vLLM will ask us to score."""
    vars(logits)["portable_sampling_logprobs"] = logprobs
    return logits


def detach(logits: Tensor) -> Logprobs | None:
    found: Logprobs | None = vars(logits).pop("portable_sampling_logprobs", None)
    return found
